"""The tree of checkpoints, and the results of their tasks, after edits and copies."""

import operator
from typing import Annotated, TypedDict

import pytest

import foldline
from foldline import START

THREAD = {"configurable": {"thread_id": "1"}}


class State(TypedDict):
    trail: Annotated[list, operator.add]


def wrote(word):
    return {"trail": [word]}


def paused(lib):
    """a, then b and c side by side, then d. It stands before b and c."""
    builder = lib.StateGraph(State)
    for name in "abcd":
        builder.add_node(name, lambda state, name=name: wrote(name))
    for source, target in ((START, "a"), ("a", "b"), ("a", "c"), ("b", "d")):
        builder.add_edge(source, target)
    graph = builder.compile(lib.InMemorySaver(), interrupt_before=["b"])
    graph.invoke({"trail": []}, THREAD)
    return graph


def finished(graph):
    """Runs it to its end, and gives the config of the checkpoint at which it stood."""
    stood = graph.get_state(THREAD).config
    graph.invoke(None, THREAD)
    return stood


BOTH = [(wrote("B"), "b"), (wrote("C"), "c")]
EDITS = {
    "as one of the next nodes": lambda graph: graph.update_state(THREAD, wrote("B"), "b"),
    "as the last node": lambda graph: graph.update_state(THREAD, wrote("A"), "a"),
    "plain, and going on": lambda graph: graph.invoke(None, graph.update_state(THREAD, wrote("x"))),
    "in bulk": lambda graph: graph.bulk_update_state(
        THREAD, [[(*update, None) for update in BOTH], [(wrote("D"), "d", None)]]
    ),
    "at an old checkpoint": lambda graph: graph.update_state(finished(graph), wrote("B"), "b"),
    "a copy of the newest": lambda graph: graph.update_state(THREAD, None, "__copy__"),
    "a copy that goes on": lambda g: g.invoke(None, g.update_state(finished(g), None, "__copy__")),
    "a copy with edits": lambda graph: graph.update_state(finished(graph), BOTH, "__copy__"),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_the_history_after_an_edit(agree, edit):
    def program(lib):
        edit(graph := paused(lib))
        history = list(graph.get_state_history(THREAD))[::-1]
        ids = [state.config["configurable"]["checkpoint_id"] for state in history]
        return [
            (
                state.parent_config and ids.index(state.parent_config["configurable"]["checkpoint_id"]),
                state.metadata["source"],
                state.values,
                [(task.name, task.result) for task in state.tasks],
            )
            for state in history
        ]

    assert len(agree(program)) > 3


def test_an_old_checkpoint_is_the_same_in_any_order_of_reading_and_follows_its_thread():
    graph = paused(foldline)
    stood = graph.get_state(THREAD).config
    assert [task.result for task in graph.get_state(stood).tasks] == [None, None]
    graph.invoke(None, THREAD)
    graph.invoke(None, graph.update_state(stood, wrote("x")))
    history = list(graph.get_state_history(THREAD))
    assert [task.result for task in graph.get_state(stood).tasks] == [wrote("b"), wrote("c")]
    for state in (*history, *reversed(history), *history):
        assert graph.get_state(state.config) == state
        graph.get_state(state.config).values["trail"].append("by a reader")
    graph.checkpointer.delete_thread("1")
    assert graph.get_state(stood).values == {}
