"""Agents that libraries build. Each program gives a graph and the inputs of its calls, in order.

An input may be a function of the open interrupts. `langgraph` is whichever package the process chose.
"""

from dataclasses import dataclass
from typing import Annotated

from deepagents import create_deep_agent
from deepagents.backends import CompositeBackend, StateBackend, StoreBackend
from langchain.agents import AgentState, create_agent
from langchain.agents import middleware as mw
from langchain.agents.middleware.model_router import ModelChoice
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import InjectedState, ToolRuntime, tool
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import create_react_agent
from langgraph.types import Command, interrupt
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm
from langmem import (
    ReflectionExecutor,
    create_manage_memory_tool,
    create_memory_store_manager,
    create_search_memory_tool,
)
from langmem.short_term import SummarizationNode
from pydantic import BaseModel
from world import Classifier, call

PROGRAMS = {}
USED_MIDDLEWARE = set()
PAY, LOOK = call("pay", amount=5), call("weather", city="Oslo")
SUNK = call("weather", city="Atlantis")
APPROVE = Command(resume={"decisions": [{"type": "approve"}]})


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def says(text):
    return {"messages": [{"role": "user", "content": text}]}


HELLO = says("hello")


def agent(world, script, *middleware, tools=(), **options):
    USED_MIDDLEWARE.update(type(one).__name__ for one in middleware)
    model = world.model(*script) if isinstance(script, list) else script
    options = {"checkpointer": world.saver, "store": world.store, "name": "agent"} | options
    return create_agent(model, [world.pay, world.weather, *tools], middleware=middleware, **options)


def each_answered(answer):
    return lambda interrupts: Command(resume={asked.id: answer(asked.value) for asked in interrupts})


class Receipt(BaseModel):
    """What was paid."""

    amount: int


# create_agent


@program
def two_turns_with_parallel_tools(world):
    return agent(world, [[PAY, LOOK], "done"], system_prompt="Be brief."), [HELLO, says("again")]


@program
def structured_output_after_a_bad_try(world):
    script = [PAY, call("Receipt", "bad", amount="five"), call("Receipt", amount=5)]
    return agent(world, script, response_format=ToolStrategy(Receipt)), [HELLO]


@dataclass
class Caller:
    user: str = "li"


class Counted(AgentState):
    visits: int


@program
def tools_that_use_the_state_the_store_and_an_interrupt(world):
    @tool
    def visit(runtime: ToolRuntime, chat: Annotated[list, InjectedState("messages")]) -> Command:
        """Counts a visit."""
        runtime.stream_writer({"asking": len(chat)})
        runtime.store.put(("visits",), "last", {"note": interrupt("Any note?")})
        reply = ToolMessage(
            str(runtime.store.get(("visits",), "last").value), tool_call_id=runtime.tool_call_id
        )
        return Command(update={"visits": runtime.state["visits"] + 1, "messages": [reply]})

    graph = agent(world, [call("visit"), "done"], tools=[visit], state_schema=Counted)
    return graph, [HELLO | {"visits": 1}, Command(resume="wet paint")]


@program
def a_tool_that_returns_directly(world):
    direct = tool("finish", return_direct=True, description="Ends the run.")(lambda: "bye")
    return agent(world, [PAY, call("finish"), "never"], tools=[direct]), [HELLO]


@program
def middleware_that_jumps(world):
    @mw.before_model(can_jump_to=["end"])
    def guard(state, runtime):
        if state["messages"][-1].text == "stop":
            return {"messages": [AIMessage("stopped")], "jump_to": "end"}
        return None

    @mw.dynamic_prompt
    def prompt(request):
        return f"{len(request.messages)} messages so far"

    return agent(world, [PAY, "done"], guard, prompt), [says("stop"), HELLO]


@program
def an_agent_as_a_node(world):
    inner = agent(world, [PAY, "done"], mw.HumanInTheLoopMiddleware({"pay": True}), checkpointer=None)
    builder = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner")
    return builder.compile(world.saver, name="outer"), [HELLO, APPROVE]


# Its middleware


@program
def approval_with_an_edit_and_a_rejection(world):
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"amount": 3}}}
    decisions = {"decisions": [edit, {"type": "reject", "message": "no"}]}
    script = [[PAY, call("pay", "more", amount=900), LOOK], "done"]
    return agent(world, script, mw.HumanInTheLoopMiddleware({"pay": True})), [
        HELLO,
        Command(resume=decisions),
    ]


@program
def approval_of_each_call(world):
    approval = mw.HumanInTheLoopMiddleware({"pay": True}, interrupt_mode="per_call")
    answer = each_answered(lambda value: {"type": "reject" if "900" in str(value) else "approve"})
    return agent(world, [[PAY, call("pay", "more", amount=900)], "done"], approval), [HELLO, answer]


