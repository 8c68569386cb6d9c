"""A log in PostgreSQL, reached directly or through a pooler."""

import os
import re
import struct
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing
from functools import cache, lru_cache, partial
from hashlib import sha256
from itertools import chain
from typing import Any

import psycopg
from psycopg import generators, sql
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ExecStatus, Format, TransactionStatus
from psycopg.rows import tuple_row

from foldline.adapters.logs.connections import driver_connection, run_to_end, savepoint
from foldline.adapters.logs.pooled import Link, PooledBackend, Swap
from foldline.adapters.logs.postgresql_schema import (
    ADD_LABEL,
    COUNTS,
    DIALECT,
    DROP_FORMAT_1,
    DROP_RECORD,
    FUNCTIONS,
    LISTEN_FOR_ENDS,
    LOG_SCHEMA,
    PUT_RECORD,
    PUT_RECORDS,
    RECORDS_IN_RANGE,
    STEP_SETTINGS,
    SWAP_RECORDS,
    TABLES,
    filled,
    step,
)
from foldline.adapters.logs.sql import ENDED, Contention, Session
from foldline.adapters.logs.urls import bad_url, split
from foldline.kernel.errors import InvalidArgument, LogError, LogUnavailable
from foldline.kernel.log import ENDS, Append, Backend, Page, Refusal

# A dead peer is noticed within half a minute. The URL overrides each of these.
_DEFAULTS = {
    "connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", "10"),
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "4",
    "tcp_user_timeout": "30000",
    "fallback_application_name": "foldline",
}
_SETUP_LOCK = int.from_bytes(b"foldline")
_OUTCOMES = (None, Refusal.MOVED, Refusal.CLAIMED)
_ARGUMENTS = 18  # of foldline_append
_LARGEST_PREPARED = 32
_HAS_PIPELINES = psycopg.Pipeline.is_supported()  # from libpq 14
_FORMATS = [Format.BINARY if n in (3, 4, 13, 15) else Format.TEXT for n in range(_ARGUMENTS)]

# A commit evaluates every open cursor WITH HOLD. This one fails, so COMMIT does too until it is closed.
_GUARD = f"DECLARE foldline_guard CURSOR WITH HOLD FOR SELECT ('{ENDED}' || left(random()::text, 0))::int"

_TRANSIENT = ("53300", "55P03", "25006")  # too many connections, a lock timeout, read-only as in a failover
# libpq gives no SQLSTATE for a refused login.
_REFUSED = re.compile(r"authentication failed|does not exist|pg_hba|no password|no such|permission|invalid ")


def open_url(url: str, *, create: bool) -> Backend:
    split(url)
    try:
        options = conninfo_to_dict(url)
    except (psycopg.Error, ValueError) as error:
        raise bad_url(url, error) from None
    return PostgresBackend(url, _DEFAULTS | options | {"client_encoding": "UTF8"}).open(create=create)


class _LentConnection(psycopg.Connection[Any]):
    def commit(self) -> None:
        raise InvalidArgument(ENDED)

    rollback = commit


