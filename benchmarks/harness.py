"""Interleaved timing, fresh databases, and tables."""

import gc
import importlib
import itertools
import os
import re
import statistics
import tempfile
import time
from functools import cached_property
from pathlib import Path

import pytest

from benchmarks.latency import delayed

FEWEST_ROUNDS = 5
REMOTE = "postgresql+1ms"
"""PostgreSQL behind a proxy that adds a millisecond to each round trip."""

_numbers = itertools.count()


def new_thread(**more):
    return {"configurable": {"thread_id": f"thread-{next(_numbers)}"}, **more}


def shown(seconds):
    if seconds is None:
        return ""
    value, unit = (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms")
    return f"{value:.3g} {unit}" if value < 999.5 else f"{value:.0f} {unit}"


def times_faster(ours, theirs):
    return f"{theirs / ours:.{1 if theirs >= ours else 2}f}x"


class Bench:
    def __init__(self, stack, only, seconds, rounds, listing):
        self.stack, self.seconds, self.rounds, self._listing = stack, seconds, rounds, listing
        self.speedups = []
        self._only = re.compile(only)
        self._servers = {}
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="foldline-bench-")))
        # For new processes, which compile their modules only once, as in any installation.
        compiled = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(self.folder / "bytecode")}
        self.environment = os.environ | compiled

    def wants(self, work, log=""):
        """Whether to run this row. With --list, it is named and not run."""
        wanted = bool(self._only.search(f"{work}, {log}"))
        if wanted and self._listing:
            print(f"  {work}, {log}")
        return wanted and not self._listing

    def server(self, kind):
        """None if it is not installed."""
        if kind not in self._servers:
            try:
                self._servers[kind] = self.stack.enter_context(
                    importlib.import_module(f"servers.{kind}").serve()
                )
            except pytest.skip.Exception as missing:
                print(f"Skipping {kind}: {missing}")
                self._servers[kind] = None
        return self._servers[kind]

    def path(self):
        return self.folder / f"log-{next(_numbers)}"

    def url(self, kind):
        """An empty log, or None if its server is not installed."""
        if kind in ("memory", "sqlite", "files"):
            return {"memory": "memory:", "sqlite": f"sqlite:///{self.path()}", "files": self.path().as_uri()}[
                kind
            ]
        if kind == REMOTE:
            return (url := self.url("postgresql")) and self._through_proxy(url)
        server = self.server(kind)
        return server and server.fresh_url()

    def database_url(self, kind):
        """A whole PostgreSQL database, for a peer that names its own schema."""
        url = self.server("postgresql").fresh_database_url()
        return self._through_proxy(url) if kind == REMOTE else url

    @cached_property
    def _through_proxy(self):
        return self.stack.enter_context(delayed(self.server("postgresql").url))

    def time(self, **contenders):
        """Seconds per call: the median of rounds, in each of which every contender has a turn."""
        for work in contenders.values():
            work()
        times = {name: [] for name in contenders}
        enough = time.perf_counter() + 3 * self.seconds * len(contenders)
        for done in range(self.rounds):
            if done >= FEWEST_ROUNDS and time.perf_counter() > enough:
                break
            for name, work in contenders.items():
                gc.collect()
                gc.freeze()  # so that nobody pays for walking what the others have left
                calls, began = 0, time.perf_counter()
                while not calls or time.perf_counter() - began < self.seconds / self.rounds:
                    work()
                    calls += 1
                times[name].append((time.perf_counter() - began) / calls)
        gc.unfreeze()
        return {name: statistics.median(each) for name, each in times.items()}

    def table(self, *columns):
        if not self._listing:
            print(f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)

    def row(self, *cells):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

    def speedup(self, work, log, peer, ours, theirs):
        self.speedups.append((work, log, peer, theirs / ours))
        return times_faster(ours, theirs)
