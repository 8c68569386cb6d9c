"""Programs in the other styles that LangGraph's users write, including those on which Foldline is slowest."""

import importlib
import itertools
import random
from datetime import UTC, datetime
from decimal import Decimal

import pydantic
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from benchmarks.harness import new_thread
from benchmarks.programs import Counter, Gathered, count, looping, runner
from foldline.graph import _past_checkpoints

STEPS = 20


def branches(lib, saver, rounds=5):
    builder = lib.StateGraph(Gathered).add_node("split", count).add_node("join", lambda state: {})
    for name in "abc":
        builder.add_node(name, lambda state: {"items": [state["n"]]}).add_edge("split", name)
    builder.add_edge(lib.START, "split").add_edge(list("abc"), "join")
    builder.add_conditional_edges("join", lambda state: "split" if state["n"] < rounds else lib.END)
    return runner(lib, builder, saver, {"n": 0}, lambda out: len(out["items"]) == 3 * rounds)


def parallel_subgraphs(lib, saver, width=50):
    inner = lib.StateGraph(Counter).add_node("count", count).add_edge(lib.START, "count").compile()
    builder = lib.StateGraph(Gathered).add_node("work", lambda task: {"items": [inner.invoke(task)["n"]]})
    builder.add_conditional_edges(lib.START, lambda state: [lib.Send("work", {"n": n}) for n in range(width)])
    return runner(lib, builder, saver, {"n": 0}, lambda out: out["items"] == list(range(1, width + 1)))


def tasks(lib, saver, calls=10):
    func = importlib.import_module(f"{lib.name}.func")

    @func.task
    def add_one(n):
        return n + 1

    @func.entrypoint(checkpointer=saver)
    def flow(n):
        for _ in range(calls):
            n = add_one(n).result()
        return n

    def run():
        assert flow.invoke(0, new_thread(), **lib.options) == calls

    return run


