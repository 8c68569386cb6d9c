"""A log in MySQL or MariaDB."""

import os
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any
from urllib.parse import parse_qsl, unquote, unquote_to_bytes

import pymysql
from pymysql.constants import CLIENT, CR, ER

from foldline.adapters.logs.connections import comes_from, driver_connection, savepoint
from foldline.adapters.logs.pooled import Link, PooledBackend, Swap
from foldline.adapters.logs.sql import Contention, Session
from foldline.adapters.logs.statements import Dialect, Row, insert
from foldline.adapters.logs.urls import bad_url, split
from foldline.kernel.errors import LogError, LogUnavailable
from foldline.kernel.log import FORMAT, NO_LIMIT, Append, Backend, Page, Refusal


def _insert_new(table: str, key: Row, rest: Row) -> str:
    return insert(table, key | rest).replace("INSERT", "INSERT IGNORE", 1)


def _upsert(table: str, key: Row, rest: Row) -> str:
    changes = ", ".join(f"{column} = VALUES({column})" for column in rest)
    return f"{insert(table, key | rest)} ON DUPLICATE KEY UPDATE {changes}"


DIALECT = Dialect(
    parameter="%s",
    now="TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
    has_log="SELECT 1 FROM information_schema.tables"
    " WHERE table_schema = DATABASE() AND table_name = 'foldline_format'",
    begin=("BEGIN",),
    use_index="FORCE INDEX ({})",
    compares_rows=False,
    insert_new=_insert_new,
    upsert=_upsert,
    join_feed=("SELECT id INTO @foldline FROM foldline_format WHERE id = 1 LOCK IN SHARE MODE",),
    settle_feed=("SELECT id INTO @foldline FROM foldline_format WHERE id = 1 FOR UPDATE",),
    sizes="SELECT table_name, data_length + index_length FROM information_schema.tables"
    " WHERE table_schema = DATABASE() AND LEFT(table_name, 9) = 'foldline_'",
)

_LAST_HASH = "last_hash VARBINARY(32) NOT NULL"
# A dump made without the TRIGGER privilege has no triggers, but it has this. It refuses a commit
# that the trigger below has not taken out of the head.
_NEEDS_TRIGGER = "CONSTRAINT foldline_needs_trigger CHECK (new_body IS NULL)"

_TABLES = {
    "commits": """seq BIGINT AUTO_INCREMENT PRIMARY KEY, thread_id VARCHAR(255) NOT NULL,
        position BIGINT NOT NULL, hash VARBINARY(32) NOT NULL, body LONGBLOB NOT NULL,
        KEY by_thread (thread_id, position)""",
    "heads": f"""thread_id VARCHAR(255) PRIMARY KEY, position BIGINT NOT NULL, {_LAST_HASH},
        status VARCHAR(64) NOT NULL, graph VARCHAR(255) NOT NULL, since BIGINT NOT NULL, owner VARCHAR(64),
        wake_at BIGINT, new_body LONGBLOB, KEY by_status (status, since, thread_id),
        KEY by_graph (status, graph, since, thread_id), KEY by_wake (graph, wake_at), {_NEEDS_TRIGGER}""",
    "labels": """label VARCHAR(64), thread_id VARCHAR(255), PRIMARY KEY (label, thread_id),
        KEY by_thread (thread_id)""",
    "claims": "claim VARCHAR(64) PRIMARY KEY, thread_id VARCHAR(255) NOT NULL",
    "snapshots": "thread_id VARCHAR(255) PRIMARY KEY, position BIGINT NOT NULL, body LONGBLOB NOT NULL",
    "leases": "owner VARCHAR(64) PRIMARY KEY, expires_at BIGINT NOT NULL",
    "records": "record_key VARBINARY(1024) PRIMARY KEY, body LONGBLOB NOT NULL",
    "format": "id INT PRIMARY KEY, version INT NOT NULL, log_id VARCHAR(32) NOT NULL",
}
_TRIGGERS = (
    """foldline_commits_are_final BEFORE UPDATE ON foldline_commits FOR EACH ROW
    SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'a Foldline commit cannot be changed'""",
    # This makes the usual append one statement. The column new_body only carries the commit here.
    f"""foldline_heads_store_commit BEFORE UPDATE ON foldline_heads FOR EACH ROW
    IF NEW.new_body IS NOT NULL THEN
        {DIALECT.join_feed[0]};
        INSERT INTO foldline_commits (thread_id, position, hash, body)
        VALUES (NEW.thread_id, NEW.position, NEW.last_hash, NEW.new_body);
        SET NEW.new_body = NULL;
    END IF""",
)
_FROM_FORMAT_1 = (
    # Without its trigger, format 1 left a thread's last commit in the head.
    """INSERT INTO foldline_commits (thread_id, position, hash, body)
    SELECT thread_id, position, h.hash, new_body FROM foldline_heads h
    WHERE new_body IS NOT NULL AND NOT EXISTS (
        SELECT 1 FROM foldline_commits c WHERE c.thread_id = h.thread_id AND c.position = h.position)""",
    "UPDATE foldline_heads SET new_body = NULL WHERE new_body IS NOT NULL",
    f"ALTER TABLE foldline_heads CHANGE hash {_LAST_HASH}, ADD {_NEEDS_TRIGGER}",
    "DROP TRIGGER IF EXISTS foldline_heads_add_commit",
)


