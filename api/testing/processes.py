"""Virtual processes that share one log in memory, with injected faults."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, cast

from foldline.adapters.logs.connections import comes_from
from foldline.adapters.logs.memory import MemoryBackend
from foldline.kernel.control import micros
from foldline.kernel.errors import InvalidArgument, LogUnavailable
from foldline.kernel.log import Append, Backend, EventStore, Lease, Refusal
from foldline.kernel.model import Batch, Thread
from foldline.testing.clock import VirtualClock
from foldline.testing.faults import Fault, Point

_CUT = "the connection was cut"


class Killed(BaseException):
    """Unwinds a process after an injected crash or Ctrl-C."""


class Database(MemoryBackend):
    """The state that survives a crash: the log, leases on the virtual clock, and pending faults."""

    armed = True  # whether points are counted

    def __init__(self, clock: VirtualClock, faults: Iterable[Fault]) -> None:
        super().__init__()
        self.db: Any = None  # a connection to the application's own tables
        self.db_lock = threading.Lock()
        self.clock = clock
        self.points: list[Point] = []
        self._faults = {fault.at: fault for fault in faults}
        self._numbers = itertools.count()
        self._expiries: dict[str, int] = {}

    def fault_at(
        self, when: Literal["before", "after"], what: Literal["commit", "call"], name: str
    ) -> Fault | None:
        if not self.armed:
            return None
        point = Point(next(self._numbers), when, what, name)
        self.points.append(point)
        return self._faults.get(point.number)

    def beat(self, owner: str, seconds: float) -> None:
        self._expiries[owner] = self.clock.now() + micros(seconds)

    def lease(self, owner: str) -> Lease | None:
        return Lease(self._expiries[owner], self.clock.now()) if owner in self._expiries else None


class Process:
    """A simulated process. As its event store's backend and probe, it sees every commit and call."""

    blocking = False
    dead = False

    def __init__(self, database: Database, **options: Any) -> None:
        self.database = database
        self.busy: list[str] = []  # the nodes and effects that it is running
        self.event_store = EventStore(cast(Backend, self), clock=database.clock, **options)
        self.event_store.probes = (self,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.database, name)

    def append(self, batch: Sequence[Append]) -> list[Refusal | None]:
        self.meet("before", "commit", batch[0].head.thread_id)
        refusals = self.database.append(batch)
        self.meet("after", "commit", batch[0].head.thread_id)
        return refusals

    def transact(self, work: Callable[[Any], Append], again: Callable[[], Append | None]) -> Refusal | None:
        database = self.database
        if database.db is None:
            raise InvalidArgument("@transaction needs a database: set sandbox.db to a connection")
        with database.db_lock:
            try:
                if comes_from(database.db, "sqlite3") and not database.db.in_transaction:
                    database.db.execute("BEGIN")
                try:
                    append = work(database.db)
                except Exception as error:
                    if getattr(error.__cause__, "args", None) == (_CUT,):
                        raise LogUnavailable(_CUT) from None
                    raise
                self.meet("before", "commit", append.head.thread_id)
                refusal = database.append([append])[0]
                while refusal is Refusal.MOVED and (newer := again()):
                    refusal = database.append([newer])[0]
                if refusal is None:
                    database.db.commit()
            finally:
                database.db.rollback()
        self.meet("after", "commit", append.head.thread_id)
        return refusal

    @contextmanager
    def around(self, kind: str, name: str, subject: Any) -> Iterator[None]:
        self.busy.append(name)
        try:
            if self.dead:
                raise Killed
            if kind == "effect":
                self.meet("before", "call", name)
            yield
            if kind == "effect":
                self.meet("after", "call", name)
        finally:
            self.busy.remove(name)

    def committed(self, thread: Thread, batch: Batch) -> None:
        """Faults at commits are injected in `append`."""

    def meet(self, when: Literal["before", "after"], what: Literal["commit", "call"], name: str) -> None:
        if self.dead:
            raise Killed
        fault = self.database.fault_at(when, what, name)
        if fault is None:
            return
        if fault.kind == "stall":
            self.stall(fault.seconds)
        elif fault.kind == "outage":
            raise (LogUnavailable if what == "commit" else ConnectionError)(_CUT)
        else:
            if fault.kind == "crash":
                self.kill()
            raise Killed

    def stall(self, seconds: float) -> None:
        self.database.clock.advance(seconds)

    def kill(self) -> None:
        """From now on it can neither commit nor call, whatever its code catches."""
        self.dead = True
