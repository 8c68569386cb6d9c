"""The programs that are timed. Each is written once, for either library, and checks its own output."""

import importlib
import itertools
import operator
from functools import cache
from types import SimpleNamespace
from typing import Annotated, TypedDict

from benchmarks.harness import new_thread


@cache
def library(name, durability="sync"):
    """With `durability=None`, the library's default applies."""
    graph, types = (importlib.import_module(f"{name}.{module}") for module in ("graph", "types"))
    options = {"durability": durability} if durability else {}
    return SimpleNamespace(**{**vars(types), **vars(graph)}, options=options, name=name)


class Order(TypedDict, total=False):
    request_id: str
    amount: int
    risk: str
    approval: str
    paid: bool
    events: list[str]


def order_graph(lib, async_nodes=False, state=Order):
    def step(name, update):
        def node(state):
            return {**update(state), "events": [*state.get("events", []), name]}

        async def async_node(state):
            return {**update(state), "events": [*state.get("events", []), name]}

        return name, async_node if async_nodes else node

    builder = lib.StateGraph(state)
    builder.add_node(*step("validate", lambda state: {}))
    builder.add_node(
        *step("risk_check", lambda state: {"risk": "high" if state["amount"] > 10000 else "low"})
    )
    builder.add_node(
        *step("wait_approval", lambda state: {"approval": lib.interrupt({"amount": state["amount"]})})
    )
    builder.add_node(*step("pay", lambda state: {"paid": True}))
    builder.add_node(*step("notify", lambda state: {}))
    builder.add_edge(lib.START, "validate").add_edge("validate", "risk_check")

    async def risk(state):
        return state["risk"]

    route = risk if async_nodes else lambda state: state["risk"]
    builder.add_conditional_edges("risk_check", route, {"high": "wait_approval", "low": "pay"})
    return builder.add_edge("wait_approval", "pay").add_edge("pay", "notify").add_edge("notify", lib.END)


def order_calls(lib):
    """The two calls of one order, as a generator that is sent each call's output."""
    config = new_thread()
    paused = yield {"request_id": config["configurable"]["thread_id"], "amount": 12000}, config
    assert paused["__interrupt__"][0].value == {"amount": 12000}
    done = yield lib.Command(resume="approved"), config
    assert done["events"] == ["validate", "risk_check", "wait_approval", "pay", "notify"]
    yield None, config


def run_order(lib, graph):
    calls = order_calls(lib)
    input, config = next(calls)
    while input is not None:
        input, config = calls.send(graph.invoke(input, config, **lib.options))
    return config


async def arun_order(lib, graph):
    calls = order_calls(lib)
    input, config = next(calls)
    while input is not None:
        input, config = calls.send(await graph.ainvoke(input, config, **lib.options))


def order(lib, saver):
    graph = order_graph(lib).compile(checkpointer=saver)
    return lambda: run_order(lib, graph)


class Counter(TypedDict, total=False):
    n: int
    cargo: list[dict]


def looping(lib, schema, node, steps):
    builder = lib.StateGraph(schema).add_node("step", node).add_edge(lib.START, "step")
    return builder.add_conditional_edges("step", lambda state: "step" if state["n"] < steps else lib.END)


def count(state):
    return {"n": state["n"] + 1}


def runner(lib, builder, saver, input, check):
    graph = builder.compile(checkpointer=saver)

    def run():
        config = new_thread(recursion_limit=1_000_000)
        assert check(graph.invoke(input, config, **lib.options))
        return config

    return run


def loop(lib, saver, steps=200):
    return runner(lib, looping(lib, Counter, count, steps), saver, {"n": 0}, lambda out: out["n"] == steps)


def untouched(lib, saver, steps=100):
    cargo = [{"id": n, "text": f"{n:080}", "tags": ["a", "b"]} for n in range(10_000)]
    builder = looping(lib, Counter, count, steps)
    return runner(
        lib, builder, saver, {"n": 0, "cargo": cargo}, lambda out: out == {"n": steps, "cargo": cargo}
    )


def streaming(lib, saver, steps=200):
    graph = looping(lib, Counter, count, steps).compile(checkpointer=saver)

    def run():
        config = new_thread()
        chunks = list(graph.stream({"n": 0}, config, stream_mode=["updates", "values"], **lib.options))
        assert len(chunks) == 2 * steps + 1
        assert chunks[-1] == ("values", {"n": steps})
        return config

    return run


def subgraphs(lib, saver, calls=30):
    inner = lib.StateGraph(Counter).add_sequence([(name, count) for name in "abc"]).add_edge(lib.START, "a")
    builder = looping(lib, Counter, inner.compile(), 3 * calls)
    return runner(lib, builder, saver, {"n": 0}, lambda out: out["n"] == 3 * calls)


class Gathered(TypedDict, total=False):
    n: int
    items: Annotated[list, operator.add]


def fan_out(lib, saver, width):
    builder = lib.StateGraph(Gathered).add_node("work", lambda task: {"items": [task["i"] * 2]})
    builder.add_conditional_edges(
        lib.START, lambda state: [lib.Send("work", {"i": i}) for i in range(state["n"])]
    )
    return runner(lib, builder, saver, {"n": width}, lambda out: out["items"] == list(range(0, 2 * width, 2)))


class Listed(TypedDict, total=False):
    n: int
    items: list


def appending(lib, saver, schema=Gathered, steps=1000):
    """Each step adds 1 KB: through the reducer, or, if there is none, by returning the longer list."""

    def by_reducer(state):
        return {"n": state["n"] + 1, "items": [f"{state['n']:01024}"]}

    def by_list(state):
        return {"n": state["n"] + 1, "items": [*state["items"], f"{state['n']:01024}"]}

    builder = looping(lib, schema, by_list if schema is Listed else by_reducer, steps)
    return runner(lib, builder, saver, {"n": 0, "items": []}, lambda out: len(out["items"]) == steps)


def chat(lib, saver, length=1000):
    """One more turn of a thread that has this many messages. The node reads them all, as a model would."""
    from langchain_core.messages import AIMessage, HumanMessage

    def reply(state):
        letters = sum(len(message.content) for message in state["messages"])
        return {"messages": [AIMessage(f"{letters} letters", id="answer")]}

    graph = lib.StateGraph(lib.MessagesState).add_node(reply).add_edge(lib.START, "reply").compile(saver)
    past = [(AIMessage if n % 2 else HumanMessage)(f"message {n} " * 20) for n in range(length - 2)]
    config, turns = new_thread(), itertools.count()
    graph.invoke({"messages": [*past, HumanMessage("well?", id="question")]}, config, **lib.options)

    def run():
        # A turn replaces the one before, by id, so that the faster library does not get the longer chat.
        question = HumanMessage(f"and {next(turns)}?", id="question")
        messages = graph.invoke({"messages": [question]}, config, **lib.options)["messages"]
        assert len(messages) == length
        assert messages[-2].content == question.content

    return run


def start_and_drain(runs, start, drain, finished):
    """One round of a queue. Each run of five steps appends its count to `finished`."""

    def run():
        finished.clear()
        for _ in range(runs):
            start()
        drain()
        assert finished == [5] * runs

    return run
