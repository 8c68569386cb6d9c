"""What holds for Pydantic AI and the OpenAI Agents SDK alike."""

import asyncio
import itertools
import time
from dataclasses import dataclass, field

import httpx
import pytest

from foldline import (
    Abort,
    Command,
    EffectConflict,
    EffectInDoubt,
    InvalidAnswer,
    InvalidArgument,
    NodeTimeoutError,
    OutsideRun,
    RetryPolicy,
    effect,
    interrupt,
)
from sdks.libraries import CONFIG, YES, AgentsSdk, PydanticAi, answers, chat, questions, workflow
from sdks.model_api import script


@pytest.fixture(params=[PydanticAi, AgentsSdk])
def library(request, api):
    return request.param(api)


@pytest.fixture(params=["whole", "streamed"])
def sdk(request, library):
    library.streams = request.param == "streamed"
    return library


@pytest.mark.parametrize("chat_api", [False, True], ids=["responses", "completions"])
def test_an_approval_repeats_nothing_though_the_instructions_change(sdk, log, api, calls, pay, chat_api):
    def look_up(order: str) -> str:
        calls.append("looked")
        return f"found {len(calls)}"

    sdk.chat = chat_api
    graph = chat(log, sdk, lambda: sdk.agent(look_up, approved=[pay], instructions=f"It is {time.time()}"))
    graph.invoke(script([("look_up", {"order": "A"})], [("pay", {"order": "A"})]), CONFIG)
    assert questions(log) == [{"tool": "pay", "args": {"order": "A"}}]
    with pytest.raises(InvalidAnswer):
        graph.invoke(Command(resume="no"), CONFIG)
    assert graph.invoke(YES, CONFIG) == "Done: found 1 | paid A"
    assert (calls, api.turns) == (["looked", "A"], [0, 1, 2])


def test_parallel_approvals_are_asked_together_and_each_answer_reaches_its_call(sdk, log, api, calls, pay):
    graph = chat(log, sdk, lambda: sdk.agent(approved=[pay]))
    graph.invoke(script([("pay", {"order": order}) for order in "ABB"]), CONFIG)
    assert sorted(question["args"]["order"] for question in questions(log)) == ["A", "B", "B"]
    reply = graph.invoke(answers(log, lambda question: question["args"]["order"] == "B"), CONFIG)
    assert (reply.count("paid B"), calls, api.turns) == (2, ["B", "B"], [0, 1])


def test_a_tool_that_pauses_lets_the_effect_beside_it_finish(sdk, log, api, calls):
    @effect
    async def ship() -> str:
        await asyncio.sleep(0.05)
        calls.append("shipped")
        return "shipped"

    def ask(what: str) -> str:
        return interrupt(what)

    graph = chat(log, sdk, lambda: sdk.agent(ask, ship))
    graph.invoke(script([("ask", {"what": "size"}), ("ship", {}), ("ask", {"what": "colour"})]), CONFIG)
    assert (sorted(questions(log)), calls) == (["colour", "size"], ["shipped"])
    assert graph.invoke(answers(log, str.upper), CONFIG) == "Done: SIZE | shipped | COLOUR"
    assert (calls, api.turns) == (["shipped"], [0, 1])


def test_the_model_is_not_told_of_a_doubt(sdk, log, api, calls):
    @effect
    def charge() -> str:
        calls.append("charged")
        raise ConnectionResetError

    graph = chat(log, sdk, lambda: sdk.agent(charge))
    with pytest.raises(EffectInDoubt) as doubt:
        graph.invoke(script([("charge", {})]), CONFIG)
    assert api.turns == [0]
    log.resolve(doubt.value.key, "receipt", actor="li")
    assert (graph.invoke(None, CONFIG), calls) == ("Done: receipt", ["charged"])


def test_an_abort_in_a_tool_compensates(sdk, log, api, calls):
    @effect(compensate=lambda result: calls.append("refunded"))
    def charge() -> str:
        return "receipt"

    def reserve() -> str:
        raise Abort("out of stock")

    graph = chat(log, sdk, lambda: sdk.agent(charge, reserve))
    with pytest.raises(Abort, match="out of stock"):
        graph.invoke(script([("charge", {})], [("reserve", {})]), CONFIG)
    assert (log.thread("t").status, calls, api.turns) == ("cancelled", ["refunded"], [0, 1])


