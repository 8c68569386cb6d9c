"""Programs that version 0.2.0 starts and today's code finishes. They use only names that both have."""

import asyncio
import json
import operator
import sys
from contextlib import suppress
from typing import Annotated, TypedDict

import foldline
from foldline import START, Command, Send, StateGraph, effect, interrupt
from foldline.func import entrypoint, task

CALLS = []
BROKEN = False  # whether the provider and the failing node misbehave, as they do under 0.2.0


class State(TypedDict, total=False):
    item: str
    out: Annotated[list, operator.add]


class Item(TypedDict, total=False):
    item: str
    got: str


class Declined(Exception):
    pass


@effect(fails_on=Declined)
def pay(item):
    CALLS.append(item)
    if item == "declined":
        raise Declined
    if item == "lost" and BROKEN:
        raise ConnectionResetError
    return f"paid {item}"


@effect(key=lambda item: f"order:{item}")
def pay_once(item):
    return pay.__wrapped__(item)


def buy(item, **question):
    """A call before the pause and one after it. The result shows where each record went."""
    return f"{pay(item)}, {interrupt(f'ship {item}?', **question)}, {pay(f'{item} shipping')}"


def bought(*items):
    return [f"paid {item}, yes to ship {item}?, paid {item} shipping" for item in items]


def paid(*items):
    return [call for item in items for call in (item, f"{item} shipping")]


def graph_of(node, state=State):
    return StateGraph(state).add_node("node", node).add_edge(START, "node")


def child(**options):
    return graph_of(lambda state: {"got": buy(state["item"])}, Item).compile(**options)


buy_task = task(buy)


@task
def buy_row(row):
    return buy(row.item)


@task
def buy_nested(item):
    return f"{pay(f'{item} deposit')}, {buy_task(item).result()}"


class Row:
    """An argument that cannot be logged."""

    def __init__(self, item):
        self.item = item


PROGRAMS = {}


def program(out, calls):
    """Registers a function that gives a node or a builder, with the right output and calls."""

    def register(build):
        PROGRAMS[build.__name__] = (build, out, calls)
        return build

    return register


@program(bought("a", "b"), paid("a", "b"))
def unnamed_questions():
    return lambda state: {"out": [buy("a"), buy("b")]}


@program(bought("a", "b"), paid("a", "b"))
def named_questions():
    return lambda state: {"out": [buy("a", name="first"), buy("b", name="second")]}


@program(bought("a", "a", "a"), paid("a", "a", "a"))
def equal_questions_and_calls():
    return lambda state: {"out": [buy("a"), buy("a"), buy("a")]}


@program(bought("a", "b", "c"), paid("a", "b", "c"))
def tasks():
    return lambda state: {"out": [future.result() for future in [buy_task(item) for item in "abc"]]}


@program(bought("a", "b", "c"), paid("a", "b", "c"))
def tasks_with_unloggable_arguments():
    return lambda state: {"out": [buy_row(Row(item)).result() for item in "abc"]}


@program([f"paid {x} deposit, {bought(x)[0]}" for x in "ab"], [*paid("a", "b"), "a deposit", "b deposit"])
def nested_tasks():
    return lambda state: {"out": [buy_nested(item).result() for item in "ab"]}


@program(bought("a", "b", "c"), paid("a", "b", "c"))
def sends():
    builder = StateGraph(State).add_node("buy", lambda item: {"out": [buy(item)]})
    return builder.add_conditional_edges(START, lambda state: [Send("buy", item) for item in "abc"])


@program(bought("a", "b", "c"), paid("a", "b", "c"))
def sends_to_a_subgraph():
    inner = graph_of(lambda state: {"out": [buy(state["item"])]}).compile()

    class Out(TypedDict):
        out: Annotated[list, operator.add]

    builder = StateGraph(Out).add_node("buy", inner)
    return builder.add_conditional_edges(START, lambda state: [Send("buy", {"item": x}) for x in "abc"])


@program(bought("a", "b", "c"), paid("a", "b", "c"))
def sequential_subgraphs():
    inner = child()
    return lambda state: {"out": [inner.invoke({"item": item})["got"] for item in "abc"]}


@program(bought("a", "b", "c"), paid("a", "b", "c"))
def concurrent_subgraphs():
    inner = child()

    async def node(state):
        results = await asyncio.gather(*(inner.ainvoke({"item": item}) for item in "abc"))
        return {"out": [result["got"] for result in results]}

    return node


