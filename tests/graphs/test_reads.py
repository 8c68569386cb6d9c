"""A function is given only the parts of the state that its code can look at, and cannot tell."""

import copy
import operator
from typing import Annotated, Any, TypedDict

import pytest
from flows import thread
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool

from foldline import END, START, Command, StateGraph, register_type
from foldline.graph import MessagesState
from foldline.prebuilt import InjectedState, ToolNode, tools_condition

opened = []


class Probe:
    """Notes each copy that is made of it."""

    def __init__(self, name):
        self.name = name

    def __eq__(self, other):
        return type(other) is Probe and other.name == self.name


register_type(Probe, lambda probe: probe.name, lambda name: opened.append(name) or Probe(name))


class State(TypedDict, total=False):
    n: int
    rows: list
    other: list
    out: Any


def names(value):
    return [probe.name for probe in value]


def through_a_variable(state):
    rows = state.get("rows", [])
    return {"out": rows[-1].name if rows else None}


def variable_that_is_passed_on(state):
    rows = state["rows"]
    return {"out": [rows[-1].name, len(rows)]}


def assigns(state):
    state["n"] += 1
    state["out"] = "set"
    return state


def appends(state):
    state["rows"] += [state["rows"][-1]]
    return state


def keeps_the_display(state):
    result = {**state, "n": 1}
    return {"out": len(result["other"])}


def returns_and_looks(state):
    try:
        return {**state}
    finally:
        state["rows"].pop()


class Methods:
    def node(self, state):
        return {"out": state["rows"][-1].name}


NODES = [
    (lambda s: {"out": s["rows"][-1].name}, "c"),
    (lambda s: {"out": [s["rows"][-2].name, s["rows"][-1].name]}, "bc"),
    (lambda s: {"out": names(s["rows"][-2:])}, "bc"),
    (lambda s: {"out": names(s["rows"][-9:])}, "abc"),
    (lambda s: {"out": names(s["rows"][-0:])}, "abc"),
    (lambda s: {"out": names(s["rows"][-1::-1])}, "abc"),
    (lambda s: {"out": names(s["rows"][:-1])}, "abc"),
    (lambda s: {"out": s["rows"][0].name + s["rows"][-1].name}, "abc"),
    (lambda s: {"out": names(s["rows"] or [])}, "abc"),
    (lambda s: {"out": (s["rows"] if s["n"] else s["other"])[-1].name}, None),
    (through_a_variable, "c"),
    (variable_that_is_passed_on, "abc"),
    (Methods().node, "c"),
    (lambda s: s, ""),
    (lambda s: {**s, "n": s["n"] + 1}, ""),
    (lambda s: {"n": 7, **s, "out": [n for n in range(3) if n] if s["n"] else None}, ""),
    (lambda s: {**s, "out": s["rows"][-1].name}, "abc"),
    (assigns, ""),
    (appends, "abc"),
    (returns_and_looks, "abcx"),
    (keeps_the_display, "abcx"),
    (lambda s: {"out": {**s}}, "abcx"),
    (lambda s: {"out": names({**s}["other"])}, "abcx"),
    (lambda s: {**s, "out": {"out": 1}}["out"], "abcx"),
    (lambda s: {**{**s}.copy()}, "abcx"),
    (lambda s: {k: v for k, v in {**s}.items() if v != [Probe("x")]}, "abcx"),
    (lambda s: {**s} if {**s} != {} else None, "abcx"),
]


@pytest.mark.parametrize(("node", "copied"), NODES)
def test_a_node_gives_what_it_would_on_the_whole_state(memory, node, copied):
    class Nothing(TypedDict):
        n: int

    state = {"n": 1, "rows": [*map(Probe, "abc")], "other": [Probe("x")]}
    expected = state | node(copy.deepcopy(state))
    graph = StateGraph(State, output_schema=Nothing).add_node("node", node).add_edge(START, "node")
    graph = graph.compile(memory)
    opened.clear()
    graph.invoke(state, thread())
    assert copied in (None, "".join(opened))
    assert graph.get_state(thread()).values == expected


def test_a_key_that_is_handed_on_counts_as_written(memory):
    class Reduced(TypedDict):
        n: int
        items: Annotated[list, operator.add]

    graph = StateGraph(Reduced).add_node("node", lambda s: {**s, "n": 1}).add_edge(START, "node")
    chunks = graph.compile(memory).stream({"items": [[0]]}, thread(), stream_mode=["updates", "values"])
    assert [chunk for _, chunk in chunks][1:] == [
        {"node": {"n": 1, "items": [[0]]}},
        {"n": 1, "items": [[0], [0]]},
    ]


@tool
def blind() -> str:
    """Takes nothing."""
    return "nothing"


@tool
def seeing(messages: Annotated[list, InjectedState("messages")]) -> Command:
    """Hands the whole chat back."""
    return Command(update={"messages": [*messages, ToolMessage(str(len(messages)), tool_call_id="c")]})


@pytest.mark.parametrize(("name", "reply", "copied"), [("blind", "nothing", []), ("seeing", "2", ["old"])])
def test_a_tool_node_copies_the_chat_only_for_a_tool_that_asks_for_it(memory, name, reply, copied):
    def model(state):
        return {"messages": [AIMessage("", tool_calls=[{"name": name, "args": {}, "id": "c"}])]}

    builder = StateGraph(MessagesState).add_node(model).add_node(ToolNode([blind, seeing]))
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", END)
    question = HumanMessage("well?", additional_kwargs={"probe": Probe("old")})
    opened.clear()
    chunks = builder.compile(memory).stream({"messages": [question]}, thread(), stream_mode="messages")
    assert [message.content for message, _ in chunks] == ["", reply]
    assert [*dict.fromkeys(opened)] == copied
