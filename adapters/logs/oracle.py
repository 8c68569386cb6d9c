"""A log in Oracle Database 19c or later. It has not run against a server."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode

import oracledb

from foldline.adapters.logs.pooled import Link, PooledBackend
from foldline.adapters.logs.sql import Contention, Session
from foldline.adapters.logs.statements import Dialect, Row
from foldline.adapters.logs.urls import bad_url, split
from foldline.kernel.errors import LogError, LogUnavailable
from foldline.kernel.log import Backend

_EMPTY = "\x01"  # Oracle takes "" for NULL, so it is stored as a character that no name may hold
_LONGEST_RAW = 2000  # longer bytes are bound as a LOB, since MERGE refuses a LONG (ORA-01461)


def _merge(table: str, key: Row, rest: Row, matched: str = "") -> str:
    row = key | rest
    source = ", ".join(f"{value} AS {column}" for column, value in row.items())
    same = " AND ".join(f"t.{column} = s.{column}" for column in key)
    return (
        f"MERGE INTO {table} t USING (SELECT {source} FROM dual) s ON ({same}){matched}"
        f" WHEN NOT MATCHED THEN INSERT ({', '.join(row)}) VALUES (s.{', s.'.join(row)})"
    )


def _upsert(table: str, key: Row, rest: Row) -> str:
    changes = ", ".join(f"t.{column} = s.{column}" for column in rest)
    return _merge(table, key, rest, f" WHEN MATCHED THEN UPDATE SET {changes}")


DIALECT = Dialect(
    parameter=":{}",
    now="(ROUND((CAST(SYS_EXTRACT_UTC(SYSTIMESTAMP) AS DATE) - DATE '1970-01-01') * 86400) * 1000000"
    " + TO_NUMBER(TO_CHAR(SYSTIMESTAMP, 'FF6')))",
    has_log="SELECT 1 FROM user_tables WHERE table_name = 'FOLDLINE_FORMAT'",
    begin=(),
    commit="COMMIT WRITE WAIT IMMEDIATE",  # whatever COMMIT_WAIT and COMMIT_LOGGING say
    limit="FETCH FIRST ? ROWS ONLY",
    same_hash="last_hash = NVL(?, last_hash)",  # COALESCE would refuse a NULL that is bound as text
    compares_rows=False,
    insert_new=_merge,
    upsert=_upsert,
    # Each writer holds this lock on the table, which only the reader's lock conflicts with.
    join_feed=("LOCK TABLE foldline_commits IN ROW EXCLUSIVE MODE",),
    settle_feed=("LOCK TABLE foldline_commits IN SHARE MODE",),
    sizes="""
        SELECT COALESCE(l.table_name, i.table_name, s.segment_name), s.bytes FROM user_segments s
        LEFT JOIN user_lobs l ON l.segment_name = s.segment_name
        LEFT JOIN user_indexes i ON i.index_name = s.segment_name
        WHERE SUBSTR(COALESCE(l.table_name, i.table_name, s.segment_name), 1, 9) = 'FOLDLINE_'
    """,
)

_DEFINITIONS = (
    """TABLE foldline_commits (
        seq NUMBER(19) GENERATED ALWAYS AS IDENTITY (CACHE 1000 ORDER) PRIMARY KEY,
        thread_id VARCHAR2(255 CHAR) NOT NULL, position NUMBER(19) NOT NULL, hash RAW(32) NOT NULL,
        body BLOB NOT NULL)""",
    "INDEX foldline_commits_by_thread ON foldline_commits (thread_id, position)",
    """TRIGGER foldline_commits_are_final BEFORE UPDATE ON foldline_commits
        BEGIN RAISE_APPLICATION_ERROR(-20001, 'a Foldline commit cannot be changed'); END;""",
    """TABLE foldline_heads (
        thread_id VARCHAR2(255 CHAR) PRIMARY KEY, position NUMBER(19) NOT NULL, last_hash RAW(32) NOT NULL,
        status VARCHAR2(64) NOT NULL, graph VARCHAR2(255 CHAR) NOT NULL, since NUMBER(19) NOT NULL,
        owner VARCHAR2(64), wake_at NUMBER(19))""",
    "INDEX foldline_heads_by_status ON foldline_heads (status, since, thread_id)",
    "INDEX foldline_heads_by_graph ON foldline_heads (status, graph, since, thread_id)",
    "INDEX foldline_heads_by_wake ON foldline_heads (graph, wake_at)",
    """TABLE foldline_labels (
        label VARCHAR2(64), thread_id VARCHAR2(255 CHAR), PRIMARY KEY (label, thread_id))""",
    "INDEX foldline_labels_by_thread ON foldline_labels (thread_id)",
    "TABLE foldline_claims (claim VARCHAR2(64) PRIMARY KEY, thread_id VARCHAR2(255 CHAR) NOT NULL)",
    """TABLE foldline_snapshots (
        thread_id VARCHAR2(255 CHAR) PRIMARY KEY, position NUMBER(19) NOT NULL, body BLOB)""",
    "TABLE foldline_leases (owner VARCHAR2(64) PRIMARY KEY, expires_at NUMBER(19) NOT NULL)",
    "TABLE foldline_records (record_key RAW(1024) PRIMARY KEY, body BLOB)",
    """TABLE foldline_format (
        id NUMBER(9) PRIMARY KEY, version NUMBER(9) NOT NULL, log_id VARCHAR2(32) NOT NULL)""",
)

_HAS_OLD_COLUMN = (
    "SELECT 1 FROM user_tab_columns WHERE table_name = 'FOLDLINE_HEADS' AND column_name = 'HASH'"
)
_EXISTS = {"ORA-00955", "ORA-01408", "ORA-04081"}
# Two MERGEs can both find a key absent; the second then fails as a duplicate, and may run again.
_CONTENDED = {"ORA-00001", "ORA-00054", "ORA-00060", "ORA-04020", "ORA-04021", "ORA-08177"}
_TRANSIENT = {
    *("DPY-1001", "DPY-4011", "DPY-4024", "DPY-6000", "DPY-6005", "ORA-00018", "ORA-00020", "ORA-01033"),
    *("ORA-01034", "ORA-01089", "ORA-03113", "ORA-03114", "ORA-03135", "ORA-12170", "ORA-12541"),
}


def open_url(url: str, *, create: bool) -> Backend:
    parts = split(url)
    query = {"expire_time": "1", "transport_connect_timeout": "10"} | dict(parse_qsl(parts.query))
    options = {
        "user": unquote(parts.username or ""),
        "password": unquote(parts.password or ""),
        "wallet_password": query.pop("wallet_password", None),
    }
    protocol = query.pop("protocol", "tcp")
    if not (parts.hostname and parts.path[1:] and parts.username):
        raise bad_url(url, "write oracle://user:password@host:1521/service")
    address = f"{parts.netloc.rpartition('@')[2]}{unquote(parts.path)}"
    options["dsn"] = f"{protocol}://{address}?{unquote(urlencode(query, safe='/'))}"
    return OracleBackend(url, options).open(create=create)


def _inline_blobs(cursor: Any, column: Any) -> Any:
    """Fetch a BLOB's bytes with its row, and not through a locator."""
    if column.type_code is oracledb.DB_TYPE_BLOB:
        return cursor.var(
            oracledb.DB_TYPE_LONG_RAW,
            arraysize=cursor.arraysize,
            outconverter=lambda value: value or b"",  # empty bytes were stored as NULL
            convert_nulls=True,
        )
    return None


