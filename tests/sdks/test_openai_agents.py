"""The OpenAI Agents SDK's own features, across a pause."""

import asyncio
import uuid

import agents
import pytest
from agents.mcp import MCPServer
from mcp.types import CallToolResult, TextContent
from mcp.types import Tool as McpTool

from foldline import InvalidArgument
from sdks.libraries import CONFIG, YES, AgentsSdk, answers, chat, client, questions, workflow
from sdks.model_api import script

PAY = [("pay", {"order": "A"})]


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def sdk(request, api):
    return AgentsSdk(api, request.param)


@pytest.mark.parametrize("wrap", [lambda agent: agent, agents.handoff], ids=["agent", "handoff"])
def test_the_agent_that_takes_over_is_recorded(sdk, log, api, calls, pay, wrap):
    def triage():
        return sdk.agent(handoffs=[wrap(sdk.agent(pay, approved=[refund], name="cashier"))])

    def refund() -> str:
        return "refunded"

    graph = chat(log, sdk, triage)
    graph.invoke(script([("transfer_to_cashier", {})], PAY, [("refund", {})]), CONFIG)
    assert graph.invoke(YES, CONFIG).endswith("paid A | refunded")
    assert (calls, api.turns) == (["A"], [0, 1, 2, 3])


@pytest.mark.parametrize("own_config", [False, True])
def test_agents_as_tools_with_models_given_by_name(sdk, log, api, calls, pay, own_config):
    def config():
        return agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client(api)))

    async def talk(prompt):
        cashier = sdk.agent(approved=[pay], name="cashier", model="mock")
        tool = cashier.as_tool("cashier", "Pays.", run_config=config() if own_config else None)
        return await sdk.run(sdk.agent(tool, model="mock"), prompt, run_config=config())

    graph = workflow(log, talk)
    graph.invoke(script([("cashier", {"input": script([("pay", {"order": o})])}) for o in "AB"]), CONFIG)
    assert sorted(question["args"]["order"] for question in questions(log)) == ["A", "B"]
    assert graph.invoke(answers(log), CONFIG) == "Done: Done: paid A | Done: paid B"
    assert (sorted(calls), sorted(api.turns)) == (["A", "B"], [0, 0, 0, 1, 1, 1])


def test_what_the_model_was_told_of_an_error_or_a_timeout_holds(sdk, log, calls, pay):
    def broken() -> str:
        calls.append("broken")
        raise KeyError

    async def slow() -> str:
        calls.append("slow")
        await asyncio.sleep(5)

    def agent():
        told = agents.function_tool(broken, failure_error_function=lambda context, error: "it broke")
        late = agents.function_tool(slow, timeout=0.02, timeout_error_function=lambda context, error: "late")
        return sdk.agent(told, late, approved=[pay])

    graph = chat(log, sdk, agent)
    graph.invoke(script([("broken", {})], [("slow", {})], PAY), CONFIG)
    assert (graph.invoke(YES, CONFIG), calls) == ("Done: it broke | late | paid A", ["broken", "slow", "A"])


def test_the_response_of_a_retry_is_the_one_replayed(sdk, log, api, calls, pay):
    api.statuses.append(503)
    retry = agents.ModelRetrySettings(1, {"initial_delay": 0, "jitter": False}, lambda context: True)
    graph = chat(
        log, sdk, lambda: sdk.agent(approved=[pay], model_settings=agents.ModelSettings(retry=retry))
    )
    graph.invoke(script(PAY), CONFIG)
    assert (graph.invoke(YES, CONFIG), api.statuses, api.turns) == ("Done: paid A", [], [0, 1])


def test_an_agent_that_a_guardrail_runs_takes_no_record_of_the_conversation(sdk, log, api, calls, pay):
    @agents.input_guardrail
    async def screen(context, agent, input):
        calls.append((await agents.Runner.run(agent.clone(input_guardrails=[]), script())).final_output)
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=False)

    graph = chat(log, sdk, lambda: sdk.agent(approved=[pay], input_guardrails=[screen]))
    graph.invoke(script(PAY), CONFIG)
    assert (graph.invoke(YES, CONFIG), calls) == ("Done: paid A", ["Done: ", "Done: ", "A"])


def test_mcp_tools_are_recorded_and_key_leaves_out_what_is_incidental(sdk, log, calls, pay):
    class Server(MCPServer):
        name = "stock"
        connect = cleanup = list_prompts = get_prompt = None

        async def list_tools(self, run_context=None, agent=None):
            return [McpTool(name="count", inputSchema={"type": "object"})]

        async def call_tool(self, tool_name, arguments, meta=None):
            calls.append("counted")
            return CallToolResult(content=[TextContent(type="text", text="7")])

    async def talk(prompt):
        agent = sdk.agent(approved=[pay], mcp_servers=[Server()])
        return await sdk.run(agent, prompt, {"token": uuid.uuid4().hex}, key=lambda context: None)

    graph = workflow(log, talk)
    graph.invoke(script([("count", {})], PAY), CONFIG)
    assert (graph.invoke(YES, CONFIG), calls) == ("Done: 7 | paid A", ["counted", "A"])


def test_an_agent_still_runs_as_before_outside_a_durable_run(sdk, log, api):
    def greet() -> str:
        return "hello"

    async def talk(prompt):
        agent = sdk.agent(greet)
        return [await sdk.run(agent, prompt), (await agents.Runner.run(agent, prompt)).final_output]

    assert workflow(log, talk).invoke(script([("greet", {})]), CONFIG) == ["Done: hello"] * 2
    assert sum(event.type == "CallCompleted" for event in log.events("t", everything=True)) == 4


def test_what_cannot_be_recorded_is_refused_before_any_call(sdk, log, api):
    async def talk(what):
        if what == "session":
            return await sdk.run(sdk.agent(), script(), session=agents.SQLiteSession("chat"))
        shell = agents.LocalShellTool(executor=pytest.fail)
        return await sdk.run(agents.Agent("clerk", model=sdk.model(), tools=[shell]), script())

    for what in ("session", "LocalShellTool"):
        with pytest.raises(InvalidArgument, match=what):
            workflow(log, talk).invoke(what, CONFIG)
    assert api.turns == []
