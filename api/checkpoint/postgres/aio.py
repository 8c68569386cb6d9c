"""LangGraph's name for a PostgreSQL log that is opened with `async with`."""

from foldline.checkpoint._saver import AsyncSaver
from foldline.checkpoint.postgres import PostgresSaver

__all__ = ["AsyncPostgresSaver"]


class AsyncPostgresSaver(AsyncSaver, PostgresSaver):  # type: ignore[misc]
    """`PostgresSaver`, for `async with`."""
