"""Choosing the next queued runs: queues take turns, then the highest priority goes, then keys take turns."""

import heapq
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, count, groupby, islice, takewhile
from typing import NamedTuple, TypeVar

from foldline.kernel.log.limiter import Permit, limiter_of
from foldline.kernel.log.port import Head
from foldline.kernel.log.queues import (
    GROUP,
    LEVEL,
    LINE,
    OVERRIDES,
    Entry,
    Pages,
    Row,
    graph_prefix,
    left_mark,
    read_entry,
)
from foldline.kernel.model.quotas import UNLIMITED, Demand, Quota, Usage
from foldline.kernel.worker.runner import Dequeued, WorkerGraph
from foldline.kernel.worker.versions import needs_newer_code

T = TypeVar("T")
V = TypeVar("V")
Skip = Callable[[WorkerGraph], Iterable[str]]
"""Gives the ids of a graph's threads that are to be passed over."""

FRESH_FOR = 0.1
"""Seconds for which a worker that is busy with short queued runs does not look for new work."""

_MARK_SECONDS = 3600
_MOST_REMEMBERED = 4096


class _Source(NamedTuple):
    """Where one graph's runs are read in this pass."""

    graph: WorkerGraph
    pages: Pages


class _Candidate(NamedTuple):
    source: _Source
    key: bytes
    entry: Entry
    demand: Demand


class _QueueFull(Exception):
    pass


