"""Cancelling `ainvoke` while sync code, which cannot be stopped, is under way."""

import asyncio
import threading
import time

import pytest
from flows import chain, side_by_side, thread

from foldline import RetryPolicy, effect


class Hold:
    """Keeps its callers until the test lets them go."""

    def __init__(self):
        self.arrived, self.open = threading.Semaphore(0), threading.Event()

    def __call__(self):
        self.arrived.release()
        assert self.open.wait(10)

    def cancel(self, graph, callers=1):
        async def main():
            call = asyncio.create_task(graph.ainvoke({}, thread()))
            for _ in range(callers):
                assert await asyncio.to_thread(self.arrived.acquire, timeout=10)
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call

        asyncio.run(main())


@pytest.mark.parametrize("shape", ["alone", "parallel", "subgraph"])
def test_the_thread_is_free_at_once_and_the_call_under_way_is_not_repeated(memory, shape):
    hold, calls, ended = Hold(), [], threading.Semaphore(0)

    @effect
    def call(name):
        calls.append(name)
        if name == "slow":
            hold()

    def pay(state):
        try:
            call("slow")
            call("next")
        finally:
            ended.release()

    def beside(state):
        try:
            hold()
            call("beside")
        finally:
            ended.release()

    def outer(state):
        return chain(None, pay).invoke({})

    nodes = {"alone": [pay], "parallel": [pay, beside], "subgraph": [outer]}[shape]
    graph = side_by_side(memory, *nodes)
    hold.cancel(graph, len(nodes))
    assert memory.thread("t").status == "in_doubt"
    hold.open.set()
    assert all(ended.acquire(timeout=10) for _ in nodes)
    assert (calls, memory.thread("t").status) == (["slow"], "ready")
    graph.invoke(None, thread())
    assert sorted(calls) == ["beside"] * (shape == "parallel") + ["next", "slow"]


def test_a_node_that_waits_for_its_retry_is_not_tried_again(memory, monkeypatch):
    hold, attempts = Hold(), []
    monkeypatch.setattr(memory.event_store.clock, "sleep", lambda seconds: hold())

    def flaky(state):
        attempts.append(1)
        raise ConnectionError

    hold.cancel(chain(memory, flaky, retry_policy=RetryPolicy()))
    hold.open.set()
    time.sleep(0.1)
    assert (attempts, memory.thread("t").status) == ([1], "ready")
