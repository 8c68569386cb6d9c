"""A plain LangGraph program, with only its imports changed."""

from typing import TypedDict

from foldline.checkpoint.memory import InMemorySaver
from foldline.graph import END, START, StateGraph
from foldline.types import Command, interrupt

CONFIG = {"configurable": {"thread_id": "req-1001"}}


class Order(TypedDict, total=False):
    request_id: str
    amount: int
    risk: str
    approval: str
    paid: bool
    events: list[str]


def validate(state: Order):
    return {"events": state.get("events", []) + ["validate"]}  # noqa: RUF005


def risk_check(state: Order):
    risk = "high" if state["amount"] > 10000 else "low"
    return {"risk": risk, "events": [*state.get("events", []), "risk_check"]}


def wait_approval(state: Order):
    approval = interrupt({"amount": state["amount"]})
    return {"approval": approval, "events": [*state.get("events", []), "wait_approval"]}


def pay(state: Order):
    return {"paid": True, "events": [*state.get("events", []), "pay"]}


def build(checkpointer):
    builder = StateGraph(Order)
    for node in (validate, risk_check, wait_approval, pay):
        builder.add_node(node.__name__, node)
    builder.add_edge(START, "validate")
    builder.add_edge("validate", "risk_check")
    builder.add_conditional_edges("risk_check", lambda s: s["risk"], {"high": "wait_approval", "low": "pay"})
    builder.add_edge("wait_approval", "pay")
    builder.add_edge("pay", END)
    return builder.compile(checkpointer=checkpointer)


def test_a_large_order_waits_for_approval(log):
    graph = build(log)
    first = graph.invoke({"request_id": "req-1001", "amount": 12000}, CONFIG)
    assert first["events"] == ["validate", "risk_check"]
    assert first["__interrupt__"][0].value == {"amount": 12000}
    assert graph.get_state(CONFIG).next == ("wait_approval",)
    assert [(t.thread_id, t.status) for t in log.threads()] == [("req-1001", "waiting")]

    last = graph.invoke(Command(resume="approved", actor="li", comment="checked"), CONFIG)
    assert last["events"] == ["validate", "risk_check", "wait_approval", "pay"]
    assert last["paid"] is True
    assert log.thread("req-1001").values == last
    assert [(e.type, e.node, e.actor) for e in log.audit("req-1001")] == [
        ("RunStarted", None, None),
        ("NodeCompleted", "validate", None),
        ("NodeCompleted", "risk_check", None),
        ("Interrupted", "wait_approval", None),
        ("Resumed", "wait_approval", "li"),
        ("NodeCompleted", "wait_approval", None),
        ("NodeCompleted", "pay", None),
        ("RunCompleted", None, None),
    ]
    history = list(graph.get_state_history(CONFIG))
    assert [snapshot.metadata["step"] for snapshot in history] == [4, 3, 2, 1, 0, -1]


def test_a_small_order_goes_straight_through():
    result = build(InMemorySaver()).invoke({"amount": 5}, CONFIG)
    assert result["events"] == ["validate", "risk_check", "pay"]
    assert "__interrupt__" not in result
