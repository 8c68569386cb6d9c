"""What Foldline adds to LangGraph's graphs, and where it differs on purpose."""

import asyncio
import copy
import functools
import sys
import threading
from typing import Annotated, TypedDict

import msgspec
import pytest
from flows import State, chain, side_by_side, thread
from graphs.nodes import ask, note

import foldline
from foldline import END, START, Command, RetryPolicy, Send, StateGraph, effect, interrupt
from foldline.errors import GraphBubbleUp, GraphInterrupt
from foldline.reducers import append, merge, replace


@pytest.fixture
def log(memory):
    return memory


@pytest.mark.parametrize("logged", [False, True])
def test_the_ready_made_reducers_on_a_struct(log, logged):
    class Shop(msgspec.Struct):
        items: Annotated[list, append]
        prices: Annotated[dict, merge]
        last: Annotated[str | None, replace] = None

    builder = StateGraph(Shop).add_node("a", lambda shop: {"items": ["a"], "prices": {"a": 1}, "last": "a"})
    builder.add_node("b", lambda shop: {"items": ("b", len(shop.items)), "prices": {2: 2}, "last": "b"})
    graph = builder.add_edge(START, "a").add_edge(START, "b").compile(logged and log)
    output = graph.invoke({"items": ["in"], "prices": {"a": 0, "z": 9}}, thread(), version="v2")
    assert output.value == Shop(["in", "a", ("b", 1)], {"a": 1, "z": 9, 2: 2}, "b")
    with pytest.raises(foldline.InvalidUpdateError, match="takes a dict"):
        graph.invoke({"prices": [1]}, thread())


def test_the_fast_paths_do_what_the_reducers_do(log):
    writes = {
        append: [[1], 2, (3,), [], [[4]]],
        merge: [{"a": 1}, {2: 2}, {}, {"a": 3}],
        replace: [[1], None, 3],
    }
    for reducer, values in writes.items():
        for kind, first in ((type(values[0]), type(values[0])()), (object | None, values[0])):
            builder = StateGraph(Annotated[kind, reducer]).add_node(
                "a", lambda v: Command(update=[("__root__", v)])
            )
            builder.add_conditional_edges(START, lambda state, values=values: [Send("a", v) for v in values])
            expected = functools.reduce(reducer, values, copy.deepcopy(first))
            assert builder.compile().invoke(first) == expected
            assert builder.compile(log).invoke(first, thread(f"{reducer.__name__} {kind}")) == expected


def test_a_reducer_that_works_in_place_applies_a_write_once():
    class Seen(TypedDict):
        seen: Annotated[list, lambda old, new: old.extend(new) or old]

    builder = StateGraph(Seen).add_node(note("a")).add_edge(START, "a")
    builder.add_conditional_edges("a", lambda state: state["seen"] and END)
    assert builder.compile().invoke({}) == {"seen": ["a"]}


def test_a_deferred_node_waits_for_sends():
    builder = (
        StateGraph(State).add_node(note("sum"), defer=True).add_node(note("part")).add_edge(START, "sum")
    )
    builder.add_conditional_edges(START, lambda state: [Send("part", 1)] * 2).add_edge("part", "sum")
    assert builder.compile().invoke({})["seen"] == ["part", "part", "sum"]


def test_breakpoints_with_predicates(log):
    builder = StateGraph(State).add_sequence([("double", lambda state: {"n": state["n"] * 2}), note("pay")])
    before = {"double": lambda state: state["n"] > 100 and {"why": "large"}}
    after = {"double": lambda update: update["n"] == 20, "pay": lambda update: 1 / 0 if stuck else None}
    graph, stuck = (
        builder.add_edge(START, "double").compile(log, interrupt_before=before, interrupt_after=after),
        False,
    )
    assert graph.invoke({"n": 1}, thread()) == {"n": 2, "seen": ["pay"]}
    (stop,) = graph.invoke({"n": 101}, thread("large"))["__interrupt__"]
    assert (stop.value, graph.get_state(thread("large")).interrupts) == ({"why": "large"}, (stop,))
    assert graph.invoke(None, thread("large")) == {"n": 202, "seen": ["pay"]}
    *_, last = graph.stream({"n": 10}, thread("twenty"))
    assert [stop.value for stop in last["__interrupt__"]] == [True]
    stuck = True
    with pytest.raises(ZeroDivisionError):
        graph.invoke(None, thread("twenty"))
    assert graph.invoke(None, thread("twenty")) == {"n": 20, "seen": ["pay"]}


