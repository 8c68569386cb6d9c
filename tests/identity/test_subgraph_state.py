"""A subgraph with `checkpointer=True` keeps a state of its own, and that state travels in time."""

from typing import Any, TypedDict

import pytest
from flows import thread

from foldline import StateGraph, interrupt


def test_two_subgraphs_that_one_node_calls_keep_separate_state(app):
    def keeping(name):
        async def note(state):
            return {"seen": [name]}

        note.__name__ = name
        return app.subgraph(note, checkpointer=True)

    graphs = [keeping("fruit"), keeping("vegetables")]

    async def both(state):
        return {"value": [(await app.invoke(graph, {}))["seen"] for graph in graphs]}

    graph = app.graph(both)
    assert app.run(graph, {}).values["value"] == [["fruit"], ["vegetables"]]
    assert app.run(graph, {}).values["value"] == [["fruit"] * 2, ["vegetables"] * 2]


class Outer(TypedDict, total=False):
    n: int
    value: Any


def nested(app, depth, *bodies):
    """The bodies, in a subgraph that is `depth` levels down. Only it has the key `seen`."""
    graph = app.subgraph(*bodies, checkpointer=True)
    for checkpointer in [True] * (depth - 1) + [app.log]:
        builder = StateGraph(Outer).add_sequence([("quote", lambda state: None), ("inner", graph)])
        graph = builder.set_entry_point("quote").compile(checkpointer)
    return graph


def before(graph, node, config=None):
    return [past for past in graph.get_state_history(config or thread()) if past.next == (node,)]


async def double(state):
    return {"n": state["n"] * 2, "seen": [state["n"]]}


async def tell(state):
    return {"value": state["seen"]}


async def confirm(state):
    return {"value": interrupt("right?")}


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_fork_before_it_runs_it_on_the_edited_input_from_the_state_that_it_had_then(flat, depth):
    graph = nested(flat, depth, double, tell)
    for price in (1, 10):
        flat.run(graph, {"n": price})
    fork = graph.update_state(before(graph, "inner")[0].config, {"n": 50})
    assert flat.run(graph, None, fork).values == {"n": 100, "value": [1, 50]}


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_replay_of_an_earlier_run_does_not_see_what_later_runs_left_in_it(flat, depth):
    graph = nested(flat, depth, double, tell)
    for price in (1, 10, 100):
        flat.run(graph, {"n": price})
    assert flat.run(graph, None, before(graph, "inner")[1].config).values["value"] == [1, 10]


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_replay_from_before_it_asks_again(flat, depth):
    graph = nested(flat, depth, double, confirm)
    flat.run(graph, {"n": 10})
    flat.answer(graph, "right?", "first")
    flat.run(graph, None, before(graph, "inner")[0].config)
    assert flat.answer(graph, "right?", "second").values == {"n": 20, "value": "second"}


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_fork_inside_it_runs_on_from_there_and_asks_again(flat, depth):
    graph = nested(flat, depth, double, confirm)
    flat.run(graph, {"n": 10})
    innermost = graph.get_state(thread(), subgraphs=True)
    for _ in range(depth):
        innermost = innermost.tasks[0].state
    flat.answer(graph, "right?", "first")
    inside = thread(checkpoint_ns=innermost.config["configurable"]["checkpoint_ns"])
    flat.run(graph, None, graph.update_state(before(graph, "double", inside)[0].config, {"n": 50}))
    assert flat.answer(graph, "right?", "second").values == {"n": 100, "value": "second"}


@pytest.mark.parametrize("depth", [1, 3])
def test_a_replay_reuses_the_payment_that_it_made(flat, depth):
    async def settle(state):
        return {"value": await flat.pay("A")}

    graph = nested(flat, depth, double, settle)
    flat.run(graph, {"n": 10})
    flat.run(graph, None, before(graph, "inner")[0].config)
    flat.assert_done("receipt of A", "A")


@pytest.mark.parametrize("depth", [1, 3])
def test_an_edit_as_an_earlier_node_calls_it_anew_and_reuses_its_payment(flat, depth):
    async def settle(state):
        return {"value": await flat.pay("A")}

    graph = nested(flat, depth, double, settle)
    flat.run(graph, {"n": 10})
    graph.update_state(thread(), {"n": 50}, as_node="quote")
    assert flat.run(graph).values["n"] == 100
    flat.assert_done("receipt of A", "A")


@pytest.mark.parametrize("depth", [1, 3])
def test_an_edit_that_replaces_the_step_in_which_it_waits_calls_it_anew(flat, depth):
    graph = nested(flat, depth, double, confirm)
    flat.run(graph, {"n": 10})
    graph.update_state(thread(), {"n": 50}, as_node="quote")
    flat.run(graph)
    assert flat.answer(graph, "right?").values["n"] == 100
