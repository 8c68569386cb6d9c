"""What the SQL servers share: connections from eventsourcing's pool, replaced when they break."""

import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

from eventsourcing.persistence import (
    Connection,
    ConnectionPool,
    ConnectionPoolClosedError,
    ConnectionUnavailableError,
)

from foldline.adapters.logs.records import key_range
from foldline.adapters.logs.sql import LOCK_WAIT, Contention, Purpose, SqlBackend, T
from foldline.adapters.logs.statements import Dialect
from foldline.kernel.errors import LogError, LogUnavailable
from foldline.kernel.log import Append, Page, Refusal, Update

POOL_SIZE = 10
_POOL_SIZES = {"work": POOL_SIZE, "beat": 1, "application": POOL_SIZE}


class Swap(NamedTuple):
    """Changes of records, to be made only if the keys from `low` to below `high` are those expected."""

    low: bytes
    high: bytes
    expected: list[bytes]
    dropped: list[bytes]
    added: dict[bytes, bytes]


class Link(Connection[Any]):
    """A pooled connection. Subclasses wrap a DB-API connection."""

    def __init__(self, native: Any) -> None:
        super().__init__()
        self.native = native
        self._pid = os.getpid()

    @abstractmethod
    def rows(self, statement: str, parameters: Sequence[Any] = (), /) -> Sequence[Any]: ...

    @abstractmethod
    def count(self, statement: str, parameters: Sequence[Any] = (), /) -> int: ...

    def send(self, statement: str, parameters: Sequence[Any] = (), /) -> object:
        return self.count(statement, parameters)

    def cursor(self) -> Any:
        return self.native.cursor()

    def commit(self) -> None:
        self.native.commit()

    def rollback(self) -> None:
        # The connection may be in the middle of a reply. Closing it always works, and rolls back too.
        self.disconnect()

    def _close(self) -> None:
        if not self.in_use.locked():  # otherwise its borrower closes it, on finding the pool closed
            self.disconnect()

    def disconnect(self) -> None:
        super()._close()
        if self._pid == os.getpid():  # a child would end its parent's session
            with suppress(Exception):
                self.native.close()


L = TypeVar("L", bound=Link)


class _Pool(ConnectionPool[L]):
    """Connections stay out of the pool between uses, since the pool's locks would slow each commit."""

    def __init__(self, connect: Callable[[], L], size: int) -> None:
        super().__init__(pool_size=size, max_overflow=0, pool_timeout=LOCK_WAIT)
        self._connect = connect
        self._spare: list[L] = []
        self._out: set[L] = set()  # taken from the pool, whether lent or kept
        self.pid = os.getpid()

    def _create_connection(self) -> L:
        return self._connect()

    def lend(self, timeout: float | None = None) -> L:
        try:
            return self._spare.pop()
        except IndexError:
            link = self.get_connection(timeout)
            self._out.add(link)
            return link

    def take_back(self, link: L) -> None:
        # While the pool has more to give, nobody is waiting for it to get this one back.
        if len(self._out) < self.pool_size and not link.closed:
            self._spare.append(link)
            if self.closed:
                self.disconnect_idle()
        else:
            self._put(link)

    def _put(self, link: L) -> None:
        self._out.discard(link)
        try:
            self.put_connection(link)
        except ConnectionPoolClosedError:
            link.disconnect()

    def disconnect_idle(self) -> None:
        with suppress(ConnectionUnavailableError, ConnectionPoolClosedError):
            for _ in range(len(self._spare) + self.num_in_pool):
                idle = self.lend(timeout=0)
                idle.disconnect()
                self._put(idle)

    def close(self) -> None:
        if self.pid == os.getpid():  # in a child, threads that are gone may hold the pool's locks
            super().close()
            self.disconnect_idle()


