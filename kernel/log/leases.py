"""Liveness: one heartbeat per process, on the database's clock. A thread's safety never rests on it."""

import contextlib
import itertools
import threading
from collections.abc import Callable
from contextvars import ContextVar

from foldline.kernel.concurrency.clock import Clock
from foldline.kernel.errors import LogError
from foldline.kernel.log.port import Backend, Lease

_SKEW_HOLDS_FOR, _NEGLIGIBLE_SKEW = 10_000_000, 1_000_000  # microseconds

_READING: ContextVar[tuple[str, ...]] = ContextVar("foldline_reading", default=())
"""The owners whose streams this thread or asyncio task reads."""


class Leases:
    """An owner is this process's id and a number, so that each call owns its thread by itself."""

    def __init__(self, backend: Backend, clock: Clock, lease: float) -> None:
        self.process = clock.entropy(6).hex()
        self.lease = lease
        self.interval = min(lease / 4, 1.0)
        self.active: set[str] = set()
        self.pending_writes: list[Callable[[], object]] = []  # the heartbeat repeats each until it succeeds
        self.calls: list[str] = []  # labels of effects whose calls run on past their timeouts
        self.suspended: set[str] = set()  # owners that wait for the reader of their stream
        self._skew, self._skew_at = 0, -_SKEW_HOLDS_FOR
        self._backend = backend
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._starting = threading.Lock()
        self._entered = False
        self._heartbeat: threading.Thread | None = None
        self._closed = threading.Event()

    def new_owner(self) -> str:
        return f"{self.process}.{next(self._numbers)}"

    def enter(self, owner: str) -> bool:
        """Registers an owner, without I/O. False if `start` must be called before it claims a thread."""
        with self._lock:
            self.active.add(owner)
            self._entered = True
            return self._heartbeat is not None or not self._backend.blocking  # nobody else sees such a log

    def start(self) -> None:
        """Writes the lease and starts the heartbeat. It must precede any claim that relies on the lease."""
        with self._starting:
            if self._heartbeat is None and self._backend.blocking:
                self._backend.beat(self.process, self.lease)
                heartbeat = threading.Thread(target=self._beat, name="foldline-heartbeat", daemon=True)
                with self._lock:
                    heartbeat.start()
                    self._heartbeat = heartbeat

    def leave(self, owner: str) -> None:
        self.active.discard(owner)
        self.suspended.discard(owner)

    def suspend(self, owner: str) -> None:
        """Called in the context of a stream's reader, who may leave the stream without closing it."""
        self.suspended.add(owner)
        if owner not in (reading := _READING.get()):
            _READING.set((*filter(self.active.__contains__, reading), owner))

    def preempt(self, owner: str) -> None:
        """Ends the ownership of a stream whose own reader has turned to another call on the thread."""
        if owner in self.suspended and owner in _READING.get():
            self.leave(owner)

    def is_local(self, owner: str) -> bool:
        return owner.partition(".")[0] == self.process

    def lease_of(self, owner: str) -> Lease | None:
        """The lease of another process's owner, while it lasts."""
        lease = self._backend.lease(owner.partition(".")[0])
        return lease if lease and lease.expires_at > lease.now else None

    def is_alive(self, owner: str) -> bool:
        return owner in self.active if self.is_local(owner) else self.lease_of(owner) is not None

    def extend_call(self, label: str) -> None:
        """Shows other processes that an overdue call, which is listed in `calls`, is still running."""
        if self._backend.blocking:
            with contextlib.suppress(LogError):  # the next heartbeat does it
                self._backend.beat(label, self.lease)

    def is_calling(self, label: str) -> bool:
        if label in self.calls or not self._backend.blocking:
            return label in self.calls
        lease = self._backend.lease(label)
        return lease is not None and lease.expires_at > lease.now

    def end_call(self, label: str) -> None:
        self.calls.remove(label)
        if self._backend.blocking and label not in self.calls:
            self.pending_writes.append(lambda: label in self.calls or self._backend.beat(label, 0))

    def database_time(self, clock: Clock) -> int:
        """The time on the database's clock; for a log in memory, on this process's."""
        if not self._backend.blocking:
            return clock.now()
        while (lease := self._backend.lease(self.process)) is None:
            self._backend.beat(self.process, self.lease)
        return lease.now

    def skew(self, now: int) -> int | None:
        """At most how far the database's clock is ahead. None if it is time to `measure_skew`."""
        return (
            self._skew if 0 <= now - self._skew_at < _SKEW_HOLDS_FOR or not self._backend.blocking else None
        )

    def measure_skew(self, clock: Clock) -> int:
        before = clock.now()
        skew = self.database_time(clock) - before
        self._skew, self._skew_at = 0 if -_NEGLIGIBLE_SKEW < skew < 0 else skew, before
        return self._skew

    def close(self) -> None:
        self._closed.set()
        if (heartbeat := self._heartbeat) is not None:
            heartbeat.join(timeout=self.lease)

    def _beat(self) -> None:
        while not self._closed.wait(self.interval):
            with self._lock:
                if not (self.active or self._entered or self.pending_writes or self.calls):
                    self._heartbeat = None
                    return
                self._entered = False
            with contextlib.suppress(LogError):
                self._backend.beat(self.process, self.lease)
                for label in list(self.calls):
                    self._backend.beat(label, self.lease)
                while self.pending_writes:
                    self.pending_writes[0]()
                    del self.pending_writes[0]
        with contextlib.suppress(LogError):
            self._backend.beat(self.process, 0)
