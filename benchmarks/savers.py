"""LangGraph's savers at their best: fsync on, and on PostgreSQL a connection for each caller."""

import sqlite3
from contextlib import closing

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver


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
