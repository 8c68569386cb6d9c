"""Any checkpoint or stretch of events of a thread, without folding a long thread anew each time."""

import threading
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from msgspec import Struct

from foldline.kernel.control import moment
from foldline.kernel.decide import no_thread
from foldline.kernel.errors import NotFound
from foldline.kernel.log import EventStore, Moment, folding
from foldline.kernel.model import FINISHED, ROOT, Thread, checked_thread_id, request_label
from foldline.kernel.model import events as e
from foldline.kernel.values import Stored, plain
from foldline.projections.audit import AuditEvent, is_bookkeeping, request_of, trail
from foldline.projections.checkpoints import checkpoint_id
from foldline.projections.journey import Change, Drawing, Journey, changes

_THREADS = 8
_MARK_EVERY = 64 * 2**10  # bytes of commits, or more where a snapshot is larger


class Checkpoint(Struct):
    number: int  # from 0, in the order in which they were made, on all branches
    count: int
    id: str
    current: bool  # whether the thread stands here
    at: datetime
    source: str
    request_id: str | None
    ran: list[str]
    next: list[str]
    values: dict[str, Any]
    changes: list[Change]
    graph: Drawing


class _Mark(NamedTuple):
    """The fold between two commits, and how much came before."""

    snapshot: bytes | None
    steps: int
    events: int


class Places:
    """Where a request's events are among those of a thread, and when they were."""

    def __init__(self) -> None:
        self.numbers, self.times = array("q"), array("q")

    def add(self, number: int, at: int) -> None:
        self.numbers.append(number)
        self.times.append(at)


class History:
    def __init__(self, event_store: EventStore, thread_id: str) -> None:
        self._event_store, self._id = event_store, thread_id
        self.lock = threading.Lock()
        self._forget(Thread(thread_id))

    def _forget(self, thread: Thread) -> None:
        self._thread, self._journey, self._marks = thread, Journey(), [_Mark(None, 0, 0)]
        self._unmarked = self.events = 0
        self._places = defaultdict[str, Places](Places)
        self._erased: set[str] = set()  # the labels of the requests that the tombstone stands for

    def catch_up(self) -> None:
        event_store, thread = self._event_store, self._thread
        try:
            for commit in event_store.commits(self._id, thread.position):
                for _, batch, event in folding(event_store, thread, [commit]):
                    if type(event) is e.Erased:
                        self._forget(thread)
                        self._erased = set(event.requests)
                    self._journey.see(thread, event)
                    if not is_bookkeeping(event, thread):
                        self._places[request_of(batch, event, thread) or self._id].add(self.events, batch.at)
                        self.events += 1
                self._unmarked += len(commit.body)
                if self._unmarked > max(_MARK_EVERY, len(self._marks[-1].snapshot or b"") // 4):
                    self._unmarked = 0
                    if snapshot := event_store.envelope.snapshot(thread):
                        self._marks.append(_Mark(snapshot, len(self._journey.steps), self.events))
        except BaseException:  # the thread may be folded halfway through a commit
            self._forget(Thread(self._id))
            raise
        if not thread.position:
            raise no_thread(self._id)

    def places_of(self, request_id: str) -> Places:
        erased = request_label(request_id) in self._erased  # then the tombstone is the only event
        return self._places.get(self._id if erased else request_id) or Places()

    def _restored(self, mark: _Mark) -> Thread:
        return (mark.snapshot and self._event_store.envelope.restore(self._id, mark.snapshot)) or Thread(
            self._id
        )

    def _moments(self, thread: Thread) -> Iterator[Moment]:
        return folding(self._event_store, thread, self._event_store.commits(self._id, thread.position))

    def trail(self, offset: int, limit: int) -> list[AuditEvent]:
        mark = self._marks[bisect_right(self._marks, offset, key=lambda mark: mark.events) - 1]
        start, stop = offset - mark.events, min(offset + limit, self.events) - mark.events
        moments = self._moments(self._restored(mark))
        news = (
            (thread, batch, event) for thread, batch, event in moments if not is_bookkeeping(event, thread)
        )
        return list(trail(islice(news, start, stop))) if start < stop else []

    def checkpoint(self, number: int | None) -> Checkpoint:
        journey, root = self._journey, self._thread.scopes.get(ROOT)
        if root is None:
            raise NotFound(f"thread {self._id} was erased, and has no checkpoint")
        standing = journey.numbers[root.checkpoint]
        number = standing if number is None else number
        if number >= len(journey.steps):
            raise NotFound(f"the checkpoints of thread {self._id} end at number {len(journey.steps) - 1}")
        thread, before = self._arrival(number)
        if number == standing:
            thread = self._thread
        scope = thread.scopes[ROOT]
        return Checkpoint(
            number=number,
            count=len(journey.steps),
            id=checkpoint_id(scope.checkpoint),
            current=number == standing,
            at=moment(scope.at or thread.since),
            source=scope.source,
            request_id=thread.request,
            ran=list(dict.fromkeys(node for node, _ in journey.steps[number].moves)),
            next=list(dict.fromkeys(t.node for t in scope.tasks.values() if t.state not in FINISHED)),
            values=plain(scope.current),
            changes=changes(before, scope.current),
            graph=journey.drawing(thread, self._event_store.shape(thread.shape), present=number == standing),
        )

    def _arrival(self, number: int) -> tuple[Thread, dict[str, Stored]]:
        """The thread as it reached a checkpoint, and its values just before."""
        wanted = self._journey.steps[number].checkpoint
        thread = self._restored(self._marks[bisect_right(self._marks, number, key=lambda m: m.steps) - 1])
        before = thread.scopes[ROOT].values if thread.scopes else {}
        for _ in self._moments(thread):
            if scope := thread.scopes.get(ROOT):
                if scope.checkpoint == wanted:
                    return thread, before
                before = scope.values
        raise NotFound(f"thread {self._id} was erased, and has no checkpoint")


class Histories:
    def __init__(self, event_store: EventStore) -> None:
        self._history = lru_cache(_THREADS)(lambda thread_id: History(event_store, thread_id))

    @contextmanager
    def of(self, thread_id: str) -> Iterator[History]:
        history = self._history(checked_thread_id(thread_id))
        with history.lock:
            history.catch_up()
            yield history
