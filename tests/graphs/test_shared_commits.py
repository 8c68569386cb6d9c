"""Callers who commit at the same time, from threads and from an event loop."""

import asyncio
import itertools
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest
from flows import State, chain, side_by_side, thread, types_of

import foldline
from foldline import START, Command, LogError, Send, StateGraph, effect, interrupt
from foldline.kernel.log import writer

CALLERS = 12


def spied(log, monkeypatch, before=lambda batch: None, after=lambda batch: None):
    real = log.event_store.backend.append

    def append(batch):
        before(batch)
        refusals = real(batch)
        after(batch)
        return refusals

    monkeypatch.setattr(log.event_store.backend, "append", append)


def shop(log, calls, asynchronous):
    @effect(key=lambda n: f"pay:{n}")
    def charge(n):
        calls.append(n)
        return n

    def pay(state):
        return {"seen": [charge(state["n"]), interrupt("ok?")]}

    async def note(state):
        return {"seen": ["noted"]}

    return chain(log, *([pay, note] if asynchronous else [pay]))


@pytest.mark.parametrize("way", ["threads", "coroutines", "async nodes"])
def test_callers_share_commits_and_each_gets_its_own_result(durable_url, monkeypatch, way):
    calls, batches, writers = [], [], set()

    def before(batch):
        batches.append(len(batch))
        writers.add(threading.current_thread())
        time.sleep(0.005)  # a slow disk, so that others arrive meanwhile

    with foldline.connect(durable_url) as log, foldline.connect(durable_url) as other:
        spied(log, monkeypatch, before)
        graph = shop(log, calls, way == "async nodes")
        chain(other, lambda state: {}).invoke({}, thread("t0"))  # its first append is then refused

        def each(inputs):
            configs = [thread(f"t{n}") for n in range(CALLERS)]
            if way == "threads":
                return graph.batch(inputs, configs)
            return asyncio.run(graph.abatch(inputs, configs))

        each([{"n": n} for n in range(CALLERS)])
        outputs = each([Command(resume=f"yes {n}") for n in range(CALLERS)])
        assert [output["seen"][:2] for output in outputs] == [[n, f"yes {n}"] for n in range(CALLERS)]
        assert [other.thread(f"t{n}").values for n in range(CALLERS)] == outputs
        assert other.verify().ok
    assert sorted(calls) == list(range(CALLERS))
    assert max(batches) > 2
    assert threading.main_thread() not in writers


@pytest.mark.parametrize(
    ("kind", "round_trip", "side_by_side"),
    [("sqlite", 0.003, False), ("postgresql", 0.003, True), ("postgresql", 0.0009, False)],
)
def test_only_a_far_server_gets_several_writes_at_once(
    fresh_url, monkeypatch, kind, round_trip, side_by_side
):
    in_flight, widths, clocks = [], [], defaultdict(lambda: itertools.count(step=round_trip))
    monkeypatch.setattr(writer, "perf_counter", lambda: next(clocks[threading.get_ident()]))

    def before(batch):
        in_flight.append(batch)
        widths.append(len(in_flight))
        time.sleep(0.003)

    with foldline.connect(fresh_url(kind)) as log:
        spied(log, monkeypatch, before, in_flight.remove)
        nodes = [(f"n{n}", lambda state, n=n: {"seen": [n]}) for n in range(80)]
        graph = StateGraph(State).add_sequence(nodes).add_edge(START, "n0").compile(log)
        outputs = graph.batch([{}] * CALLERS, [thread(f"t{n}") for n in range(CALLERS)])
        assert outputs == [{"seen": list(range(80))}] * CALLERS and log.verify().ok
    assert (max(widths) > 2) == side_by_side and max(widths) <= log.event_store.backend.parallel_writes


def test_a_batch_that_fails_after_it_was_stored_repeats_nothing(fresh_url, monkeypatch):
    calls, failed = [], []

    def after(batch):
        time.sleep(0.005)
        if len(batch) > 1:
            failed.append(batch)
            raise LogError("as when an erasure in the batch cannot empty the WAL")

    with foldline.connect(fresh_url("sqlite")) as log, ThreadPoolExecutor(CALLERS) as pool:
        spied(log, monkeypatch, after=after)
        graph = shop(log, calls, False)
        outputs = list(pool.map(lambda n: graph.invoke({"n": n}, thread(f"t{n}")), range(CALLERS)))
        assert all("__interrupt__" in output for output in outputs)
        assert all(types_of(log, f"t{n}").count("RunStarted") == 1 for n in range(CALLERS))
    assert failed and sorted(calls) == list(range(CALLERS))


