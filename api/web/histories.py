"""An index of a thread's history, so that any checkpoint or page of events is read without a full fold."""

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
from foldline.kernel.log import EventStore, Moment, folding, head_of, public
from foldline.kernel.model import FINISHED, ROOT, Scope, Thread, checked_thread_id, request_label
from foldline.kernel.model import events as e
from foldline.kernel.values import plain
from foldline.projections.audit import (
    AuditEvent,
    UnusedAnswers,
    is_bookkeeping,
    is_decision,
    request_of,
    trail,
)
from foldline.projections.checkpoints import checkpoint_id
from foldline.projections.paths import Change, Drawing, PathTaken, changes

_THREADS = 8
_SNAPSHOT_EVERY = 64 * 2**10  # bytes of commits, or more where a snapshot is larger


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
    changes: list[Change]  # by the step that led here
    pending: list[Change]  # by the tasks of the open step that have finished; `values` includes them
    graph: Drawing


class _Snapshot(NamedTuple):
    """A snapshot between two commits, with the number of steps and events before it."""

    data: bytes | None
    steps: int
    events: int


class Run(Struct):
    """How far a request got in one thread."""

    thread_id: str
    status: str  # a thread's status, or "replaced" if other input came before the run had ended
    graph: str
    since: datetime


class RequestEvents:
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
        self._reset(Thread(thread_id))

    def _reset(self, thread: Thread) -> None:
        self._thread, self._path, self._snapshots = thread, PathTaken(), [_Snapshot(None, 0, 0)]
        self._bytes_since_snapshot = self.events = 0
        self._requests = defaultdict[str, RequestEvents](RequestEvents)
        self._request = ""  # of the latest run
        self._outcomes: dict[str, tuple[str, int]] = {}  # by request: how its run ended, and when
        self._decisions: list[tuple[int, int]] = []  # the position and the number of what people did
        self._unused = UnusedAnswers()
        self._erased: set[str] = set()  # the labels of the requests that the tombstone stands for

    def catch_up(self) -> None:
        event_store, thread = self._event_store, self._thread
        try:
            for commit in event_store.commits(self._id, thread.position):
                for _, batch, event in folding(event_store, thread, [commit]):
                    if type(event) is e.Erased:
                        self._reset(thread)
                        self._erased = set(event.requests)
                    self._path.see(thread, event)
                    self._unused.see(thread, event)
                    self._note_outcome(batch.at)
                    if is_decision(event):
                        self._decisions.append((commit.position, self.events))
                    if not is_bookkeeping(event, thread):
                        self._requests[request_of(batch, event, thread) or self._id].add(
                            self.events, batch.at
                        )
                        self.events += 1
                self._bytes_since_snapshot += len(commit.body)
                if self._bytes_since_snapshot > max(
                    _SNAPSHOT_EVERY, len(self._snapshots[-1].data or b"") // 4
                ):
                    self._bytes_since_snapshot = 0
                    if snapshot := event_store.envelope.snapshot(thread):
                        self._snapshots.append(_Snapshot(snapshot, len(self._path.steps), self.events))
        except BaseException:  # the thread may be folded halfway through a commit
            self._reset(Thread(self._id))
            raise
        if not thread.position:
            raise no_thread(self._id)

    def _note_outcome(self, at: int) -> None:
        request, ended = self._thread.request or self._id, self._thread.ended
        if request != self._request and self._outcomes.get(self._request, ("",))[0] == "unfinished":
            self._outcomes[self._request] = "replaced", at
        if self._outcomes.get(request, ("",))[0] != (status := ended or "unfinished"):
            self._outcomes[request] = status, at
        self._request = request

    def run_of(self, request_id: str) -> Run:
        if request_id == self._request or request_id not in self._outcomes:
            head = head_of(self._thread)
            status, since = public(head.status), head.since
        else:
            status, since = self._outcomes[request_id]
        return Run(self._id, status, self._thread.graph, moment(since))

    def decisions(self, after: int, limit: int) -> list[AuditEvent]:
        numbers = (number for position, number in self._decisions if position > after)
        return [event for number in islice(numbers, limit) for event in self.trail(number, 1)]

    def events_of(self, request_id: str) -> RequestEvents:
        erased = request_label(request_id) in self._erased  # then the tombstone is the only event
        return self._requests.get(self._id if erased else request_id) or RequestEvents()

    def _restored(self, snapshot: _Snapshot) -> Thread:
        return (snapshot.data and self._event_store.envelope.restore(self._id, snapshot.data)) or Thread(
            self._id
        )

    def _moments(self, thread: Thread) -> Iterator[Moment]:
        return folding(self._event_store, thread, self._event_store.commits(self._id, thread.position))

    def trail(self, offset: int, limit: int) -> list[AuditEvent]:
        snapshot = self._snapshots[
            bisect_right(self._snapshots, offset, key=lambda snapshot: snapshot.events) - 1
        ]
        start, stop = offset - snapshot.events, min(offset + limit, self.events) - snapshot.events
        moments = self._moments(self._restored(snapshot))
        shown = (
            (thread, batch, event) for thread, batch, event in moments if not is_bookkeeping(event, thread)
        )
        return list(map(self._unused.mark, trail(islice(shown, start, stop)))) if start < stop else []

    def checkpoint(self, number: int | None) -> Checkpoint:
        path, root = self._path, self._thread.scopes.get(ROOT)
        if root is None:
            raise NotFound(f"thread {self._id} was erased, and has no checkpoint")
        current = path.numbers[root.checkpoint]
        number = current if number is None else number
        if number >= len(path.steps):
            raise NotFound(f"the checkpoints of thread {self._id} end at number {len(path.steps) - 1}")
        thread, arrived_by = self._arrival(number)
        if number == current:
            thread = self._thread
        scope = thread.scopes[ROOT]
        return Checkpoint(
            number=number,
            count=len(path.steps),
            id=checkpoint_id(scope.checkpoint),
            current=number == current,
            at=moment(scope.at or thread.since),
            source=scope.source,
            request_id=thread.request,
            ran=list(
                dict.fromkeys(move.node for move in path.steps[number].moves if move.state != "skipped")
            ),
            next=list(dict.fromkeys(t.node for t in scope.tasks.values() if t.state not in FINISHED)),
            values=plain(scope.current),
            changes=arrived_by,
            pending=changes(scope.values, scope.current, scope.tasks.values()),
            graph=path.drawing(thread, self._event_store.shape(thread.shape), present=number == current),
        )

    def _arrival(self, number: int) -> tuple[Thread, list[Change]]:
        """The thread as it reached a checkpoint, and what changed on reaching it."""
        wanted = self._path.steps[number].checkpoint
        thread = self._restored(
            self._snapshots[bisect_right(self._snapshots, number, key=lambda m: m.steps) - 1]
        )
        start = thread.scopes.get(ROOT, Scope())
        values, tasks = start.values, start.tasks
        for _, _, event in self._moments(thread):
            if scope := thread.scopes.get(ROOT):
                if scope.checkpoint == wanted:
                    return thread, changes(
                        values, scope.values, tasks.values() if type(event) is e.StepEnded else ()
                    )
                values, tasks = scope.values, scope.tasks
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
