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
