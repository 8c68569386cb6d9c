"""A finished call is freed at once, with its copies of the state, and not by the garbage collector."""

import gc
import weakref
from typing import TypedDict

from foldline import START, Command, StateGraph, connect, interrupt
from foldline.runtime import RunControl


class State(TypedDict, total=False):
    answer: str


def test_a_call_leaves_no_cycle():
    builder = StateGraph(State).add_node("ask", lambda state: {"answer": interrupt("well?")})
    graph = builder.add_edge(START, "ask").compile(connect("memory:"))
    gc.disable()
    try:
        for input in ({}, Command(resume="yes")):
            control = RunControl()
            held = weakref.ref(control)
            graph.invoke(input, {"configurable": {"thread_id": "t"}}, control=control)
            del control
            assert held() is None
    finally:
        gc.enable()