class _Link(Link):
    native: psycopg.Connection[Any]
    direct = False  # whether the server's session is ours alone, and so may keep state

    def __init__(self, native: psycopg.Connection[Any], application: bool) -> None:
        super().__init__(native)
        self.application = application
        self._cursor = psycopg.RawCursor(native)
        self._loader = Transformer(native)
        self._prepared: dict[bytes, bytes] = {}  # the name of each statement

    def rows(self, statement: str, parameters: Sequence[Any] = (), /) -> Sequence[Any]:
        return self._cursor.execute(statement, parameters, binary=True).fetchall()

    def count(self, statement: str, parameters: Sequence[Any] = (), /) -> int:
        return self._cursor.execute(statement, parameters).rowcount

    def run(self, script: str) -> None:
        """Statements without parameters or results, in one round trip."""
        self.native.pgconn.send_query(script.encode())
        self._result()

    def append(self, batch: Sequence[Append]) -> list[Refusal | None]:
        size = len(batch)
        arguments = [*chain.from_iterable(map(_arguments, batch))]
        result = self._execute(_call(size), arguments, _FORMATS * size, keep=size <= _LARGEST_PREPARED)
        return [_OUTCOMES[int(result.get_value(0, n))] for n in range(size)]

    def step(self, statement: bytes, row: Sequence[Any]) -> list[Refusal | None]:
        arguments = [part if part is None or type(part) is bytes else str(part).encode() for part in row]
        formats = [type(part) is bytes for part in row]
        moved = self._execute(statement, arguments, formats, keep=True).command_tuples
        return [None if moved else Refusal.MOVED]

    def keyed_rows(self, statement: str, parameters: Sequence[Any]) -> Sequence[Any]:
        arguments = [part if type(part) is bytes else _binary(part) for part in parameters]
        keep = len(arguments) <= _LARGEST_PREPARED
        result = self._execute(
            statement.encode(), arguments, [Format.BINARY] * len(arguments), keep=keep, result=Format.BINARY
        )
        return self._rows_in(result)

    def _rows_in(self, result: Any) -> Sequence[Any]:
        self._loader.set_pgresult(result)
        rows = self._loader.load_rows(0, result.ntuples, tuple)
        self._loader.set_pgresult(None)
        return rows

    def put_records(self, records: Mapping[bytes, bytes | None]) -> None:
        arrays = [_binary_array(records), _binary_array(records.values())]
        self._execute(PUT_RECORDS, arrays, [Format.BINARY] * 2, keep=True)

    def swap(self, swap: Swap) -> tuple[bool, Page]:
        """Two transactions in one round trip: only the second can see what others wrote during the first."""
        libpq, bounds = self.native.pgconn, [swap.low, swap.high]
        arrays = map(_binary_array, (swap.expected, swap.dropped, swap.added, swap.added.values()))
        calls = (self._name(SWAP_RECORDS), [*bounds, *arrays]), (self._name(RECORDS_IN_RANGE), bounds)
        libpq.enter_pipeline_mode()
        for name, arguments in calls:
            libpq.send_query_prepared(name, arguments, [Format.BINARY] * len(arguments), Format.BINARY)
            libpq.pipeline_sync()
        written, _, found, _ = [self._result() for _ in range(4)]  # the end of a transaction has one too
        libpq.exit_pipeline_mode()
        return bool(written.ntuples), self._rows_in(found)

    def _execute(
        self,
        statement: bytes,
        arguments: list[Any],
        formats: Sequence[int],
        *,
        keep: bool,
        result: int = Format.TEXT,
    ) -> Any:
        """One statement in autocommit, given straight to libpq to spare a cursor's overhead."""
        libpq = self.native.pgconn
        if keep and self.direct:
            libpq.send_query_prepared(self._name(statement), arguments, formats, result)
        else:
            libpq.send_query_params(statement, arguments, None, formats, result)
        return self._result()

    def _name(self, statement: bytes) -> bytes:
        """The name under which it is prepared."""
        if (name := self._prepared.get(statement)) is None:
            if not self._prepared:
                self.send(STEP_SETTINGS)
            name = b"foldline_append_%d" % len(self._prepared)
            self.native.pgconn.send_prepare(name, statement)
            self._result()
            self._prepared[statement] = name
        return name

    def _result(self) -> Any:
        results = self.native.wait(generators.execute(self.native.pgconn))
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
        return results[0]


@lru_cache(maxsize=128)
def _call(appends: int) -> bytes:
    call = f"foldline_append({', '.join('?' * _ARGUMENTS)})"
    return DIALECT.native(f"SELECT {', '.join([call] * appends)}").encode()


def _arguments(append: Append) -> list[bytes | None]:
    head = append.head
    index: list[bytes | None] = [None] * 5
    if append.reindex or not append.expected:
        owner = None if head.owner is None else head.owner.encode()
        wake_at = None if head.wake_at is None else b"%d" % head.wake_at
        index = [head.status.encode(), head.graph.encode(), b"%d" % head.since, owner, wake_at]
    return [
        head.thread_id.encode(),
        b"%d" % append.expected,
        b"%d" % head.position,
        head.hash,
        append.body,
        *index,
        _array(append.labels) if append.labels else None,
        _array(append.claims) if append.claims else None,
        _array(append.releases) if append.releases else None,
        append.snapshot,
        b"t" if append.erase else None,
        append.expected_hash,
        _bytes_array(append.records) if append.records else None,
        _bytes_array(append.records.values()) if append.records else None,
    ]


