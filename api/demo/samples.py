"""Small graphs beside the shop's orders, so that each part of the dashboard has something to show.

Each function builds a graph, starts a few threads on it and returns the graphs for a worker to carry on.
"""

import operator
from contextlib import suppress
from typing import Annotated, Any, TypedDict

from foldline import END, START, Command, Log, Send, StateGraph, interrupt
from foldline.graph._compiled import CompiledStateGraph


def on(thread_id: str) -> Any:
    return {"configurable": {"thread_id": thread_id}}


class Chat(TypedDict):
    messages: Annotated[list[dict[str, Any]], operator.add]


def support_chat(log: Log) -> list[CompiledStateGraph]:
    """An agent with one tool. Its replies are scripted: the demo calls no model."""

    def agent(chat: Chat) -> Chat:
        last = chat["messages"][-1]
        if last["role"] == "tool":
            return {"messages": [{"role": "assistant", "content": f"I looked it up: {last['content']}."}]}
        order = last["content"].rstrip("?").split()[-1]
        call = {"id": f"call_{len(chat['messages'])}", "name": "order_status", "args": {"order": order}}
        return {"messages": [{"role": "assistant", "content": "", "tool_calls": [call]}]}

    def tools(chat: Chat) -> Chat:
        (call,) = chat["messages"][-1]["tool_calls"]
        status = f"order {call['args']['order']} is {log.thread(call['args']['order']).status}"
        return {"messages": [{"role": "tool", "tool_call_id": call["id"], "content": status}]}

    builder = (
        StateGraph(Chat).add_node(agent).add_node(tools).add_edge(START, "agent").add_edge("tools", "agent")
    )
    builder.add_conditional_edges(
        "agent", lambda chat: "tool_calls" in chat["messages"][-1], {True: "tools", False: END}
    )
    graph = builder.compile(checkpointer=log, name="support")
    for text in ("Where is my order req-2001?", "Thanks. And req-2013?"):
        graph.invoke({"messages": [{"role": "user", "content": text}]}, on("chat-1"))
    return [graph]


class Quote(TypedDict, total=False):
    supplier: str
    lines: list[str]
    amount: int
    accepted: bool


def changed_quote(log: Log) -> list[CompiledStateGraph]:
    """A quote that is edited after it was approved, and so is asked about again."""

    def review(quote: Quote) -> Quote:
        return {"accepted": interrupt(dict(quote), name="buyer", choices=["accept", "decline"]) == "accept"}

    graph = (
        StateGraph(Quote).add_node(review).add_edge(START, "review").compile(checkpointer=log, name="quotes")
    )
    asked = graph.invoke({"supplier": "Northwind", "lines": ["20 desks"], "amount": 9400}, on("quote-1"))
    log.answer("quote-1", asked["__interrupt__"][0].id, "accept", "maria", "Within budget")
    graph.invoke(
        Command(update={"lines": ["20 desks", "assembly"], "amount": 12900}, actor="li"), on("quote-1")
    )
    return [graph]


class Batch(TypedDict):
    addresses: list[dict[str, str]]
    labels: Annotated[list[str], operator.add]


def failed_labels(log: Log) -> list[CompiledStateGraph]:
    """A fan-out in which one address lacks its postal code."""

    def print_label(address: dict[str, str]) -> dict[str, Any]:
        try:
            return {"labels": [f"{address['zip']} {address['city']}"]}
        except KeyError as error:
            raise ValueError("the address is incomplete") from error

    builder = StateGraph(Batch).add_node(print_label)
    builder.add_conditional_edges(
        START, lambda batch: [Send("print_label", each) for each in batch["addresses"]], ["print_label"]
    )
    graph = builder.compile(checkpointer=log, name="labels")
    with suppress(ValueError):
        graph.invoke({"addresses": [{"city": "Ulm", "zip": "89073"}, {"city": "杭州"}]}, on("labels-1"))
    return [graph]


def run_samples(log: Log) -> list[CompiledStateGraph]:
    return [graph for sample in (support_chat, changed_quote, failed_labels) for graph in sample(log)]
