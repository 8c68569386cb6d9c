"""LangGraph's name for the store of a PostgreSQL log."""

from foldline.checkpoint.postgres import PostgresSaver
from foldline.store._opened import OpenedStore
from foldline.store.postgres.aio import AsyncPostgresStore

__all__ = ["AsyncPostgresStore", "PostgresStore"]


class PostgresStore(OpenedStore):
    _saver = PostgresSaver
