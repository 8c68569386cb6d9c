"""Waiting for a thread's end from outside. All callers in a process share one watcher."""

import threading
import time
import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any

from foldline.kernel.concurrency import Executor, Future, block_on, in_thread
from foldline.kernel.control import Duration, seconds
from foldline.kernel.decide import no_thread, runs
from foldline.kernel.driver import CURRENT, EFFECT_KEY
from foldline.kernel.errors import FoldlineError, OutsideRun, ThreadFailed
from foldline.kernel.log import ENDS, EventStore, public
from foldline.kernel.model import ROOT, Thread, checked_thread_id, end_of
from foldline.kernel.model import events as e
from foldline.kernel.plan import WHOLE
from foldline.kernel.values import plain, thaw, thaw_error
from foldline.projections.ledger import described

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1
_LEAST_SHARE, _MOST_SHARE = 10, 100
"""The watcher pauses this many times as long as a poll takes: the least at first, the most in a long wait."""

_LINGER = 1.0
"""Seconds for which it stays after a caller has come, so that the next finds it listening."""

Seen = tuple[str, e.End | None]
"""A thread's status, and its end if it has come to one."""


def error_of(thread_id: str, end: e.End) -> ThreadFailed:
    error = ThreadFailed(_why(thread_id, end), thread_id, end.status)
    error.__cause__ = thaw_error(end.value) if end.status == "failed" else None
    return error


def _why(thread_id: str, end: e.End) -> str:
    if end.status == "failed":
        return f"thread {thread_id} failed: {described(end.value)}"
    reason = end.value or end.status  # that of an abort is in its node's own words
    return f"thread {thread_id} was {reason if reason.startswith(end.status) else f'aborted: {reason}'}"


async def result(store: EventStore, executor: Executor, thread_id: str, timeout: Duration | None) -> Any:
    status, end = await _wait(store, executor, thread_id, timeout)
    if end is None:
        raise TimeoutError(_not_ended(thread_id, status))
    if end.status != "done":
        raise error_of(thread_id, end)
    return thaw(end.value)


@dataclass(frozen=True, slots=True)
class Outcome:
    """As JSON can hold it. `error` says why there are no `values`."""

    thread_id: str
    status: str
    ended: bool
    values: Any
    error: str | None


async def outcome(store: EventStore, executor: Executor, thread_id: str, timeout: Duration | None) -> Outcome:
    """For those who do not have the application's classes."""
    status, end = await _wait(store, executor, thread_id, timeout)
    if end is not None and end.status == "done":
        return Outcome(thread_id, status, True, plain(end.value), None)
    why = _not_ended(thread_id, status) if end is None else _why(thread_id, end)
    return Outcome(thread_id, status, end is not None, None, why)


def _not_ended(thread_id: str, status: str) -> str:
    return f"thread {thread_id} has not ended in time; it is {status}"


async def _wait(store: EventStore, executor: Executor, thread_id: str, timeout: Duration | None) -> Seen:
    thread_id = checked_thread_id(thread_id)
    span = None if timeout is None else seconds(timeout, "the timeout of result()", zero=True)
    if CURRENT.get() is not None and EFFECT_KEY.get() is None:
        raise OutsideRun("log.result() in a node would hold its worker; use spawn() and child.result()")
    watcher = _watchers.get(store.leases) or _watchers.setdefault(store.leases, _Watcher())
    waiter = _Waiter()
    if span != 0:
        watcher.add(store, thread_id, waiter)
        try:
            await executor.wait(waiter, span)
        finally:
            watcher.remove(thread_id, waiter)
    seen: Seen = waiter.result() if waiter.done else (waiter.status, None)
    return seen if seen[0] else await executor.io(store.look, thread_id, _end_of)


def _end_of(thread: Thread) -> Seen:
    runs.require_unerased(thread)
    if not (thread.scopes or thread.inbox):
        raise no_thread(thread.id)
    values = thread.scopes[ROOT].values if thread.scopes else {}
    bare = WHOLE if WHOLE in values else "output" if "__previous__" in values else None  # of an @entrypoint
    return thread.status, end_of(thread, e.Output([*values], bare))


