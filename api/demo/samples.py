"""Small graphs beside the shop's orders, so that each part of the dashboard has something to show.

Each function builds a graph, starts a few threads on it and returns the graphs for a worker to carry on.
"""

import operator
from contextlib import suppress
from typing import Annotated, Any, TypedDict

from foldline import END, START, Command, Log, Queue, Send, StateGraph, approval, interrupt, receive, spawn
from foldline.graph._compiled import CompiledStateGraph

VOTER = "dana"
"""The person as whom a visitor of the demo votes."""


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
        StateGraph(Quote)
        .add_node(review)
        .add_edge(START, "review")
        .compile(checkpointer=log, name="quotes", search=["amount"])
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


class Purchase(TypedDict, total=False):
    requester: str
    item: str
    amount: int
    approved: bool


def purchase_approvals(log: Log) -> list[CompiledStateGraph]:
    """Purchases that need two votes from finance. Nobody votes on their own."""

    def sign_off(purchase: Purchase) -> Purchase:
        requester = purchase["requester"]
        decision = approval(dict(purchase), name="finance", role="finance", exclude=[requester], quorum=2)
        return {"approved": decision.approved}

    builder = StateGraph(Purchase).add_node(sign_off).add_edge(START, "sign_off")
    graph = builder.compile(checkpointer=log, name="purchases", search=["amount"])
    graph.invoke({"requester": "jonas", "item": "Forklift", "amount": 64000}, on("purchase-1"))
    graph.invoke({"requester": VOTER, "item": "Audit software", "amount": 18000}, on("purchase-2"))
    log.answer("purchase-1", "finance", True, "li", "Three quotes were compared", roles=["finance"])
    return [graph]


class Basket(TypedDict, total=False):
    sellers: list[str]
    seller: str
    tracking: Any


def marketplace(log: Log) -> list[CompiledStateGraph]:
    """A basket with a child thread per seller, each of which waits for a signal from its carrier."""

    def await_carrier(parcel: Basket) -> Basket:
        return {"tracking": receive("delivered", "lost").value}

    def ship_all(basket: Basket) -> Basket:
        children = [
            spawn(parcels, {"seller": each}, thread_id=f"parcel-{each}") for each in basket["sellers"]
        ]
        return {"tracking": [child.result()["tracking"] for child in children]}

    parcels, baskets = (
        StateGraph(Basket).add_node(node).add_edge(START, node.__name__).compile(checkpointer=log, name=name)
        for node, name in ((await_carrier, "parcels"), (ship_all, "baskets"))
    )
    baskets.invoke({"sellers": ["north", "south"]}, on("basket-1"))
    log.signal("parcel-north", "delivered", "SF1042", actor="carrier")
    log.signal("parcel-south", "delayed", {"days": 2}, actor="carrier")
    for parcel in ("parcel-north", "parcel-south"):
        parcels.invoke(None, on(parcel))
    return [parcels, baskets]


class Report(TypedDict, total=False):
    tenant: str
    pages: int


def _reports(log: Log, name: str, version: int | None = None) -> CompiledStateGraph:
    builder = StateGraph(Report).add_node("render", lambda report: {"pages": 12}).add_edge(START, "render")
    return builder.compile(checkpointer=log, name=name, version=version)


def queued_reports(log: Log) -> list[CompiledStateGraph]:
    """A backlog that a rate limit lets through slowly, with tenants taking turns."""
    graph, queue = _reports(log, "reports"), Queue("reports", concurrency=2, per_key=1, rate="2/m")
    for number, tenant in enumerate(["acme", "acme", "globex", "initech"] * 6, 1):
        graph.start({"tenant": tenant}, on(f"report-{number}"), queue=queue, key=tenant)
    return [graph]


def rolled_back(log: Log) -> list[CompiledStateGraph]:
    """Version 2 started a run and was rolled back. The worker has version 1, and leaves that run."""
    _reports(log, "exports", version=2).start({"tenant": "acme"}, on("export-1"))
    return [_reports(log, "exports", version=1)]


def run_samples(log: Log) -> list[CompiledStateGraph]:
    samples = (
        support_chat,
        changed_quote,
        failed_labels,
        purchase_approvals,
        marketplace,
        queued_reports,
        rolled_back,
    )
    return [graph for sample in samples for graph in sample(log)]