class QueueReader:
    """Reads the queues of some graphs on one log. Its cost does not depend on how many runs are queued."""

    def __init__(self, graphs: Sequence[WorkerGraph]) -> None:
        self.graphs, self._store = graphs, graphs[0].event_store
        self.found = True  # whether the last pass saw any run that these graphs may take
        self.served_at = float("-inf")  # when it last gave a run, on the monotonic clock
        self._numbers = count(1)
        self._turns: dict[bytes | str, tuple[int, bytes]] = {}  # by queue or level: its last turn and line
        self._marked: dict[bytes, float] = {}
        self._overrides: Mapping[str, Sequence[int]] = {}
        self._overrides_at = self._read_at = float("-inf")
        self._queues: dict[str, list[tuple[_Source, bytes]]] = {}
        self._skipped: dict[WorkerGraph, set[str]] = {}  # skipped or given since the pages were read

    def take(self, most: int, skip: Skip, window: int = 1, *, alone: bool = False) -> list[Dequeued]:
        """Runs that their queues admit now. Each is drawn from among the first `window` of its line.

        A worker that seems to be `alone` goes on with the pages that it has just read, while they give runs.
        """
        if (
            alone
            and time.monotonic() < self._read_at + FRESH_FOR
            and (runs := self._take(most, skip, 1, True))
        ):
            return runs
        self._read_at, self._skipped = time.monotonic(), {graph: set[str]() for graph in self.graphs}
        self._queues = self._groups()
        self.found = bool(self._queues)
        return self._take(most, skip, window, False)

    def _take(self, most: int, skip: Skip, window: int, guess: bool) -> list[Dequeued]:
        queues = self._queues
        for graph, skipped in self._skipped.items():
            skipped.update(skip(graph))
        if queues and time.monotonic() >= self._overrides_at + self._store.leases.interval:
            self._overrides = self._store.look(OVERRIDES, lambda thread: thread.notes.copy())
            self._overrides_at = time.monotonic()
        names = sorted(queues, key=self._last_turn)
        chosen = list(islice(_round_robin(self._admissible(name, window, guess) for name in names), most))
        permits: dict[bytes, Permit | None] = {}
        try:
            for name in names:
                if limited := [c for c in chosen if c.entry.queue == name and c.demand.quota != UNLIMITED]:
                    taken = limiter_of(self._store, f"queue {name}").take_each([c.demand for c in limited])
                    permits.update(zip((c.key for c in limited), taken, strict=True))
            return [self._hand_over(c, permits.get(c.key)) for c in chosen if permits.get(c.key, True)]
        except BaseException:
            for permit in filter(None, permits.values()):
                permit.release()
            raise

    def _groups(self) -> dict[str, list[tuple[_Source, bytes]]]:
        """By queue, the groups of runs that this code may advance."""
        store, queues = self._store, dict[str, list[tuple[_Source, bytes]]]()
        for graph in self.graphs:
            prefix = graph_prefix(graph.plan.name)
            pages = Pages(store.backend, prefix)
            for group, value in pages.distinct(prefix, GROUP):
                if needs_newer_code(store, graph.plan, entry := read_entry(store.envelope, value)):
                    self._mark(group, _MARK_SECONDS)
                else:
                    self._mark(group, 0)
                    queues.setdefault(entry.queue, []).append((_Source(graph, pages), group))
        return queues

    def _mark(self, group: bytes, seconds: float) -> None:
        if time.monotonic() >= self._marked.get(group, float("-inf")) + self._store.lease:
            self._store.backend.beat(left_mark(group), seconds)
            _remember(self._marked, group, time.monotonic())

    def _admissible(self, name: str, window: int, guess: bool) -> Iterator[_Candidate]:
        """The queue's runs in order, as far as its limits would admit them all."""
        usage: Usage | None = None  # read when the first limit is met

        def admitted(source: _Source, line: bytes) -> Iterator[_Candidate]:
            nonlocal usage
            for key, value in self._shuffled(source.pages.rows(line), window):
                entry = read_entry(self._store.envelope, value)
                if entry.thread_id in self._skipped[source.graph]:
                    continue
                quota = Quota(*self._overrides[name]) if name in self._overrides else entry.quota
                demand = Demand(quota, line[LEVEL:].hex(), key[-8:].hex())
                if quota != UNLIMITED:
                    usage = usage or limiter_of(self._store, f"queue {name}").usage(guess=guess)
                    if usage.is_full(quota):
                        raise _QueueFull
                    if usage.is_key_full(quota, demand.key):
                        return
                    if not usage.admit(demand.item, demand):  # another worker is about to claim it
                        continue
                yield _Candidate(source, key, entry, demand)

        def lines(source: _Source, level: bytes) -> Iterator[Iterator[_Candidate]]:
            """From after the one that went last. A new process begins anywhere, so that none is favoured."""
            last = self._turns[level][1] if level in self._turns else level + self._store.clock.entropy(8)
            earlier = takewhile(lambda row: row[0] <= last, source.pages.distinct(level, LINE))
            return (
                admitted(source, line) for line, _ in chain(source.pages.distinct(level, LINE, last), earlier)
            )

        def levels(source: _Source, group: bytes) -> Iterator[tuple[bytes, _Source]]:
            return ((level, source) for level, _ in source.pages.distinct(group, LEVEL))

        def priority(pair: tuple[bytes, _Source]) -> bytes:
            return pair[0][GROUP:]

        try:
            for _, equal in groupby(
                heapq.merge(*(levels(*each) for each in self._queues[name]), key=priority), priority
            ):
                ordered = sorted(equal, key=lambda pair: self._last_turn(pair[0]))
                yield from _round_robin(_round_robin(lines(source, level) for level, source in ordered))
        except _QueueFull:
            return

    def _shuffled(self, rows: Iterator[Row], among: int) -> Iterator[Row]:
        """Rival workers then seldom choose the same run."""
        if among == 1:
            return rows
        return chain(sorted(islice(rows, among), key=lambda _: self._store.clock.chance()), rows)

    def _last_turn(self, of: bytes | str) -> int:
        return self._turns.get(of, (0,))[0]

    def _hand_over(self, chosen: _Candidate, permit: Permit | None) -> Dequeued:
        entry, turn = chosen.entry, (next(self._numbers), chosen.key[:LINE])
        self.served_at = time.monotonic()
        self._skipped[chosen.source.graph].add(entry.thread_id)
        chosen.source.pages.drop(chosen.key)
        _remember(self._turns, entry.queue, turn)
        _remember(self._turns, chosen.key[:LEVEL], turn)
        head = Head(
            entry.thread_id, entry.position, entry.hash, "", entry.graph, entry.queued_at, entry.owner
        )
        return Dequeued(chosen.source.graph, head, chosen.key, permit)


def _remember(recent: dict[T, V], key: T, value: V) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > _MOST_REMEMBERED:
        del recent[next(iter(recent))]


def _round_robin(sources: Iterable[Iterator[T]]) -> Iterator[T]:
    """One item of each source, round after round. A source is not opened before its turn."""
    while True:
        left = []
        for source in sources:
            for item in islice(source, 1):
                left.append(source)
                yield item
        if not left:
            return
        sources = left
