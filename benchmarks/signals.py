"""Signals and children beside DBOS; the cost of a signal in a long thread; and how soon a result is seen."""

import multiprocessing
import statistics
import time
from contextlib import ExitStack
from queue import SimpleQueue
from typing import TypedDict

import foldline
from benchmarks.harness import new_thread, shown
from foldline import START, StateGraph, Worker, receive, spawn

CHILDREN = 1000
TAKEN = (1000, 100_000)


class State(TypedDict, total=False):
    n: float


def one_node(log, node, name):
    return StateGraph(State).add_node("node", node).add_edge(START, "node").compile(log, name=name)


def echo(log, heard):
    builder = StateGraph(State).add_node("node", lambda state: heard(receive("ping").value))
    return builder.add_edge(START, "node").add_edge("node", "node").compile(log, name="echo")


def round_trip(send, heard):
    def run():
        send(value := time.time_ns())
        assert heard.get(timeout=60) == value

    return run


def signal_on_foldline(stack, log, sender=None):
    graph = echo(log, (heard := SimpleQueue()).put)
    stack.enter_context(Worker(graph))
    id = graph.start({}, new_thread())
    return round_trip(lambda value: (sender or log).signal(id, "ping", value, id=value), heard)


def signal_from_outside(stack, log):
    """Another `connect`, as in another process, cannot commit through the running thread's session."""
    return signal_on_foldline(stack, log, stack.enter_context(foldline.connect(log.url)))


def signal_on_dbos(stack, dbos):
    heard = SimpleQueue()

    @dbos.workflow()
    def echoes():
        while (value := dbos.recv("ping", 600)) is not None:
            heard.put(value)

    dbos.launch()
    handle = dbos.start_workflow(echoes)
    stack.callback(handle.get_result)
    stack.callback(dbos.send, handle.workflow_id, None, "ping")
    return round_trip(lambda v: dbos.send(handle.workflow_id, v, "ping", idempotency_key=str(v)), heard)


def children_on_foldline(stack, log):
    child = one_node(log, lambda state: {"n": state["n"] + 1}, "child")

    def parent(state):
        children = [spawn(child, {"n": n}) for n in range(CHILDREN)]
        return {"n": sum(each.result()["n"] for each in children)}

    graph = one_node(log, parent, "parent")
    stack.enter_context(Worker(graph, child))

    def run():
        assert log.result(graph.start({}, new_thread()), 600)["n"] == sum(range(CHILDREN + 1))

    return run


def children_on_dbos(stack, dbos):
    @dbos.workflow()
    def child(n):
        return n + 1

    @dbos.workflow()
    def parent():
        return sum(each.get_result() for each in [dbos.start_workflow(child, n) for n in range(CHILDREN)])

    dbos.launch()

    def run():
        assert parent() == sum(range(CHILDREN + 1))

    return run


WORK = [
    ("A signal's round trip", signal_on_foldline, signal_on_dbos),
    ("The round trip from another connection", signal_from_outside, signal_on_dbos),
    (f"{CHILDREN:,} children with their results", children_on_foldline, children_on_dbos),
]


def beside_dbos(bench, work, ours, theirs, url):
    from dbos import DBOS  # not at the top: the workers of `result_delay` import this module

    from benchmarks.dbos_peer import configure_dbos

    database = bench.database_url("postgresql")
    with ExitStack() as stack:
        configure_dbos(stack, database)
        times = bench.time(
            ours=ours(stack, stack.enter_context(foldline.connect(url))), theirs=theirs(stack, DBOS)
        )
    faster = bench.speedup(work, "postgresql", "DBOS", times["ours"], times["theirs"])
    bench.row(work, "postgresql", shown(times["ours"]), shown(times["theirs"]), faster)


def after_signals(log, count):
    """Sends one more to a thread that has taken `count`, and runs it with nothing cached."""
    graph, config = echo(log, lambda value: None), new_thread()
    id = graph.start({}, config)
    for number in range(count):
        log.signal(id, "ping", number, id=number)
        if number % 500 == 499:
            graph.invoke(None, config)

    def run():
        log.signal(id, "ping", 0, id=time.time_ns())
        log.event_store.cache.take(id)
        graph.invoke(None, config)

    return run


def ending(log):
    def node(state):
        time.sleep(0.5)  # by when the waiting process polls only seldom
        return {"n": time.time()}

    return one_node(log, node, "ending")


def serve(url):
    with foldline.connect(url) as log:
        Worker(ending(log)).run()


def result_delay(url):
    """From the last node's return in another process, so it includes the commit that ends the run."""
    with foldline.connect(url) as log, ExitStack() as stack:
        (worker := multiprocessing.get_context("spawn").Process(target=serve, args=(url,))).start()
        stack.callback(worker.join)
        stack.callback(worker.terminate)
        graph = ending(log)
        return statistics.median(
            -log.result(graph.start({}, new_thread()), 60)["n"] + time.time() for _ in range(15)
        )


def run(bench):
    bench.table("Work", "Log", "Foldline", "DBOS", "Faster by")
    for work, ours, theirs in WORK:
        if bench.wants(work, "postgresql") and (url := bench.url("postgresql")):
            beside_dbos(bench, work, ours, theirs, url)
    bench.table("Log", *(f"The next signal after {count:,}" for count in TAKEN))
    for kind in ("memory", "sqlite"):
        if bench.wants("long thread", kind):
            with foldline.connect(bench.url(kind)) as log:
                times = bench.time(**{str(count): after_signals(log, count) for count in TAKEN})
            bench.row(kind, *map(shown, times.values()))
    bench.table("Log", "From a run's last node to `log.result` in another process")
    for kind in ("sqlite", "postgresql"):
        if bench.wants("result", kind) and (url := bench.url(kind)):
            bench.row(kind, shown(result_delay(url)))
