"""Results, sure failures and doubts."""

import asyncio
import threading
import time

import pytest
from faults.marks import in_memory
from faults.processes import until
from flows import Crash, Declined, chain, side_by_side, thread, types_of

import foldline
from foldline import (
    NOT_DONE,
    Command,
    EffectConflict,
    EffectInDoubt,
    RetryPolicy,
    effect,
    effect_key,
    interrupt,
)

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False)


def test_a_charge_before_three_questions_is_made_once(log):
    calls = []

    @effect
    def charge(amount):
        calls.append(effect_key())
        return {"id": len(calls)}

    def pay(state):
        return {"value": [charge(5), charge(amount=5), *(interrupt(n) for n in range(3))]}

    graph = chain(log, pay)
    result, ids = graph.invoke({}, thread()), set()
    for answer in "abc":
        ids.add(result["__interrupt__"][0].id)
        result = graph.invoke(Command(resume=answer), thread())
    assert result["value"] == [{"id": 1}, {"id": 2}, "a", "b", "c"]
    assert len(ids) == 3
    assert len(calls) == len(set(calls)) == 2


def test_an_unknown_exception_is_a_doubt_that_the_node_cannot_catch(log):
    calls = []

    @effect
    def charge():
        calls.append(1)
        raise OSError("connection reset")

    def pay(state):
        try:
            return {"value": charge()}
        except:  # noqa: E722
            return {"value": "swallowed"}

    graph = chain(log, pay)
    for input in ({}, None):
        with pytest.raises(EffectInDoubt, match="connection reset") as raised:
            graph.invoke(input, thread())
    assert log.thread("t").status == "in_doubt"
    with pytest.raises(foldline.ThreadBlocked):
        graph.invoke({"n": 1}, thread())
    log.resolve(raised.value.key, "found it", actor="li")
    assert log.thread("t").status == "ready"
    assert graph.invoke(None, thread())["value"] == "found it"
    assert calls == [1]


def test_an_interrupted_call_is_in_doubt_until_it_is_resolved_as_not_done(log):
    calls = []

    @effect(key=lambda order: f"{order}:pay")
    def charge(order):
        calls.append(order)
        if len(calls) == 1:
            raise Crash
        return "ok"

    def pay(state):
        return {"value": charge("o1")}

    graph = chain(log, pay)
    with pytest.raises(Crash):
        graph.invoke({}, thread())
    assert log.thread("t").status == "in_doubt"
    log.resolve("o1:pay", NOT_DONE)
    assert graph.invoke(None, thread())["value"] == "ok"
    assert calls == ["o1", "o1"]


def test_a_caught_decline_replays_and_an_escaped_one_is_tried_anew(core_url):
    calls = []

    @effect(fails_on=Declined)
    def charge(provider):
        calls.append(provider)
        if provider == "a" or calls.count("b") < 2:
            raise Declined(provider)
        return provider

    def pay(state):
        try:
            return {"value": charge("a")}
        except Declined:
            return {"value": charge("b")}

    with foldline.connect(core_url) as log:
        assert chain(log, pay, retry_policy=AT_ONCE).invoke({}, thread())["value"] == "b"
    assert calls == ["a", "b", "b"]


@in_memory
def test_an_idempotent_call_is_repeated_with_one_key_and_its_attempts_are_counted(log):
    keys = []

    @effect(idempotent=True, retry=AT_ONCE)
    def send():
        keys.append(effect_key())
        raise TimeoutError

    def notify(state):
        send()

    graph = chain(log, notify)
    for input in ({}, None):
        with pytest.raises(EffectInDoubt):
            graph.invoke(input, thread())
    assert len(keys) == 3
    assert len(set(keys)) == 1


@in_memory
def test_not_found_does_not_count_while_a_slow_charge_can_still_land(log):
    landed, go = [], threading.Event()

    @effect(timeout=0.3, settle=0, reconcile=lambda: NOT_DONE)
    def charge():
        go.wait(20)
        landed.append(1)
        return "late"

    def pay(state):
        return {"value": charge()}

    graph = chain(log, pay)
    for input in ({}, None):
        with pytest.raises(EffectInDoubt, match="timeout"):
            graph.invoke(input, thread())
    go.set()
    until(lambda: log.thread("t").status != "in_doubt")
    assert graph.invoke(None, thread())["value"] == "late"
    assert landed == [1]


@in_memory
def test_other_arguments_after_a_pause_are_a_conflict(log):
    amounts, calls = iter([1, 2]), []
    charge = effect(calls.append, name="charge")

    def pay(state):
        charge(next(amounts))
        interrupt("ok?")

    graph = chain(log, pay)
    graph.invoke({}, thread())
    with pytest.raises(EffectConflict):
        graph.invoke(Command(resume=True), thread())
    assert calls == [1]


@in_memory
def test_recorded_time_and_ids_hold_on_replay(log):
    calls = []
    charge = effect(lambda *args: calls.append(args), name="charge")

    def pay(state):
        charge(foldline.now(), foldline.uuid4())
        interrupt("ok?")

    graph = chain(log, pay)
    graph.invoke({}, thread())
    graph.invoke(Command(resume=True), thread())
    assert len(calls) == 1
    assert log.thread("t").status == "done"


@in_memory
def test_gathered_effects_each_get_their_own_result(log):
    calls = []

    @effect
    async def fetch(n):
        await asyncio.sleep(0.01 * (3 - n))
        calls.append(n)
        return n * 10

    async def collect(state):
        values = await asyncio.gather(*(fetch(n) for n in range(3)))
        interrupt("ok?")
        return {"value": values}

    graph = chain(log, collect)
    asyncio.run(graph.ainvoke({}, thread()))
    assert graph.invoke(Command(resume=True), thread())["value"] == [0, 10, 20]
    assert sorted(calls) == [0, 1, 2]


def test_a_business_key_is_called_once_in_the_whole_log(log):
    calls = []

    @effect(key=lambda order, amount: f"{order}:pay")
    def charge(order, amount):
        time.sleep(0.05)
        calls.append(order)
        return "receipt"

    def pay(state):
        return {"value": charge("o1", state["n"])}

    def again(state):
        return {"seen": [charge("o1", state["n"])]}

    graph = side_by_side(log, pay, again)
    callers = [threading.Thread(target=graph.invoke, args=({"n": 5}, thread(name))) for name in "abc"]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert calls == ["o1"]
    assert [log.thread(name).values["value"] for name in "abc"] == ["receipt"] * 3
    assert sum(types_of(log, name).count("EffectReused") for name in "abc") == 5
    with pytest.raises(EffectConflict, match="other arguments"):
        graph.invoke({"n": 6}, thread("d"))


def test_a_result_that_cannot_be_stored_is_not_fetched_again(log):
    calls = []

    @effect(idempotent=True)
    def charge():
        calls.append(1)
        return threading.Lock()

    def pay(state):
        charge()

    graph = chain(log, pay)
    for input in ({}, None):
        with pytest.raises(EffectInDoubt, match="lock"):
            graph.invoke(input, thread())
    assert calls == [1]


@in_memory
def test_an_effect_is_refused_outside_a_logged_run_and_inside_another(log):
    inner = effect(lambda: 1, name="inner")
    outer = effect(lambda: inner(), name="outer")

    def node(state):
        outer()

    assert inner.__wrapped__() == 1
    with pytest.raises(foldline.OutsideRun):
        inner()
    with pytest.raises(foldline.OutsideRun, match="needs a log"):
        chain(None, node).invoke({})
    with pytest.raises(EffectInDoubt, match="cannot be used inside an effect"):
        chain(log, node).invoke({}, thread())