@program
def model_call_limit(world):
    limit = mw.ModelCallLimitMiddleware(run_limit=2, thread_limit=3)
    return agent(world, [LOOK, PAY, "done"], limit), [HELLO, says("again")]


@program
def tool_call_limit(world):
    limit = mw.ToolCallLimitMiddleware(tool_name="pay", run_limit=1)
    return agent(world, [PAY, call("pay", "more", amount=6), "done"], limit), [HELLO, says("again")]


@program
def model_retry_and_fallback(world):
    fallback = mw.ModelFallbackMiddleware(world.model(PAY, "from the fallback"))
    retry = mw.ModelRetryMiddleware(max_retries=1, initial_delay=0, jitter=False, on_failure="error")
    return agent(world, [ConnectionError("down")], fallback, retry), [HELLO]


@program
def model_refusal(world):
    refusal = AIMessage([{"type": "refusal", "text": "no"}])
    return agent(world, [LOOK, refusal], mw.ModelRefusalMiddleware()), [HELLO]


@program
def model_router(world):
    choices = {name: ModelChoice(world.model(PAY, f"{name} model"), name) for name in ("big", "small")}
    answer = {"type": "choice", "choice": "small", "probabilities": {"small": 1}, "confidence": 1}
    router = mw.ModelRouterMiddleware(choices=choices, instructions="?", classifier=Classifier(answer=answer))
    return agent(world, ["never"], router), [HELLO]


@program
def auto_mode(world):
    guard = mw.AutoModeMiddleware(tools=["pay"], classifier=Classifier(answer={"type": "noul", "noul": 0.99}))
    return agent(world, [[PAY, LOOK], "done"], guard), [HELLO]


@program
def tool_retry(world):
    retry = mw.ToolRetryMiddleware(max_retries=1, initial_delay=0, jitter=False)
    return agent(world, [SUNK, PAY, "done"], retry), [HELLO]


@program
def tool_error(world):
    return agent(world, [SUNK, "done"], mw.ToolErrorMiddleware(lambda error, request: f"{error}!")), [HELLO]


@program
def a_tool_error_that_nothing_handles(world):
    return agent(world, [SUNK, "never"]), [HELLO]


@program
def summarization(world):
    short = mw.SummarizationMiddleware(
        world.model("a summary"), trigger=("messages", 5), keep=("messages", 2)
    )
    return agent(world, [PAY, "done"], short), [HELLO, says("again")]


@program
def context_editing(world):
    editing = mw.ContextEditingMiddleware(edits=[mw.ClearToolUsesEdit(trigger=1, keep=1)])
    return agent(world, [LOOK, PAY, "done"], editing), [HELLO]


@program
def personal_data(world):
    redaction = mw.PIIMiddleware("email", apply_to_output=True)
    return agent(world, ["write to bo@example.com"], redaction), [says("I am li@example.com")]


@program
def todo_list(world):
    plan = call("write_todos", todos=[{"content": "pay", "status": "in_progress"}])
    return agent(world, [plan, PAY, "done"], mw.TodoListMiddleware()), [HELLO]


@program
def tool_selector_and_emulator(world):
    selector = mw.LLMToolSelectorMiddleware(
        model=world.model(call("ToolSelectionResponse", tools=["weather"]))
    )
    emulator = mw.LLMToolEmulator(tools=["weather"], model=world.model("made-up rain"))
    return agent(world, [LOOK, "done"], selector, emulator), [HELLO]


@program
def tool_search(world):
    search = mw.ToolSearchMiddleware(searchable_tools=["weather"])
    return agent(world, [call("tool_search", query="weather"), LOOK, "done"], search), [HELLO]


@program
def provider_tool_search(world):
    model = world.model(LOOK, "done", provider="anthropic")
    return agent(world, model, mw.ProviderToolSearchMiddleware(searchable_tools=["weather"])), [HELLO]


@program
def file_search(world):
    (world.folder / "notes.txt").write_text("buy tea")
    search = mw.FilesystemFileSearchMiddleware(root_path=str(world.folder), use_ripgrep=False)
    return agent(world, [call("grep_search", pattern="tea"), "done"], search), [HELLO]


@program
def one_shell_for_the_run(world):
    script = [call("shell", "set", command="DRINK=tea"), call("shell", "get", command="echo $DRINK"), "done"]
    return agent(world, script, mw.ShellToolMiddleware(world.folder)), [HELLO]


# deepagents


@program
def deep_agent_with_files(world):
    script = [
        [call("write_file", name, file_path=f"/{name}.txt", content="tea") for name in "ab"],
        call("edit_file", file_path="/a.txt", old_string="tea", new_string="milk"),
        call("write_file", "kept", file_path="/memories/c.txt", content="rain"),
        [call("read_file", file_path="/a.txt"), call("ls", path="/memories/")],
        "done",
    ]
    backend = CompositeBackend(
        StateBackend(), {"/memories/": StoreBackend(namespace=lambda runtime: ("li",))}
    )
    options = {"checkpointer": world.saver, "store": world.store, "backend": backend}
    return create_deep_agent(world.model(*script), name="deep", **options), [HELLO]


