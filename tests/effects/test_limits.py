"""`@effect(rate=, concurrency=)`. tests/faults/test_limited_calls.py has them across processes."""

import asyncio
import threading
import time
from contextlib import suppress

import pytest
from faults.processes import until
from flows import Declined, State, chain, thread, types_of

import foldline
from foldline import START, EffectInDoubt, InvalidArgument, Send, StateGraph, Worker, effect
from foldline.testing import Sandbox


def calling(log, function):
    def node(state):
        return {"value": function()}

    return chain(log, node)


def most_within(times, span):
    return max(sum(start <= time < start + span for time in times) for start in times)


def test_a_caller_waits_for_the_rate_and_its_timeout_starts_afterwards():
    sandbox, times = Sandbox(), []
    call = effect(lambda: times.append(sandbox.clock.now() / 1e6), name="call", rate="2/m", timeout=5)
    graph = calling(sandbox.log, lambda: [call() for _ in range(5)])
    graph.invoke({}, thread())
    assert most_within(times, 60) == 2 and 120 <= times[-1] - times[0] < 125
    assert {"EffectInDoubt", "EffectNotDone", "Interrupted"}.isdisjoint(types_of(sandbox.log))
    assert foldline.replay(graph, "t").ok


def test_waiting_threads_hold_no_intent_and_wake_in_turn():
    sandbox, times = Sandbox(), []
    call = effect(lambda: times.append(sandbox.clock.now() / 1e6), name="call", rate="2/s")
    graph, log, names = calling(sandbox.log, call), sandbox.log, [f"t{n:03}" for n in range(200)]
    for name in names:
        graph.start({}, thread(name))
    sandbox.advance(0.5, graph)
    assert log.counts()["waiting"] == 198 and log.thread(names[-1]).effects == []
    assert foldline.check(graph).ok
    sandbox.advance(130, graph)
    assert log.counts()["done"] == len(times) == 200 and most_within(times, 1) == 2
    assert sum(types_of(log, name).count("Interrupted") for name in names) < 2 * len(names)


class Gauge:
    def __init__(self):
        self.inside, self.most = [], 0

    def __enter__(self):
        self.inside.append(1)
        self.most = max(self.most, len(self.inside))

    def __exit__(self, *exception):
        self.inside.pop()


@pytest.mark.parametrize("mode", ["threads", "asyncio"])
def test_a_fan_out_under_a_worker_keeps_to_the_concurrency(core_url, mode):
    gauge, full = Gauge(), threading.Event()

    def hold():  # on a slow log some callers pause, so later calls need not come in threes
        if gauge.most >= 3:
            full.set()
        assert full.wait(20)
        time.sleep(0.02)

    @effect(concurrency=3)
    def call(n):
        with gauge:
            hold()

    @effect(concurrency=3)
    async def acall(n):
        with gauge:
            await asyncio.to_thread(hold)

    async def gathered(state):
        await asyncio.gather(*map(acall, range(12)))

    with foldline.connect(core_url) as log:
        builder = StateGraph(State).add_node("one", lambda n: call(n))
        builder.add_conditional_edges(START, lambda state: [Send("one", n) for n in range(12)])
        graph = builder.compile(log) if mode == "threads" else chain(log, gathered)
        graph.start({}, thread())
        with Worker(graph):
            until(lambda: log.thread("t").status not in ("ready", "running", "waiting"))
        assert (log.thread("t").status, len(log.thread("t").effects), gauge.most) == ("done", 12, 3)


def test_a_call_holds_its_slot_past_its_timeout_while_others_wait_without_a_worker(log):
    go, calls = threading.Event(), []
    slow = effect(lambda: calls.append(1) or go.wait(30), name="slow", concurrency=1, timeout=1)
    graph = calling(log, slow)
    with pytest.raises(EffectInDoubt):
        graph.invoke({}, thread("first"))
    graph.start({}, thread("second"))
    with Worker(graph):
        until(lambda: types_of(log, "second").count("Interrupted"))
        assert (calls, log.thread("second").effects) == ([1], [])
        go.set()
        until(lambda: log.counts()["done"] == 2)


def test_the_slot_comes_back_however_the_call_ends():
    log, inside = foldline.connect("memory:"), threading.Event()

    @effect(concurrency=1, fails_on=Declined, key=lambda how: how)
    async def call(how):
        if how == "cancelled":
            inside.set()
            await asyncio.sleep(60)
        if error := {"declined": Declined, "doubt": TimeoutError}.get(how):
            raise error

    async def node(state):
        if state["value"] == "cancelled":
            await asyncio.gather(*(asyncio.wait_for(call(how), 0.3) for how in ("cancelled", "behind")))
        await call(state["value"])

    for number, how in enumerate(["declined", "doubt", "cancelled", "shared", "shared", "last"]):
        with suppress(Declined, EffectInDoubt, TimeoutError):
            asyncio.run(asyncio.wait_for(chain(log, node).ainvoke({"value": how}, thread(str(number))), 20))
    assert inside.is_set() and [log.thread(name).status for name in "345"] == ["done"] * 3


@pytest.mark.parametrize("option", [{"rate": "5"}, {"rate": 5}, {"concurrency": 0}, {"concurrency": True}])
def test_misuse(option):
    with pytest.raises(InvalidArgument, match=next(iter(option))):
        effect(print, **option)
