"""The metrics, shared by OpenTelemetry and Prometheus. No label holds an id, to keep cardinality low."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from foldline.kernel.log import EventStore, count_of, lists_of, queues
from foldline.kernel.model import STATUSES, SYSTEM, Thread, name_of, node_of
from foldline.kernel.model import events as e


class Metric(NamedTuple):
    name: str
    description: str
    labels: tuple[str, ...]


RUNS = Metric("runs", "Runs that started, completed, failed or were cancelled", ("graph", "event"))
STEPS = Metric("steps", "Steps that ended", ("graph",))
NODE_FAILURES = Metric("node.failures", "Failed attempts of nodes", ("graph", "node"))
EFFECTS = Metric("effects", "What was logged of effects", ("graph", "effect", "event"))
DOUBTS = Metric("doubts", "Calls that came into doubt or dispute", ("graph", "effect"))
INTERRUPTS = Metric(
    "interrupts", "Pauses that opened, got a vote, were answered or expired", ("graph", "event")
)
SIGNALS = Metric("signals", "Signals that were sent to threads, received or given back", ("graph", "event"))
CHILDREN = Metric("children", "Children that were spawned, and how they ended", ("graph", "event"))
COUNTERS = (SIGNALS, CHILDREN, RUNS, STEPS, NODE_FAILURES, EFFECTS, DOUBTS, INTERRUPTS)

DURATION = Metric("duration", "Time in a graph, node, edge, effect or reconcile", ("graph", "kind", "name"))
BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

THREADS = Metric("threads", "Threads in the whole log", ("status",))
OLDEST = Metric("oldest_thread.age", "For how long the oldest thread has had its status", ("status",))
QUEUED = Metric("queued_runs", "Runs that wait in a queue", ("queue",))

_RUN_EVENTS = {e.RunStarted: "started", e.RunCompleted: "completed", e.RunCancelled: "cancelled"}
_INTERRUPT_EVENTS = {
    e.Interrupted: "opened",
    e.Voted: "voted",
    e.Resumed: "answered",
    e.InterruptExpired: "expired",
}
_SIGNAL_EVENTS = {e.Signalled: "sent", e.SignalReceived: "received", e.SignalReturned: "returned"}
_EFFECT_EVENTS = {
    e.EffectIntended: "intended",
    e.EffectCompleted: "completed",
    e.EffectFailed: "failed",
    e.EffectNotDone: "not_done",
    e.EffectReused: "reused",
}

Record = Callable[[Metric, float, tuple[str, ...]], None]
"""Adds to a counter, or observes a duration. The strings are the values of the metric's labels."""


def display_name(kind: str, name: str, subject: Any) -> str:
    """A node goes by its name in the graph, which need not be that of its function."""
    return str(subject.task.node) if kind == "node" else name


class MetricsProbe:
    """Counts what this process commits, and times what it runs."""

    def __init__(self, record: Record) -> None:
        self._record = record

    @contextmanager
    def around(self, kind: str, name: str, subject: Any) -> Iterator[None]:
        if kind in ("receive", "spawn"):  # they take no time, and a signal's name may hold an id
            yield
            return
        outermost = subject.loop
        while outermost.parent:
            outermost = outermost.parent.loop
        graph, began = outermost.plan.name, time.perf_counter()
        try:
            yield
        finally:
            self._record(
                DURATION, time.perf_counter() - began, (graph, kind, display_name(kind, name, subject))
            )

    def committed(self, thread: Thread, batch: e.Batch) -> None:
        if not thread.id.startswith(SYSTEM):
            for event in batch.events:
                if counted := _counted(thread, event):
                    self._record(counted[0], 1, (thread.graph, *counted[1:]))


def _counted(thread: Thread, event: Any) -> tuple[Metric, *tuple[str, ...]] | None:
    kind: Any = type(event)
    if kind is e.StepEnded:
        return (STEPS,)
    if kind in _RUN_EVENTS:
        return RUNS, _RUN_EVENTS[kind]
    if kind is e.Released and thread.failure is not None:
        return RUNS, "failed"
    if kind is e.NodeFailed:
        return NODE_FAILURES, node_of(event.task)
    if kind in _INTERRUPT_EVENTS:
        return INTERRUPTS, _INTERRUPT_EVENTS[kind]
    if kind in _SIGNAL_EVENTS:
        return SIGNALS, _SIGNAL_EVENTS[kind]
    if kind in (e.ChildSpawned, e.ChildEnded):
        return CHILDREN, "spawned" if kind is e.ChildSpawned else event.end.status
    if kind in _EFFECT_EVENTS:
        return EFFECTS, name_of(event.slot), _EFFECT_EVENTS[kind]
    if kind in (e.EffectInDoubt, e.EffectDisputed):
        return DOUBTS, name_of(event.slot)
    return None


def thread_counts(event_store: EventStore) -> dict[str, float]:
    """This and `oldest_ages` do not retry: a scrape must not wait for a database that is down."""
    counts = event_store.backend.counts()
    return {status: count_of(status, counts) for status in STATUSES}


def oldest_ages(event_store: EventStore) -> dict[str, float]:
    """Seconds, for each unfinished status; 0 where there is no such thread."""
    now, ages = event_store.clock.now(), dict[str, float]()
    for status in STATUSES:
        if status not in ("done", "cancelled", "erased"):
            oldest = (
                head.since for each in lists_of(status) for head in event_store.backend.heads(each, limit=1)
            )
            ages[status] = max(now - min(oldest, default=now), 0) / 1e6
    return ages


def queue_depths(event_store: EventStore) -> dict[str, float]:
    return dict(queues.depths(event_store.backend, event_store.envelope))


GAUGES = ((THREADS, "", thread_counts), (OLDEST, "s", oldest_ages), (QUEUED, "", queue_depths))
"""Each with its unit and its reader. They need the log alone, not the application."""
