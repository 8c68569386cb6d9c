"""An order that waits for a manager, is charged once, and is refunded if it cannot be confirmed.

    validate -> risk_check -> [wait_approval] -> pay -> notify

Put your own provider's client in place of `payments`, and run it:

    graph = builder.compile(checkpointer=connect("sqlite:///orders.db"), name="orders")
    graph.invoke(order, {"configurable": {"thread_id": order["request_id"]}})
"""

from datetime import timedelta
from typing import Literal, TypedDict

from foldline import END, NOT_DONE, START, Abort, RetryPolicy, StateGraph, effect, effect_key, interrupt
from foldline.demo.client import CardDeclined, Receipt, Undeliverable, payments


class Order(TypedDict, total=False):
    request_id: str
    customer: str
    item: str
    amount: int
    risk: Literal["low", "high"]
    approval: Literal["approved", "rejected"]
    receipt: Receipt
    notified: bool


# Calls to the outside are effects. Each is logged before it starts, and never repeated on a guess.


def find_charge(request_id: str, amount: int) -> object:
    """After a crash or a timeout: did the provider take the money?"""
    return payments.find_charge(effect_key()) or NOT_DONE


def refund(receipt: Receipt, request_id: str, amount: int) -> None:
    payments.refund(receipt["id"], idempotency_key=effect_key())


@effect(
    key=lambda request_id, amount: f"{request_id}:pay",
    timeout=3,
    fails_on=CardDeclined,
    reconcile=find_charge,
    compensate=refund,
)
def charge(request_id: str, amount: int) -> Receipt:
    return payments.charge(amount, idempotency_key=effect_key())


@effect(
    key=lambda request_id, customer: f"{request_id}:notify",
    timeout=3,
    fails_on=Undeliverable,
    retry=RetryPolicy(max_attempts=2, initial_interval=0.1, jitter=False),
)
def send_receipt(request_id: str, customer: str) -> None:
    payments.send_receipt(customer, idempotency_key=effect_key())


# Nodes are plain functions. One may run again after a crash; its effects then return what was logged.


def validate(order: Order) -> Order:
    if order["amount"] <= 0:
        raise Abort("the amount must be more than zero")
    return {}


def risk_check(order: Order) -> Order:
    return {"risk": "high" if order["amount"] > 10_000 else "low"}


def wait_approval(order: Order) -> Order:
    approval = interrupt(
        {"customer": order["customer"], "item": order["item"], "amount": order["amount"]},
        name="manager",
        choices=["approved", "rejected"],
        timeout=timedelta(days=3),
        default="rejected",
    )
    return {"approval": approval}


def pay(order: Order) -> Order:
    return {"receipt": charge(order["request_id"], order["amount"])}


def notify(order: Order) -> Order:
    send_receipt(order["request_id"], order["customer"])
    return {"notified": True}


builder = StateGraph(Order)
builder.add_node(validate)
builder.add_node(risk_check)
builder.add_node(wait_approval)
builder.add_node(pay)
builder.add_node(notify, on_failure="compensate")  # if it fails for good, the charge is refunded

builder.add_edge(START, "validate")
builder.add_edge("validate", "risk_check")
builder.add_conditional_edges(
    "risk_check", lambda order: order["risk"], {"high": "wait_approval", "low": "pay"}
)
builder.add_conditional_edges(
    "wait_approval", lambda order: order["approval"], {"approved": "pay", "rejected": END}
)
builder.add_edge("pay", "notify")
builder.add_edge("notify", END)

SEARCH = ["customer", "amount"]
"""For `compile(search=)`: the keys by which orders can be found."""
