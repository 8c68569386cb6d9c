"""Waiting for a thread's end from outside. All callers in a process share one watcher."""

import threading
import time
import weakref
from functools import partial
from typing import Any

from foldline.kernel.concurrency import Executor, Future, in_thread
from foldline.kernel.control import Duration, seconds
from foldline.kernel.decide import no_thread, runs
from foldline.kernel.driver import CURRENT, EFFECT_KEY
from foldline.kernel.errors import FoldlineError, OutsideRun, ThreadFailed
from foldline.kernel.log import EventStore, public
from foldline.kernel.model import ROOT, Thread, checked_thread_id, end_of
from foldline.kernel.model import events as e
from foldline.kernel.plan import WHOLE
from foldline.kernel.values import thaw, thaw_error
from foldline.projections.ledger import described

_ENDS = frozenset({"done", "failed", "cancelled", "erased"})
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1
_POLL_SHARE = 10
"""The watcher pauses at least this many times as long as a poll takes."""


def error_of(thread_id: str, end: e.End) -> ThreadFailed:
    if end.status != "failed":
        what = f"{end.status}: {end.value}" if end.value else end.status
        what = what.replace("cancelled: cancelled", "cancelled", 1)  # the reason for a cancel by a person
        return ThreadFailed(f"thread {thread_id} was {what}", thread_id, end.status)
    error = ThreadFailed(f"thread {thread_id} failed: {described(end.value)}", thread_id, "failed")
    error.__cause__ = thaw_error(end.value)
    return error


async def result(store: EventStore, executor: Executor, thread_id: str, timeout: Duration | None) -> Any:
    end = await end_within(store, executor, thread_id, timeout)
    if end.status != "done":
        raise error_of(thread_id, end)
    return thaw(end.value)


async def end_within(
    store: EventStore, executor: Executor, thread_id: str, timeout: Duration | None
) -> e.End:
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
    seen: tuple[str, e.End | None] = waiter.result() if waiter.done else (waiter.status, None)
    status, end = seen if seen[0] else await executor.io(store.look, thread_id, _end_of)
    if end is None:
        raise TimeoutError(f"thread {thread_id} has not ended within {span:g} s; it is {status}")
    return end


def _end_of(thread: Thread) -> tuple[str, e.End | None]:
    runs.require_unerased(thread)
    if not (thread.scopes or thread.inbox):
        raise no_thread(thread.id)
    values = thread.scopes[ROOT].values if thread.scopes else {}
    bare = WHOLE if WHOLE in values else "output" if "__previous__" in values else None  # of an @entrypoint
    return thread.status, end_of(thread, [*values], bare)


class _Waiter(Future, eq=False):
    status: str = ""  # of its thread, as last seen


class _Watcher:
    """Its thread runs while anybody waits, and reads the heads of all awaited threads in one query."""

    def __init__(self) -> None:
        self._waiters: dict[str, set[_Waiter]] = {}
        self._lock = threading.Lock()
        self._running = False
        self._joined_at = 0.0

    def add(self, store: EventStore, thread_id: str, waiter: _Waiter) -> None:
        with self._lock:
            self._waiters.setdefault(thread_id, set()).add(waiter)
            idle, self._running, self._joined_at = not self._running, True, time.monotonic()
        if idle:
            in_thread(partial(self._watch, store))

    def remove(self, thread_id: str, waiter: _Waiter) -> None:
        with self._lock:
            (waiters := self._waiters.get(thread_id, set())).discard(waiter)
            if not waiters:
                self._waiters.pop(thread_id, None)

    def _watch(self, store: EventStore) -> None:
        while True:
            with self._lock:
                awaited = {id: [*waiters] for id, waiters in self._waiters.items()}
                if not awaited:
                    self._running = False
                    return
            began = time.monotonic()
            try:
                self._poll(store, awaited)
            except Exception as error:
                for id, waiters in awaited.items():
                    self._settle(id, waiters, None, error)
            now = time.monotonic()
            pause = max((now - began) * _POLL_SHARE, (now - self._joined_at) / 50, _SHORTEST_PAUSE)
            time.sleep(min(pause, _LONGEST_PAUSE))

    def _poll(self, store: EventStore, awaited: dict[str, list[_Waiter]]) -> None:
        heads = {head.thread_id: head for head in store.with_retry(store.backend.heads_of, [*awaited])}
        for id, waiters in awaited.items():
            if id in heads and heads[id].status not in _ENDS:
                for waiter in waiters:
                    waiter.status = public(heads[id].status)
                continue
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
