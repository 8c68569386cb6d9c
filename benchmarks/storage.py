"""Bytes in a SQLite file, and the time to open a long thread."""

import sqlite3
import time
from contextlib import ExitStack, closing
from functools import partial
from typing import Annotated, TypedDict

from langgraph.channels.delta import DeltaChannel

import foldline
from benchmarks import programs
from benchmarks.harness import shown
from benchmarks.savers import savers

OURS, THEIRS = programs.library("foldline"), programs.library("langgraph")
ORDERS = 500


class Delta(TypedDict, total=False):
    n: int
    items: Annotated[
        list, DeltaChannel(lambda items, writes: items + [x for write in writes for x in write], list)
    ]


def stored(bench, lib, program, times=1):
    """The file's size with its indexes, per run, and the time of a run."""
    url = bench.url("sqlite")
    with ExitStack() as stack:
        run = program(
            lib, stack.enter_context(foldline.connect(url)) if lib is OURS else savers(stack, url)[0]
        )
        began = time.perf_counter()
        for _ in range(times):
            run()
        took = (time.perf_counter() - began) / times
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
        (size,) = db.execute(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        ).fetchone()
    size /= times
    return f"{size / 1e6:.1f} MB" if size > 1e6 else f"{size / 1e3:.1f} KB", shown(took)


def run(bench):
    by_list, by_delta = (partial(programs.appending, schema=schema) for schema in (programs.Listed, Delta))
    bench.table("On SQLite", "Foldline", "in", "LangGraph", "in")
    for work, ours, theirs, times in [
        (f"A five-node order with a pause (of {ORDERS})", programs.order, programs.order, ORDERS),
        ("1,000 steps that append 1 KB by reducer", programs.appending, programs.appending, 1),
        ("The same, with LangGraph's DeltaChannel", programs.appending, by_delta, 1),
        ("The same, returning the longer list", by_list, by_list, 1),
    ]:
        if bench.wants(work):
            bench.row(work, *stored(bench, OURS, ours, times), *stored(bench, THEIRS, theirs, times))
    if bench.wants("opening"):
        _opening(bench)


def _opening(bench):
    """Time depends on how far the last snapshot lies back, so each size is several nearby lengths."""
    with foldline.connect(bench.url("sqlite")) as log:

        def threads(steps, lengths):
            ids = [
                programs.loop(OURS, log, steps + 17 * n)()["configurable"]["thread_id"]
                for n in range(lengths)
            ]
            return lambda: [log.thread(id).values["n"] for id in ids]

        times = bench.time(short=threads(1000, 4), long=threads(100_000, 4))
    bench.table("Opening a thread", "1,000 steps", "100,000 steps", "Ratio")
    bench.row(
        "sqlite",
        shown(times["short"] / 4),
        shown(times["long"] / 4),
        f"{times['long'] / times['short']:.2f}x",
    )
