"""A function is given only the parts of the state that its code can look at, and cannot tell."""

import copy
import operator
import random
import re
import warnings
from typing import Annotated, Any, TypedDict

import pandas as pd
import pytest
from flows import thread
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.tools import tool

from foldline import END, START, Command, Overwrite, StateGraph, UnavailableValue, register_type
from foldline.graph import MessagesState
from foldline.kernel.values import Unloaded, freeze, thaw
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
    table: dict
    out: Any


class Nothing(TypedDict):
    n: int


def names(value):
    return [probe.name for probe in value]


def through_a_variable(state):
    rows = state.get("rows", [])
    return {"out": rows[-1].name if rows else None}


def variable_that_is_passed_on(state):
    rows = state["rows"]
    return {"out": [rows[-1].name, names(rows)]}


def variable_that_is_measured(state):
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
    (variable_that_is_measured, "c"),
    (lambda s: {"out": len(s["rows"])}, ""),
    (lambda s: {"out": names(s["rows"][-9:]) * len(s["rows"])}, "abc"),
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
    state = {"n": 1, "rows": [*map(Probe, "abc")], "other": [Probe("x")]}
    expected = state | node(copy.deepcopy(state))
    graph = StateGraph(State, output_schema=Nothing).add_node("node", node).add_edge(START, "node")
    graph = graph.compile(memory)
    opened.clear()
    graph.invoke(state, thread())
    assert copied in (None, "".join(opened))
    assert graph.get_state(thread()).values == expected


FRAME = pd.DataFrame({"id": [1, 2, 3, 4]})
FILTER = "id in @ids"
select = FRAME.query


def names_it_in_a_text(state):
    ids = state["rows"]
    return {"out": len(select("id in @ids")) if ids else 0}


def has_the_text_elsewhere(state):
    ids = state["rows"]
    return {"out": len(FRAME.query(FILTER)) if ids else 0}


def seems_not_to_use_it(state):
    ids = state["rows"]  # noqa: F841
    return {"out": len(select(FILTER))}


def names_the_state(state):
    return {"out": len(select("id in @state.get('rows')"))}


@pytest.mark.parametrize(
    "node", [names_it_in_a_text, has_the_text_elsewhere, seems_not_to_use_it, names_the_state]
)
def test_a_library_that_looks_a_variable_up_by_name_finds_all_of_it(memory, node):
    graph = StateGraph(State).add_node("node", node).add_edge(START, "node").compile(memory)
    assert graph.invoke({"rows": [1, 2, 3]}, thread())["out"] == 3


@pytest.mark.parametrize("nested", [False, True])
def test_code_that_is_reloaded_after_compiling_gets_what_it_now_reads(memory, nested):
    class Reduced(State, total=False):
        added: Annotated[list, operator.add]

    def node(state):
        return {"out": state["rows"][-1]}

    def router(state):
        return END

    builder = StateGraph(Reduced).add_node(node).add_node("then", lambda state: {"n": -1})
    builder.add_edge(START, "node").add_conditional_edges("node", router)
    if nested:
        builder = StateGraph(Reduced).add_node("inner", builder.compile()).add_edge(START, "inner")
    graph, state = builder.compile(memory), {"rows": [1, 2, 3], "n": 100, "added": [1]}
    assert graph.invoke(state, thread("before"))["out"] == 3
    # This is what IPython's %autoreload does.
    node.__code__ = (lambda s: {"out": sum(s["rows"]) + s.get("n", 0), "added": [2]}).__code__
    router.__code__ = (lambda s: "then" if s.get("added") == [1, 2] else END).__code__
    after = graph.invoke(state, thread("after"))
    assert (after["out"], after["n"]) == (106, -1)


LONG = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"


def marks(state):
    state["rows"][state["n"]].name = "marked"
    state["rows"][0 if state["n"] else 2] = state["table"]["C"]
    state["table"]["new"] = len(state["rows"])
    return state


def through_a_variable_by_index(state):
    rows = state["rows"]
    rows.append(rows[3])
    rows[-1].name += "!"
    return {"other": rows, "out": rows[3].name}


def asks_for_its_type(state):
    rows = state["rows"]
    rows[0] = [len(rows), type(rows).__name__]
    return {"rows": rows}


def in_a_loop(state):
    for place in (1, 2):
        state["rows"][place] = None
    return {"out": state["rows"][3].name}


def matches(state):
    match state["rows"]:
        case list():
            return {"out": "a list"}


BY_INDEX = [
    (marks, "BC"),
    (through_a_variable_by_index, "D"),
    (lambda s: {"out": s["table"]["E"].name, "other": s["rows"]}, "E"),
    (lambda s: {**s, "n": len(s["rows"]), "other": s["rows"]}, ""),
    (lambda s: {"out": names(s["rows"][slice(s["n"], 3)])}, "BC"),
    (asks_for_its_type, LONG),
    (in_a_loop, LONG),
    (matches, LONG),
    (lambda s: {"out": [s["rows"]]}, LONG),
    (lambda s: {"out": {"nested": s["rows"]}}, LONG),
    (lambda s: {"out": s["rows"] == []}, LONG),
    (lambda s: {"out": (names if s["n"] else len)(s["rows"])}, LONG),
    (lambda s: {"out": {0: 1}[s["rows"] and 0]}, LONG),
    (lambda s: {"out": s["n"] < len(s["rows"]) < 3, "n": "A" in s["table"]}, LONG),
    (lambda s: Command(update={"other": s["rows"]}), LONG),
    (eval("lambda s: {'out': len(s['rows'])}", {"len": names}), LONG),
]


