"""Whatever makes a node run again, its calls are not made again; and each new visit makes its own."""

import asyncio
import contextlib
import gc
import threading

import pytest
from faults.marks import in_memory
from flows import Crash, Declined, State, chain, side_by_side, thread, types_of

import foldline
from foldline import (
    END,
    NOT_DONE,
    START,
    Command,
    EffectInDoubt,
    RetryPolicy,
    Send,
    StateGraph,
    effect,
    effect_key,
    interrupt,
)

THRICE = RetryPolicy(max_attempts=3, initial_interval=0, jitter=False, retry_on=Exception)


@pytest.fixture
def charge():
    @effect
    def charge(*args):
        charge.keys.append(effect_key())
        return len(charge.keys)

    charge.keys = []
    return charge


def test_a_node_that_charges_and_raises_three_times_charges_once(log, charge):
    receipts = []

    def pay(state):
        receipts.append(charge())
        raise ConnectionError("the mail server is down")

    with pytest.raises(ConnectionError):
        chain(log, pay, retry_policy=THRICE).invoke({}, thread())
    assert receipts == [1, 1, 1]
    assert log.thread("t").status == "failed"


def test_a_decline_that_a_retried_node_caught_is_not_tried_again(log):
    calls = []

    @effect(fails_on=Declined)
    def charge(provider):
        calls.append(provider)
        if provider == "a":
            raise Declined("no funds")

    def pay(state):
        try:
            charge("a")
        except Declined:
            charge("b")
            raise ConnectionError("the mail server is down") from None

    graph = chain(log, pay, retry_policy=THRICE)
    for input in ({}, None):
        with pytest.raises(ConnectionError):
            graph.invoke(input, thread())
    assert calls == ["a", "b"]


@in_memory
def test_a_decline_that_is_raised_again_after_another_charge_is_not_tried_again(log):
    calls = []

    @effect(fails_on=Declined)
    def charge(provider):
        calls.append(provider)
        if provider == "a":
            raise Declined("no funds")

    def pay(state):
        try:
            charge("a")
        except Declined:
            charge("b")
            raise

    with pytest.raises(Declined, match="no funds"):
        chain(log, pay, retry_policy=THRICE).invoke({}, thread())
    assert calls == ["a", "b"]


def test_each_visit_of_a_loop_makes_its_own_call(log, charge):
    def pay(state):
        return {"seen": [charge()]}

    builder = StateGraph(State).add_node(pay).add_edge(START, "pay")
    builder.add_conditional_edges("pay", lambda state: END if len(state["seen"]) == 2 else "pay")
    assert builder.compile(checkpointer=log).invoke({}, thread())["seen"] == [1, 2]
    assert len(set(charge.keys)) == 2


def test_a_fan_out_that_runs_twice_in_a_run_and_again_in_the_next_makes_its_own_calls(log, charge):
    def pay(item):
        return {"seen": [charge(item)]}

    def plan(state):
        return {"n": state["n"] + 1}

    builder = StateGraph(State).add_node(pay).add_node(plan).add_edge(START, "plan").add_edge("pay", "plan")
    builder.add_conditional_edges("plan", lambda state: [Send("pay", "x")] * 2 if state["n"] < 3 else END)
    graph = builder.compile(checkpointer=log)
    graph.invoke({"n": 0}, thread())
    assert len(graph.invoke({"n": 0}, thread())["seen"]) == len(set(charge.keys)) == len(charge.keys) == 8


def test_an_effect_in_a_subgraph_is_not_repeated_on_resume(log, charge):
    def inner(state):
        return {"value": [charge("inner"), interrupt("ok?")]}

    subgraph = chain(None, inner)

    def outer(state):
        return {"n": charge("outer"), "value": subgraph.invoke({})["value"]}

    graph = chain(log, outer)
    graph.invoke({}, thread())
    result = graph.invoke(Command(resume="yes"), thread())
    assert (result["n"], result["value"], len(charge.keys)) == (1, [2, "yes"], 2)


def test_an_effect_beside_a_task_that_interrupts_is_not_repeated_on_resume(log, charge):
    def pay(state):
        return {"n": charge()}

    def ask(state):
        return {"value": interrupt("ok?")}

    graph = side_by_side(log, pay, ask)
    graph.invoke({}, thread())
    assert graph.invoke(Command(resume="yes"), thread())["n"] == len(charge.keys) == 1


