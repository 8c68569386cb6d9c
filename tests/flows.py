"""Small graphs and a provider for tests to share."""

import operator
from typing import Annotated, Any, TypedDict

from foldline import END, START, StateGraph


class State(TypedDict, total=False):
    request_id: str
    n: int
    value: Any
    seen: Annotated[list, operator.add]


class Declined(Exception):
    pass


class Crash(BaseException):
    """Ends a call as Ctrl-C does: nothing in the program handles it."""


def thread(thread_id="t", **more):
    return {"configurable": {"thread_id": thread_id, **more}}


def chain(log, *nodes, name=None, **options):
    """The functions one after another, each under its own name. `options` go to every node."""
    builder, previous = StateGraph(State), START
    for node in nodes:
        builder.add_node(node, **options).add_edge(previous, node.__name__)
        previous = node.__name__
    return builder.add_edge(previous, END).compile(checkpointer=log, name=name)


def side_by_side(log, *nodes):
    builder = StateGraph(State)
    for node in nodes:
        builder.add_node(node).add_edge(START, node.__name__)
    return builder.compile(checkpointer=log)


def types_of(log, request_id="t"):
    return [event.type for event in log.audit(request_id)]