def test_a_retried_node_asks_the_model_only_for_what_failed(sdk, log, api, calls, pay):
    api.statuses += [200, 503]
    retry = RetryPolicy(initial_interval=0.001, jitter=False, retry_on=Exception)
    graph = chat(log, sdk, lambda: sdk.agent(approved=[pay]), retry_policy=retry)
    graph.invoke(script([("pay", {"order": "A"})], [("pay", {"order": "B"})]), CONFIG)
    graph.invoke(YES, CONFIG)
    assert graph.invoke(YES, CONFIG) == "Done: paid A | paid B"
    assert (api.statuses, calls, api.turns) == ([], ["A", "B"], [0, 1, 2])


def test_text_arrives_while_the_model_writes_and_whole_on_replay(library, log, api):
    library.streams = True

    async def talk(prompt):
        return [await library.run(library.agent(), prompt), interrupt("more?")]

    async def read(input):
        texts = []
        async for text in graph.astream(input, CONFIG, stream_mode="custom"):
            texts.append((text, api.may_finish.is_set()))
            api.may_finish.set()
        return texts

    graph = workflow(log, talk)
    api.may_finish.clear()
    assert asyncio.run(read(script()))[0] == ("Done: ", False)
    assert asyncio.run(read(YES)) == [("Done: ", True)]
    assert api.turns == [0]


@dataclass
class Basket:
    customer: str
    items: list[str] = field(default_factory=list)
    total: int = 0


def test_what_tools_changed_in_the_shared_object_is_restored(library, log, calls, pay):
    async def add(context: library.Context, item: str, delay: float) -> str:
        await asyncio.sleep(delay)
        calls.append(item)
        library.shared(context).items.append(item)
        library.shared(context).total += 1
        return "added"

    async def talk(prompt):
        basket = Basket("li", items := [])
        await library.run(library.agent(add, approved=[pay]), prompt, basket)
        return items, basket.total

    graph = workflow(log, talk)
    adding = [("add", {"item": "slow", "delay": 0.05}), ("add", {"item": "quick", "delay": 0})]
    graph.invoke(script(adding, [("pay", {"order": "A"})], [("add", {"item": "last", "delay": 0})]), CONFIG)
    assert graph.invoke(YES, CONFIG) == (["quick", "slow", "last"], 3)
    assert calls == ["quick", "slow", "A", "last"]


def test_runs_with_one_prompt_keep_their_own_records_in_any_order(library, log, api):
    orders = iter(["AB", "BA"])

    def name(context: library.Context) -> str:
        return library.shared(context).customer

    async def talk(prompt):
        agent, customers = library.agent(name), next(orders)
        replies = await asyncio.gather(*(library.run(agent, prompt, Basket(who)) for who in customers))
        interrupt("send?")
        return dict(zip(customers, replies, strict=True))

    graph = workflow(log, talk)
    graph.invoke(script([("name", {})]), CONFIG)
    assert graph.invoke(YES, CONFIG) == {"A": "Done: A", "B": "Done: B"}
    assert sorted(api.turns) == [0, 0, 1, 1]


def test_another_prompt_on_replay_is_a_conflict_before_any_call(library, log, api, calls, pay):
    orders = itertools.count()

    async def talk(_):
        prompt = script([("pay", {"order": str(next(orders))})])
        return await library.run(library.agent(approved=[pay]), prompt)

    graph = workflow(log, talk)
    graph.invoke("", CONFIG)
    with pytest.raises(EffectConflict, match="agent clerk"):
        graph.invoke(YES, CONFIG)
    assert (calls, api.turns) == ([], [0])


def test_runs_that_differ_only_in_instructions_must_be_named_apart(library, log, api):
    async def talk(names):
        for name, customer in zip(names, "AB", strict=True):
            await library.run(library.agent(name=name, instructions=f"Write to {customer}"), script())

    graph = workflow(log, talk)
    graph.invoke(["to A", "to B"], CONFIG)
    with pytest.raises(InvalidArgument, match="two agents named 'clerk'"):
        graph.invoke(["clerk", "clerk"], CONFIG)
    assert len(api.turns) == 3