def _flag(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(f"write true or false, not {text!r}")
    return text.lower() == "true"


_OPTIONS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("unix_socket", "ssl_ca", "ssl_cert", "ssl_key", "ssl_key_password"), str),
    **dict.fromkeys(("connect_timeout", "read_timeout", "write_timeout"), float),
    "ssl_verify_identity": _flag,
}
_DONE_BEFORE = (ER.BAD_FIELD_ERROR, 1359, 3822)  # the old column is gone; the trigger or the check exists
_NEEDS_SUPER, _CONNECTION_KILLED, _IDLE_TOO_LONG = 1419, 1927, 4031
_NO_TRIGGER = (
    "its triggers are missing, as after restoring a dump made without them, so it cannot store commits."
    " Connect once as a user with the TRIGGER privilege, which creates them again"
)
_ANOTHER_DATABASE = "tx= is a connection to another database, or to one that lacks a table of this log"
_JOIN_ERRORS: dict[object, str] = {
    ER.NO_SUCH_TABLE: _ANOTHER_DATABASE,
    ER.NO_DB_ERROR: _ANOTHER_DATABASE,
    ER.SP_DOES_NOT_EXIST: "tx= is in autocommit mode; call begin() on it first",
}
_SENDS_UNICODE = "SELECT 1 FROM DUAL WHERE @@character_set_connection = 'utf8mb4'"
_COMPARE_KEYS = (
    "SELECT COUNT(*) = %s AND COUNT(*) = COALESCE(SUM(record_key IN %s), 0) INTO @same"
    " FROM foldline_records WHERE record_key >= %s AND record_key < %s"
)
_DROP_IF_SAME = "DELETE r FROM foldline_records r FORCE INDEX (PRIMARY) WHERE @same AND record_key IN %s"
_ROW_IF_SAME = "SELECT CAST(%s AS BINARY), CAST(%s AS BINARY) FROM DUAL WHERE @same"
_XA_DEADLOCK = 1614
_CHECK_FAILED = (3819, 4025)  # on MySQL, on MariaDB
_READ_ONLY = (ER.OPTION_PREVENTS_STATEMENT, 1792, 1836)  # as during a failover
_TRANSIENT = {
    *(CR.CR_CONNECTION_ERROR, CR.CR_CONN_HOST_ERROR, CR.CR_SERVER_GONE_ERROR, CR.CR_SERVER_LOST),
    *(ER.CON_COUNT_ERROR, ER.SERVER_SHUTDOWN, ER.QUERY_INTERRUPTED, _CONNECTION_KILLED, _IDLE_TOO_LONG),
    *_READ_ONLY,
}


