"""Parallel steps, subgraphs, forks and requests, each on its plain path."""

import asyncio

import pytest
from flows import State, chain, side_by_side, thread
from graphs.nodes import ask

import foldline
from foldline import END, START, Command, Send, StateGraph, effect, interrupt


def count(state):
    return {"n": state.get("n", 0) + 1, "seen": ["count"]}


def test_a_long_loop_opens_as_it_was_left(durable_url):
    builder = StateGraph(State).add_node(count).add_edge(START, "count")
    builder.add_conditional_edges("count", lambda state: END if state["n"] == 150 else "count")
    with foldline.connect(durable_url) as log:
        result = builder.compile(log).invoke({}, thread())
    with foldline.connect(durable_url) as log:
        assert log.thread("t").values == result == {"n": 150, "seen": ["count"] * 150}


@pytest.mark.parametrize("run", [lambda g, *a: g.invoke(*a), lambda g, *a: asyncio.run(g.ainvoke(*a))])
def test_sends_apply_in_order(log, run):
    builder = StateGraph(State).add_node("work", lambda n: {"seen": [n]})
    builder.add_conditional_edges(START, lambda state: [Send("work", n) for n in range(100)])
    assert run(builder.compile(log), {}, thread())["seen"] == list(range(100))


def test_a_pause_shows_the_writes_of_finished_siblings_and_an_edit_keeps_them(log):
    graph = side_by_side(log, count, ask)
    first = graph.invoke({}, thread())
    assert first["seen"] == graph.get_state(thread()).values["seen"] == ["count"]
    graph.update_state(thread(), {"seen": ["edit"]})
    last = graph.invoke(Command(resume={first["__interrupt__"][0].id: None}), thread())
    assert last == {"n": 1, "value": None, "seen": ["edit", "count"]}


def test_an_effect_in_a_subgraph_is_not_repeated_on_resume_or_fork(log):
    calls = []
    charge = effect(calls.append, name="charge")

    def pay(state):
        charge(1)
        return {"value": interrupt("?")}

    inner = chain(None, count, pay)

    def outer(state):
        return {"value": [inner.invoke({})["value"], inner.invoke({})["value"]]}

    graph = chain(log, outer)
    graph.invoke({}, thread())
    assert graph.get_state(thread(), subgraphs=True).tasks[0].state.next == ("pay",)
    graph.invoke(Command(resume="a"), thread())
    assert graph.invoke(Command(resume="b"), thread())["value"] == ["a", "b"]
    before = next(s for s in graph.get_state_history(thread()) if s.next == ("outer",))
    assert "__interrupt__" in graph.invoke(None, before.config)
    assert calls == [1, 1]


def test_a_duplicate_request_starts_nothing(log):
    graph = chain(log, count)
    first = graph.invoke({"request_id": "r1"}, thread())
    assert graph.invoke({"request_id": "r1"}, thread()) == first
    assert graph.invoke({"request_id": "r2"}, thread())["n"] == 2
    assert graph.invoke({"request_id": "r1"}, thread()) == first
    with pytest.raises(foldline.RequestConflict):
        graph.invoke({"request_id": "r1", "n": 9}, thread())
    assert log.thread("t").values["n"] == 2


def test_an_erased_thread_does_not_come_back(log):
    def erase(state):
        log.erase("t")

    with pytest.raises(foldline.ThreadErased):
        chain(log, count, erase).invoke({}, thread())
    assert (log.thread("t").status, log.thread("t").values) == ("erased", {})
    log.delete_thread("t")
    assert chain(log, count).invoke({}, thread())["n"] == 1
