"""LangGraph's name for the store of a PostgreSQL log that is opened with `async with`."""

from foldline.checkpoint.postgres import PostgresSaver
from foldline.store._opened import AsyncOpenedStore

__all__ = ["AsyncPostgresStore"]


class AsyncPostgresStore(AsyncOpenedStore):
    _saver = PostgresSaver
