"""Liveness: one heartbeat per process, on the database's clock. Safety never rests on it."""

import contextlib
import itertools
import threading
from collections.abc import Callable

from foldline.kernel.errors import LogError
from foldline.kernel.port import Backend, Lease
from foldline.kernel.run.clock import Clock


class Presence:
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
        self._entered = False
        self._heart: threading.Thread | None = None
        self._closed = threading.Event()

    def new_owner(self) -> str:
        return f"{self.process}.{next(self._numbers)}"

    def enter(self, owner: str) -> None:
        """The lease is in the database before any claim that relies on it."""
        self.active.add(owner)
        if self._backend.blocking:  # else no other process can see the log
            with self._lock:
                self._entered = True
                if self._heart is None:
                    self._backend.beat(self.process, self.lease)
                    self._heart = threading.Thread(target=self._beat, name="foldline-heart", daemon=True)
                    self._heart.start()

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
