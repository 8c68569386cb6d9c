"""Which code the live threads of a log need, and which runs the workers leave to newer code."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import chain

from foldline.kernel.control import moment
from foldline.kernel.errors import LogDamaged, NewerFormat
from foldline.kernel.log import EventStore, Head, queues
from foldline.kernel.model import Thread

LIVE = ("ready", "running", "waiting", "in_doubt", "failed", "compensating")


@dataclass(frozen=True, slots=True)
class VersionInUse:
    graph: str
    version: int | None  # 0 if none was declared; None for runs that were handed back
    shape: str  # a digest of the graph's nodes and edges
    first_used: datetime | None
    threads: int
    left: int  # of those, how many are due, and have been left by a worker with older code


@dataclass(frozen=True, slots=True)
class LeftRun:
    thread_id: str
    graph: str
    version: int | None
    shape: str
    since: datetime


def live_heads(store: EventStore, graph: str | None = None) -> Iterator[Head]:
    """Each once. The index is read twice, since a thread that changes its status can slip behind a reader."""
    seen = set[str]()
    for head in chain(store.heads(*LIVE, graph=graph), store.heads(*LIVE, graph=graph)):
        if head.thread_id not in seen:
            seen.add(head.thread_id)
            yield head


def live_threads(store: EventStore, graph: str | None) -> Iterator[Thread]:
    """Those that can be read; `check` and `verify` report the others."""
    for head in live_heads(store, graph):
        with suppress(LogDamaged, NewerFormat):
            if (thread := store.load(head.thread_id).thread).scopes and not thread.ended:
                yield thread


def left_groups(store: EventStore, graph: str | None) -> Iterator[tuple[bytes, queues.Entry]]:
    for group, first in store.with_retry(queues.groups, store.backend, store.envelope, graph):
        mark = store.with_retry(store.backend.lease, queues.left_mark(group))
        if not first.queue or (mark is not None and mark.expires_at > mark.now):
            yield group, first


def left_runs(store: EventStore, graph: str | None) -> Iterator[LeftRun]:
    for group, _ in left_groups(store, graph):
        for _, value in store.records(group):
            run = queues.read_entry(store.envelope, value)
            yield LeftRun(run.thread_id, run.graph, run.version, run.shape, moment(run.queued_at))


def versions(store: EventStore, graph: str | None) -> list[VersionInUse]:
    """By graph, the oldest first."""
    counts = Counter((thread.graph, thread.version, thread.shape) for thread in live_threads(store, graph))
    left = Counter((run.graph, run.version, run.shape) for run in left_runs(store, graph))
    times = {code: store.with_retry(store.shape_order.first_use, code[0], code[2]) for code in counts}
    return [
        VersionInUse(*code, moment(at) if (at := times[code]) else None, counts[code], left[code])
        for code in sorted(counts, key=lambda code: (code[0], code[1] or 0, times[code] or 0))
    ]
