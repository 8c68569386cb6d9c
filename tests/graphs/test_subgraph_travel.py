"""Subgraphs with `checkpointer=True` go back in time as on LangGraph, from every checkpoint."""

import itertools
import operator
from typing import Annotated, TypedDict

import pytest
from flows import thread
from graphs.peers import assert_agreement, library


class Shared(TypedDict, total=False):
    price: int
    laps: int
    left: list
    right: list


def line(lib, *nodes):
    return lib.StateGraph(Shared).add_sequence(nodes).set_entry_point(nodes[0][0])


def keeper(lib, side, asks, inside=None, level=0):
    """Remembers each price and answer that it is given, and writes all of that to the key `side`."""
    memory = f"memory_{level}"

    def remember(state):
        return {memory: [state["price"] * 2]}

    def report(state):
        answers = [lib.interrupt(f"{side} {state[memory]}")] if asks and not inside else []
        return {memory: answers, side: state[memory] + answers + ([state[side]] if inside else [])}

    schema = TypedDict("Private", {"price": int, side: list, memory: Annotated[list, operator.add]})
    builder = lib.StateGraph(schema, output_schema=TypedDict("Output", {side: list}))
    builder.add_sequence([remember, *([("deeper", inside)] if inside else []), report])
    return builder.set_entry_point("remember").compile(checkpointer=True)


def quote(state):
    return {"laps": 0}


def alone(lib, asks):
    return line(lib, ("quote", quote), ("inner", keeper(lib, "left", asks)))


def three_deep(lib, asks):
    graph = None
    for level in range(3):
        graph = keeper(lib, "left", asks, graph, level)
    return line(lib, ("quote", quote), ("inner", graph))


def in_a_loop(lib, asks):
    builder = alone(lib, asks).add_node("lap", lambda s: {"laps": s["laps"] + 1, "price": s["price"] + 1})
    return builder.add_edge("inner", "lap").add_conditional_edges(
        "lap", lambda state: "inner" if state["laps"] < 2 else lib.END
    )


def side_by_side(lib, asks):
    return alone(lib, asks).add_node("other", keeper(lib, "right", asks)).add_edge("quote", "other")


def called_in_turn(lib, asks):
    left, right = keeper(lib, "left", asks), keeper(lib, "right", asks)
    return line(lib, ("quote", quote), ("inner", lambda s: left.invoke(s) | right.invoke(s)))


def to_the_end(lib, graph, input, config, answer):
    """What is asked on the way, and the output."""
    asked = []
    while questions := (output := graph.invoke(input, config)).get("__interrupt__"):
        asked.append(sorted(question.value for question in questions))
        assert len(asked) < 10
        input, config = lib.Command(resume={question.id: answer for question in questions}), thread()
    return asked, output


def with_two_runs(lib, shape, asks):
    graph = shape(lib, asks).compile(lib.InMemorySaver())
    return graph, [to_the_end(lib, graph, {"price": price}, thread(), "first") for price in (1, 10)]


def steps_of(graph, config):
    return [past for past in graph.get_state_history(config) if past.next not in ((), ("__start__",))]


def travel(lib, graph, start, edit):
    """Goes on from the checkpoint, and then shows in one more run what the subgraphs have kept."""
    config = graph.update_state(start.config, {"price": 50}) if edit else start.config
    yield start.next, to_the_end(lib, graph, None, config, "second")
    yield to_the_end(lib, graph, {"price": 7}, thread(), "third")


EDITS = pytest.mark.parametrize("edit", [False, True], ids=["replay", "fork"])
PROGRAMS = [
    *itertools.product([alone, three_deep, in_a_loop, side_by_side], [False, True]),
    (called_in_turn, False),  # after a pause in the first, LangGraph gives the second one's last output again
]


@EDITS
@pytest.mark.parametrize(("shape", "asks"), PROGRAMS)
def test_from_each_checkpoint_of_the_parent(shape, asks, edit):
    def program(lib):
        graph, outputs = with_two_runs(lib, shape, asks)
        yield outputs
        for index in range(len(steps_of(graph, thread()))):
            graph, _ = with_two_runs(lib, shape, asks)
            start = steps_of(graph, thread())[index]
            # If the subgraph does not run on the new branch, LangGraph gives it the state of the old one.
            is_past_it = start.next == ("lap",) and start.values["laps"] == 1
            yield from itertools.islice(travel(lib, graph, start, edit), 1 if is_past_it else None)

    assert_agreement(program)


@EDITS
@pytest.mark.parametrize("node", ["remember", "report"])
@pytest.mark.parametrize(("shape", "depth"), [(alone, 1), (three_deep, 3), (in_a_loop, 1)])
def test_from_a_checkpoint_inside(shape, depth, node, edit):
    def program(lib):
        graph, _ = with_two_runs(lib, shape, asks=True)
        graph.invoke({"price": 20}, thread())
        inside = graph.get_state(thread(), subgraphs=True)
        for _ in range(depth):
            inside = inside.tasks[0].state
        place = thread(checkpoint_ns=inside.config["configurable"]["checkpoint_ns"])
        start = next(past for past in steps_of(graph, place) if past.next == (node,))
        yield to_the_end(lib, graph, lib.Command(resume="first"), thread(), "first")
        yield from travel(lib, graph, start, edit)

    assert_agreement(program)


def test_a_branch_on_which_it_does_not_run_does_not_inherit_the_state_of_another():
    lib = library("foldline")
    graph, _ = with_two_runs(lib, in_a_loop, asks=False)
    *_, start = (past for past in steps_of(graph, thread()) if past.next == ("lap",) and past.values["laps"])
    _, (_, output) = travel(lib, graph, start, edit=False)
    assert output["left"] == [2, 4, 14, 16]