@tool
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def with_tool(lib, model):
    """The model answers at once. The tool is LangChain's, whose own time both libraries pay."""
    prebuilt = importlib.import_module(f"{lib.name}.prebuilt")
    builder = lib.StateGraph(lib.MessagesState).add_node(model).add_node("tools", prebuilt.ToolNode([add]))
    builder.add_edge(lib.START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", prebuilt.tools_condition)


def chat_agent(lib, saver, turns=5):
    def model(state):
        last = state["messages"][-1]
        if last.type == "tool":
            return {"messages": [AIMessage(f"It is {last.content}")]}
        call = {"name": "add", "args": {"a": int(last.content), "b": 1}, "id": f"call-{last.content}"}
        return {"messages": [AIMessage("", tool_calls=[call])]}

    graph = with_tool(lib, model).compile(checkpointer=saver)

    def run():
        config = new_thread()
        for turn in range(turns):
            messages = graph.invoke({"messages": [("user", str(turn))]}, config, **lib.options)["messages"]
        assert (len(messages), messages[-1].content) == (4 * turns, f"It is {turns}")

    return run


def agent(lib, saver, calls=5):
    def model(state):
        turn = len(state["messages"]) // 2
        asked = [{"name": "add", "args": {"a": turn, "b": 1}, "id": f"call-{turn}"}] if turn < calls else []
        return {"messages": [AIMessage("", tool_calls=asked)]}

    builder, question = with_tool(lib, model), {"messages": [("user", "count")]}
    return runner(lib, builder, saver, question, lambda out: out["messages"][-2].content == str(calls))


class Line(pydantic.BaseModel):
    sku: str
    price: Decimal
    added: datetime


class Cart(pydantic.BaseModel):
    n: int = 0
    lines: list[Line] = []


def pydantic_state(lib, saver):
    """The node reads the models, and its router does not."""
    lines = [Line(sku=f"sku-{n}", price=Decimal("1.50"), added=datetime.now(UTC)) for n in range(200)]

    def step(cart):
        return {"n": cart.n + (sum(line.price for line in cart.lines) == 300)}

    builder = lib.StateGraph(Cart).add_node(step).add_edge(lib.START, "step")
    builder.add_conditional_edges("step", lambda cart: "step" if cart.n < STEPS else lib.END)
    return runner(lib, builder, saver, {"lines": lines}, lambda out: out["n"] == STEPS)


class Address(pydantic.BaseModel):
    street: str
    city: str


class Customer(pydantic.BaseModel):
    name: str
    address: Address
    tags: list[str]


class Directory(pydantic.BaseModel):
    n: int = 0
    customers: list[Customer] = []


def nested_models(lib, saver, size=200):
    """Each model holds another and a list. The node reads them all, and changes none."""
    customers = [
        Customer(name=f"customer {n}", address=Address(street=f"{n} High St", city="Leeds"), tags=["a", "b"])
        for n in range(size)
    ]

    def step(directory):
        return {"n": directory.n + all(each.address.city == "Leeds" for each in directory.customers)}

    builder = lib.StateGraph(Directory).add_node(step).add_edge(lib.START, "step")
    builder.add_conditional_edges("step", lambda directory: "step" if directory.n < STEPS else lib.END)
    return runner(lib, builder, saver, {"customers": customers}, lambda out: out["n"] == STEPS)


def whole_state(lib, saver):
    rows = [{"id": n, "text": str(n)} for n in range(2000)]
    builder = looping(lib, Counter, lambda state: {**state, "n": state["n"] + 1}, STEPS)
    return runner(
        lib, builder, saver, {"n": 0, "cargo": rows}, lambda out: out == {"n": STEPS, "cargo": rows}
    )


def mark_by_index(state):
    state["cargo"][state["n"]]["done"] = True
    state["n"] += 1
    return state


def mark_by_search(state):
    """It may look at any record, so Foldline copies and compares them all."""
    next(row for row in state["cargo"] if not row["done"])["done"] = True
    state["n"] += 1
    return state


def in_place(lib, saver, size=500, step=mark_by_index):
    graph = looping(lib, Counter, step, STEPS).compile(checkpointer=saver)

    def run():
        rows = [{"id": n, "name": f"record {n}", "tags": ["a", "b"], "done": False} for n in range(size)]
        out = graph.invoke({"n": 0, "cargo": rows}, new_thread(recursion_limit=100), **lib.options)
        assert sum(row["done"] for row in out["cargo"]) == STEPS

    return run


def changed_models(lib, saver, size=100):
    """Each step replaces one model, and returns the whole list."""
    lines = [Line(sku=f"sku-{n}", price=Decimal(1), added=datetime.now(UTC)) for n in range(size)]

    def step(cart):
        changed = [*cart.lines]
        changed[cart.n] = changed[cart.n].model_copy(update={"price": Decimal(2)})
        return {"n": cart.n + 1, "lines": changed}

    def check(out):
        return sum(line.price for line in out["lines"]) == size + STEPS

    builder = lib.StateGraph(Cart).add_node(step).add_edge(lib.START, "step")
    builder.add_conditional_edges("step", lambda cart: "step" if cart.n < STEPS else lib.END)
    return runner(lib, builder, saver, {"lines": lines}, check)


def old_checkpoints(lib, saver, steps, asked=None):
    """Each run begins with nothing kept of the thread, and asks once for each checkpoint, in random order."""
    graph, config = looping(lib, Counter, count, steps).compile(saver), new_thread(recursion_limit=2 * steps)
    graph.invoke({"n": 0}, config, **lib.options)
    states = list(graph.get_state_history(config))
    states = [states[n] for n in asked] if asked else random.Random(0).sample(states, len(states))

    def run():
        _past_checkpoints._KEPT.clear()
        for state in states:
            assert graph.get_state(state.config).values == state.values

    return run


NOTES = ("notes",)


def note(n, size):
    return {"topic": f"topic-{n % (size // 10)}", "text": f"note {n}", "price": 10_000 + n * 7 % size}


def with_notes(store, size):
    base = importlib.import_module(f"{type(store).__module__.partition('.')[0]}.store.base")
    for first in range(0, size, 1000):
        store.batch([base.PutOp(NOTES, str(n), note(n, size)) for n in range(first, first + 1000)])
    return itertools.count()


def filtered_search(store, size=2000):
    """Each call asks for another ten items."""
    calls = with_notes(store, size)

    def run():
        topic = note(next(calls), size)["topic"]
        assert len(store.search(NOTES, filter={"topic": topic}, limit=100)) == 10

    return run


def range_search(store, size=2000):
    """All prices have five digits, since LangGraph's PostgreSQL store orders numbers as text."""
    calls = with_notes(store, size)

    def run():
        least = 10_000 + next(calls) * 37 % (size - 10)
        assert len(store.search(NOTES, filter={"price": {"$gte": least, "$lt": least + 10}}, limit=100)) == 10

    return run


def store_get(store, size=2000):
    calls = with_notes(store, size)

    def run():
        n = next(calls) % size
        assert store.get(NOTES, str(n)).value["text"] == f"note {n}"

    return run


def store_put(store, size=2000):
    """Every other item is new, and the others replace one."""
    calls = with_notes(store, size)

    def run():
        n = next(calls)
        store.put(NOTES, str(size + n if n % 2 else n % size), note(n + 1, size))

    return run
