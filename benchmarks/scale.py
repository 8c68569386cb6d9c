"""Index queries on 10,000 and on 1,000,000 threads, a tenth of them waiting.

Running a million orders would take long, so each thread is a copy of a real order's events, under
its own ids and in one commit, put straight into the tables. Every customer has ten.
FOLDLINE_BENCH_THREADS sets the larger size.
"""

import gc
import itertools
import os
import random
import sqlite3
import sys
import time
import tracemalloc
from contextlib import ExitStack, closing, contextmanager

from msgspec.structs import astuple, replace

import foldline
from benchmarks import programs
from benchmarks.harness import new_thread, shown
from benchmarks.serving import command, served
from foldline._search.indexing import is_indexed
from foldline.kernel.log import search
from foldline.kernel.log.appends import append_of
from foldline.kernel.log.cache import Folded
from foldline.kernel.log.commits import chained, origin
from foldline.kernel.log.port import Append
from foldline.kernel.model import Thread, Tx
from foldline.kernel.model.events import Batch, RunStarted
from foldline.kernel.model.ids import request_label
from foldline.kernel.patches import Set

OURS = programs.library("foldline")
SIZES = (10_000, int(os.environ.get("FOLDLINE_BENCH_THREADS", 1_000_000)))
FIRST_PAGE = ("/api/counts", "/api/threads?status=in_doubt", "/api/threads?status=failed", "/api/inbox")


class Order(programs.Order, total=False):
    customer: str


@contextmanager
def sqlite_tables(url):
    def insert(table, rows):
        db.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)

    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
        db.executescript("PRAGMA synchronous = OFF; PRAGMA cache_size = -4000000")
        yield insert
        db.commit()
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


@contextmanager
def postgresql_tables(url):
    import psycopg

    def insert(table, rows):
        with db.cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)

    with psycopg.connect(url, autocommit=True) as db:
        yield insert


def fill(log, graph, size):
    event_store, paused = log.event_store, new_thread()
    graph.invoke({"amount": 12000}, paused)
    models = [config["configurable"]["thread_id"] for config in (paused, programs.run_order(OURS, graph))]
    heads = [event_store.backend.head(model) for model in models]
    events = [[entry.event for entry in log.events(model, everything=True)] for model in models]

    def append(number):
        id, which, at = f"order-{number}", int(number % 10 > 0), heads[0].since - (size - number) * 10_000
        state = {"customer": f"customer-{number % (size // 10)}", "amount": 12000}
        writes = [(key, Set(value)) for key, value in state.items()]
        own = [replace(e, request=id, writes=writes) if type(e) is RunStarted else e for e in events[which]]
        body = event_store.envelope.encode(Batch(at, own, id))
        head = replace(heads[which], thread_id=id, position=1, hash=chained(origin(id), body), since=at)
        terms = search.terms_by_field(head.graph, graph.plan.search, state, b"")
        row = search.Row(id, head.status, head.graph, at, None, terms)
        return Append(0, head, body, labels=[request_label(id)], records=search.records_of(row))

    with (sqlite_tables if log.url.startswith("sqlite") else postgresql_tables)(log.url) as insert:
        for first in range(0, size, 10_000):
            appends = [append(number) for number in range(first, first + 10_000)]
            insert("foldline_heads", [astuple(a.head) for a in appends])
            commits = [(a.head.thread_id, 1, a.head.hash, a.body) for a in appends]
            insert("foldline_commits (thread_id, position, hash, body)", commits)
            insert("foldline_labels", [(*a.labels, a.head.thread_id) for a in appends])
            insert("foldline_records", [record for a in appends for record in a.records.items()])
    assert all(is_indexed(event_store, event_store.load(f"order-{number}").thread) for number in (0, 1))


