"""A log in a SQLite file, which many threads and processes may share."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from foldline.adapters.logs import sqlite_schema as schema
from foldline.adapters.logs import sqlite_wal
from foldline.adapters.logs.connections import driver_connection, savepoint
from foldline.adapters.logs.sql import ENDED, Contention, Purpose, Session, SqlBackend, T
from foldline.adapters.logs.sqlite_script import Script, ScriptView
from foldline.adapters.logs.urls import no_log, redact
from foldline.kernel.errors import InvalidArgument, LogDamaged, LogError
from foldline.kernel.log import Append, Backend, Refusal

_NO_DATABASE = "the file is not a SQLite database. It was left as it is; name another file"
_SMALLEST_DATABASE = 512
_LARGEST_SCRIPT = 2**18
_ERRORS: dict[int, tuple[type[LogError], str]] = {
    sqlite3.SQLITE_BUSY: (Contention, "another connection keeps a transaction open"),
    sqlite3.SQLITE_PROTOCOL: (Contention, "other connections keep the file busy"),
    sqlite3.SQLITE_NOTADB: (LogError, _NO_DATABASE),
    sqlite3.SQLITE_CORRUPT: (LogDamaged, "the file is damaged; restore it from a backup"),
    sqlite3.SQLITE_FULL: (LogError, "the disk is full. Earlier commits are safe; make room and go on"),
    sqlite3.SQLITE_IOERR: (LogError, "the disk is full or failing. Earlier commits are safe"),
    sqlite3.SQLITE_CANTOPEN: (LogError, "the path must name a file in a folder that exists and is writable"),
}


def open_url(url: str, *, create: bool) -> Backend:
    name = url.removeprefix("sqlite:///")
    if name in (url, "", ":memory:") or "?" in name or "\0" in name:
        raise InvalidArgument(
            f"{redact(url)!r} is not the URL of a SQLite log: write sqlite:///orders.db, with four slashes"
            " for an absolute path and no options, or memory: for a log in memory"
        )
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if not create and not os.path.exists(path):
        raise no_log(url)
    return SqliteBackend(url, path).open(create=create)


def _suits_a_script(batch: Sequence[Append]) -> bool:
    """SQLite holds a script's rows in a table of its own, which must not spill into a temporary file."""
    size = 0
    for append in batch:
        if append.erase:
            return False
        for key, body in append.records.items():
            size += len(key) + len(body or b"") + 512  # a script of many rows is slow to prepare
        size += len(append.body or b"") + len(append.snapshot or b"")
    return size < _LARGEST_SCRIPT


class _Connection(sqlite3.Connection):
    def close(self) -> None:
        """A `@transaction` is lent one of these, which only the log may close."""
        raise InvalidArgument(ENDED)


class _Session:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        cursor = connection.cursor()
        cursor.row_factory = None
        self.send = cursor.execute

    def rows(self, statement: str, parameters: Sequence[Any] = (), /) -> Sequence[Any]:
        return self.send(statement, parameters).fetchall()

    def count(self, statement: str, parameters: Sequence[Any] = (), /) -> int:
        return self.send(statement, parameters).rowcount

    def rollback(self) -> None:
        self.connection.rollback()