def test_a_sync_node_runs_an_agent(library, log, api, calls, pay):
    def ask() -> str:
        return interrupt("size?")

    def talk(prompt):
        return library.run_sync(library.agent(ask, approved=[pay]), prompt)

    graph = workflow(log, talk)
    graph.invoke(script([("pay", {"order": "A"})], [("ask", {})]), CONFIG)
    graph.invoke(YES, CONFIG)
    assert graph.invoke(Command(resume="L"), CONFIG) == "Done: paid A | L"
    assert (calls, api.turns) == (["A"], [0, 1, 2])


def test_a_durable_run_outside_a_node_is_refused(library, api):
    with pytest.raises(OutsideRun, match="agent clerk"):
        asyncio.run(library.run(library.agent(), script()))
    assert api.turns == []


def test_a_node_timeout_cuts_a_stream_and_the_retry_asks_again(library, log, api):
    library.streams = True
    graph = chat(log, library, library.agent, timeout=0.5)
    api.may_finish.clear()
    with pytest.raises(NodeTimeoutError):
        graph.invoke(script(), CONFIG)
    api.may_finish.set()
    assert (graph.invoke(None, CONFIG), api.turns) == ("Done: ", [0, 0])


def test_one_task_at_a_time_is_enough(sdk, log, api, calls, pay):
    graph = chat(log, sdk, lambda: sdk.agent(pay))
    prompt = script([("pay", {"order": order}) for order in "AB"])
    assert graph.invoke(prompt, CONFIG | {"max_concurrency": 1}) == "Done: paid A | paid B"


def test_a_node_may_leave_a_stream_early(library, log, api):
    async def talk(prompt):
        return [await library.first_text(library.agent(), prompt), interrupt("more?")]

    graph = workflow(log, talk)
    graph.invoke(script(), CONFIG)
    assert graph.invoke(YES, CONFIG) == ["Done: ", True]
    assert log.thread("t").status == "done"


def test_equal_calls_in_two_turns_are_two_effects_and_two_questions(sdk, log, api, calls, pay):
    graph = chat(log, sdk, lambda: sdk.agent(approved=[pay]))
    graph.invoke(script([("pay", {"order": "A"})], [("pay", {"order": "A"})]), CONFIG)
    graph.invoke(YES, CONFIG)
    assert (calls, len(questions(log))) == (["A"], 1)
    assert (graph.invoke(YES, CONFIG), calls) == ("Done: paid A | paid A", ["A", "A"])


def test_parallel_approvals_may_be_answered_one_at_a_time(sdk, log, api, calls, pay):
    graph = chat(log, sdk, lambda: sdk.agent(approved=[pay]))
    graph.invoke(script([("pay", {"order": order}) for order in "AB"]), CONFIG)
    ids = {question.value["args"]["order"]: question.id for question in log.thread("t").interrupts}
    graph.invoke(Command(resume={ids["B"]: True}), CONFIG)
    assert [question.id for question in log.thread("t").interrupts] == [ids["A"]]
    assert graph.invoke(Command(resume=False), CONFIG).endswith("| paid B")
    assert (calls, api.turns) == (["B"], [0, 1])


def test_a_client_in_the_shared_object_is_no_conflict_once_it_has_been_used(library, log, api, pay):
    @dataclass
    class Services:
        customer: str
        http: httpx.Client

    def look_up(context: library.Context) -> str:
        return str(library.shared(context).http.post("/shop", json="look").status_code)

    async def talk(prompt):
        return await library.run(library.agent(look_up, approved=[pay]), prompt, Services("li", http))

    with httpx.Client(base_url=api.url, trust_env=False) as http:
        graph = workflow(log, talk)
        graph.invoke(script([("look_up", {})], [("pay", {"order": "A"})]), CONFIG)
        assert (graph.invoke(YES, CONFIG), api.calls) == ("Done: 200 | paid A", ["look"])
