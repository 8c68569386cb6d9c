"""A filter of threads: listing and counting its matches, and testing one thread against it."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain, islice, starmap
from typing import Any

from msgspec.structs import replace

from foldline._inputs.queue_names import queue_name
from foldline._search import entries
from foldline._search.conditions import Matcher, conditions_of
from foldline._search.coverage import covered_graphs
from foldline._search.entries import Place, place_of
from foldline.kernel.control import Duration, micros, seconds
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.log import IN_QUEUE, EventStore, Head, count_of, head_of, place, public, queues, search
from foldline.kernel.model import STATUSES, Thread, checked_id
from foldline.kernel.plan import WHOLE
from foldline.kernel.values import Stored
from foldline.projections.failures import ErrorReport, failures

Where = Mapping[str, Any]
_IN_A_QUEUE = ("ready", "running", "waiting", "in_doubt", "failed")
_FIRST_ROWS, _MOST_ROWS = 128, 1024


def ago(event_store: EventStore, older_than: Duration) -> int:
    return max(event_store.clock.now() - micros(seconds(older_than, "older_than", zero=True)), 0)


class Filter:
    """Every part that is given must match. What cannot be answered in full is refused here."""

    def __init__(
        self,
        event_store: EventStore,
        status: str | None = None,
        graph: str | None = None,
        older_than: Duration | None = None,
        where: Where | None = None,
        error: str | None = None,
        queue: str | None = None,
    ) -> None:
        if status is not None and status not in STATUSES:
            raise InvalidArgument(f"there is no status {status!r}; the statuses are {', '.join(STATUSES)}")
        if error is not None and not (isinstance(error, str) and error.strip()):
            raise InvalidArgument(f"error is a part of an error's type or message, not {error!r:.80}")
        self._event_store, self.status = event_store, status
        self.graph = None if graph is None else checked_id(graph, "graph name")
        self.before = None if older_than is None else ago(event_store, older_than)
        self.error = error and error.strip().casefold()
        self.conditions = [] if where is None else conditions_of(where)
        self.queue = None if queue is None else queue_name(queue)
        if self.queue and status not in (None, *_IN_A_QUEUE):
            raise InvalidArgument(f"a run that is {status} has left its queue; filter by its graph instead")
        possible = ("failed", "in_doubt") if error else _IN_A_QUEUE if self.queue else STATUSES
        self._statuses = (status,) if status else possible
        keys, secret = [condition.key for condition in self.conditions], event_store.envelope.index_secret
        self._plain_matchers = [Matcher(condition, "", b"") for condition in self.conditions]
        self._matchers = {
            name: [Matcher(condition, name, secret) for condition in self.conditions]
            for name in (covered_graphs(event_store, keys, self.graph) if keys else ())
        }
        for matcher in chain.from_iterable(self._matchers.values()):
            matcher.require_comparable(self._has_entries)

    def _has_entries(self, prefix: bytes) -> bool:
        return bool(self._event_store.with_retry(self._event_store.backend.scan_records, prefix, b"", 1))

    @property
    def is_empty(self) -> bool:
        return (
            not (self.status or self.graph or self.conditions or self.error or self.queue)
            and self.before is None
        )

    def heads(self, after: Place | None = None, *, newest_first: bool = False) -> Iterator[Head]:
        heads = self._by_value(after, newest_first) if self.conditions else self._listed(after, newest_first)
        return filter(self._passes_unindexed, heads) if self.error or self.queue else heads

    def _passes_unindexed(self, head: Head) -> bool:
        """The tests that take the thread itself. Only for a queued run does an index tell its queue."""
        if self.queue and not self.error and head.wake_at == IN_QUEUE:
            return head.thread_id in self._queued
        return self._has_error_and_queue(self._event_store.load(head.thread_id).thread)

    @cached_property
    def _queued(self) -> set[str]:
        store = self._event_store
        return {
            queues.read_entry(store.envelope, record).thread_id
            for group, first in store.with_retry(queues.groups, store.backend, store.envelope, self.graph)
            if first.queue == self.queue
            for _, record in store.records(group)
        }

    def _has_error_and_queue(self, thread: Thread) -> bool:
        in_queue = not self.queue or (thread.queue is not None and thread.queue.queue == self.queue)
        return in_queue and (not self.error or self._has_error(thread))

    def all_heads(self) -> Iterator[Head]:
        """Each match once. One that moved to a place which the list had passed is found in the feed."""
        event_store, given = self._event_store, set[str]()
        start = event_store.with_retry(event_store.backend.feed_end)
        for head in self.heads():
            if head.thread_id not in given:
                given.add(head.thread_id)
                yield head
        from foldline._maintenance.scan import commits_so_far

        for thread_id in sorted({commit.thread_id for commit in commits_so_far(event_store, start)} - given):
            if (
                (now := event_store.head(thread_id))
                and self._admits(now)
                and event_store.look(thread_id, self.matches)
            ):
                yield now

    def counts(self) -> dict[str, int]:
        if self.graph or self.conditions or self.error or self.queue or self.before is not None:
            counts: Mapping[str, int] = Counter(head.status for head in self.heads())
        else:
            counts = self._event_store.with_retry(self._event_store.backend.counts)
        return {status: count_of(status, counts) * (status in self._statuses) for status in STATUSES}

    def matches(self, thread: Thread) -> bool:
        """Whether the thread, as folded, is one that `heads` would give."""
        if not (thread.position and self._admits(head_of(thread))):
            return False
        return self.has_values(thread) and self._has_error_and_queue(thread)

    def has_values(self, thread: Thread) -> bool:
        """Whether `where` holds for the thread, indexed or not."""
        if not self.conditions:
            return True
        return bool(thread.scopes) and thread.graph in self._matchers and self._holds(_state(thread))

    def describes(self, graph: str, value: Stored) -> bool:
        """Whether a value that is no thread's state, such as a schedule's input, has all that is asked.

        It has no status, age or error, and it must have the keys: nothing matches by what it lacks.
        """
        if (
            self.status
            or self.error
            or self.queue
            or self.before is not None
            or self.graph not in (None, graph)
        ):
            return False
        state = {WHOLE: value}
        found = [search.values_at(state, condition.key) for condition in self.conditions]
        return bool(found) and all(found) and self._holds(state)

    def _holds(self, state: dict[str, Stored]) -> bool:
        found = search.terms_by_field("", [condition.key for condition in self.conditions], state, b"")
        return all(matcher.matches(found, lambda: state) for matcher in self._plain_matchers)

    def _load_state(self, thread_id: str) -> dict[str, Stored]:
        return _state(self._event_store.load(thread_id).thread)

    def _admits(self, head: Head) -> bool:
        in_time = self.before is None or head.since < self.before
        return in_time and public(head.status) in self._statuses and self.graph in (None, head.graph)

    def _has_error(self, thread: Thread) -> bool:
        texts = [text for failure in failures(thread, lambda _: None) for text in _texts(failure.error)]
        texts += [thread.undo.reason] if thread.undo else []
        return any((self.error or "") in text.casefold() for text in texts)

    def _listed(self, after: Place | None, newest_first: bool, graph: str | None = None) -> Iterator[Head]:
        return self._event_store.heads(
            *self._statuses,
            graph=graph or self.graph,
            before=self.before,
            after=after and place(*after),
            newest_first=newest_first,
        )

    def _by_value(self, after: Place | None, newest_first: bool) -> Iterator[Head]:
        """A thread whose status changes meanwhile is given once, at the place where it is first met."""
        found = {graph: self._candidates(graph, after, newest_first) for graph in self._matchers}
        merged = _merged([each for each, _ in found.values()], newest_first)
        heads = (head for head in merged if self._admits(head))
        if after:
            heads = (h for h in heads if (place_of(h) < after if newest_first else place_of(h) > after))
        size, given = _FIRST_ROWS, set[str]()
        while page := list(islice(heads, size)):
            unsure = {head.thread_id for head in page if not found[head.graph][1]}
            rows = entries.rows_of(self._event_store, unsure)
            for listed in page:
                if (id := listed.thread_id) in given:
                    continue
                if head := self._matching(id, rows.get(id)) if id in unsure else listed:
                    given.add(id)
                    yield replace(head, since=listed.since)
            size = min(2 * size, _MOST_ROWS)

    def _matching(self, thread_id: str, row: search.Row | None) -> Head | None:
        if row is None:  # it is erased, or from before its graph had the keys
            thread = self._event_store.load(thread_id).thread
            return head_of(thread) if self._admits(head_of(thread)) and self.has_values(thread) else None
        if not self._admits(head := row.head) or row.graph not in self._matchers:
            return None
        state = partial(self._load_state, thread_id)
        return (
            head if all(matcher.matches(row.terms, state) for matcher in self._matchers[row.graph]) else None
        )

    def _candidates(self, graph: str, after: Place | None, newest_first: bool) -> tuple[Iterable[Head], bool]:
        """Threads of a graph in order, among them all matches; and whether all of them have the values.

        They come from the first source that proves to be short, or else from the best of the long ones.
        """
        event_store, matchers = self._event_store, self._matchers[graph]
        low, high = 0, self.before
        if after and newest_first:
            high = after[0] + 1 if high is None else min(high, after[0] + 1)
        elif after:
            low = after[0]
        by_term = [prefixes for matcher in matchers if (prefixes := matcher.prefixes()) is not None]
        by_range = [ranges for matcher in matchers if (ranges := matcher.ranges()) is not None]
        listed = self._listed(after, newest_first, graph)
        under, scan = partial(entries.under, event_store, graph), partial(entries.scan, event_store, graph)
        sources = [
            *(_merged([under(p, low, high, newest_first) for p in each], newest_first) for each in by_term),
            *(chain.from_iterable(starmap(scan, ranges)) for ranges in by_range),
        ]
        if not sources:
            return listed, False
        read, exact = [], len(matchers) == 1 and matchers[0].is_equality
        for source in (*sources, listed) if self._statuses is not STATUSES else sources:
            read.append(list(islice(source, entries.PAGE)))
            if len(read[-1]) < entries.PAGE:
                return sorted(read[-1], key=place_of, reverse=newest_first), exact and source is not listed
        best = chain(read[0], sources[0])
        return best if by_term else sorted(best, key=place_of, reverse=newest_first), exact


def _merged(lists: Sequence[Iterable[Head]], reverse: bool) -> Iterator[Head]:
    return iter(lists[0] if len(lists) == 1 else heapq.merge(*lists, key=place_of, reverse=reverse))


def _state(thread: Thread) -> dict[str, Stored]:
    return search.state_of(thread) if thread.scopes else {}


def _texts(error: ErrorReport) -> Iterator[str]:
    yield f"{error.type}: {error.message}"
    for inner in (*filter(None, [error.cause]), *error.members):
        yield from _texts(inner)
