"""The calls on a log have forms for asyncio, which leave the event loop free."""

import asyncio
import inspect
import threading
from typing import TypedDict

import pytest

import foldline
from foldline import START, StateGraph, effect, interrupt
from foldline.errors import InvalidAnswer

CONFIG = {"configurable": {"thread_id": "t"}}


class State(TypedDict, total=False):
    said: object


def graph_of(log, node):
    return StateGraph(State).add_node("node", node).add_edge(START, "node").compile(log)


def test_a_thread_is_started_answered_retried_resolved_and_cancelled_from_asyncio(log):
    failures = [ValueError("once")]

    @effect
    def pay():
        raise TimeoutError

    def node(state):
        said = interrupt("pay?")
        if failures:
            raise failures.pop()
        return {"said": [said, pay()]}

    graph = graph_of(log, node)

    async def main():
        assert await graph.astart({}, CONFIG, actor="li") == "t"
        await graph.ainvoke(None, CONFIG)
        with pytest.raises(InvalidAnswer):
            await log.aanswer("t", "0" * 32, True)
        await log.aanswer("t", (await log.athread("t")).interrupts[0].id, "yes", actor="li")
        with pytest.raises(ValueError, match="once"):
            await graph.ainvoke(None, CONFIG)
        await log.aretry("t")
        with pytest.raises(foldline.errors.EffectInDoubt):
            await graph.ainvoke(None, CONFIG)
        await log.aresolve((await log.athread("t")).effects[0].key, "paid")
        assert await graph.ainvoke(None, CONFIG) == {"said": ["yes", "paid"]}
        await log.acancel("t")
        assert (await log.athread("t")).status in ("compensating", "cancelled")

    asyncio.run(main())


def test_an_async_form_runs_off_the_event_loop_under_its_own_name(monkeypatch):
    with foldline.connect("memory:") as log:
        graph_of(log, lambda state: {}).invoke({}, CONFIG)
        load, threads = log.event_store.load, []
        monkeypatch.setattr(
            log.event_store, "load", lambda id: threads.append(threading.get_ident()) or load(id)
        )
        assert asyncio.run(log.athread("t")).status == "done"
        assert threads != [threading.get_ident()] and len(threads) == 1
        assert inspect.iscoroutinefunction(log.athread) and log.athread.__qualname__ == "Log.athread"
        assert inspect.signature(log.athread) == inspect.signature(log.thread)


def test_each_call_on_a_log_has_an_async_form():
    calls = {
        name for name, member in vars(foldline.Log).items() if inspect.isfunction(member) and name[0] != "_"
    }
    assert {name for name in calls if f"a{name}" not in calls and name[1:] not in calls} == set()
    for name in (
        "connect",
        "check",
        "replay",
        "hand_back",
        "migrate_state",
        "import_langgraph",
        "verify_export",
    ):
        assert getattr(foldline, f"a{name}").__wrapped__ is getattr(foldline, name)


def test_lists_are_read_page_by_page_from_asyncio():
    async def main():
        log = await foldline.aconnect("memory:")
        graph = graph_of(log, lambda state: {})
        for number in range(230):
            graph.start({}, {"configurable": {"thread_id": f"t{number}"}})
        assert [each async for each in log.athreads("ready")] == list(log.threads("ready"))
        assert [each async for each in log.aevents("t1")] == await log.aaudit("t1") != []
        assert [each async for each in log.afeed()] == list(log.feed())
        assert (await foldline.acheck(graph)).threads == 230 and (await log.averify()).ok
        with pytest.raises(foldline.InvalidArgument, match="no status"):
            await anext(log.athreads("stuck"))
        await log.aclose()

    asyncio.run(main())


def test_a_follower_of_the_feed_gets_each_event_once_and_ends_with_the_log_or_a_cancel(log):
    graph, seen = graph_of(log, lambda state: {}), []

    async def follow(into):
        async for event in log.afeed(follow=True):
            into.append(event)

    async def main():
        follower, cancelled = asyncio.create_task(follow(seen)), asyncio.create_task(follow([]))
        for id in "abc":
            await graph.ainvoke({}, {"configurable": {"thread_id": id}})
            await log.alimit_queue(foldline.Queue(id, concurrency=1))
            while len(seen) < len(list(log.feed())):
                await asyncio.sleep(0.01)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        assert seen == list(log.feed())
        await log.aclose()
        await follower

    asyncio.run(asyncio.wait_for(main(), 20))
