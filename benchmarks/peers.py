"""A loop beside Burr, and queued runs beside Absurd. Each side commits every step with fsync.

Both sides run one queued job at a time.
"""

import sqlite3
import uuid
from contextlib import ExitStack, closing

import psycopg
from absurd_sdk import Absurd
from absurdctl import BUNDLED_SCHEMA_SQL
from burr.core import ApplicationBuilder, Condition, action, default
from burr.core.persistence import InMemoryPersister, SQLitePersister

import foldline
from benchmarks import programs
from benchmarks.harness import REMOTE, new_thread, shown

STEPS, QUEUED = 200, 50


def loop_on_foldline(log):
    return programs.loop(programs.library("foldline"), log, STEPS)


def loop_on_burr(bench, stack, kind):
    if kind == "memory":
        persister = InMemoryPersister()
    else:
        connection = stack.enter_context(closing(sqlite3.connect(bench.path())))
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        persister = SQLitePersister("", connection=connection)
        persister.initialize()

    @action(reads=["n"], writes=["n"])
    def step(state):
        return state.update(n=state["n"] + 1)

    @action(reads=[], writes=[])
    def end(state):
        return state

    # A function, since Burr compiles an `expr` each time that it tests one.
    again = Condition.lmda(lambda state: state["n"] < STEPS, ["n"])
    graph = ApplicationBuilder().with_actions(step, end)
    graph = graph.with_transitions(("step", "step", again), ("step", "end", default))
    graph = graph.with_entrypoint("step").build().graph

    def run():
        builder = ApplicationBuilder().with_graph(graph).with_entrypoint("step").with_state(n=0)
        application = builder.with_identifiers(uuid.uuid4().hex).with_state_persister(persister).build()
        assert application.run(halt_before=["end"])[2]["n"] == STEPS

    return run


def queue_on_foldline(log):
    finished = []

    def last(state):
        finished.append(state["n"] + 1)
        return programs.count(state)

    nodes = [*((name, programs.count) for name in "abcd"), ("e", last)]
    graph = (
        foldline.StateGraph(programs.Counter).add_sequence(nodes).add_edge(foldline.START, "a").compile(log)
    )
    worker = foldline.Worker(graph, concurrency=1)
    return programs.start_and_drain(
        QUEUED, lambda: graph.start({"n": 0}, new_thread()), worker.run_due, finished
    )


def queue_on_absurd(bench, stack, kind):
    connection = stack.enter_context(psycopg.connect(bench.database_url(kind), autocommit=True))
    connection.execute(BUNDLED_SCHEMA_SQL)
    app, finished = Absurd(connection), []
    app.create_queue()

    @app.register_task(name="five")
    def five(n, context):
        for name in "abcde":
            n = context.step(name, lambda n=n: n + 1)
        finished.append(n)
        return n

    return programs.start_and_drain(
        QUEUED, lambda: app.spawn("five", 0), lambda: app.work_batch(batch_size=QUEUED), finished
    )


WORK = [
    (f"Loop of {STEPS} steps", "Burr", ("memory", "sqlite"), loop_on_foldline, loop_on_burr),
    (
        f"Start and drain {QUEUED} runs of five steps",
        "Absurd",
        ("postgresql", REMOTE),
        queue_on_foldline,
        queue_on_absurd,
    ),
]


def run(bench):
    bench.table("Work", "Log", "Peer", "Foldline", "The peer", "Faster by")
    for work, peer, kinds, ours, theirs in WORK:
        for kind in kinds:
            if bench.wants(f"{work} {peer}", kind) and (url := bench.url(kind)):
                with ExitStack() as stack:
                    log = stack.enter_context(foldline.connect(url))
                    times = bench.time(ours=ours(log), theirs=theirs(bench, stack, kind))
                faster = bench.speedup(work, kind, peer, times["ours"], times["theirs"])
                bench.row(work, kind, peer, shown(times["ours"]), shown(times["theirs"]), faster)