def open_url(url: str, *, create: bool) -> Backend:
    parts = split(url)
    options: dict[str, Any] = {"connect_timeout": 10, "read_timeout": 120, "write_timeout": 120}
    try:
        for name, value in parse_qsl(parts.query, keep_blank_values=True):
            if name not in _OPTIONS:
                raise ValueError(f"{name} is none of the options {', '.join(_OPTIONS)}")
            options[name] = _OPTIONS[name](value)
        options |= {"host": parts.hostname, "port": parts.port, "database": unquote(parts.path[1:])}
    except ValueError as error:
        raise bad_url(url, error) from None
    if not options["database"]:
        raise bad_url(url, "it names no database; write mysql://user@host/database")
    if "ssl_ca" in options:
        options = {"ssl_verify_cert": True, "ssl_verify_identity": True} | options
    options |= {"user": unquote(parts.username or ""), "password": unquote_to_bytes(parts.password or "")}
    return MySqlBackend(url, options).open(create=create)


class _TriggerMissing(LogError):
    pass


class _Link(Link):
    """Statements whose result is not needed travel with the next one, to save round trips."""

    max_packet = 2**20
    xid = ""  # of its XA transaction

    def __init__(self, native: Any) -> None:
        super().__init__(native)
        self._cursor = native.cursor()
        self._queue: list[bytes] = []
        self._queued = 0
        self._counts: list[int] = []

    def send(self, statement: str, parameters: Sequence[Any] = (), /) -> None:
        text = self._cursor.mogrify(statement, parameters or None).encode(errors="surrogateescape")
        size = len(text) + 2
        if size >= self.max_packet:
            raise pymysql.DataError(
                f"a write of {size:,} bytes, as sent, exceeds the server's max_allowed_packet of"
                f" {self.max_packet:,}. Nothing was stored; raise that setting or store less"
            )
        if self._queued + size >= self.max_packet or len(self._queue) > 200:
            self._flush()
        self._queue.append(text)
        self._queued += size

    def _flush(self) -> None:
        queue, self._queue, self._queued = self._queue, [], 0
        self._counts.append(self._cursor.execute(b";".join(queue)))
        for _ in queue[1:]:
            self._cursor.nextset()
            self._counts.append(self._cursor.rowcount)

    def counts(self) -> list[int]:
        """Run what was sent, and tell how many rows each statement matched."""
        self._flush()
        counts, self._counts = self._counts, []
        return counts

    def count(self, statement: str, parameters: Sequence[Any] = (), /) -> int:
        self.send(statement, parameters)
        return self.counts()[-1]

    def rows(self, statement: str, parameters: Sequence[Any] = (), /) -> Sequence[Any]:
        self.count(statement, parameters)
        return self.last_rows()

    def last_rows(self) -> Sequence[Any]:
        return list(self._cursor.fetchall())


class _ApplicationLink(_Link):
    """A connection that also runs an application's statements, and so takes one statement at a time."""

    def send(self, statement: str, parameters: Sequence[Any] = (), /) -> None:
        self.count(statement, parameters)

    def count(self, statement: str, parameters: Sequence[Any] = (), /) -> int:
        self._cursor.execute(statement, parameters or None)
        return int(self._cursor.rowcount)


