"""LangGraph's name for `connect("postgresql://...")`."""

import inspect
import re
import weakref
from typing import Any, Self
from urllib.parse import quote, urlencode

from foldline.adapters.logs.connections import run_to_end
from foldline.adapters.logs.urls import scrub
from foldline.checkpoint._saver import Saver
from foldline.kernel.errors import InvalidArgument, LogError, MissingExtra

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
except ImportError as error:
    raise MissingExtra("postgres", "PostgresSaver") from error

__all__ = ["PostgresSaver"]

_SESSION_SETTINGS = (
    b"SELECT name, setting FROM pg_settings WHERE name = 'search_path' AND source = 'session'"
    b" UNION ALL SELECT 'role', current_setting('role') WHERE current_setting('role') <> 'none'"
)
_CONFIGURED: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def _url_of(conn: Any) -> str:
    if isinstance(conn, str) and re.match(r"\s*postgres(ql)?://", conn):
        return conn
    return "postgresql:///?" + urlencode(_parameters(conn), quote_via=quote)


def _parameters(conn: Any) -> dict[str, Any]:
    if isinstance(conn, psycopg.BaseConnection):
        return _of_connection(conn)
    conninfo, extra = getattr(conn, "conninfo", conn), getattr(conn, "kwargs", None) or {}
    if not isinstance(conninfo, str) or not isinstance(extra, dict):
        raise InvalidArgument(
            "a PostgreSQL saver takes a connection string, a psycopg connection, or a pool with "
            "fixed settings. Otherwise use foldline.connect(url)"
        )
    if configure := getattr(conn, "_configure", None):  # psycopg_pool has no public name for it
        if conn not in _CONFIGURED:
            _CONFIGURED[conn] = run_to_end(_of_configured(conn.connection_class, conninfo, extra, configure))
        return _CONFIGURED[conn]
    known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
    try:
        return conninfo_to_dict(conninfo, **{name: value for name, value in extra.items() if name in known})
    except psycopg.Error:  # its message may quote the password
        raise InvalidArgument(
            "the connection string is neither a postgresql:// URL nor key=value pairs"
        ) from None


async def _of_configured(cls: Any, conninfo: str, options: dict[str, Any], configure: Any) -> dict[str, Any]:
    """Lets a pool's `configure=` set up one connection, sync or async, to learn the schema and role."""
    try:
        conn = await _awaited(cls.connect(conninfo, **options))
    except psycopg.Error as error:
        cause = (
            scrub(error, conninfo) if isinstance(error, psycopg.OperationalError) else "check its settings"
        )
        raise LogError(f"the saver cannot connect to the pool's database: {cause}") from None
    try:
        await _awaited(configure(conn))
        return _of_connection(conn)
    finally:
        await _awaited(conn.close())


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _of_connection(conn: psycopg.BaseConnection[Any]) -> dict[str, Any]:
    if conn.closed:
        raise InvalidArgument("the connection given to a PostgreSQL saver is closed")
    parameters = conn.info.get_parameters()
    if conn.info.password:
        parameters["password"] = conn.info.password
    # libpq's own call suits async connections too, and begins no transaction.
    found = conn.pgconn.exec_(_SESSION_SETTINGS)
    if found.status != psycopg.pq.ExecStatus.TUPLES_OK:
        raise InvalidArgument("the connection given to a PostgreSQL saver is in a failed transaction")
    for row in range(found.ntuples):
        name, value = ((found.get_value(row, n) or b"").decode(conn.info.encoding) for n in (0, 1))
        escaped = re.sub(r"([\\\s])", r"\\\1", value)
        parameters["options"] = f"{parameters.get('options', '')} -c {name}={escaped}".strip()
    return parameters


class PostgresSaver(Saver):
    """The connection or pool only names the database: the log opens its own, and keeps to its own tables."""

    def __init__(self, conn: Any, pipe: object = None, **unsupported: Any) -> None:
        super().__init__(_url_of(conn), pipe=pipe, **unsupported)
        self.conn = conn

    @classmethod
    def from_conn_string(cls, conn_string: str, **unsupported: Any) -> Self:
        return cls(conn_string, **unsupported)
