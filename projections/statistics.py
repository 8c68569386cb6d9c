"""Throughput, failures and waiting time, in all and per node."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from sys import intern
from typing import NamedTuple

from msgspec import Struct

from foldline.kernel.control import moment
from foldline.kernel.model import START, nodes_along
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


class Fact(NamedTuple):
    """All that the statistics keep of an event."""

    at: int
    kind: str
    graph: str
    node: str
    waited: int = 0


class Series(Struct):
    """Counts per bin of time, oldest first."""

    started: list[int]  # runs
    finished: list[int]
    completed: list[int]  # tasks
    failed: list[int]
    in_doubt: list[int]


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
    failed: int
    in_doubt: int
    waits: Waits | None


class Statistics(Struct):
    since: datetime
    until: datetime
    whole: bool  # False: the period was cut to its newest part, which begins at `since`
    series: Series
    nodes: list[NodeStatistics]


def facts(batch: e.Batch, graph: Callable[[], str], question: Callable[[str], int | None]) -> Iterator[Fact]:
    """`question` tells when an interrupt was asked, or None if it is a timer."""
    for event in batch.events:
        if (kind := _KINDS.get(type(event))) is None:
            continue
        node = intern(" / ".join(nodes_along(getattr(event, "task", ""))))
        if not isinstance(event, e.Resumed | e.InterruptExpired):
            yield Fact(batch.at, kind, graph(), node)
        elif (asked := question(event.id)) is not None:
            yield Fact(batch.at, kind, graph(), node, max(batch.at - asked, 0))


def statistics(found: Iterable[Fact], since: int, until: int, whole: bool) -> Statistics:
    bins = {kind: [0] * BINS for kind in _KINDS.values()}
    counts: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    waits: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    span = max(until - since, 1)
    for at, kind, graph, node, waited in found:
        if at >= since and not (kind == "completed" and node.endswith(START)):
            bins[kind][min((at - since) * BINS // span, BINS - 1)] += 1
            counts[graph, node][kind] += 1
            if kind == "waited":
                waits[graph, node].append(waited)
    nodes = [
        NodeStatistics(*key, n["completed"], n["failed"], n["in_doubt"], _waits(sorted(waits[key])))
        for key, n in sorted(counts.items())
        if key[1]
    ]
    series = Series(*(bins[kind] for kind in Series.__struct_fields__))
    return Statistics(moment(since), moment(until), whole, series, nodes)


def _waits(ordered: list[int]) -> Waits | None:
    if not ordered:
        return None
    median, p95, longest = (ordered[(len(ordered) * rank - 1) // 100] / 1e6 for rank in (50, 95, 100))
    return Waits(len(ordered), median, p95, longest)
