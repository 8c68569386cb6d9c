"""What ported applications do, and the slips made in porting them."""

import dataclasses
import operator
from typing import Annotated

import pytest
from flows import State, chain, thread
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.output_parsers import StrOutputParser
from pydantic import BaseModel

import foldline
from foldline import (
    START,
    Command,
    InMemorySaver,
    InvalidUpdateError,
    StateGraph,
    entrypoint,
    interrupt,
    task,
)

theirs = pytest.importorskip("langgraph.types")


def model():
    return GenericFakeChatModel(messages=iter(["né là"]))


def test_the_text_of_a_message_is_stored_as_text():
    def write(state):
        return {"value": (model() | StrOutputParser()).invoke("hi"), "seen": [model().invoke("hi").text]}

    state = chain(InMemorySaver(), write).invoke({}, thread())
    assert [(type(text), text) for text in (state["value"], *state["seen"])] == [(str, "né là")] * 2


def test_tokens_of_a_task_carry_its_name():
    @task
    def draft():
        return model().invoke("hi").content

    @entrypoint(InMemorySaver())
    def flow(topic):
        return draft().result() + model().invoke("hi").content

    names = [metadata["langgraph_node"] for _, metadata in flow.stream(1, thread(), stream_mode="messages")]
    assert names == ["draft"] * 3 + ["flow"] * 3


def test_a_graph_that_is_built_anew_gets_its_own_local_classes():
    def build(log):
        @dataclasses.dataclass
        class Price:
            cents: int

        class Item(BaseModel):
            price: Price

        class Cart(BaseModel):
            items: Annotated[list[Item], operator.add]
            known: bool = False

        def check(cart):
            return {"known": interrupt("?") and type(cart.items[0].price) is Price}

        builder = StateGraph(Cart).add_node("add", lambda cart: {"items": [Item(price=Price(1))]})
        return builder.add_node(check).add_edge(START, "add").add_edge("add", "check").compile(log)

    log = InMemorySaver()
    build(log).invoke({"items": []}, thread())
    assert build(log).invoke(Command(resume=True), thread())["known"]


def test_an_error_of_a_node_says_where_it_came_from():
    error = KeyError("total")

    def pay(state):
        raise error

    graph = chain(InMemorySaver(), pay)
    for input in ({}, None):
        with pytest.raises(KeyError):
            graph.invoke(input, thread())
    assert error.__notes__ == ["in node pay of thread t"]


@pytest.mark.parametrize(
    ("input", "result", "route", "paths"),
    [
        (theirs.Command(resume=1), None, [], None),
        ({}, theirs.Command(update={"n": 1}), [], None),
        ({}, None, [theirs.Send("a", {})], None),
        ({}, None, [theirs.Send("a", 1)], ["a"]),
    ],
)
def test_a_class_that_is_still_imported_from_langgraph_is_refused(input, result, route, paths):
    builder = StateGraph(State).add_node("a", lambda state: result).add_edge(START, "a")
    graph = builder.add_conditional_edges("a", lambda state: route, paths).compile(InMemorySaver())
    with pytest.raises(InvalidUpdateError, match=r"is LangGraph's \w+; import it from foldline\.types"):
        graph.invoke(input, thread())


def test_a_wrong_checkpointer_is_named():
    from langgraph.checkpoint.memory import InMemorySaver as TheirSaver

    for wrong, named in [
        (TheirSaver(), "a langgraph.checkpoint"),
        (InMemorySaver, "the class InMemorySaver"),
    ]:
        with pytest.raises(foldline.InvalidGraph, match=named):
            StateGraph(State).add_node("a", lambda state: None).add_edge(START, "a").compile(wrong)