@program
def deep_agent_with_subagents_that_pause(world):
    def payer(name, amount):
        note = call("write_file", file_path=f"/{name}.txt", content="paying")
        model = world.model(note, call("pay", amount=amount), f"{name} has paid")
        described = {"name": name, "description": "Pays.", "system_prompt": "Pay."}
        return described | {"model": model, "tools": [world.pay], "interrupt_on": {"pay": True}}

    tasks = [call("task", name, description="Pay up.", subagent_type=name) for name in ("ann", "bo")]
    model = world.model(tasks, call("ls", path="/"), "done")
    subagents = [payer("ann", 5), payer("bo", 7)]
    graph = create_deep_agent(model, subagents=subagents, checkpointer=world.saver, name="deep")
    return graph, [HELLO, each_answered(lambda value: APPROVE.resume)]


# create_react_agent, supervisor and swarm


@program
def react_agent(world):
    model, tools = world.model([PAY, LOOK], "done"), [world.pay, world.weather]
    options = {"checkpointer": world.saver, "interrupt_before": ["tools"], "name": "react"}
    return create_react_agent(model, tools, prompt="Be brief.", **options), [HELLO, None]


@program
def react_agent_with_hooks_and_a_response_format(world):
    def review(state):
        if state["messages"][-1].tool_calls and interrupt("Go on?") != "yes":
            return {
                "messages": [ToolMessage("refused", tool_call_id=state["messages"][-1].tool_calls[0]["id"])]
            }
        return None

    model = world.model(LOOK, PAY, "done")

    def choose(state, runtime):
        return world.model(call("Receipt", amount=5)) if state["messages"][-1].text == "done" else model

    graph = create_react_agent(
        choose,
        [world.pay, world.weather],
        prompt=lambda state: [("system", "Hi."), *state["messages"]],
        pre_model_hook=lambda state: {"llm_input_messages": state["messages"][-2:]},
        post_model_hook=review,
        response_format=("Sum up.", Receipt),
        checkpointer=world.saver,
        name="react",
    )
    return graph, [HELLO, Command(resume="no"), Command(resume="yes")]


@program
def react_agent_out_of_steps(world):
    model = world.model(*(call("weather", str(n), city="Oslo") for n in range(9)))
    graph = create_react_agent(model, [world.weather], version="v1", checkpointer=world.saver, name="react")
    return graph.with_config(recursion_limit=6), [HELLO]


def cashier(world, *tools):
    approval = mw.HumanInTheLoopMiddleware({"pay": True})
    return agent(world, [PAY, "paid"], approval, tools=tools, name="cashier", checkpointer=None)


@program
def supervisor(world):
    scout = create_react_agent(world.model(LOOK, "sunny"), [world.weather], name="scout")
    boss = world.model(call("transfer_to_scout"), call("transfer_to_cashier"), "done")
    team = create_supervisor([scout, cashier(world)], model=boss, output_mode="full_history")
    return team.compile(world.saver, name="team"), [HELLO, APPROVE]


@program
def swarm(world):
    model = world.model(call("transfer_to_cashier"))
    greeter = create_agent(model, [create_handoff_tool(agent_name="cashier")], name="greeter")
    team = create_swarm([greeter, cashier(world)], default_active_agent="greeter")
    return team.compile(world.saver, name="team"), [HELLO, APPROVE, says("again"), APPROVE]


# langmem


@program
def memory_tools(world):
    space = ("memories", "{thread_id}")
    tools = [create_manage_memory_tool(space), create_search_memory_tool(space)]
    script = [call("manage_memory", content="likes tea"), call("search_memory", query="tea"), "done"]
    return agent(world, script, tools=tools), [HELLO]


class Summarized(MessagesState):
    context: dict


@program
def memory_manager_and_summary(world):
    extractor = world.model(call("Receipt", amount=5))
    manager = create_memory_store_manager(extractor, schemas=[Receipt], namespace=("paid", "{thread_id}"))

    def remember(state, store):
        manager.invoke({"messages": state["messages"]})
        with ReflectionExecutor(manager, store=store) as background:
            background.submit({"messages": state["messages"]}, {"configurable": {"thread_id": "1"}}).result()
        return {"messages": [AIMessage(str([item.value for item in store.search(("paid", "1"))]))]}

    limits = {"max_tokens": 30, "max_tokens_before_summary": 10, "max_summary_tokens": 5}
    summary = SummarizationNode(model=world.model("a summary"), output_messages_key="messages", **limits)
    builder = StateGraph(Summarized).add_sequence([("remember", remember), ("summary", summary)])
    return builder.add_edge(START, "remember").compile(world.saver, store=world.store, name="memo"), [HELLO]
