"""Faults of graphs and state that peers have shipped. Each is tried on every log."""

import math
import operator
import sys
import uuid
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, TypedDict
from zoneinfo import ZoneInfo

import pytest
from flows import State, chain, side_by_side, thread
from graphs.nodes import ask, note

import foldline
from foldline import END, START, Command, Send, StateGraph


@pytest.fixture
def restart(log, log_url):
    """Gives the log as a new process finds it: nothing that was folded is at hand."""
    if log_url == "memory:":
        yield lambda: (log.event_store.cache.take("t"), log)[1]
    else:
        with foldline.connect(log_url) as other:
            yield lambda: other


def test_a_router_that_raises_runs_again_without_its_node(log):
    routes, runs = iter([KeyError("down"), END]), []

    def route(state):
        if isinstance(route := next(routes), Exception):
            raise route
        return route

    builder = StateGraph(State).add_node("a", lambda state: runs.append(1) or {"n": 1}).add_edge(START, "a")
    graph = builder.add_conditional_edges("a", route).compile(log)
    with pytest.raises(KeyError):
        graph.invoke({}, thread())
    assert (log.thread("t").status, graph.get_state(thread()).next) == ("failed", ("a",))
    assert graph.invoke(None, thread()) == {"n": 1, "seen": []}
    assert (runs, next(routes, "used up")) == ([1], "used up")


@pytest.mark.parametrize("to", ["nowhere", Send("nowhere", {})], ids=["name", "send"])
def test_a_router_or_a_goto_that_names_no_node(log, to):
    routed = (
        StateGraph(State).add_node(note("a")).add_edge(START, "a").add_conditional_edges("a", lambda s: to)
    )
    sent = StateGraph(State).add_node("a", lambda state: Command(goto=to)).add_edge(START, "a")
    for name, builder in (("routed", routed), ("sent", sent)):
        with pytest.raises(foldline.UnknownNode, match="nowhere"):
            builder.compile(log).invoke({}, thread(name))
        assert log.thread(name).status == "failed"


def test_two_branches_that_write_one_plain_key(log):
    def one(state):
        return {"n": 1}

    def two(state):
        return {"n": 2}

    graph = side_by_side(log, one, two)
    with pytest.raises(foldline.InvalidUpdateError, match="one and two both wrote 'n'"):
        graph.invoke({"value": "in"}, thread())
    assert graph.get_state(thread()).values["value"] == log.thread("t").values["value"] == "in"
    assert len(list(graph.get_state_history(thread()))) == 2

    def two(state):
        return {"seen": [2]}

    assert side_by_side(log, one, two).invoke(None, thread()) == {"n": 1, "value": "in", "seen": [2]}


def test_mutation_changes_neither_the_state_nor_what_siblings_see(log):
    kept = {"items": [1]}

    def vandal(state):
        state["value"]["items"].append("argument")
        kept["items"].append("earlier result")

    builder = StateGraph(State).add_node("first", lambda state: {"value": kept}).add_edge(START, "first")
    builder.add_node(vandal).add_node("witness", lambda state: {"seen": state["value"]["items"]})
    graph = builder.add_edge("first", "vandal").add_edge("first", "witness").compile(log)
    result = graph.invoke({}, thread() | {"max_concurrency": 1})
    assert result == log.thread("t").values == {"value": {"items": [1]}, "seen": [1]}


def test_past_states_outlive_a_reducer_that_invents_ids_or_is_changed(log, restart):
    def deployed(log, reducer):
        class Rows(TypedDict):
            rows: Annotated[list, reducer]

        return StateGraph(Rows).add_node("a", lambda state: {"rows": ["x"]}).add_edge(START, "a").compile(log)

    graph = deployed(log, lambda old, new: old + [(uuid.uuid4(), row) for row in new])
    streamed = list(graph.stream({"rows": ["in"]}, thread(), stream_mode="values"))
    changed = deployed(restart(), lambda old, new: new)
    assert changed.invoke({}, thread()) == {"rows": ["x"]}
    assert [state.values for state in changed.get_state_history(thread())][-2:-4:-1] == streamed


def test_the_branches_of_a_fork_do_not_share_a_list(log):
    graph = chain(log, note("a"), note("b"))
    graph.invoke({}, thread())
    end, middle, *_ = graph.get_state_history(thread())
    left, right = (graph.update_state(middle.config, {"seen": [side]}) for side in ("left", "right"))
    assert graph.invoke(None, left)["seen"] == ["a", "left", "b"]
    assert graph.invoke(None, right)["seen"] == ["a", "right", "b"]
    assert [graph.get_state(state.config).values["seen"] for state in (middle, end)] == [["a"], ["a", "b"]]


def test_a_deploy_adds_and_removes_keys(log, restart):
    class Later(TypedDict, total=False):
        value: Any
        added: Annotated[list, operator.add]

    side_by_side(log, ask, note("a")).invoke({"n": 1}, thread())
    builder = StateGraph(Later).add_node("ask", lambda state: ask(state) | {"added": sorted(state)})
    graph = builder.add_node(note("a")).add_edge(START, "ask").compile(restart())
    assert graph.get_state(thread()).values == {"added": []}
    assert graph.invoke(Command(resume="yes"), thread()) == {"value": "yes", "added": ["added"]}


def test_a_deploy_renames_the_node_at_which_threads_wait(log):
    def deployed(**options):
        return StateGraph(State).add_node("approve", ask, **options).add_edge(START, "approve").compile(log)

    chain(log, ask).invoke({}, thread())
    logged = len(list(log.audit("t")))
    with pytest.raises(foldline.UnknownNode, match=r"ask.*renamed_from"):
        deployed().invoke(Command(resume="yes"), thread())
    assert len(list(log.audit("t"))) == logged
    assert deployed(renamed_from="ask").get_state(thread()).next == ("approve",)
    assert list(deployed(renamed_from="ask").stream(Command(resume="yes"), thread())) == [
        {"approve": {"value": "yes"}}
    ]


def test_values_keep_their_types_over_a_restart(log, restart):
    ambiguous = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    values = [{(1, "a")}, ambiguous, Decimal("1.10"), 2**200, math.nan, "a\0b", "\ud800", {(1, 2): 3}]
    values += [1, True, 1.0, [1], [True], {"k": 1}, {"k": 1.0}]
    builder = StateGraph(State).add_node(
        "a", lambda state: {"value": values[state["n"]], "n": state["n"] + 1}
    )
    builder.add_edge(START, "a").add_conditional_edges(
        "a", lambda state: "a" if state["n"] < len(values) else END
    )
    builder.compile(log).invoke({"n": 0}, thread())
    history = list(builder.compile(restart()).get_state_history(thread()))
    assert [repr(state.values["value"]) for state in history[-3::-1]] == [*map(repr, values)]


@pytest.mark.parametrize("module, name", [("os", "system"), ("this", "Anything")])
def test_a_stored_class_name_imports_and_calls_nothing(log, restart, tmp_path, module, name):
    planted = foldline.Unloaded(f"{module}:{name}", {"command": f"touch {tmp_path}/called"})
    chain(log, ask).invoke({"seen": [planted]}, thread())
    assert chain(restart(), ask).invoke(Command(resume=1), thread())["seen"] == [planted]
    assert "this" not in sys.modules
    assert not (tmp_path / "called").exists()
