"""LangGraph's name for a SQLite log that is opened with `async with`."""

from foldline.checkpoint._saver import AsyncSaver
from foldline.checkpoint.sqlite import SqliteSaver

__all__ = ["AsyncSqliteSaver"]


class AsyncSqliteSaver(AsyncSaver, SqliteSaver):  # type: ignore[misc]
    """`SqliteSaver`, for `async with`."""