def _is_step(append: Append) -> bool:
    """Whether it is a commit and the move of the head, with at most one label or record."""
    more = append.claims or append.releases or append.erase or len(append.labels) + len(append.records) > 1
    return not more and append.body is not None and append.snapshot is None


def _also(append: Append) -> tuple[Any, ...]:
    """The statement for a step's label or record, and its parameters."""
    for key, body in append.records.items():
        return (DROP_RECORD, key) if body is None else (PUT_RECORD, key, body)
    return (ADD_LABEL, *append.labels) if append.labels else ("",)


def _array(names: Sequence[str]) -> bytes:
    escaped = (name.replace("\\", "\\\\").replace('"', '\\"') for name in names)
    return b'{"%s"}' % '","'.join(escaped).encode()


def _bytes_array(values: Iterable[bytes | None]) -> bytes:
    items = ("NULL" if value is None else rf'"\\x{value.hex()}"' for value in values)
    return b"{%s}" % ",".join(items).encode()


def _binary(value: str | int) -> bytes:
    return value.encode() if isinstance(value, str) else value.to_bytes(8)


def _binary_array(values: Collection[bytes | None]) -> bytes:
    """A bytea[] in PostgreSQL's binary form: dimensions, a flag for NULLs, the type, size and first index."""
    items = [b"\xff" * 4 if value is None else len(value).to_bytes(4) + value for value in values]
    return b"".join([struct.pack(">5i", 1, 1, 17, len(values), 1), *items])


@cache
def _tag(schema: str) -> str:
    return f"foldline_{sha256(schema.encode()).hexdigest()[:16]}"


