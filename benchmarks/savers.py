"""LangGraph's savers and stores at their best: fsync on, and on PostgreSQL a connection for each caller."""

import sqlite3
from contextlib import closing

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.store.memory import InMemoryStore
from langgraph.store.postgres import PostgresStore
from langgraph.store.sqlite import SqliteStore


def savers(stack, url, callers=1):
    if url == "memory:":
        return [InMemorySaver()] * callers
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), check_same_thread=False)
        return [SqliteSaver(stack.enter_context(closing(connection)))] * callers
    opened = [stack.enter_context(PostgresSaver.from_conn_string(url)) for _ in range(callers)]
    opened[0].setup()
    return opened


async def async_savers(stack, url, callers=1):
    if url == "memory:":
        return [InMemorySaver()] * callers
    if url.startswith("sqlite"):
        return [
            await stack.enter_async_context(AsyncSqliteSaver.from_conn_string(url.removeprefix("sqlite:///")))
        ] * callers
    opened = [
        await stack.enter_async_context(AsyncPostgresSaver.from_conn_string(url)) for _ in range(callers)
    ]
    await opened[0].setup()
    return opened


def store(stack, url):
    if url == "memory:":
        return InMemoryStore()
    kind = SqliteStore if url.startswith("sqlite") else PostgresStore
    opened = stack.enter_context(kind.from_conn_string(url.removeprefix("sqlite:///")))
    opened.setup()
    return opened