class PooledBackend(SqlBackend[L]):
    driver_errors: ClassVar[tuple[type[Exception], ...]]
    parallel_writes = POOL_SIZE - 2  # the rest is for reads

    def __init__(self, url: str, dialect: Dialect) -> None:
        super().__init__(url, dialect)
        self._pools = {name: self._new_pool(name) for name in _POOL_SIZES}
        self._unanswered: set[str] = set()  # threads whose last append ended in an error
        self._closed = False

    @abstractmethod
    def _connect(self, application: bool) -> L:
        """An application's connection gets none of the settings that only suit the log."""

    @abstractmethod
    def _check(self, link: L) -> None:
        """Prepare a new connection, and refuse a server that could lose a commit."""

    @abstractmethod
    def _translate(self, error: Exception) -> LogError: ...

    def _new_pool(self, name: str) -> _Pool[L]:
        return _Pool(partial(self._link, application=name == "application"), _POOL_SIZES[name])

    def _lend(self, session: L, work: Callable[[Any], Append]) -> Append:
        return work(session.native)

    def _is_contention(self, error: BaseException) -> bool:
        return isinstance(error, self.driver_errors) and isinstance(self._translate(error), Contention)

    def _link(self, *, application: bool = False) -> L:
        link = self._connect(application)
        try:
            self._check(link)
        except BaseException:
            link.disconnect()
            raise
        return link

    def _attempt(self, purpose: Purpose, work: Callable[[L], T]) -> T:
        name = purpose if purpose in _POOL_SIZES else "work"
        pool = self._pools[name]
        if self._closed:
            raise self._error(LogError, "it is closed")
        if pool.pid != os.getpid():
            pool = self._pools[name] = self._new_pool(name)
        link = None
        try:
            link = pool.lend()
            return work(link)
        except BaseException as error:
            if link is not None:
                link.disconnect()
            if isinstance(error, ConnectionPoolClosedError):
                raise Contention("the connections were replaced") from None
            if isinstance(error, ConnectionUnavailableError):
                raise self._error(LogUnavailable, f"no connection came free in {LOCK_WAIT:g} s") from None
            if not isinstance(error, self.driver_errors):
                raise
            failure = self._translate(error)
            if link is not None and type(failure) is LogUnavailable:
                with suppress(LogError, *self.driver_errors):
                    pool.disconnect_idle()  # what broke one connection has most likely broken them too
            raise failure from None
        finally:
            if link is not None:
                pool.take_back(link)

    def append(self, batch: Sequence[Append]) -> list[Refusal | None]:
        """An append whose reply was lost may be on the primary, but not yet on its synchronous standby.

        Its writer tries again, is refused, finds its commit and acts on it. So that refusal waits for
        one more write, which a standby confirms only after everything before it.
        """
        try:
            refusals = super().append(batch)
            if self._unanswered and (again := self._unanswered.intersection(_thread_ids(batch))):
                if any(refusals):
                    self._transact(lambda session: session.send(self._sql.touch))
                self._unanswered -= again
        except BaseException:
            self._unanswered.update(_thread_ids(batch))
            raise
        return refusals

    def transact(
        self, work: Callable[[Any], Append], again: Callable[[], Append | None] = lambda: None
    ) -> Refusal | None:
        """A lost reply is treated as in `append`."""
        made: list[Append] = []

        def noted(connection: Any) -> Append:
            made.append(work(connection))
            return made[0]

        try:
            return super().transact(noted, again)
        except LogUnavailable:
            self._unanswered.update(_thread_ids(made))
            raise

    def update_records(self, prefix: bytes, update: Update, likely: Page) -> Page:
        low, high = key_range(prefix, b"", None)
        for _ in range(2):  # the first try shows what is there, if it was not what seemed likely
            changes = update(likely)
            added = {key: value for key, value in changes.items() if value is not None}
            swap = Swap(low, high, [key for key, _ in likely], sorted(changes.keys() - added.keys()), added)
            if (outcome := self._run("write", partial(self._swap, swap))) is None:
                break
            written, likely = outcome
            if written:
                return likely
        return super().update_records(prefix, update, likely)

    def _swap(self, swap: Swap, link: L) -> tuple[bool, Page] | None:
        """Whether it was written, and the range's records afterwards. None if one round trip cannot do it."""
        return None

    def close(self) -> None:
        self._closed = True
        for pool in self._pools.values():
            pool.close()


def _thread_ids(batch: Sequence[Append]) -> list[str]:
    return [append.head.thread_id for append in batch]