class _Link(Link):
    def _bind(self, value: object) -> object:
        if isinstance(value, bytes) and len(value) > _LONGEST_RAW:
            return self.native.createlob(oracledb.DB_TYPE_BLOB, value)
        return _EMPTY if isinstance(value, str) and not value else value

    def count(self, statement: str, parameters: Sequence[Any] = (), /) -> int:
        with self.cursor() as cursor:
            cursor.execute(statement, list(map(self._bind, parameters)))
            return int(cursor.rowcount)

    def rows(self, statement: str, parameters: Sequence[Any] = (), /) -> Sequence[Any]:
        with self.cursor() as cursor:
            cursor.outputtypehandler = _inline_blobs
            cursor.execute(statement, list(map(self._bind, parameters)))
            return [tuple("" if value == _EMPTY else value for value in row) for row in cursor]


def _code(error: Exception) -> str:
    return getattr(error.args[0], "full_code", "") if error.args else ""


class OracleBackend(PooledBackend[_Link]):
    driver_errors = (oracledb.Error, OSError, ValueError)
    transact = Backend.transact  # not offered, since Oracle has no RELEASE SAVEPOINT

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__(url, DIALECT)
        self._options = options

    def _connect(self, application: bool) -> _Link:
        return _Link(oracledb.connect(**self._options))

    def _check(self, link: _Link) -> None:
        link.send("ALTER SESSION SET NLS_COMP = BINARY NLS_SORT = BINARY")
        link.send("ALTER SESSION SET ISOLATION_LEVEL = READ COMMITTED")
        query = "SELECT value FROM nls_database_parameters WHERE parameter = 'NLS_CHARACTERSET'"
        if (charset := link.rows(query)[0][0]) != "AL32UTF8":
            raise self._error(LogError, f"the database's character set is {charset}; ids need AL32UTF8")

    def _translate(self, error: Exception) -> LogError:
        if _code(error) in _CONTENDED:
            return self._error(Contention, error)
        transient = _code(error) in _TRANSIENT or isinstance(error, OSError)
        return self._error(LogUnavailable if transient else LogError, error)

    def _create_tables(self, session: Session) -> None:
        for definition in _DEFINITIONS:
            try:
                session.send(f"CREATE {definition}")
            except oracledb.Error as error:
                if _code(error) not in _EXISTS:
                    raise

    def _migrate_tables(self, session: Session) -> None:
        if session.rows(_HAS_OLD_COLUMN):  # DDL commits by itself, so an earlier try may have renamed it
            super()._migrate_tables(session)
