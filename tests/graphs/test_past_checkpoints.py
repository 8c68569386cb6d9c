"""`get_state` at a past checkpoint gives what the history has, in whatever order it is asked."""

import gc
import operator
import random
import tracemalloc
from typing import Annotated, TypedDict

import pytest

from foldline import END, START, StateGraph, connect
from foldline.graph import _past_checkpoints as past
from foldline.types import Command, interrupt

THREAD = {"configurable": {"thread_id": "t"}, "recursion_limit": 2000}


class State(TypedDict):
    n: int
    text: Annotated[str, operator.add]


def counting(log, last, text="x", asks=()):
    def step(state):
        return {"n": state["n"] + 1, "text": interrupt("which?") if state["n"] in asks else text}

    inner = (
        StateGraph(State).add_node("copy", lambda state: {"n": state["n"]}).add_edge(START, "copy").compile()
    )
    builder = StateGraph(State).add_node(step).add_edge(START, "step")
    builder.add_node("sub", lambda state: {"n": inner.invoke({"n": state["n"]})["n"]}).add_edge("sub", "step")
    builder.add_conditional_edges(
        "step", lambda s: END if s["n"] >= last else "step" if s["n"] % 9 else "sub"
    )
    return builder.compile(log)


@pytest.mark.parametrize("room", [2**26, 2**15])
def test_in_any_order_while_the_thread_goes_on(core_url, room, monkeypatch):
    monkeypatch.setattr(past, "_MAX_BYTES", room)
    rng = random.Random(0)

    def check():
        history = list(graph.get_state_history(THREAD))
        inner = [task.state for state in history for task in state.tasks if task.state]
        states = history + [state for config in inner for state in graph.get_state_history(config)]
        for state in [history[0], *rng.sample(states, min(len(states), 40)), *history[1::-1]]:
            assert graph.get_state(state.config) == state
        return history

    with connect(core_url) as log:
        graph = counting(log, 70, asks=(20, 50))
        graph.invoke({"n": 0}, THREAD)
        check()
        graph.invoke(Command(resume="a"), THREAD)
        check()
        graph.update_state(THREAD, {"text": "edit"})
        check()
        graph.invoke(Command(resume="b"), THREAD)
        graph.invoke(None, THREAD | graph.update_state(check()[30].config, {"text": "fork"}))
        check()


def test_nothing_is_given_of_an_erased_thread():
    with connect("memory:") as log:
        graph = counting(log, 5)
        graph.invoke({"n": 0}, THREAD)
        old = list(graph.get_state_history(THREAD))[2].config
        assert [graph.get_state(old).values["text"] for _ in range(3)] == ["xxx"] * 3
        log.delete_thread("t")
        assert graph.get_state(old).values == {}
        counting(log, 5, text="y").invoke({"n": 0}, THREAD)
        assert "x" not in graph.get_state(old).values.get("text", "")


def test_a_thread_is_read_a_few_times_for_all_its_checkpoints(monkeypatch):
    with connect("memory:") as log:
        graph, backend, pages = counting(log, 300), log.event_store.backend, []
        graph.invoke({"n": 0}, THREAD)
        states, read = list(graph.get_state_history(THREAD)), backend.read
        monkeypatch.setattr(backend, "read", lambda *args: pages.append(read(*args)) or pages[-1])
        for state in random.Random(0).sample(states, len(states)):
            graph.get_state(state.config)
        assert sum(map(len, pages)) < 3 * backend.head("t").position


def test_memory_stays_bounded_when_each_step_copies_a_long_text(monkeypatch):
    monkeypatch.setattr(past, "_MAX_BYTES", 2**21)
    with connect("memory:") as log:
        graph = counting(log, 200)
        graph.invoke({"n": 0, "text": "x" * 100_000}, THREAD)
        configs = [state.config for state in graph.get_state_history(THREAD)]
        tracemalloc.start()
        try:
            for config in configs[::20]:
                graph.get_state(config)
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] < 2**21
        finally:
            tracemalloc.stop()
