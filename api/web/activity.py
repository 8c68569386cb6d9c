"""A cache of the feed's newest part, reduced to what the statistics need.

Each request reads backwards for a bounded time, one segment after another. So the plots come at once
on a log of any size, and reach further back with each request.
"""

import threading
import time
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import chain
from sys import intern
from typing import NamedTuple

from foldline.kernel.errors import LogDamaged
from foldline.kernel.log import Commit, EventStore
from foldline.kernel.model import events as e
from foldline.projections.statistics import Fact, Statistics, facts, statistics

MOST_FACTS = 200_000
_SECONDS = 0.35
_STRIDE = 250
_LOOKS_BACK = (8, 56, 448)  # commits of a thread to search for the question that an answer closes


class _Segment(NamedTuple):
    after: int  # it holds the commits past this cursor
    began: int | None  # the time of the first of them
    facts: list[Fact]


class Activity:
    def __init__(self, event_store: EventStore) -> None:
        self._event_store = event_store
        self._lock = threading.Lock()
        self._kept: deque[_Segment] = deque()  # newest first, without a gap
        self._end = 0

    def report(self, seconds: int, graph: str | None) -> Statistics:
        now = self._event_store.clock.now()
        since = now - seconds * 10**6
        with self._lock:
            deadline = time.monotonic() + _SECONDS
            self._catch_up(deadline)
            reach = self._reach_back(since, deadline)
            found = chain.from_iterable([segment.facts for segment in self._kept])
        chosen = found if graph is None else (fact for fact in found if fact.graph == graph)
        return statistics(chosen, min(max(since, reach), now), now, whole=reach <= since)

    def _catch_up(self, deadline: float) -> None:
        end = cursor = self._event_store.with_retry(self._event_store.backend.feed_end)
        fresh: list[_Segment] = []
        while self._kept and cursor > self._end:
            fresh.append(self._read(max(cursor - _STRIDE, self._end), cursor))
            cursor = fresh[-1].after
            if cursor > self._end and time.monotonic() > deadline:
                self._kept.clear()
        self._kept.extendleft(reversed(fresh))
        self._end = end

    def _reach_back(self, since: int, deadline: float) -> int:
        """Gives the time from which nothing is missing."""
        kept = self._kept
        size = sum(len(segment.facts) + 1 for segment in kept)
        while size > 2 * MOST_FACTS and len(kept) > 1:
            size -= len(kept.pop().facts) + 1
        while cursor := kept[-1].after if kept else self._end:
            reach = next((segment.began for segment in reversed(kept) if segment.began), None)
            if kept and ((reach and reach < since) or size >= MOST_FACTS or time.monotonic() > deadline):
                return reach or self._event_store.clock.now()
            kept.append(self._read(max(cursor - _STRIDE, 0), cursor))
            size += len(kept[-1].facts) + 1
        return 0

    def _read(self, after: int, until: int) -> _Segment:
        event_store = self._event_store
        graphs: dict[str, str] = {}
        asked: dict[tuple[str, str], int | None] = {}
        found: list[Fact] = []
        began = None

        def graph(thread_id: str) -> str:
            if thread_id not in graphs:
                head = event_store.head(thread_id)
                graphs[thread_id] = intern(head.graph if head else "")
            return graphs[thread_id]

        def decode(commit: Commit) -> e.Batch:
            batch = event_store.envelope.decode(commit)
            for event in batch.events:
                if type(event) is e.GraphUsed:
                    graphs.setdefault(commit.thread_id, intern(event.graph))
                elif type(event) is e.Interrupted:
                    timer = event.kind not in ("question", "breakpoint")
                    asked.setdefault((commit.thread_id, event.id), None if timer else batch.at)
            return batch

        def question(commit: Commit, id: str) -> int | None:
            position = commit.position - 1
            for count in _LOOKS_BACK:
                if position and (commit.thread_id, id) not in asked:
                    count = min(count, position)
                    position -= count
                    for earlier in event_store.with_retry(
                        event_store.backend.read, commit.thread_id, position, count
                    ):
                        decode(earlier)
            return asked.get((commit.thread_id, id))

        for cursor, commit in event_store.with_retry(event_store.backend.feed, after, until - after):
            if cursor <= until:
                with suppress(LogDamaged):  # `verify` and the thread's own page report it
                    batch = decode(commit)
                    began = began or batch.at
                    id = commit.thread_id
                    found += facts(id, batch, partial(graph, id), partial(question, commit))
        return _Segment(after, began, found)
