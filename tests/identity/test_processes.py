"""Slow callers, wrong clocks, cancelled callers and lost connections repeat and lose nothing."""

import asyncio
import contextvars
import gc
import itertools
import sys
import threading
import time

import pytest
from faults.processes import until
from faults.proxy import proxied
from flows import Crash, chain, side_by_side, thread

from foldline import NOT_DONE, EffectInDoubt, Worker, connect, effect, task


def in_background(call, *args):
    def run():
        try:
            call(*args)
        except EffectInDoubt:
            return

    caller = threading.Thread(target=run, daemon=True)
    caller.start()
    return caller


@pytest.mark.parametrize("asynchronous", [False, True])
def test_no_second_call_is_made_while_the_first_waits_in_a_healthy_process(fresh_url, asynchronous):
    url, charges, asked, let_through = fresh_url("sqlite"), [], [], threading.Event()
    arrivals = itertools.count()

    def find():
        asked.append(time.monotonic())
        return "receipt" if charges else NOT_DONE

    def charge():
        if next(arrivals) == 0:  # in a rate limiter
            assert let_through.wait(20)
        charges.append(1)
        return "receipt"

    async def acharge():
        return await asyncio.to_thread(charge)

    call = effect(acharge if asynchronous else charge, timeout=0.05, settle=0.05, reconcile=find, retry=5)

    def pay(state):
        return {"value": call()}

    async def apay(state):
        return {"value": await call()}

    async def stay_alive(graph):
        with pytest.raises(EffectInDoubt):
            await graph.ainvoke({}, thread())
        await asyncio.to_thread(until, lambda: healthy.thread("t").effects[0].status == "completed")

    with connect(url, lease=0.4) as healthy, connect(url, lease=0.4) as other:
        mine, theirs = (chain(log, apay if asynchronous else pay) for log in (healthy, other))
        caller = (
            in_background(asyncio.run, stay_alive(mine))
            if asynchronous
            else in_background(mine.invoke, {}, thread())
        )
        until(lambda: asked)
        for _ in range(8):  # for two leases, and far past timeout + settle
            time.sleep(0.1)
            in_background(theirs.invoke, None, thread()).join()
        assert charges == []
        let_through.set()
        caller.join()
        until(lambda: other.thread("t").status != "in_doubt")
        assert (theirs.invoke(None, thread())["value"], charges) == ("receipt", [1])


def test_a_worker_whose_clock_is_ahead_does_not_cut_settle_short(postgres_url, monkeypatch):
    sent = []

    @effect(timeout=1, reconcile=lambda: NOT_DONE, retry=5)
    def charge():
        sent.append(1)
        if len(sent) == 1:
            raise Crash  # its request is still on the way

    def pay(state):
        charge()

    with connect(postgres_url) as log, pytest.raises(Crash):
        chain(log, pay).invoke({}, thread())
    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() + 62 * 10**9)
    monkeypatch.setattr(time, "time", lambda: real() / 1e9 + 62)
    with connect(postgres_url) as log:
        Worker(chain(log, pay)).run_due()
        assert (sent, log.thread("t").status) == ([1], "in_doubt")


@pytest.mark.parametrize("options", [{}, {"timeout": 30}], ids=["untimed", "timed"])
@pytest.mark.parametrize("place", ["node", "task", "subgraph", "branch"])
def test_a_cancelled_caller_is_freed_and_its_async_call_finishes_and_is_logged(memory, place, options):
    calls, arrived, reply = [], asyncio.Event(), asyncio.Event()

    @effect(**options)
    async def charge():
        calls.append("sent")
        arrived.set()
        await reply.wait()
        calls.append("finished")
        return "receipt"

    async def pay(state):
        return {"value": await charge()}

    async def outer(state):
        return await (task(pay)({}) if place == "task" else chain(None, pay).ainvoke({}))

    async def beside(state):
        return None

    graph = side_by_side(memory, *{"node": [pay], "branch": [pay, beside]}.get(place, [outer]))

    async def main():
        caller = asyncio.create_task(graph.ainvoke({}, thread()))
        await arrived.wait()
        caller.cancel()
        await asyncio.wait([caller], timeout=5)
        assert caller.cancelled()
        reply.set()
        async with asyncio.timeout(2):
            while memory.thread("t").status != "ready":
                await asyncio.sleep(0.005)
        return await graph.ainvoke(None, thread())

    assert (asyncio.run(main())["value"], calls) == ("receipt", ["sent", "finished"])


def test_an_error_of_reconcile_is_on_the_thread_and_in_the_worker_s_log(memory, caplog):
    def find():
        raise KeyError("payment_intent")

    @effect(timeout=5, reconcile=find)
    def charge():
        raise ConnectionResetError

    def pay(state):
        charge()

    graph = chain(memory, pay)
    graph.start({}, thread())
    Worker(graph).run_due()
    [doubt] = memory.thread("t").effects
    assert doubt.status == "in_doubt"
    for shown in (repr(doubt), caplog.text):
        assert "KeyError" in shown and "payment_intent" in shown


def one(state):
    return {"n": 1}


def two(state):
    return {"n": 2}


def test_forgotten_streams_may_be_collected_wherever_a_worker_is_in_the_memory_log():
    log = connect("memory:")
    graph = chain(log, one, two, name="streamed")
    streams = [graph.stream({}, thread(f"t{number}")) for number in range(20)]
    for stream in streams:
        next(stream)
    del stream

    def collect_one(frame, event, argument):
        if streams and frame.f_globals["__name__"] == "foldline.adapters.logs.memory":
            cycle = [streams.pop()]
            cycle.append(cycle)
            del cycle
            gc.collect(0)

    def poll():
        sys.setprofile(collect_one)
        while streams:
            Worker(chain(log, one, name="polled")).run_due()

    poller = in_background(poll)
    poller.join(5)
    assert not poller.is_alive()
    until(lambda: log.counts()["ready"] == 20)
    assert graph.invoke(None, thread("t0"))["n"] == 2


def test_run_due_rides_out_a_dropped_connection(postgres_url):
    with proxied(postgres_url) as proxy, connect(proxy.url) as log:
        graph = chain(log, one, two)
        for thread_id in "ab":
            graph.start({}, thread(thread_id))
            proxy.cut_all()
            assert Worker(graph).run_due() == 1
            assert log.thread(thread_id).values["n"] == 2


TENANT = contextvars.ContextVar("tenant", default="nobody")


def test_a_context_variable_that_a_node_sets_stays_in_that_node(app):
    seen = []

    async def first(state):
        seen.append(TENANT.get())
        TENANT.set("acme")

    async def second(state):
        seen.append(TENANT.get())

    def caller():
        for _ in range(3):
            app.run(graph, {})
        return TENANT.get()

    graph = app.graph(first, second)
    assert (contextvars.copy_context().run(caller), set(seen)) == ("nobody", {"nobody"})


def test_an_async_node_sees_its_caller_s_context_variable_and_cannot_change_it(memory):
    async def node(state):
        found = TENANT.get()
        TENANT.set("acme")
        return {"value": found}

    async def main():
        TENANT.set("caller")
        return (await chain(memory, node).ainvoke({}, thread()))["value"], TENANT.get()

    assert asyncio.run(main()) == ("caller", "caller")
