"""LangGraph's name for a PostgreSQL log that is opened with `async with`."""

from foldline.checkpoint.postgres import PostgresSaver
from foldline.checkpoint.saver import AsyncSaver

__all__ = ["AsyncPostgresSaver"]


class AsyncPostgresSaver(AsyncSaver, PostgresSaver):  # type: ignore[misc]
    pass
