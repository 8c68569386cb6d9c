"""LangGraph's name for the store of a SQLite log that is opened with `async with`."""

from foldline.checkpoint.sqlite import SqliteSaver
from foldline.store._opened import AsyncOpenedStore

__all__ = ["AsyncSqliteStore"]


class AsyncSqliteStore(AsyncOpenedStore):
    _saver = SqliteSaver
