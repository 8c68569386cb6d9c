"""Worker processes: how soon they pick a run up, and how many runs one database carries."""

import multiprocessing
import statistics
import time
from contextlib import ExitStack, contextmanager
from typing import TypedDict

import foldline
from benchmarks.harness import new_thread, shown

RUNS = 3000


class Job(TypedDict, total=False):
    picked_up: float
    n: int


def graph_on(log):
    nodes = [
        ("first", lambda job: {"picked_up": time.time()}),
        *((name, lambda job: {"n": 1}) for name in "bcde"),
    ]
    return foldline.StateGraph(Job).add_sequence(nodes).add_edge(foldline.START, "first").compile(log)


def work(url, barrier):
    with foldline.connect(url) as log:
        worker = foldline.Worker(graph_on(log))
        barrier.wait()
        worker.run()


@contextmanager
def workers(url, count):
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(count + 1)
    with ExitStack() as stack:
        for _ in range(count):
            process = context.Process(target=work, args=(url, barrier))
            process.start()
            stack.callback(process.join)
            stack.callback(process.terminate)
        barrier.wait()
        yield


def delay(url):
    with foldline.connect(url) as log, workers(url, 1):
        graph, delays = graph_on(log), []
        for number in range(40):
            time.sleep(0.05 + number * 0.007 % 0.05)
            began = time.time()
            id = graph.start({}, new_thread())
            while (thread := log.thread(id)).status != "done":
                time.sleep(0.02)
            delays.append(thread.values["picked_up"] - began)
    return statistics.median(delays)


def throughput(url, count):
    with foldline.connect(url) as log:
        graph = graph_on(log)
        for _ in range(RUNS):
            graph.start({}, new_thread())
        with workers(url, count):
            began = time.perf_counter()
            while log.counts()["done"] < RUNS:
                time.sleep(0.05)
            return RUNS / (time.perf_counter() - began)


def run(bench):
    bench.table("Log", "From `start` to the first node", "Runs a second: 1 process", "2", "4")
    for kind in ("sqlite", "postgresql"):
        if bench.wants("workers", kind) and bench.url(kind):
            rates = (f"{throughput(bench.url(kind), count):.0f}" for count in (1, 2, 4))
            bench.row(kind, shown(delay(bench.url(kind))), *rates)
