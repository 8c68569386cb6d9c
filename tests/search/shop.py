"""Graphs whose threads the tests search."""

from typing import Any, TypedDict

from foldline import END, START, StateGraph, interrupt


class Order(TypedDict, total=False):
    customer: Any
    amount: Any
    then: str
    stage: str


def work(state):
    if state.get("then") == "ask":
        return {"stage": interrupt("ship it?", name="ship", choices=["yes", "no"])}
    if state.get("then") == "fail":
        raise TimeoutError("the bank is slow") from ConnectionResetError("peer left")
    if state.get("then") == "crash":
        raise KeyError("sku")
    return {"stage": "shipped"}


def orders(log, search=("customer", "amount", "stage"), name="orders", state=Order):
    builder = StateGraph(state).add_node("work", work).add_edge(START, "work").add_edge("work", END)
    return builder.compile(log, name=name, search=search)


def on(thread_id):
    return {"configurable": {"thread_id": thread_id}}


def run(graph, thread_id, **values):
    try:
        graph.invoke(values, on(thread_id))
    except (TimeoutError, KeyError):
        assert values["then"] in ("fail", "crash")


def found(log, status=None, **more):
    return [thread.thread_id for thread in log.threads(status, **more)]