def test_an_edit_keeps_what_a_goto_has_chosen(log):
    builder = StateGraph(State).add_node("a", lambda state: Command(goto="b")).add_node(note("b"))
    graph = builder.add_edge(START, "a").compile(log, interrupt_before=["b"])
    graph.invoke({}, thread())
    graph.update_state(thread(), {"n": 1})
    assert graph.invoke(None, thread()) == {"n": 1, "seen": ["b"]}


def test_edits_are_all_or_nothing_and_a_task_id_must_be_open(log):
    graph = chain(log, ask, note("b"))
    graph.invoke({}, thread())
    before = graph.get_state(thread())
    with pytest.raises(foldline.InvalidUpdateError, match="nobody"):
        graph.bulk_update_state(thread(), [[({"n": 1}, "ask")], [({}, "nobody")]])
    with pytest.raises(foldline.InvalidUpdateError, match="no open task"):
        graph.update_state(thread(), {}, task_id="b:1.0")
    assert graph.get_state(thread()) == before
    graph.update_state(thread(), {"value": "by hand"}, task_id=before.tasks[0].id)
    assert graph.invoke(None, thread()) == {"value": "by hand", "seen": ["b"]}


def test_a_fork_inside_a_subgraph_runs_only_what_follows(log):
    ran = []
    inner = chain(None, lambda state: ran.append("first"), note("second"))
    graph = chain(log, lambda state: inner.invoke({}), note("after"))
    graph.invoke({}, thread())
    inside = next(s.tasks[0].state for s in graph.get_state_history(thread()) if s.next == ("<lambda>",))
    point = next(s for s in graph.get_state_history(inside) if s.next == ("second",))
    fork = graph.update_state(point.config, {"seen": ["edit"]})
    assert (graph.invoke(None, fork)["seen"], ran) == (["edit", "second", "after"], ["first"])


def test_a_sync_node_times_out_and_its_subgraph_logs_nothing_more(log):
    free, attempts = threading.Event(), []

    def stuck(state):
        attempts.append(1)
        return {"seen": [len(attempts) == 1 and free.wait(10)]}

    inner = chain(None, stuck, note("next"))
    options = {"timeout": 0.2, "retry_policy": RetryPolicy(initial_interval=0)}
    graph = chain(log, lambda state: inner.invoke({}), **options)
    assert graph.invoke({}, thread())["seen"] == [False, "next"]
    logged = len(list(log.audit("t")))
    free.set()
    assert graph.invoke(None, thread())["seen"] == [False, "next"]
    assert len(list(log.audit("t"))) == logged


def test_a_drain_reaches_into_a_subgraph(log):
    def drain(state, runtime):
        runtime.control.request_drain()
        return {"seen": ["drain"]}

    graph = (
        StateGraph(State)
        .add_node("inner", chain(None, drain, note("b")))
        .add_edge(START, "inner")
        .compile(log)
    )
    with pytest.raises(foldline.GraphDrained):
        graph.invoke({}, thread())
    assert log.thread("t").status == "ready"
    assert graph.invoke(None, thread())["seen"] == ["drain", "b"]