class _Slot:
    """A connection that is opened when it is needed, and the lock on its use."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.session: _Session | None = None
        with _FORKING:
            _SLOTS.add(self)

    def disconnect(self) -> None:
        with self.lock:
            if self.session is not None:
                sqlite3.Connection.close(self.session.connection)
                self.session = None


# A child inherits SQLite's belief that it holds the parent's file locks, but not the locks, and
# would then write to a WAL that others feel free to delete. So no connection crosses a fork.
_SLOTS: weakref.WeakSet[_Slot] = weakref.WeakSet()
_FORKING = threading.RLock()
_HELD: list[_Slot] = []


def _before_fork() -> None:
    _FORKING.acquire()
    for slot in list(_SLOTS):
        slot.lock.acquire()
        _HELD.append(slot)
        slot.disconnect()


def _after_fork() -> None:
    while _HELD:
        _HELD.pop().lock.release()
    _FORKING.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


class SqliteBackend(SqlBackend[_Session]):
    _blob = bytearray  # for any `bytes`, the driver first looks for an adapter

    def __init__(self, url: str, path: Path) -> None:
        super().__init__(url, schema.DIALECT)
        self._path = path
        # The file takes one writer at a time, so a heartbeat gains nothing from its own connection.
        self._writer = _Slot()
        self._slots = {"write": self._writer, "beat": self._writer} | {
            purpose: _Slot() for purpose in ("read", "scan", "application")
        }
        self._view = ScriptView(self._sql)
        self._wal = sqlite_wal.Wal(path)
        self._woken = threading.Event()
        self._closed = False

    def open(self, *, create: bool) -> Backend:
        # SQLite would take a file of one byte for an empty database, and write over it.
        if os.path.isfile(self._path) and 0 < self._path.stat().st_size < _SMALLEST_DATABASE:
            raise self._error(LogError, _NO_DATABASE)
        self._mode = "rwc" if create else "rw"
        super().open(create=create)
        self.record_padding = self._rows("PRAGMA page_size")[0][0]  # what follows lies in overflow pages
        self._mode = "rw"
        return self

    def _connect(self, purpose: Purpose) -> _Session:
        if self._closed:
            raise self._error(LogError, "it is closed")
        # The wait for a lock is short and repeated, so that signals and forks get their turn.
        uri = f"{self._path.as_uri()}?mode={self._mode}"
        connection = sqlite3.connect(
            uri, uri=True, timeout=0.05, isolation_level=None, check_same_thread=False, factory=_Connection
        )
        try:
            connection.executescript(schema.SETTINGS + sqlite_wal.SETTINGS)
            if purpose != "read" and connection.execute("PRAGMA journal_mode = WAL").fetchall() != [("wal",)]:
                raise self._error(LogError, "its file system cannot keep a WAL; use a local disk")
            if purpose != "read":
                connection.executescript(self._view.definition)
        except BaseException:
            sqlite3.Connection.close(connection)
            raise
        return _Session(connection)

    def _attempt(self, purpose: Purpose, work: Callable[[_Session], T]) -> T:
        slot = self._slots[purpose]
        with slot.lock:
            try:
                if slot.session is None:
                    slot.session = self._connect("write" if slot is self._writer else "read")
                if slot is self._writer:
                    self._wal.checkpoint_if_due(slot.session.connection)
                return work(slot.session)
            except (sqlite3.Error, OverflowError) as error:
                raise self._translate(error) from None

    def _translate(self, error: Exception) -> LogError:
        kind, meaning = _ERRORS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, (LogError, ""))
        return self._error(kind, f"{meaning} ({error})" if meaning else error)

    def _create_tables(self, session: Session) -> None:
        for statement in schema.tables(page_size=session.rows("PRAGMA page_size")[0][0]):
            session.send(statement)

    def _migrate_tables(self, session: Session) -> None:
        super()._migrate_tables(session)
        for statement in schema.COUNTS:
            session.send(statement)

    def append(self, batch: Sequence[Append]) -> list[Refusal | None]:
        refusals = super().append(batch)
        erased = False
        for append in batch:
            erased |= append.erase  # also if refused: it may repeat one that could not empty the WAL
            if append.reindex and append.head.wake_at is not None and not self._woken.is_set():
                self._woken.set()
        if erased:
            self._finish_erasure()
        return refusals

    def _store(self, batch: Sequence[Append]) -> list[Refusal | None]:
        if len(batch) > 1 and _suits_a_script(batch):
            script = Script(self._view)
            for append in batch:
                self._apply(script, append)
            if self._run("write", lambda session: script.run(session.connection)):
                return [None] * len(batch)
        return super()._store(batch)

    def _finish_erasure(self) -> None:
        def compact(session: Session) -> None:
            if session.rows(schema.MOSTLY_BLANK):
                for statement in schema.COMPACT:
                    session.send(statement)

        def empty_wal(session: _Session) -> None:
            if not self._wal.empty(session.connection):
                raise Contention

        with suppress(LogError):  # it only wins back space, and the next erasure tries again
            self._transact(compact)
        try:
            self._run("write", empty_wal)
        except Contention:
            cause = (
                "an open transaction keeps the pages of erased threads on disk. End that"
                " transaction, then run PRAGMA wal_checkpoint(TRUNCATE)"
            )
            raise self._error(LogError, cause) from None

    def append_within(self, transaction: object, append: Append) -> Refusal | None:
        transaction = driver_connection(transaction)
        connection = transaction.connection if isinstance(transaction, sqlite3.Cursor) else transaction
        if not isinstance(connection, sqlite3.Connection):
            raise self._error(LogError, f"tx= needs a sqlite3 connection, not {type(transaction).__name__}")
        try:
            session = _Session(connection)
            self._join(session)
            (secure_delete,) = session.rows("PRAGMA secure_delete")[0]
            session.rows("PRAGMA secure_delete = ON")
            try:
                with savepoint(session.send, sqlite3.Error):
                    refusal = self._apply(session, append)
            finally:
                session.rows(f"PRAGMA secure_delete = {('OFF', 'ON', 'FAST')[secure_delete]}")
        except sqlite3.Error as error:
            # Not LogUnavailable: only the application can run its transaction again.
            raise self._error(LogError, f"tx= failed: {error}") from None
        return refusal

    def _lend(self, session: _Session, work: Callable[[Any], Append]) -> Append:
        connection = session.connection

        def authorize(action: int, *details: object) -> int:
            """A conflict clause may have rolled back, after which each statement would commit by itself."""
            allowed = action != sqlite3.SQLITE_TRANSACTION and connection.in_transaction
            return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY

        connection.set_authorizer(authorize)
        try:
            append = work(connection)
        finally:
            connection.set_authorizer(None)
            connection.row_factory = None
        if not connection.in_transaction:
            raise InvalidArgument(ENDED)
        return append

    def _end_work(self, session: _Session, *, commit: bool) -> None:
        if commit:
            session.connection.commit()
        else:
            session.rollback()

    def _join(self, session: _Session) -> None:
        """Make sure that the application's connection is to this file, and in a transaction."""
        connection = session.connection
        file = os.fsdecode(session.rows("PRAGMA database_list")[0][2])
        if not (os.path.exists(file) and os.path.exists(self._path) and self._path.samefile(file)):
            raise self._error(LogError, f"tx= is a connection to another database, {file or ':memory:'}")
        if not connection.in_transaction:
            if connection.isolation_level is None or getattr(connection, "autocommit", None) is True:
                raise self._error(LogError, "tx= is in autocommit mode; execute BEGIN on it first")
            session.send("BEGIN IMMEDIATE")

    def listen(self, seconds: float) -> None:
        if self._woken.wait(seconds):
            self._woken.clear()

    def close(self) -> None:
        self._closed = True
        self._woken.set()
        for slot in self._slots.values():
            slot.disconnect()