@program(bought("a", "b"), paid("a", "b"))
def subgraphs_in_tasks():
    inner = child()

    @task
    def run(item):
        return inner.invoke({"item": item})["got"]

    return lambda state: {"out": [future.result() for future in [run("a"), run("b")]]}


@program(bought("a", "b"), paid("a", "b"))
def a_subgraph_with_its_own_memory():
    """Its second visit begins from the state that the first one left."""
    inner = graph_of(lambda state: {"out": [buy(state["item"])]}).compile(checkpointer=True)

    def node(state):
        if "item" not in state:
            inner.invoke({"item": "a"})
            return Command(update={"item": "b"}, goto="node")
        return {"out": inner.invoke({"item": "b"})["out"]}

    return node


@program(bought("a", "b"), paid("a", "b"))
def two_subgraphs_with_memory_in_one_node():
    first, second = child(checkpointer=True), child(checkpointer=True)
    return lambda state: {"out": [first.invoke({"item": "a"})["got"], second.invoke({"item": "b"})["got"]]}


@program(bought("a", "b"), paid("a", "b"))
def an_entrypoint():
    @entrypoint()
    def flow(items):
        return [buy_task(items[0]).result(), buy(items[1])]

    return lambda state: {"out": flow.invoke("ab")}


@program(["paid keyed", *bought("a", "b")], ["keyed", "declined", *paid("a", "b")])
def a_business_key_and_a_caught_failure():
    def node(state):
        with suppress(Declined):
            pay("declined")
        return {"out": [pay_once("keyed"), buy("a"), buy("b")]}

    return node


@program(["paid a", "paid b"], ["a", "b"])
def a_sleep():
    def node(state):
        first = pay("a")
        foldline.sleep(0.3)
        return {"out": [first, pay("b")]}

    return node


@program([*bought("a"), "paid b", "paid c"], [*paid("a"), "b", "c"])
def failed():
    paying = task(pay)

    def node(state):
        out = [buy("a"), paying("b").result()]
        if BROKEN:
            raise RuntimeError("a bug that the next deploy mends")
        return {"out": [*out, pay("c")]}

    return node


@program([*bought("a"), "found", "paid c"], [*paid("a"), "lost", "c"])
def in_doubt():
    inner = graph_of(lambda state: {"got": pay("lost")}, Item).compile()
    return lambda state: {"out": [buy("a"), inner.invoke({})["got"], pay("c")]}


def compiled(log, name):
    made = PROGRAMS[name][0]()
    return (made if isinstance(made, StateGraph) else graph_of(made)).compile(log, name=name)


def run(log, name, input):
    graph, config = compiled(log, name), {"configurable": {"thread_id": name}}
    if name == "concurrent_subgraphs":
        return asyncio.run(graph.ainvoke(input, config))
    return graph.invoke(input, config)


def answer_one(log, name):
    question = min(log.thread(name).interrupts, key=lambda question: question.value)
    return run(log, name, Command(resume={question.id: f"yes to {question.value}"}))


# What a test may ask of the process that runs 0.2.0


def stored_format(log):
    from foldline.kernel.port import FORMAT

    return FORMAT


def leave_unfinished(log):
    """Starts each program and answers its first question. Gives each one's status and calls."""
    global BROKEN
    BROKEN, left = True, {}
    for name in PROGRAMS:
        CALLS.clear()
        with suppress(RuntimeError, foldline.EffectInDoubt):
            run(log, name, {})
            if name != "a_sleep":
                answer_one(log, name)
        left[name] = (log.thread(name).status, CALLS.copy())
    return left


def start(log, name):
    run(log, name, {})


def cancel(log, name):
    log.cancel(name)


def export(log, path):
    log.export(path)


def heartbeat(log, seconds):
    log.book.backend.beat("old", seconds)


def attempts(log, name):
    """Tries to change a waiting thread in several ways. Gives the ways that worked, and the calls made."""
    CALLS.clear()
    worked = []
    for way, change in {
        "resume": lambda: answer_one(log, name),
        "cancel": lambda: log.cancel(name),
        "erase": lambda: log.erase(name),
        "connect": lambda: foldline.connect(log.url).close(),
    }.items():
        with suppress(Exception):
            change()
            worked.append(way)
    return worked, CALLS


def put_notes(log, numbers):
    for key, n in numbers.items():
        log.store.put(("notes",), key, {"n": n})


def find_notes(log, n):
    return [item.key for item in log.store.search(("notes",), filter={"n": n})]


def serve():
    with foldline.connect(sys.argv[1], lease=0.4) as log:
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(globals()[name](log, *arguments)), flush=True)