def queries(bench, stack, kind, size):
    log = stack.enter_context(foldline.connect(url := bench.url(kind)))
    graph = programs.order_graph(OURS, state=Order).compile(log, search=["customer", "amount"])
    began = time.perf_counter()
    fill(log, graph, size)
    print(f"{kind}: {size:,} threads filled in {time.perf_counter() - began:.0f} s", file=sys.stderr)
    if kind == "postgresql":
        bench.server(kind).execute("VACUUM ANALYZE")  # as autovacuum would have, in time
    worker, request = foldline.Worker(graph), served(bench, stack, url)

    def page():
        assert len(list(itertools.islice(log.threads(status="waiting"), 100))) == 100

    def audit():
        assert log.audit(f"order-{random.randrange(size)}")[0].type == "RunStarted"

    def customer(number):
        assert len(list(log.threads(where={"customer": f"customer-{number}"}))) == 10

    # Any customer of the large log may have to be read from the disk. These have been read before.
    regulars = random.sample(range(size // 10), 1000)
    for number in regulars:
        customer(number)

    def common_value(newest_first):
        threads = log.threads(where={"amount": 12000}, newest_first=newest_first)
        assert len(list(itertools.islice(threads, 100))) == 100

    def counts():
        assert sum(log.counts().values()) == size + 2

    def poll():
        assert worker.run_due() == 0

    return {
        "A page of 100 threads": page,
        "The 10 threads of any customer": lambda: customer(random.randrange(size // 10)),
        "The same, among 1,000 customers read before": lambda: customer(random.choice(regulars)),
        "The first 100 with a value that all have": lambda: common_value(False),
        "The newest 100 with that value": lambda: common_value(True),
        "Counts by status": counts,
        "An audit": audit,
        "An idle worker's pass": poll,
        "`foldline list`": command(bench, url, "list"),
        "The dashboard's first page": lambda: [request(path) for path in FIRST_PAGE],
    }


def dequeue(bench, stack, kind, size):
    """One tenant has `size` runs queued. Each call starts one for another, and has a worker take one."""
    log = stack.enter_context(foldline.connect(bench.url(kind)))
    builder = foldline.StateGraph(programs.Counter).add_node("stop", lambda state: worker.stop() or None)
    graph = builder.add_edge(foldline.START, "stop").compile(log)
    queue, worker = foldline.Queue("jobs", concurrency=8, per_key=2), foldline.Worker(graph, concurrency=1)
    model = graph.start({"n": 0}, new_thread(), queue=queue, key="large")
    store, events = log.event_store, [entry.event for entry in log.events(model, everything=True)]

    def append(number):
        tx = Tx(Thread(f"job-{number}"), store.clock.now())
        tx.emit_all(events)
        return append_of(Folded(tx.thread), tx, store.envelope, ("", None, "", None))

    for first in range(0, size, 1000):
        assert not any(store.backend.append([append(number) for number in range(first, first + 1000)]))

    def take():
        graph.start({"n": 0}, new_thread(), queue=queue, key="small")
        assert worker.run_due() == 1

    return take


def memory_held(bench):
    """What 10,000 more waiting threads add, once the fixed cache of recent ones is full."""
    with foldline.connect(bench.url("sqlite")) as log:
        graph = programs.order_graph(OURS).compile(log)
        tracemalloc.start()
        held = []
        for threads in (1000, 10_000):
            for _ in range(threads):
                graph.invoke({"amount": 12000}, new_thread())
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    print(f"\nMemory held for each waiting thread: {(held[1] - held[0]) / 10_000:.1f} bytes")


def run(bench):
    bench.table("Query", "Log", *(f"{size:,} threads" for size in SIZES), "Ratio")
    for kind in ("sqlite", "postgresql"):
        if bench.wants("threads", kind) and bench.url(kind):
            with ExitStack() as stack:
                small, large = (queries(bench, stack, kind, size) for size in SIZES)
                for name in small:
                    times = bench.time(small=small[name], large=large[name])
                    bench.row(
                        name, kind, *map(shown, times.values()), f"{times['large'] / times['small']:.2f}x"
                    )
    bench.table("Work", "Log", "Behind 1,000 queued runs", "Behind 100,000", "Ratio")
    for kind in ("sqlite", "postgresql"):
        if bench.wants("dequeue", kind) and bench.url(kind):
            with ExitStack() as stack:
                times = bench.time(
                    **{str(size): dequeue(bench, stack, kind, size) for size in (1000, 100_000)}
                )
            ratio = f"{times['100000'] / times['1000']:.2f}x"
            bench.row("Start a run, and dequeue one", kind, *map(shown, times.values()), ratio)
    if bench.wants("memory"):
        memory_held(bench)