@pytest.mark.parametrize(("node", "copied"), BY_INDEX)
def test_a_node_that_only_indexes_a_long_value_gives_what_it_would_on_a_copy(memory, node, copied):
    def before(state):
        """The run checks here, once, that all items can be opened."""
        opened.clear()
        return {"n": state["rows"].append and len(state["table"]) - 25}

    state = {"n": 1, "rows": [*map(Probe, LONG)], "table": {name: Probe(name) for name in LONG}}
    result = node(copy.deepcopy(state))
    builder = StateGraph(State, output_schema=Nothing).add_edge(START, "before")
    graph = builder.add_sequence([before, ("node", node)]).compile(memory)
    graph.invoke(state, thread())
    assert "".join(opened) == copied
    assert graph.get_state(thread()).values == state | (result.update if type(result) is Command else result)


TERMS = ['s["rows"]', 's["table"]', 's.get("rows", [])', "x", "y", 's["n"]', "0", "-2", '"A"', "s"]
EXPRESSIONS = [
    *("(@)[@]", "(@)[-1]", "(@)[0]", "(@)[-2:]", "len(@)", "(@ if @ else @)", "(@ or @)", "(not @)", "[@]"),
    *('{"rows": @}', '{**@, "out": @}', "(@ == @)", "repr(@)", "(y := @)", "(@).append(@)", "[*(@)]"),
]
STATEMENTS = [
    *("x = @", 'x = s["rows"]', "(@)[@] = @", 's["rows"][@] = @', "x[0] += @", 's["out"] = @', "x, y = @, @"),
    *("if @: return s", "for i in (0, 1): x[i] = @", "del (@)[0]", "x.append(@)"),
]
RESULTS = ["s", '{"out": @}', '{**s, "other": @}', '{"rows": x, "out": @}']


def test_generated_nodes_give_what_they_would_on_a_copy(memory):
    def filled(form, depth):
        def part(_):
            is_term = not depth or chance.random() < 0.5
            return chance.choice(TERMS) if is_term else filled(chance.choice(EXPRESSIONS), depth - 1)

        return re.sub("@", part, form)

    chance, compared = random.Random(1), 0
    state = {"n": 1, "rows": [[name] for name in LONG], "table": {name: [name] for name in LONG}}
    while compared < 300:
        lines = [*chance.choices(STATEMENTS, k=chance.randint(0, 2)), f"return {chance.choice(RESULTS)}"]
        source = "\n ".join(["def node(s):", "x = y = [[0]]", *(filled(line, 2) for line in lines)])
        try:
            with warnings.catch_warnings(action="ignore"):
                exec(source, defined := {})
            result = defined["node"](copy.deepcopy(state))
            expected = state | thaw(
                freeze({key: result[key] for key in result if key in State.__annotations__})
            )
        except Exception:  # not a working program
            continue
        graph = StateGraph(State).add_node(defined["node"]).add_edge(START, "node").compile(memory)
        compared += 1
        assert graph.invoke(state, thread(str(compared))) == expected, source


def test_a_message_that_is_appended_in_place_is_streamed(memory):
    def node(state):
        state["rows"].append(AIMessage("new"))
        return {"rows": state["rows"], "other": [state["rows"][0]]}

    graph = StateGraph(State).add_node(node).add_edge(START, "node").compile(memory)
    chunks = graph.stream({"rows": [AIMessage(n, id=n) for n in LONG]}, thread(), stream_mode="messages")
    assert [message.content for message, _ in chunks] == ["new"]


@pytest.mark.parametrize("first", [list, Overwrite])
def test_a_chat_that_is_changed_in_place_is_merged_by_id(memory, first):
    def opens(state):
        return {"messages": first([HumanMessage(name, id=name) for name in LONG])}

    def changes(state):
        state["messages"][1].content = "changed"
        state["messages"].append(("user", "new"))
        state["messages"].append(RemoveMessage("C"))
        return state

    builder = StateGraph(MessagesState).add_sequence([opens, changes, ("same", lambda state: {**state})])
    chat = builder.add_edge(START, "opens").compile(memory).invoke({}, thread())["messages"]
    assert [message.content for message in chat] == ["A", "changed", *LONG[3:], "new"]
    assert chat[-1].id


def test_a_node_does_not_start_on_an_item_whose_class_is_missing(memory):
    started = []

    def node(state):
        started.append(True)
        return {"out": state["rows"][state["n"]]}

    graph = StateGraph(State).add_node(node).add_edge(START, "node").compile(memory)
    with pytest.raises(UnavailableValue, match="gone:Row"):
        graph.invoke({"n": 0, "rows": [Unloaded("gone:Row", {})] * 30}, thread())
    assert not started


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
