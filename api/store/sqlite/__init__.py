"""LangGraph's name for the store of a SQLite log."""

from foldline.checkpoint.sqlite import SqliteSaver
from foldline.store._opened import OpenedStore
from foldline.store.sqlite.aio import AsyncSqliteStore

__all__ = ["AsyncSqliteStore", "SqliteStore"]


class SqliteStore(OpenedStore):
    _saver = SqliteSaver
