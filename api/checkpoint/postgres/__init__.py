"""LangGraph's name for `connect("postgresql://...")`."""

import re
from typing import Any, Self
from urllib.parse import quote, urlencode

from foldline.checkpoint._saver import Saver
from foldline.kernel.errors import InvalidArgument, MissingExtra

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
except ImportError as error:
    raise MissingExtra("postgres", "PostgresSaver") from error

__all__ = ["PostgresSaver"]

_OWN_SEARCH_PATH = b"SELECT setting FROM pg_settings WHERE name = 'search_path' AND source = 'session'"


def _url_of(conn: Any) -> str:
    if isinstance(conn, str) and re.match(r"\s*postgres(ql)?://", conn):
        return conn
    return "postgresql:///?" + urlencode(_parameters(conn), quote_via=quote)


def _parameters(conn: Any) -> dict[str, Any]:
    if isinstance(conn, psycopg.BaseConnection):
        return _of_connection(conn)
    conninfo, extra = getattr(conn, "conninfo", conn), getattr(conn, "kwargs", None) or {}
    if not isinstance(conninfo, str) or not isinstance(extra, dict) or getattr(conn, "_configure", None):
        # What a pool's functions would do to a connection, such as choosing a schema, cannot be read.
        raise InvalidArgument(
            "a PostgreSQL saver takes a connection string, a psycopg connection, or a pool without "
            "configure= and with fixed settings. Otherwise use foldline.connect(url)"
        )
    known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
    try:
        return conninfo_to_dict(conninfo, **{name: value for name, value in extra.items() if name in known})
    except psycopg.Error:  # its message may quote the password
        raise InvalidArgument(
            "the connection string is neither a postgresql:// URL nor key=value pairs"
        ) from None


def _of_connection(conn: psycopg.BaseConnection[Any]) -> dict[str, Any]:
    if conn.closed:
        raise InvalidArgument("the connection given to a PostgreSQL saver is closed")
    parameters = conn.info.get_parameters()
    if conn.info.password:
        parameters["password"] = conn.info.password
    found = conn.pgconn.exec_(
        _OWN_SEARCH_PATH
    )  # libpq's call suits async connections, and begins no transaction
    if found.status != psycopg.pq.ExecStatus.TUPLES_OK:
        raise InvalidArgument("the connection given to a PostgreSQL saver is in a failed transaction")
    if found.ntuples:
        path = re.sub(r"([\\\s])", r"\\\1", (found.get_value(0, 0) or b"").decode(conn.info.encoding))
        parameters["options"] = f"{parameters.get('options', '')} -c search_path={path}".strip()
    return parameters


class PostgresSaver(Saver):
    """The connection or pool only names the database: the log opens its own, and keeps to its own tables."""

    def __init__(self, conn: Any, pipe: object = None, **unsupported: Any) -> None:
        super().__init__(_url_of(conn), pipe=pipe, **unsupported)
        self.conn = conn

    @classmethod
    def from_conn_string(cls, conn_string: str, **unsupported: Any) -> Self:
        return cls(conn_string, **unsupported)
