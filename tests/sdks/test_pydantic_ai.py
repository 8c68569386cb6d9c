"""Pydantic AI's own features, across a pause."""

import itertools
import json
import uuid

import pytest
from pydantic import BaseModel
from pydantic_ai import ApprovalRequired, ModelRetry, RunContext, ToolReturn
from pydantic_ai.capabilities import ModelFallback

from foldline import interrupt
from foldline.agents.pydantic_ai import Durable
from sdks.libraries import CONFIG, YES, PydanticAi, chat, workflow
from sdks.model_api import script


@pytest.fixture
def sdk(api):
    return PydanticAi(api)


def twice(log, run, prompt):
    """What `run` gives before a pause, and on the replay after it."""
    results = []

    async def talk(prompt):
        results.append(await run(prompt))
        interrupt("again?")

    graph = workflow(log, talk)
    graph.invoke(prompt, CONFIG)
    graph.invoke(YES, CONFIG)
    return results


def said(result):
    return [
        (part.part_kind, getattr(part, "content", None)) for m in result.all_messages() for part in m.parts
    ]


class Quote(BaseModel):
    price: int


@pytest.mark.parametrize("streams", [False, True])
def test_replay_gives_the_same_messages_output_and_usage(sdk, log, api, calls, streams):
    def flaky() -> ToolReturn:
        calls.append("flaky")
        if len(calls) == 1:
            raise ModelRetry("once more")
        return ToolReturn(Quote(price=3), metadata={"source": "list"})

    async def read(ctx, events):
        async for _ in events:
            pass

    def run(prompt):
        return sdk.agent(flaky, output_type=Quote).run(prompt, event_stream_handler=read if streams else None)

    first, replay = twice(
        log, run, script([("flaky", {})], [("flaky", {})], [("final_result", {"price": 3})])
    )
    assert (replay.output, said(replay), replay.usage) == (Quote(price=3), said(first), first.usage)
    assert (first.usage.requests, api.turns, len(calls)) == (3, [0, 1, 2], 2)


def test_a_run_may_take_the_history_of_one_before_it(sdk, log, api):
    async def run(prompt):
        agent = sdk.agent()
        async with agent.iter(prompt, message_history=(await agent.run(prompt)).all_messages()) as steps:
            async for _ in steps:
                pass
        return said(steps.result)

    first, replay = twice(log, run, script())
    assert (replay, len(first), api.turns) == (first, 4, [0, 0])


def test_a_message_that_a_tool_enqueued_is_there_on_replay(sdk, log, api):
    def remind(ctx: RunContext) -> str:
        ctx.enqueue(script())
        return "noted"

    first, replay = twice(log, lambda prompt: sdk.agent(remind).run(prompt), script([("remind", {})]))
    assert ("user-prompt", script()) in said(first)
    assert (said(replay), len(api.turns)) == (said(first), 2)


def test_the_response_of_a_fallback_model_is_the_one_replayed(sdk, log, api):
    api.statuses.append(503)

    def run(prompt):
        return sdk.agent(capabilities=[ModelFallback(sdk.model()), Durable()]).run(prompt)

    first, replay = twice(log, run, script())
    assert (replay.response.provider_response_id, api.turns) == (first.response.provider_response_id, [0])


def test_key_leaves_out_what_is_incidental_in_deps(sdk, log, api):
    def run(prompt):
        agent = sdk.agent(capabilities=[Durable(key=lambda deps: deps["customer"])])
        return sdk.run(agent, prompt, {"customer": "li", "token": uuid.uuid4().hex})

    assert (twice(log, run, script()), api.turns) == (["Done: "] * 2, [0])


def test_a_tool_decides_that_it_needs_approval(sdk, log, calls, pay):
    def refund(ctx: RunContext) -> str:
        calls.append("checked")
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return pay("A")

    graph = chat(log, sdk, lambda: sdk.agent(refund))
    graph.invoke(script([("refund", {})]), CONFIG)
    assert (graph.invoke(YES, CONFIG), calls) == ("Done: paid A", ["checked", "checked", "A"])


def test_an_agent_that_a_tool_calls_asks_for_its_own_approval(sdk, log, api, calls, pay):
    async def delegate(work: str) -> str:
        return await sdk.run(sdk.agent(approved=[pay], name="cashier"), work)

    graph = chat(log, sdk, lambda: sdk.agent(delegate))
    graph.invoke(script([("delegate", {"work": json.dumps([[["pay", {"order": "A"}]]])})]), CONFIG)
    assert (graph.invoke(YES, CONFIG), calls, api.turns) == ("Done: Done: paid A", ["A"], [0, 0, 1, 1])


def test_a_tool_that_opts_out_runs_again(sdk, log, api):
    counter = itertools.count()

    def count() -> str:
        return str(next(counter))

    def run(prompt):
        agent = sdk.agent()
        agent.tool_plain(count, durable=False)
        return sdk.run(agent, prompt)

    assert (twice(log, run, script([("count", {})])), next(counter)) == (["Done: 0"] * 2, 2)