def test_a_pause_can_be_seen_in_passing_but_not_faked(log):
    seen = []

    def watchful(state):
        try:
            interrupt("?")
        except GraphBubbleUp as signal:
            seen.append(isinstance(signal, GraphInterrupt))
            raise

    def faker(state):
        raise GraphInterrupt

    assert "__interrupt__" in chain(log, watchful).invoke({}, thread())
    assert seen == [True]
    with pytest.raises(foldline.InvalidArgument, match=r"call interrupt\(\)"):
        chain(None, faker).invoke({})


def test_the_concurrency_is_limited():
    running, most = set(), []

    async def work(n):
        running.add(n)
        await asyncio.sleep(0)
        most.append(len(running))
        running.remove(n)

    builder = StateGraph(State).add_node(work)
    graph = builder.add_conditional_edges(START, lambda state: [Send("work", n) for n in range(40)]).compile()
    for limit, expected in ((3, 3), (None, 40)):
        asyncio.run(graph.ainvoke({}, {"max_concurrency": limit}))
        assert max(most) == expected


def test_reading_and_editing_do_not_block_the_event_loop(fresh_url, monkeypatch):
    with foldline.connect(fresh_url("sqlite")) as log:
        graph, threads = side_by_side(log, ask), set()
        graph.invoke({}, thread())
        for name in ("tail", "read", "append"):
            real = getattr(log.event_store.backend, name)
            spy = lambda *args, real=real: threads.add(threading.current_thread()) or real(*args)  # noqa: E731
            monkeypatch.setattr(log.event_store.backend, name, spy)

        async def use():
            await graph.aupdate_state(thread(), {"n": 1})
            return (await graph.aget_state(thread())).values, [
                s async for s in graph.aget_state_history(thread())
            ]

        values, history = asyncio.run(use())
    assert (values["n"], len(history)) == (1, 3)
    assert threads and threading.main_thread() not in threads


def test_a_long_history_comes_whole(log):
    builder = StateGraph(State).add_node("a", lambda state: {"n": state["n"] + 1}).add_edge(START, "a")
    graph = builder.add_conditional_edges("a", lambda state: "a" if state["n"] < 2100 else END).compile(log)
    graph.invoke({"n": 0}, thread())
    assert [state.metadata["step"] for state in graph.get_state_history(thread())] == list(
        range(2100, -2, -1)
    )
    assert sum(1 for _ in graph.get_state_history(thread(), limit=2001)) == 2001


@pytest.mark.parametrize("kind", ["join", "router", "effect", "subgraph that asks"])
def test_the_work_of_a_fan_out_grows_with_its_size(log, kind):
    """Counted in calls and lines of Python, which do not depend on the machine."""
    charge = effect(lambda n: n, name="charge")

    async def work(state):
        return {"seen": [kind == "subgraph that asks" and interrupt("?")]}

    node = {"subgraph that asks": chain(None, work), "effect": lambda state: {"seen": [charge(1)]}}.get(
        kind, work
    )
    builder = StateGraph(State).add_node("work", node).add_node(note("other")).add_node(note("end"))
    builder.add_conditional_edges(START, lambda state: [Send("work", {})] * state["n"] + ["other"])
    builder.add_edge(["work", "other"], "end")
    if kind == "router":
        builder.add_conditional_edges("work", lambda state: state["n"] and END)
    graph = builder.compile(log)

    async def run(config, size):
        async for _ in graph.astream({"n": size}, config, stream_mode=["values", "updates", "tasks"]):
            pass
        if asked := graph.get_state(config, subgraphs=True).interrupts:
            await graph.ainvoke(Command(resume={question.id: 1 for question in asked}), config)

    def cost(size):
        lines = [0]

        def count(frame, event, arg):
            lines[0] += 1
            return count

        earlier = sys.gettrace()
        sys.settrace(count)
        try:
            asyncio.run(run(thread(str(size)), size))
        finally:
            sys.settrace(earlier)
        assert len(log.thread(str(size)).values["seen"]) == size + 2
        return lines[0]

    cost(1)
    assert cost(400) < 4.6 * cost(100)
