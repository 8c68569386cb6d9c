"""The same programs on Foldline and on LangGraph.

LangGraph runs twice: with durability="sync", which like Foldline has each step on disk before the next
starts, and at its default, which writes in the background.
"""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack
from functools import partial

import foldline
from benchmarks import everyday, programs
from benchmarks.floors import commits_in, floor, raw_write
from benchmarks.harness import REMOTE, shown, times_faster
from benchmarks.programs import library
from benchmarks.savers import async_savers, savers, store

OURS = library("foldline")
THEIRS = {"theirs": library("langgraph"), "default": library("langgraph", durability=None)}
ALL, DURABLE = ("memory", "sqlite", "postgresql"), ("sqlite", "postgresql")
ORDERS_EACH = 3


def alone(program, with_floor=False):
    def contenders(bench, stack, kind):
        log = stack.enter_context(foldline.connect(bench.url(kind)))
        found = {name: program(lib, *savers(stack, bench.url(kind))) for name, lib in THEIRS.items()}
        found["ours"] = program(OURS, log)
        if with_floor and kind != "memory":
            found["floor"] = floor(raw_write(stack, kind, bench.url(kind)), commits_in(log, found["ours"]()))
        return found

    return contenders


def in_threads(callers):
    def contenders(bench, stack, kind):
        pool = stack.enter_context(ThreadPoolExecutor(callers))

        def concurrent(lib, opened):
            orders = [programs.order(lib, saver) for saver in opened]
            return lambda: list(pool.map(lambda order: [order() for _ in range(ORDERS_EACH)], orders))

        log = stack.enter_context(foldline.connect(bench.url(kind)))
        theirs = {
            name: concurrent(lib, savers(stack, bench.url(kind), callers)) for name, lib in THEIRS.items()
        }
        return {"ours": concurrent(OURS, [log] * callers), **theirs}

    return contenders


def in_asyncio(callers, orders, async_nodes=False):
    def contenders(bench, stack, kind):
        runner, opened = stack.enter_context(asyncio.Runner()), AsyncExitStack()
        stack.callback(lambda: runner.run(opened.aclose()))
        loop = runner.get_loop()

        async def caller(lib, graph):
            for _ in range(orders):
                await programs.arun_order(lib, graph)

        def concurrent(lib, each):
            graphs = [programs.order_graph(lib, async_nodes).compile(checkpointer=saver) for saver in each]

            async def all_of_them():
                await asyncio.gather(*(caller(lib, graph) for graph in graphs))

            return lambda: loop.run_until_complete(all_of_them())

        log = stack.enter_context(foldline.connect(bench.url(kind)))
        theirs = {
            name: concurrent(lib, runner.run(async_savers(opened, bench.url(kind), callers)))
            for name, lib in THEIRS.items()
        }
        return {"ours": concurrent(OURS, [log] * callers), **theirs}

    return contenders


FIRST_RUN = """
import sys
from typing import TypedDict
from {0}.checkpoint.sqlite import SqliteSaver
from {0}.graph import START, StateGraph
class State(TypedDict):
    n: int
with SqliteSaver.from_conn_string(sys.argv[1]) as saver:
    graph = StateGraph(State).add_node("a", lambda s: {{"n": 1}}).add_edge(START, "a").compile(saver)
    assert graph.invoke({{"n": 0}}, {{"configurable": {{"thread_id": "t"}}}}, durability="sync") == {{"n": 1}}
"""


def first_run(bench, stack, kind):
    def process(lib):
        return lambda: subprocess.run(
            [sys.executable, "-c", FIRST_RUN.format(lib.name), bench.path()],
            check=True,
            env=bench.environment,
        )

    return {"ours": process(OURS), "theirs": process(THEIRS["theirs"])}


def on_store(program):
    def contenders(bench, stack, kind):
        log = stack.enter_context(foldline.connect(bench.url(kind)))
        return {"ours": program(log.store), "theirs": program(store(stack, bench.url(kind)))}

    return contenders


def past(steps, asked=None):
    return alone(partial(everyday.old_checkpoints, steps=steps, asked=asked))