def test_an_effect_beside_a_tool_call_that_interrupts_is_not_repeated_on_resume(log, charge):
    messages = pytest.importorskip("langchain_core.messages")
    from foldline.prebuilt import ToolNode

    def pay() -> int:
        """Charges the card."""
        return charge()

    def ask() -> str:
        """Asks a person."""
        return interrupt("ok?")

    builder = StateGraph(foldline.MessagesState).add_node("tools", ToolNode([pay, ask]))
    graph = builder.add_edge(START, "tools").compile(checkpointer=log)
    calls = [{"name": name, "args": {}, "id": name} for name in ("pay", "ask")]
    graph.invoke({"messages": [messages.AIMessage("", tool_calls=calls)]}, thread())
    replies = graph.invoke(Command(resume="yes"), thread())["messages"][1:]
    assert [reply.content for reply in replies] == ["1", "yes"]
    assert len(charge.keys) == 1


def test_a_fork_reuses_the_effects_of_its_run(log, charge):
    def pay(state):
        return {"value": charge()}

    graph = chain(log, pay)
    graph.invoke({}, thread())
    before = next(each for each in graph.get_state_history(thread()) if each.next == ("pay",))
    assert graph.invoke(None, before.config)["value"] == len(charge.keys) == 1


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_a_node_that_catches_a_doubt_makes_no_further_call(log, charge, caught):
    @effect
    def first():
        raise TimeoutError

    def pay(state):
        for call in (first, charge):
            with contextlib.suppress(caught):
                call()
        return {"value": "swallowed"}

    with pytest.raises(EffectInDoubt):
        chain(log, pay).invoke({}, thread())
    assert (log.thread("t").status, charge.keys) == ("in_doubt", [])
    assert "value" not in log.thread("t").values


def test_a_cancelled_task_propagates_leaves_a_doubt_and_gives_up_the_thread(log):
    calls = []

    @effect(key=lambda: "o1")
    async def charge():
        calls.append(1)
        await asyncio.Event().wait()

    async def pay(state):
        return {"value": await charge()}

    async def cancel_in_the_call():
        running = asyncio.create_task(graph.ainvoke({}, thread()))
        while not calls:
            await asyncio.sleep(0.001)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running

    graph = chain(log, pay)
    asyncio.run(cancel_in_the_call())
    assert log.thread("t").status == "in_doubt"
    log.resolve("o1", "found")
    assert (graph.invoke(None, thread())["value"], calls) == ("found", [1])


@in_memory
def test_a_timeout_that_the_node_puts_around_a_call_is_a_doubt(log):
    calls = []

    @effect
    async def charge(provider):
        calls.append(provider)
        if provider == "a":
            limits[0].reschedule(0)
            await asyncio.Event().wait()

    limits = []

    async def pay(state):
        try:
            async with asyncio.timeout(None) as limit:
                limits.append(limit)
                await charge("a")
        except TimeoutError:
            await charge("b")

    with pytest.raises(EffectInDoubt):
        asyncio.run(chain(log, pay).ainvoke({}, thread()))
    assert calls == ["a"]


@in_memory
def test_not_done_counts_once_it_has_settled_and_then_the_call_is_made_again(log, monkeypatch):
    keys = []

    @effect(timeout=60, settle=600, reconcile=lambda: NOT_DONE)
    def charge():
        keys.append(effect_key())
        if len(keys) == 1:
            raise Crash
        return "receipt"

    def pay(state):
        return {"value": charge()}

    graph, now = chain(log, pay), log.event_store.clock.now
    with pytest.raises(Crash):
        graph.invoke({}, thread())
    monkeypatch.setattr(log.event_store.clock, "now", lambda: now() + 500 * 10**6)
    with pytest.raises(EffectInDoubt):
        graph.invoke(None, thread())
    monkeypatch.setattr(log.event_store.clock, "now", lambda: now() + 661 * 10**6)
    assert graph.invoke(None, thread())["value"] == "receipt"
    assert keys == [keys[0]] * 2
    assert types_of(log).count("EffectIntended") == 2


@in_memory
def test_the_handler_of_a_node_that_timed_out_in_a_call_makes_no_other_call(log):
    calls, over = [], threading.Event()

    @effect
    def charge(provider):
        calls.append(provider)
        over.wait(60 if provider == "a" else 0)

    def pay(state):
        charge("a")

    def pay_elsewhere(state):
        charge("b")

    graph = chain(log, pay, timeout=0.5, error_handler=pay_elsewhere)
    # On a slow machine, it may time out before any call.
    with contextlib.suppress(EffectInDoubt, foldline.NodeTimeoutError):
        graph.invoke({}, thread())
    over.set()
    assert len(calls) <= 1


@in_memory
def test_a_deploy_that_renames_an_effect_does_not_repeat_its_call(log):
    calls = []

    def deployed(name):
        charge = effect(lambda amount: calls.append(amount), name=name)

        def pay(state):
            charge(5)
            interrupt("ok?")

        return chain(log, pay)

    deployed("take_payment").invoke({}, thread())
    gc.collect()  # the new program does not define the old effect
    with pytest.raises(foldline.EffectConflict, match="take_payment"):
        deployed("take_card_payment").invoke(Command(resume=True), thread())
    assert calls == [5]
