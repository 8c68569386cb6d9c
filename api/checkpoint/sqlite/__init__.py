"""LangGraph's name for `connect("sqlite:///...")`."""

import os
import sqlite3
from contextlib import closing
from typing import Any, Self

from foldline.checkpoint._saver import Saver
from foldline.kernel.errors import InvalidArgument

__all__ = ["SqliteSaver"]


def _file_of(conn: Any) -> str:
    """Empty for a database in memory."""
    if isinstance(conn, str | os.PathLike):
        return "" if conn in ("", ":memory:") else os.path.abspath(conn)
    if hasattr(conn, "_connector"):  # aiosqlite's own connection can only be asked from a coroutine
        with closing(conn._connector()) as twin:
            return _file_of(twin)
    if not isinstance(conn, sqlite3.Connection):
        raise InvalidArgument(f"a SQLite saver takes a connection or a path, not a {type(conn).__name__}")
    with closing(conn.cursor()) as cursor:
        cursor.row_factory = None
        return os.fsdecode(cursor.execute("PRAGMA database_list").fetchall()[0][2])


class SqliteSaver(Saver):
    """The connection only names the file: the log opens its own, and keeps to its own tables."""

    def __init__(self, conn: Any, **unsupported: Any) -> None:
        path = _file_of(conn)
        super().__init__(f"sqlite:///{path}" if path else "memory:", **unsupported)
        self.conn = conn

    @classmethod
    def from_conn_string(cls, conn_string: str | os.PathLike[str]) -> Self:
        return cls(conn_string)