class MySqlBackend(PooledBackend[_Link]):
    driver_errors = (pymysql.Error, OSError, RuntimeError, ValueError)

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__(url, DIALECT)
        self._options = options
        self._collation = ""

    def _connect(self, application: bool) -> _Link:
        link, flags = (_ApplicationLink, 0) if application else (_Link, CLIENT.MULTI_STATEMENTS)
        flags |= CLIENT.FOUND_ROWS
        return link(pymysql.connect(charset="utf8mb4", autocommit=True, client_flag=flags, **self._options))

    def _check(self, link: _Link) -> None:
        link.send("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        link.send(
            "SET sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', completion_type = 0"
            # MySQL would give the same table sizes for a day. MariaDB has no such cache, and skips this.
            " /*!80003 , information_schema_stats_expiry = 0 */"
        )
        ((flush, method, binlog, sync_binlog, link.max_packet, version),) = link.rows(
            "SELECT @@innodb_flush_log_at_trx_commit, @@innodb_flush_method, @@log_bin, @@sync_binlog,"
            " @@max_allowed_packet, @@version"
        )
        unsafe = {
            "innodb_flush_log_at_trx_commit = 1": flush != 1,
            "innodb_flush_method = fsync": method == "nosync",
            "sync_binlog = 1": binlog and sync_binlog != 1,
        }
        if fixes := " and ".join(filter(unsafe.get, unsafe)):
            raise self._error(LogError, f"the server could lose a commit in a crash; set {fixes}")
        # Other binary collations ignore trailing spaces.
        self._collation = "utf8mb4_nopad_bin" if "MariaDB" in version else "utf8mb4_0900_bin"

    def _translate(self, error: Exception) -> LogError:
        code = error.args[0] if isinstance(error, pymysql.Error) and error.args else None
        message = error.args[-1] if isinstance(code, int) else error
        if code in (ER.LOCK_DEADLOCK, ER.LOCK_WAIT_TIMEOUT, _XA_DEADLOCK) or "ROLLBACK ONLY" in str(message):
            return self._error(Contention, message)
        if code == ER.BAD_DB_ERROR:
            message = f"there is no log, as the database does not exist; create it ({message})"
        if code in _CHECK_FAILED:
            return self._error(_TriggerMissing, _NO_TRIGGER)
        if code == _NEEDS_SUPER:
            message = "creating its triggers needs log_bin_trust_function_creators = 1, or a user with SUPER"
        transient = code in _TRANSIENT or isinstance(error, pymysql.InterfaceError)  # it has disconnected
        return self._error(LogUnavailable if transient else LogError, message)

    def _store(self, batch: Sequence[Append]) -> list[Refusal | None]:
        if not all(map(_is_usual, batch)):
            return super()._store(batch)

        def pipeline(link: _Link) -> list[Refusal | None]:
            if several := len(batch) > 1:
                link.send("BEGIN")
            for append in batch:
                statement, parameters = self._move_head(append)
                link.send(statement.replace(" SET ", " SET new_body = %s, "), (append.body, *parameters))
            if several:
                link.send("COMMIT")
            counts = link.counts()
            return [None if moved else Refusal.MOVED for moved in (counts[1:-1] if several else counts)]

        return self._run("write", pipeline)

    def _swap(self, swap: Swap, link: _Link) -> tuple[bool, Page]:
        link.send("BEGIN")
        link.send(_COMPARE_KEYS, (len(swap.expected), swap.expected or [b""], swap.low, swap.high))
        if swap.dropped:
            link.send(_DROP_IF_SAME, (swap.dropped,))
        if swap.added:
            rows = " UNION ALL ".join([_ROW_IF_SAME] * len(swap.added))
            link.send(f"INSERT INTO foldline_records {rows}", [*chain.from_iterable(swap.added.items())])
        link.send("COMMIT")
        link.send("SELECT 1 FROM DUAL WHERE @same")
        link.send(self._sql.scan_records, (swap.low, swap.high, NO_LIMIT))
        return bool(link.counts()[-2]), link.last_rows()

    def _begin_work(self, session: _Link) -> None:
        """In an XA transaction, the server refuses COMMIT, ROLLBACK and DDL, which would commit too."""
        session.xid = f"foldline-{os.urandom(16).hex()}"
        session.send(f"XA START '{session.xid}'")

    def _end_work(self, session: _Link, *, commit: bool) -> None:
        session.send(f"XA END '{session.xid}'")
        session.send(f"XA COMMIT '{session.xid}' ONE PHASE" if commit else f"XA ROLLBACK '{session.xid}'")

    def append_within(self, transaction: object, append: Append) -> Refusal | None:
        transaction = driver_connection(transaction)
        connection: Any = getattr(transaction, "connection", transaction)
        if not comes_from(connection, "pymysql", "MySQLdb"):
            kind = type(transaction).__name__
            raise self._error(
                LogError, f"tx= needs a PyMySQL or mysqlclient connection or cursor, not {kind}"
            )
        try:
            link = _ApplicationLink(connection)
            self._join(link, append)
            with savepoint(link.send, connection.Error):
                return self._append_in(link, append)
        except (connection.Error, UnicodeError) as error:
            # Not LogUnavailable: only the application can run its transaction again.
            code = error.args[0] if error.args else None
            raise self._error(LogError, _JOIN_ERRORS.get(code) or f"tx= failed: {error}") from None

    def _join(self, link: _Link, append: Append) -> None:
        """Make sure that the application's connection is to this log, and in a transaction."""
        if not link.rows("SELECT 1 FROM foldline_format WHERE log_id = %s", (self._log_id,)):
            raise self._error(LogError, _ANOTHER_DATABASE)
        link.send("SAVEPOINT foldline")
        link.send("RELEASE SAVEPOINT foldline")  # outside a transaction, it is gone already
        if not (append.head.thread_id + append.head.graph).isascii() and not link.rows(_SENDS_UNICODE):
            raise self._error(LogError, "tx= would change the thread's id; connect with charset=utf8mb4")

    def _create_tables(self, session: Session) -> None:
        options = f"ENGINE = InnoDB ROW_FORMAT = DYNAMIC COLLATE = {self._collation}"
        for name, columns in _TABLES.items():
            session.send(f"CREATE TABLE IF NOT EXISTS foldline_{name} ({columns}) {options}")
        _create_triggers(session)

    def _migrate_tables(self, session: Session) -> None:
        """DDL commits by itself, so each step may have been done by another process or an earlier try."""
        _create_triggers(session, _TRIGGERS[:1])  # a user who may not do so stops before any change
        for statement in _FROM_FORMAT_1:
            _run_unless_done(session, statement)
        _create_triggers(session)

    def open(self, *, create: bool) -> Backend:
        super().open(create=create)
        if create and self.format == FORMAT and self._lacks_trigger():
            try:
                self._run("write", _create_triggers)
            except LogError as error:
                self.close()
                raise self._error(LogError, f"{_NO_TRIGGER} ({error})") from None
        return self

    def _lacks_trigger(self) -> bool:
        """Tries a commit and rolls it back, since the catalogue hides triggers from most users."""

        def probe(link: _Link) -> None:
            thread_id = f"\n{os.urandom(8).hex()}"  # no thread has such an id
            link.send("BEGIN")
            link.send(self._sql.add_head, (thread_id, 0, b"", "", "", 0, None, None))
            link.send("UPDATE foldline_heads SET new_body = '' WHERE thread_id = %s", (thread_id,))
            link.count("ROLLBACK")

        try:
            self._run("write", probe)
        except LogError as error:  # with any other, such as that of a user who may only read, it opens
            return isinstance(error, _TriggerMissing)
        return False


def _create_triggers(session: Session, triggers: Sequence[str] = _TRIGGERS) -> None:
    for trigger in triggers:
        _run_unless_done(session, f"CREATE TRIGGER {trigger}")


def _run_unless_done(session: Session, statement: str) -> None:
    try:
        session.count(statement)
    except pymysql.Error as error:
        if error.args[0] not in _DONE_BEFORE:
            raise


def _is_usual(append: Append) -> bool:
    """Whether it only adds a commit to a thread that exists."""
    more = append.labels or append.claims or append.releases or append.erase or append.records
    return append.expected > 0 and append.body is not None and append.snapshot is None and not more