class PostgresBackend(PooledBackend[_Link]):
    driver_errors = (psycopg.Error,)

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__(url, DIALECT)
        # A prepared statement must keep the names of its columns, and the migration changes the third.
        self._sql.head = "SELECT * FROM foldline_heads AS h (thread_id, position, hash) WHERE thread_id = $1"
        self._options = options
        self._schema = self._database = ""
        self._listener = _Listener()

    def _connect(self, application: bool) -> _Link:
        # Statements are prepared only where that is asked for.
        kind = _LentConnection if application else psycopg.Connection
        native = kind.connect(autocommit=True, prepare_threshold=sys.maxsize, **self._options)
        return _Link(native, application)

    def _begin_work(self, session: _Link) -> None:
        session.native.autocommit = False  # or what the function sends after a ROLLBACK would be stored
        session.run(f"{DIALECT.begin[0]}; {_GUARD}")

    def _lend(self, session: _Link, work: Callable[[Any], Append]) -> Append:
        try:
            append = work(session.native)
        finally:
            session.native.row_factory = tuple_row
        try:  # it gives way to an application that holds the head and may wait for these rows
            session.run(
                "SET CONSTRAINTS ALL IMMEDIATE; CLOSE foldline_guard; SET LOCAL lock_timeout = '100ms'"
            )
        except psycopg.errors.InvalidCursorName:  # the guard went with the transaction that it was made in
            raise InvalidArgument(ENDED) from None
        return append

    def _end_work(self, session: _Link, *, commit: bool) -> None:
        session.run("COMMIT" if commit else "ROLLBACK")

    def _append_in(self, session: _Link, append: Append) -> Refusal | None:
        return session.append([append])[0]

    def _check(self, link: _Link) -> None:
        ((fsync, encoding, pid, schema, self._database),) = link.rows(
            "SELECT current_setting('fsync'), current_setting('server_encoding'), pg_backend_pid(),"
            f" COALESCE(({LOG_SCHEMA}), current_schema()::text), current_database()::text"
        )
        if fsync != "on":
            raise self._error(LogError, "the server has fsync = off and could lose commits; set fsync = on")
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise self._error(LogError, f"the database's encoding is {encoding}; create one with UTF8")
        if schema is None:
            raise self._error(LogError, "there is no log, as no schema of its search_path exists; create one")
        self._schema = schema
        # A pooler makes up a process id.
        link.direct = pid == link.native.info.backend_pid and not link.application

    def _translate(self, error: Exception) -> LogError:
        state = getattr(error, "sqlstate", None)
        if state in ("40001", "40P01"):
            return self._error(Contention, error)
        if state is None:
            transient = isinstance(error, psycopg.OperationalError) and not _REFUSED.search(str(error))
            return self._error(LogUnavailable if transient else LogError, error)
        transient = state.startswith(("08", "57")) or state in _TRANSIENT
        return self._error(LogUnavailable if transient else LogError, _primary(error))

    def _create_tables(self, session: Session) -> None:
        session.send(f"SELECT pg_advisory_xact_lock({_SETUP_LOCK})")
        if not session.rows(LOG_SCHEMA):
            session.send(self._filled(TABLES + FUNCTIONS + COUNTS))

    def _migrate_tables(self, session: Session) -> None:
        super()._migrate_tables(session)
        session.send(self._filled(DROP_FORMAT_1 + FUNCTIONS + COUNTS))

    def _filled(self, script: str) -> str:
        schema = sql.Identifier(self._schema).as_string()
        cursors = sql.Literal(f"{schema}.foldline_cursors").as_string()
        return filled(script, schema, cursors, _tag(self._schema), re.sub(r"\$\d", "_thread", self._sql.tail))

    def _store(self, batch: Sequence[Append]) -> list[Refusal | None]:
        def store(link: _Link) -> list[Refusal | None]:
            if len(batch) > 1 or not link.direct or not _is_step(append := batch[0]):
                return link.append(batch)
            (move_head, row), (also, *more), head = self._move_head(append), _also(append), append.head
            statement = step(
                move_head, also, _tag(self._schema), head.status in ENDS, head.wake_at is not None
            )
            return link.step(statement, (*row, *more, append.body))

        return self._run("write", store)

    def _write_lease(self, statement: str, *parameters: Any) -> None:
        """In one round trip. It need not wait for the disk: any commit that relies on it flushes it too."""
        self._run("beat", lambda link: link.send(statement, parameters))

    def _scan(self, statement: str) -> Sequence[Any]:
        def scan(session: Session) -> Sequence[Any]:
            session.send("SET LOCAL enable_seqscan = on")
            return session.rows(statement)

        return self._transact(scan, "scan")

    def _horizon(self) -> int:
        ((horizon, allowed),) = self._rows(DIALECT.horizon)
        if not allowed:  # PostgreSQL 18 then reports the sequence as unused, in place of an error
            grant = "GRANT SELECT ON SEQUENCE foldline_cursors"
            raise self._error(LogError, f"this role may not read the feed; {grant} to it")
        return int(horizon)

    def _tail_rows(self, thread_id: str) -> Sequence[Any]:
        return self._keyed_rows("SELECT * FROM foldline_tail($1)", [thread_id])

    def _keyed_rows(self, statement: str, parameters: Sequence[Any]) -> Sequence[Any]:
        return self._run("read", lambda link: link.keyed_rows(statement, parameters))

    def put_records(self, records: Mapping[bytes, bytes | None]) -> None:
        self._run("write", lambda link: link.put_records(records))

    def _swap(self, swap: Swap, link: _Link) -> tuple[bool, Page] | None:
        return link.swap(swap) if link.direct and _HAS_PIPELINES else None

    def append_within(self, transaction: object, append: Append) -> Refusal | None:
        transaction = driver_connection(transaction)
        connection = getattr(transaction, "connection", transaction)
        if not isinstance(connection, psycopg.Connection | psycopg.AsyncConnection):
            kind = f"{type(transaction).__module__}.{type(transaction).__name__}"
            raise self._error(
                LogError, f"tx= needs a psycopg 3 connection, transaction or cursor, not {kind}"
            )
        schema = sql.Identifier(self._schema).as_string()
        arguments = [
            value.decode() if value is not None and form is Format.TEXT else value
            for value, form in zip(_arguments(append), _FORMATS, strict=True)
        ]
        here = "SELECT current_database() = $1 AND to_regclass($2) IS NOT NULL"
        call = _call(1).decode().replace("SELECT ", f"SELECT {schema}.")
        call += f" FROM {schema}.foldline_format WHERE log_id = ${_ARGUMENTS + 1}"
        rows = []
        try:
            if connection.autocommit and connection.info.transaction_status == TransactionStatus.IDLE:
                raise self._error(LogError, "tx= is in autocommit mode; call inside `with tx.transaction():`")
            if _query(connection, here, self._database, f"{schema}.foldline_format") == [(True,)]:
                with savepoint(partial(_query, connection), psycopg.Error):
                    rows = _query(connection, call, *arguments, self._log_id)
        except (psycopg.Error, UnicodeError) as error:
            # Not LogUnavailable: only the application can run its transaction again.
            raise self._error(LogError, f"tx= failed: {_primary(error)}") from None
        if not rows:
            raise self._error(LogError, "tx= is a connection to another database")
        return _OUTCOMES[int(rows[0][0])]

    def listen(self, seconds: float) -> None:
        if self._listener.pid != os.getpid():
            self._listener = _Listener()
        listener, deadline = self._listener, time.monotonic() + seconds
        if not listener.turn.acquire(blocking=False):
            listener.over.wait(seconds)
            return
        try:
            if not self._await_notification(listener, seconds):
                listener.over.wait(deadline - time.monotonic())
        finally:
            over, listener.over = listener.over, threading.Event()
            over.set()
            listener.turn.release()
            if self._closed:
                listener.disconnect()

    def _await_notification(self, listener: "_Listener", seconds: float) -> bool:
        """Wait on the server. False if it cannot be heard, which the next query will report."""
        if self._closed or listener.pooled:
            return False
        try:
            if listener.link is None:
                link = listener.link = self._link()
                listener.pooled = not link.direct
                if link.direct:
                    link.send(f"LISTEN {_tag(self._schema)}")
                    return True  # at once, since a notification may have been missed
            else:
                if list(listener.link.native.notifies(timeout=seconds, stop_after=1)):
                    list(listener.link.native.notifies(timeout=0))
                return True
        except (psycopg.Error, LogError):
            pass
        listener.drop()
        return False

    def listen_for_ends(self, hear: Callable[[str], None], is_over: Callable[[], bool]) -> None:
        while not (is_over() or self._closed):
            try:
                with closing((link := self._link()).native):
                    if not link.direct:
                        return
                    link.send(LISTEN_FOR_ENDS.format(_tag(self._schema)))
                    while not (is_over() or self._closed):
                        for notification in link.native.notifies(timeout=0.25):
                            hear(notification.payload)
            except (psycopg.Error, LogError):
                time.sleep(1)

    def close(self) -> None:
        super().close()
        self._listener.disconnect()


