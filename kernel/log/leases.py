"""Liveness: one heartbeat per process, on the database's clock. Safety never rests on it."""

import contextlib
import itertools
import threading
from collections.abc import Callable

from foldline.kernel.concurrency.clock import Clock
from foldline.kernel.errors import LogError
from foldline.kernel.log.port import Backend, Lease


class Leases:
    """An owner is this process's id and a number, so that each call owns its thread by itself."""

    def __init__(self, backend: Backend, clock: Clock, lease: float) -> None:
        self.process = clock.entropy(6).hex()
        self.lease = lease
        self.interval = min(lease / 4, 1.0)
        self.active: set[str] = set()
        self.chores: list[Callable[[], object]] = []  # releases that the database was not there for
        self._backend = backend
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._starting = threading.Lock()
        self._entered = False
        self._heart: threading.Thread | None = None
        self._closed = threading.Event()

    def new_owner(self) -> str:
        return f"{self.process}.{next(self._numbers)}"

    def enter(self, owner: str) -> bool:
        """False if `start` must come before the owner claims anything. It never waits."""
        with self._lock:
            self.active.add(owner)
            self._entered = True
            return self._heart is not None or not self._backend.blocking  # nobody else sees such a log

    def start(self) -> None:
        """The lease is in the database before any claim that relies on it."""
        with self._starting:
            if self._heart is None and self._backend.blocking:
                self._backend.beat(self.process, self.lease)
                heart = threading.Thread(target=self._beat, name="foldline-heart", daemon=True)
                with self._lock:
                    heart.start()
                    self._heart = heart

    def leave(self, owner: str) -> None:
        self.active.discard(owner)

    def is_local(self, owner: str) -> bool:
        return owner.partition(".")[0] == self.process

    def lease_of(self, owner: str) -> Lease | None:
        """The lease of another process's owner, while it lasts."""
        lease = self._backend.lease(owner.partition(".")[0])
        return lease if lease and lease.expires_at > lease.now else None

    def is_alive(self, owner: str) -> bool:
        return owner in self.active if self.is_local(owner) else self.lease_of(owner) is not None

    def close(self) -> None:
        self._closed.set()
        if (heart := self._heart) is not None:
            heart.join(timeout=self.lease)

    def _beat(self) -> None:
        while not self._closed.wait(self.interval):
            with self._lock:
                if not (self.active or self._entered or self.chores):
                    self._heart = None
                    return
                self._entered = False
            with contextlib.suppress(LogError):
                self._backend.beat(self.process, self.lease)
                while self.chores:
                    self.chores[0]()
                    del self.chores[0]
        with contextlib.suppress(LogError):
            self._backend.beat(self.process, 0)
