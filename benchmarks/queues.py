"""Starting and draining a queue, eight runs at a time, beside the queues of DBOS and Absurd.

Each run has five steps, and each side commits every step with fsync. DBOS polls every 10 ms in place of
its default of a second. Absurd, which has no limit across workers, gets a connection for each worker.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
from absurd_sdk import Absurd
from absurdctl import BUNDLED_SCHEMA_SQL
from dbos import DBOS

import foldline
from benchmarks import programs
from benchmarks.dbos_peer import configure_dbos
from benchmarks.harness import REMOTE, new_thread

RUNS, AT_ONCE = 100, 8


def on_foldline(stack, url, limited):
    log, finished = stack.enter_context(foldline.connect(url)), []
    queue = foldline.Queue("jobs", concurrency=AT_ONCE if limited else None)

    def last(state):
        finished.append(state["n"] + 1)
        return programs.count(state)

    nodes = [*((name, programs.count) for name in "abcd"), ("e", last)]
    graph = (
        foldline.StateGraph(programs.Counter).add_sequence(nodes).add_edge(foldline.START, "a").compile(log)
    )
    worker = foldline.Worker(graph, concurrency=AT_ONCE)
    return programs.start_and_drain(
        RUNS, lambda: graph.start({"n": 0}, new_thread(), queue=queue), worker.run_due, finished
    )


def on_dbos(stack, url, limited):
    configure_dbos(stack, url)
    finished, handles = [], []

    @DBOS.step(name="add")
    def add(n):
        return n + 1

    @DBOS.workflow()
    def five(n):
        finished.append(add(add(add(add(add(n))))))

    def drain():
        while len(finished) < RUNS:
            time.sleep(0.005)
        handles.pop().get_result(polling_interval_sec=0.005)

    DBOS.launch()
    limit = {"global_concurrency" if limited else "worker_concurrency": AT_ONCE}
    queue = DBOS.register_queue("jobs", polling_interval_sec=0.01, **limit)
    return programs.start_and_drain(RUNS, lambda: handles.append(queue.enqueue(five, 0)), drain, finished)


def on_absurd(stack, url, limited):
    connections = [stack.enter_context(psycopg.connect(url, autocommit=True)) for _ in range(AT_ONCE)]
    connections[0].execute(BUNDLED_SCHEMA_SQL)
    apps, finished = list(map(Absurd, connections)), []
    apps[0].create_queue()
    pool = stack.enter_context(ThreadPoolExecutor(AT_ONCE))

    def five(n, context):
        for name in "abcde":
            n = context.step(name, lambda n=n: n + 1)
        finished.append(n)
        return n

    def work(app):
        app.work_batch(batch_size=-(-RUNS // AT_ONCE))

    def drain():
        while len(finished) < RUNS:
            list(pool.map(work, apps))

    for app in apps:
        app.register_task(name="five")(five)
    return programs.start_and_drain(RUNS, lambda: apps[0].spawn("five", 0), drain, finished)


ROWS = [
    *(
        ("DBOS", on_dbos, kind, limited)
        for kind in ("sqlite", "postgresql", REMOTE)
        for limited in (False, True)
    ),
    *(("Absurd", on_absurd, kind, False) for kind in ("postgresql", REMOTE)),
]


def run(bench):
    bench.table("Work", "Log", "Peer", "Foldline, runs a second", "The peer", "Faster by")
    for peer, theirs, kind, limited in ROWS:
        work = "A queue with a limit across workers" if limited else "A queue"
        if bench.wants(f"{work} {peer}", kind) and (url := bench.url(kind)):
            other = bench.url(kind) if kind == "sqlite" else bench.database_url(kind)
            with ExitStack() as stack:
                times = bench.time(
                    ours=on_foldline(stack, url, limited), theirs=theirs(stack, other, limited)
                )
            rates = (f"{RUNS / seconds:.0f}" for seconds in times.values())
            bench.row(work, kind, peer, *rates, bench.speedup(work, kind, peer, *times.values()))