WORK = [
    ("Five-node order with a pause", (*ALL, REMOTE), alone(programs.order, with_floor=True)),
    ("Loop of 200 steps", (*ALL, REMOTE), alone(programs.loop, with_floor=True)),
    ("The order through ainvoke", ALL, in_asyncio(1, 1)),
    ("The order with async nodes", ALL, in_asyncio(1, 1, async_nodes=True)),
    (f"16 threads, {ORDERS_EACH} orders each", (*DURABLE, REMOTE), in_threads(16)),
    (f"16 coroutines, {ORDERS_EACH} orders each", DURABLE, in_asyncio(16, ORDERS_EACH)),
    ("16 coroutines with async nodes", DURABLE, in_asyncio(16, ORDERS_EACH, async_nodes=True)),
    ("Fan-out of 300", ALL, alone(partial(programs.fan_out, width=300))),
    ("Fan-out of 10,000", ("sqlite",), alone(partial(programs.fan_out, width=10_000))),
    ("30 calls of a three-node subgraph", ALL, alone(programs.subgraphs)),
    ("Streaming 200 steps", ALL, alone(programs.streaming)),
    ("One turn of a chat of 1,000 messages", ALL, alone(programs.chat)),
    ("100 steps beside 1 MB of untouched state", ALL, alone(programs.untouched)),
    ("Five rounds of three branches and a join", ALL, alone(everyday.branches)),
    ("50 subgraphs side by side", ALL, alone(everyday.parallel_subgraphs)),
    ("Ten `@task`s in a row", ALL, alone(everyday.tasks)),
    ("An agent that calls five tools in turn", (*ALL, REMOTE), alone(everyday.agent)),
    ("20 steps on a pydantic state with 200 models", ALL, alone(everyday.pydantic_state)),
    ("The same with 200 nested models", ALL, alone(everyday.nested_models)),
    ("20 steps that return all of a state of 2,000 rows", ALL, alone(everyday.whole_state)),
    ("20 steps that change 500 records in place and return all", ALL, alone(everyday.in_place)),
    (
        "The same, where the node searches the records",
        ALL,
        alone(partial(everyday.in_place, step=everyday.mark_by_search)),
    ),
    ("20 steps that change a pydantic state of 100 models", ALL, alone(everyday.changed_models)),
    ("A chat of five turns, each with a tool call", (*ALL, REMOTE), alone(everyday.chat_agent)),
    ("`get_state` at each of 200 checkpoints, in random order", ALL, past(200)),
    ("`get_state` at each of 2,000 checkpoints, in random order", ALL, past(2000)),
    ("The first `get_state` on a thread, at the middle of 200 checkpoints", ALL, past(200, asked=[100])),
    ("The same among 5,000 checkpoints", ALL, past(5000, asked=[2500])),
    ("A filtered search among 2,000 stored items", ALL, on_store(everyday.filtered_search)),
    ("A filtered search among 20,000", ALL, on_store(partial(everyday.filtered_search, size=20_000))),
    ("A search for a range among 2,000 stored items", ALL, on_store(everyday.range_search)),
    ("`store.get` among 2,000 items", ALL, on_store(everyday.store_get)),
    ("`store.put` of three fields", (*ALL, REMOTE), on_store(everyday.store_put)),
    ("Import and first run, in a new process", ("sqlite",), first_run),
]


def run(bench):
    bench.table(
        "Work", "Log", "Foldline", "LangGraph", "Faster by", "At its default", "Faster by", "Over the floor"
    )
    for work, kinds, contenders in WORK:
        for kind in kinds:
            if bench.wants(work, kind) and bench.url(kind):
                with ExitStack() as stack:
                    times = bench.time(**contenders(bench, stack, kind))
                ours, theirs = times["ours"], times["theirs"]
                over = f"{ours / times['floor']:.2f}x" if "floor" in times else ""
                faster = bench.speedup(work, kind, "LangGraph", ours, theirs)
                default = times.get("default")
                beside_default = (shown(default), times_faster(ours, default) if default else "")
                bench.row(work, kind, shown(ours), shown(theirs), faster, *beside_default, over)
