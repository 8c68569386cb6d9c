import asyncio
import sqlite3
from contextlib import closing
from typing import TypedDict

import aiosqlite
import psycopg
import psycopg_pool
import pytest

import foldline
from foldline.checkpoint.base import BaseCheckpointSaver
from foldline.checkpoint.postgres import PostgresSaver
from foldline.checkpoint.postgres.aio import AsyncPostgresSaver
from foldline.checkpoint.sqlite import SqliteSaver
from foldline.checkpoint.sqlite.aio import AsyncSqliteSaver

THREAD = {"configurable": {"thread_id": "t"}}


class State(TypedDict, total=False):
    n: int


def counter(saver, lib=foldline):
    builder = lib.StateGraph(State).add_node("count", lambda state: {"n": state.get("n", 0) + 1})
    return builder.add_edge("__start__", "count").compile(checkpointer=saver)


def count(saver):
    with saver:
        assert isinstance(saver, BaseCheckpointSaver)
        saver.setup()
        return counter(saver).invoke({}, THREAD)["n"]


async def acount(opening):
    async with opening as saver:
        await saver.setup()
        return (await counter(saver).ainvoke({}, THREAD))["n"]


def test_every_way_to_name_a_sqlite_file_opens_the_same_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "订单 #1.db"

    async def through_aiosqlite():
        async with aiosqlite.connect(name) as conn:
            return [
                await acount(AsyncSqliteSaver(conn)),
                await acount(AsyncSqliteSaver.from_conn_string(name)),
            ]

    with closing(sqlite3.connect(name)) as conn:
        conn.row_factory = lambda cursor, row: None
        assert [count(SqliteSaver(conn)), count(SqliteSaver.from_conn_string(name))] == [1, 2]
    assert asyncio.run(through_aiosqlite()) == [3, 4]
    with foldline.connect(f"sqlite:///{name}") as log:
        assert log.thread("t").values == {"n": 4}


def test_sqlite_in_memory_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(sqlite3.connect(":memory:")) as conn:
        assert [count(SqliteSaver(conn)), count(SqliteSaver.from_conn_string(":memory:"))] == [1, 1]
    assert list(tmp_path.iterdir()) == []


def test_langgraphs_threads_in_the_same_file_are_left_alone(tmp_path):
    from langgraph import graph
    from langgraph.checkpoint.sqlite import SqliteSaver as TheirSaver

    path = str(tmp_path / "both.db")
    with TheirSaver.from_conn_string(path) as theirs:
        counter(theirs, graph).invoke({"n": 100}, THREAD)
        before = list(theirs.list(THREAD))
        with SqliteSaver.from_conn_string(path) as ours:
            assert counter(ours).invoke({}, THREAD) == {"n": 1}
            ours.delete_thread("t")
        assert list(theirs.list(THREAD)) == before


def test_every_way_to_name_a_postgres_database_opens_the_same_log(postgres_url):
    pairs = psycopg.conninfo.make_conninfo(postgres_url)
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": psycopg.rows.dict_row}

    async def through_asyncio():
        pool = psycopg_pool.AsyncConnectionPool(postgres_url, kwargs=options, open=False)
        async with await psycopg.AsyncConnection.connect(postgres_url) as conn:
            savers = [
                AsyncPostgresSaver(conn),
                AsyncPostgresSaver(pool),
                AsyncPostgresSaver.from_conn_string(pairs),
            ]
            return [await acount(saver) for saver in savers]

    with psycopg.connect(postgres_url, **options) as conn:
        pool = psycopg_pool.ConnectionPool(pairs, kwargs=options, open=False)
        savers = [PostgresSaver(conn), PostgresSaver(pool), PostgresSaver.from_conn_string(postgres_url)]
        assert [count(saver) for saver in savers] == [1, 2, 3]
    assert asyncio.run(through_asyncio()) == [4, 5, 6]


def test_a_connection_that_chose_a_schema_keeps_its_threads_there(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as conn:
        count(PostgresSaver(conn))
        conn.execute('CREATE SCHEMA "tenant a"; SET search_path = "tenant a"')
        assert count(PostgresSaver(conn)) == 1
        conn.execute('DROP SCHEMA "tenant a" CASCADE')


def test_reading_and_deleting_through_the_saver(agree):
    def outline(found):
        values = found.checkpoint["channel_values"]
        return values.get("n"), found.metadata["step"], found.metadata["source"], found.parent_config is None

    async def program(lib):
        saver = lib.InMemorySaver()
        counter(saver, lib).invoke({"n": 1}, THREAD)
        listed = list(saver.list(THREAD))
        assert saver.get(listed[1].config)["id"] == listed[1].config["configurable"]["checkpoint_id"]
        seen = [
            listed,
            [saver.get_tuple(THREAD), await saver.aget_tuple(listed[1].config)],
            [found async for found in saver.alist(THREAD, before=listed[0].config, limit=1)],
            list(saver.list(None, filter={"source": "input"})),
        ]
        await saver.adelete_thread("t")
        return [[*map(outline, found)] for found in seen], await saver.aget(THREAD), list(saver.list(THREAD))

    assert agree(program)[0][0] == [(2, 1, "loop", False), (1, 0, "loop", False), (None, -1, "input", True)]


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(foldline.InvalidArgument, match="serde"):
        SqliteSaver(":memory:", serde=object())
    with pytest.raises(foldline.InvalidArgument, match="connection or a path"):
        SqliteSaver(None)
    with pytest.raises(foldline.InvalidArgument) as raised:
        PostgresSaver("password=a hunter2")
    assert "hunter2" not in str(raised.value)
