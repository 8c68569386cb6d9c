import html
import json
import re
from typing import Literal, TypedDict

import pytest

import foldline
from foldline import END, START, StateGraph
from foldline.projections.diagram import mermaid


class State(TypedDict):
    n: int


def idle(state):
    return {}


def nested(lib):
    def choose(state) -> Literal["left", "right"]: ...

    core = lib.StateGraph(State).add_sequence([("i", idle), ("j", idle)]).add_edge(START, "i").compile()
    forked = lib.StateGraph(State).add_node("left", core).add_node("right", idle)
    forked.add_conditional_edges(START, choose).add_edge("left", END).add_edge("right", END)
    builder = lib.StateGraph(State).add_node("a b", idle, metadata={"team": "x"}).add_edge(START, "a b")
    builder.add_node("sub", forked.compile()).add_node("last", idle, defer=True)
    return builder.add_conditional_edges("a b", idle, {1: "sub", 2: END}).add_edge("sub", "last").compile()


@pytest.mark.parametrize("xray", [False, 1, True])
def test_nodes_and_edges(agree, xray):
    def program(lib):
        drawing = nested(lib).get_graph(xray=xray)
        edges = sorted(json.dumps(edge, sort_keys=True) for edge in drawing.to_json()["edges"])
        nodes = {id: (node.name, node.metadata) for id, node in drawing.nodes.items()}
        return nodes, sorted(map(tuple, drawing.edges), key=str), edges

    assert ("sub:left:i" in agree(program)[0]) is (xray is True)


@pytest.mark.parametrize(
    "name",
    [
        "end",
        "o",
        'a") --> b',
        "<b>x</b>",
        "**x**",
        "_x_",
        "`x`",
        "a#35;",
        "%%{init}%%",
        "direction LR",
        "审批",
    ],
)
def test_a_name_stays_text(name):
    builder = StateGraph(State).add_node(name, idle).add_conditional_edges(START, idle, {f"{name}\n!": name})
    chart = builder.compile().get_graph().draw_mermaid(with_styles=False)
    labels = re.findall(r'"([^"]*)"', chart)
    assert [html.unescape(label.replace("#", "&#")) for label in labels] == [
        "start",
        name,
        "end",
        f"{name}\n!",
    ]
    assert all(re.fullmatch(r"([^\W_]| |#\d+;)*", label) and "direction LR" not in label for label in labels)
    assert "  N1 --> __end__;" in chart


def test_taken_nodes_and_a_router_that_declares_no_targets():
    graph = (
        StateGraph(State).add_node("a", idle).add_node("b", idle).add_conditional_edges(START, idle).compile()
    )
    chart = mermaid(graph.plan.shape, taken=["b", "gone"])
    assert 'N3("any node");' in chart and "__start__ -.-> N3;" in chart and "class b taken;" in chart


def test_a_notebook_is_given_mermaid():
    drawing = nested(foldline).get_graph()
    assert drawing._repr_mimebundle_(include=None)["text/vnd.mermaid"] == drawing.draw_mermaid()


def test_a_picture_is_drawn_without_a_network(tmp_path, monkeypatch):
    monkeypatch.delattr("socket.socket")
    graph = nested(foldline)
    closed = graph.get_graph().draw_mermaid_png(output_file_path=tmp_path / "graph.png")
    assert closed.startswith(b"\x89PNG") and (tmp_path / "graph.png").read_bytes() == closed
    opened = graph.get_graph(xray=True).draw_mermaid_png()
    assert int.from_bytes(opened[20:24]) > int.from_bytes(closed[20:24]) > 100  # their heights


def test_ascii_art_is_langgraphs(agree):
    def program(lib):
        builder = lib.StateGraph(State).add_sequence([("first", idle), ("second", idle)])
        return builder.add_edge(lib.START, "first").compile().get_graph().draw_ascii()

    assert "| second |" in agree(program)