def test_blocking_code_on_the_loop_can_wait_for_a_siblings_commit(fresh_url, monkeypatch):
    """A sync effect in an async node stops the loop, so no commit may need the loop in order to end."""
    storing, charge = threading.Event(), effect(lambda: "paid", name="charge")

    async def quick(state):
        storing.clear()
        return {"seen": ["quick"]}

    async def blocking(state):
        await asyncio.sleep(0)
        while not storing.is_set():
            await asyncio.sleep(0.001)
        return {"seen": [charge()]}

    with foldline.connect(fresh_url("sqlite")) as log:
        spied(log, monkeypatch, lambda batch: (storing.set(), time.sleep(0.05)))
        output = asyncio.run(side_by_side(log, quick, blocking).ainvoke({}, thread()))
    assert output["seen"] == ["paid", "quick"]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_caller_cancelled_during_its_first_commit_leaves_the_thread_free(
    fresh_url, monkeypatch, asynchronous
):
    calls, storing = [], threading.Event()

    async def main():
        call = asyncio.create_task(graph.ainvoke({"n": 1}, thread()))
        assert await asyncio.to_thread(storing.wait, 10)
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call

    with foldline.connect(fresh_url("sqlite")) as log:
        spied(log, monkeypatch, lambda batch: (storing.set(), time.sleep(0.2)))
        graph = shop(log, calls, asynchronous)
        asyncio.run(main())
        assert (log.thread("t").status, calls) == ("ready", [])
        assert "__interrupt__" in graph.invoke(None, thread())
    assert calls == [1]


def fan_out(log, node, width):
    builder = StateGraph(State).add_node("work", node)
    return builder.add_conditional_edges(START, lambda _: [Send("work", n) for n in range(width)]).compile(
        log
    )


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_tasks_of_one_run_share_commits_and_log_each_thing_once(durable_url, monkeypatch, asynchronous):
    calls, commits, width = [], [], 24

    def send(n, id):
        calls.append(n)
        return n

    async def asend(n, id):
        return send(n, id)

    call = effect(asend if asynchronous else send, name="send")

    def work(n):
        return {"seen": [call(n, foldline.uuid4()), call(-n - 1, None)]}

    async def awork(n):
        id = foldline.uuid4()  # one note, which the intents of both calls must follow
        return {"seen": await asyncio.gather(call(n, id), call(-n - 1, None))}

    with foldline.connect(durable_url) as log:
        spied(log, monkeypatch, lambda batch: (commits.append(1), time.sleep(0.01)))
        graph = fan_out(log, awork if asynchronous else work, width)
        output = asyncio.run(graph.ainvoke({}, thread())) if asynchronous else graph.invoke({}, thread())
        events = Counter(types_of(log))
    assert output["seen"] == [each for n in range(width) for each in (n, -n - 1)]
    assert sorted(calls) == list(range(-width, width))
    assert (events["EffectIntended"], events["EffectCompleted"]) == (2 * width, 2 * width)
    assert events["ValueRecorded"] == width
    assert len(commits) < 2 * width  # of four times that many, one by one


def test_a_key_that_is_taken_holds_up_only_the_task_that_wants_it(fresh_url, monkeypatch):
    calls = []
    charge = effect(lambda n: calls.append(n) or n, name="charge", key=lambda n: f"pay:{n}")

    with foldline.connect(fresh_url("sqlite")) as log:
        chain(log, lambda state: {"seen": [charge(3), charge(8)]}).invoke({}, thread("earlier"))
        spied(log, monkeypatch, lambda batch: time.sleep(0.005))
        output = fan_out(log, lambda n: {"seen": [charge(n % 12)]}, 24).invoke({}, thread())
        assert log.verify().ok
    assert output["seen"] == [n % 12 for n in range(24)]
    assert sorted(calls) == list(range(12))


def test_a_users_reducer_stays_off_the_event_loop(fresh_url):
    threads = set()

    def highest(old, new):
        threads.add(threading.current_thread())
        return max(old, new)

    async def node(state):
        return {"n": 5}

    builder = StateGraph(TypedDict("Highest", {"n": Annotated[int, highest]}))
    with foldline.connect(fresh_url("sqlite")) as log:
        graph = builder.add_node(node).add_edge(START, "node").compile(log)
        assert asyncio.run(graph.ainvoke({"n": 7}, thread())) == {"n": 7}
    assert threads and threading.main_thread() not in threads