class _Waiter(Future, eq=False):
    status: str = ""  # of its thread, as last seen


class _Watcher:
    """It reads the heads of all awaited threads in one query, less often as the waits grow long.

    It hears at once of a thread that this process ends, and of any other if the database can tell.
    """

    def __init__(self) -> None:
        self._waiters: dict[str, set[_Waiter]] = {}
        self._lock = threading.Lock()
        self._watch_over: Future | None = None  # while its threads run
        self._joined_at = 0.0
        self._poll_now = False  # for a caller that came when no other waited, and so can share no poll
        self._heard: set[str] = set()
        self._woken = Future()

    def add(self, store: EventStore, thread_id: str, waiter: _Waiter) -> None:
        with self._lock:
            self._poll_now |= not self._waiters
            self._waiters.setdefault(thread_id, set()).add(waiter)
            self._joined_at = time.monotonic()
            if self._watch_over is None:
                over = self._watch_over = Future()
                store.on_end = self._hear
                in_thread(partial(self._watch, store, over))
                in_thread(partial(store.backend.listen_for_ends, self._hear, lambda: over.done))
        self._woken.resolve()

    def remove(self, thread_id: str, waiter: _Waiter) -> None:
        with self._lock:
            (waiters := self._waiters.get(thread_id, set())).discard(waiter)
            if not waiters:
                self._waiters.pop(thread_id, None)

    def _hear(self, thread_id: str) -> None:
        if thread_id in self._waiters:
            with self._lock:
                self._heard.add(thread_id)
            self._woken.resolve()

    def _watch(self, store: EventStore, over: Future) -> None:
        polled_at = cost = 0.0
        while True:
            woken = self._woken = Future()
            now = time.monotonic()
            age = max(polled_at - self._joined_at, 0)
            pause = max(cost * _LEAST_SHARE, min(age / 4, cost * _MOST_SHARE), _SHORTEST_PAUSE)
            due = polled_at + min(pause, _LONGEST_PAUSE)
            with self._lock:
                if not self._waiters and (store.closed or now > self._joined_at + _LINGER):
                    self._watch_over = store.on_end = None
                    return over.resolve()
                heard, self._heard, idle = self._heard, set(), not self._waiters
                ids = heard or (self._waiters if self._poll_now or now >= due else ())
                self._poll_now &= bool(heard)
                awaited = {id: [*self._waiters[id]] for id in ids if id in self._waiters}
            if not awaited:
                block_on(woken, _LINGER if idle else due - now)
                continue
            try:
                self._look(store, awaited if heard else self._ended(store, awaited))
            except Exception as error:
                for id, waiters in awaited.items():
                    self._settle(id, waiters, None, error)
            if not heard:
                polled_at = time.monotonic()
                cost = min(polled_at - now, cost * 2 + 1e-4)  # a slow poll counts only if more follow

    def _ended(self, store: EventStore, awaited: dict[str, list[_Waiter]]) -> dict[str, list[_Waiter]]:
        ended = awaited.copy()
        for head in store.with_retry(store.backend.heads_of, [*awaited]):
            if head.status not in ENDS:
                for waiter in ended.pop(head.thread_id):
                    waiter.status = public(head.status)
        return ended

    def _look(self, store: EventStore, awaited: dict[str, list[_Waiter]]) -> None:
        for id, waiters in awaited.items():
            try:
                if (seen := store.look(id, _end_of))[1] is not None:
                    self._settle(id, waiters, seen, None)
            except FoldlineError as error:
                self._settle(id, waiters, None, error)

    def _settle(self, thread_id: str, waiters: list[_Waiter], seen: object, error: Exception | None) -> None:
        for waiter in waiters:
            self.remove(thread_id, waiter)
            if not waiter.done:
                waiter.value, waiter.error = seen, error
                waiter.resolve()


_watchers: weakref.WeakKeyDictionary[object, _Watcher] = weakref.WeakKeyDictionary()
"""By the log's leases, which a forked process has its own of."""