class _Listener:
    """One thread at a time waits on the connection, and the others wait for that thread."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.turn = threading.Lock()
        self.over = threading.Event()
        self.link: _Link | None = None
        self.pooled = False

    def drop(self) -> None:
        if self.link is not None:
            self.link.disconnect()
            self.link = None

    def disconnect(self) -> None:
        if self.turn.acquire(blocking=False):
            self.drop()
            self.turn.release()


def _query(
    connection: psycopg.Connection[Any] | psycopg.AsyncConnection[Any], statement: str, *parameters: Any
) -> list[Any]:
    """Runs a statement on an application's connection, whatever its own cursors and rows are like."""
    if isinstance(connection, psycopg.Connection):
        with psycopg.RawCursor(connection, row_factory=tuple_row) as cursor:
            cursor.execute(statement, parameters, prepare=False)
            return cursor.fetchall() if cursor.description else []
    if connection.lock.locked():
        raise psycopg.ProgrammingError("another task is using this connection")

    async def run() -> list[Any]:
        async with psycopg.AsyncRawCursor(connection, row_factory=tuple_row) as cursor:
            await cursor.execute(statement, parameters, prepare=False)
            return await cursor.fetchall() if cursor.description else []

    return run_to_end(run())


def _primary(error: Exception) -> object:
    """The message without its detail, which may quote stored data."""
    return (isinstance(error, psycopg.Error) and error.diag.message_primary) or error
