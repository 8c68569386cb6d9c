"""Stores that open their own log, with the constructors of LangGraph's SQLite and PostgreSQL stores."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, ClassVar, Self

from foldline.kernel.concurrency import async_executor
from foldline.log import Log
from foldline.store.base import IndexConfig, TTLConfig
from foldline.store.log import LogStore


class _OverSaver(LogStore):
    _saver: ClassVar[type[Log]]
    _query_only_ranks = True

    def __init__(self, conn: Any, *, index: IndexConfig | None = None, ttl: TTLConfig | None = None) -> None:
        """The connection only names the database, as it does for a saver."""
        self.conn, self._log = conn, self._saver(conn)
        super().__init__(self._log.event_store, index=index, ttl=ttl)


class OpenedStore(_OverSaver):
    def setup(self) -> None:
        """The tables were made when the log was opened."""

    @classmethod
    @contextmanager
    def from_conn_string(cls, conn_string: str, **options: Any) -> Iterator[Self]:
        store = cls(conn_string, **options)
        with store._log:
            yield store


class AsyncOpenedStore(_OverSaver):
    async def setup(self) -> None:
        """The tables were made when the log was opened."""

    @classmethod
    @asynccontextmanager
    async def from_conn_string(cls, conn_string: str, **options: Any) -> AsyncIterator[Self]:
        store = await async_executor().io(lambda: cls(conn_string, **options))
        try:
            yield store
        finally:
            await async_executor().io(store._log.close)
