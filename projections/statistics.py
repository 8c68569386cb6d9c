"""Throughput, failures and waiting time, in all and per node."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from sys import intern
from typing import NamedTuple

from msgspec import Struct

from foldline.kernel.control import moment
from foldline.kernel.model import START, nodes_along, path_of
from foldline.kernel.model import events as e

BINS = 60

_KINDS: dict[type[e.Event], str] = {
    e.RunStarted: "started",
    e.RunCompleted: "finished",
    e.RunFailed: "failed",
    e.NodeCompleted: "completed",
    e.NodeFailed: "failed",
    e.EffectInDoubt: "in_doubt",
    e.Resumed: "waited",
    e.InterruptExpired: "waited",
}
_ONCE_PER_THREAD = ("failed", "in_doubt")


class Fact(NamedTuple):
    """All that the statistics keep of an event."""

    at: int
    kind: str  # one of `_KINDS`, or "attempt" for a node's failure that did not fail its thread
    graph: str
    node: str
    waited: int = 0
    thread_id: str = ""  # only for the kinds that count once per thread


class Series(Struct):
    """Counts per bin of time, oldest first."""

    started: list[int]  # runs
    finished: list[int]
    completed: list[int]  # tasks
    failed: list[int]  # threads, each at the last time that it failed
    in_doubt: list[int]  # threads, likewise


class Waits(Struct):
    """Seconds from a question to its answer or its deadline."""

    count: int
    median: float
    p95: float
    longest: float


class NodeStatistics(Struct):
    graph: str
    node: str
    completed: int
    failed: int  # threads
    failed_attempts: int  # also those that were retried or handled
    in_doubt: int  # threads
    waits: Waits | None


class Statistics(Struct):
    since: datetime
    until: datetime
    whole: bool  # False: the period was cut to its newest part, which begins at `since`
    series: Series
    nodes: list[NodeStatistics]


def facts(
    thread_id: str, batch: e.Batch, graph: Callable[[], str], question: Callable[[str], int | None]
) -> Iterator[Fact]:
    """`question` tells when an interrupt was asked, or None if it is a timer."""
    for event in batch.events:
        if (kind := _KINDS.get(type(event))) is None:
            continue
        if type(event) is e.NodeFailed and (event.then in ("retry", "handle") or path_of(event.task)):
            kind = "attempt"
        node = intern(" / ".join(nodes_along(getattr(event, "task", ""))))
        if not isinstance(event, e.Resumed | e.InterruptExpired):
            yield Fact(batch.at, kind, graph(), node, thread_id=thread_id if kind in _ONCE_PER_THREAD else "")
        elif (asked := question(event.id)) is not None:
            yield Fact(batch.at, kind, graph(), node, max(batch.at - asked, 0))


def statistics(found: Iterable[Fact], since: int, until: int, whole: bool) -> Statistics:
    bins = defaultdict[str, list[int]](lambda: [0] * BINS)
    counts = defaultdict[tuple[str, str], Counter[str]](Counter)
    waits = defaultdict[tuple[str, str], list[int]](list)
    threads = defaultdict[tuple[str, str, str], set[str]](set)  # by graph, node and kind
    last_bin: dict[tuple[str, str], int] = {}  # by kind and thread
    span = max(until - since, 1)
    for at, kind, graph, node, waited, thread_id in found:
        if at < since or (kind == "completed" and node.endswith(START)):
            continue
        index = min((at - since) * BINS // span, BINS - 1)
        counts[graph, node][kind] += 1
        if thread_id:
            threads[graph, node, kind].add(thread_id)
            last_bin[kind, thread_id] = max(index, last_bin.get((kind, thread_id), 0))
        else:
            bins[kind][index] += 1
        if kind == "waited":
            waits[graph, node].append(waited)
    for (kind, _), index in last_bin.items():
        bins[kind][index] += 1
    nodes = [
        NodeStatistics(
            graph=graph,
            node=node,
            completed=count["completed"],
            failed=len(threads[graph, node, "failed"]),
            failed_attempts=count["failed"] + count["attempt"],
            in_doubt=len(threads[graph, node, "in_doubt"]),
            waits=_waits(sorted(waits[graph, node])),
        )
        for (graph, node), count in sorted(counts.items())
        if node
    ]
    series = Series(*(bins[kind] for kind in Series.__struct_fields__))
    return Statistics(moment(since), moment(until), whole, series, nodes)


def _waits(ordered: list[int]) -> Waits | None:
    if not ordered:
        return None
    median, p95, longest = (ordered[(len(ordered) * rank - 1) // 100] / 1e6 for rank in (50, 95, 100))
    return Waits(len(ordered), median, p95, longest)
