"""Savers that name one database share one log."""

import asyncio
import os

import psycopg
import psycopg_pool
import pytest
from format.programs import graph_of

from foldline.checkpoint.memory import InMemorySaver
from foldline.checkpoint.postgres import PostgresSaver
from foldline.checkpoint.sqlite import SqliteSaver
from foldline.errors import LogError


def request(saver):
    """Gives how many requests the thread has had."""
    graph = graph_of(lambda state: {"out": [1]}).compile(checkpointer=saver)
    return len(graph.invoke({}, {"configurable": {"thread_id": "t"}})["out"])


def test_a_saver_for_each_request_opens_no_more_connections(postgres_url):
    pool = psycopg_pool.ConnectionPool(postgres_url, kwargs={"application_name": "per request"}, open=False)
    savers = [PostgresSaver(pool) for _ in range(20)]
    assert [request(saver) for saver in savers] == list(range(1, 21))
    with psycopg.connect(postgres_url) as connection:
        mine = "SELECT COUNT(*) FROM pg_stat_activity WHERE application_name = 'per request'"
        assert connection.execute(mine).fetchone()[0] <= 3
    for saver in savers:
        saver.close()


def test_the_log_closes_with_its_last_saver(tmp_path):
    first, second = SqliteSaver(tmp_path / "log.db"), SqliteSaver(tmp_path / "log.db")
    assert first.event_store is second.event_store
    first.close()
    first.close()
    assert request(second) == 1
    second.close()
    with pytest.raises(LogError, match="closed"):
        request(second)
    with SqliteSaver(tmp_path / "log.db") as third:
        assert request(third) == 2


def test_a_log_that_was_removed_is_not_shared(tmp_path, postgres_url):
    with SqliteSaver(tmp_path / "log.db") as old:
        request(old)
        for file in list(tmp_path.iterdir()):
            os.remove(file)
        with SqliteSaver(tmp_path / "log.db") as new:
            assert request(new) == 1
    with PostgresSaver(postgres_url) as old, psycopg.connect(postgres_url, autocommit=True) as connection:
        request(old)
        (schema,) = connection.execute("SELECT current_schema()").fetchone()
        connection.execute(f"DROP SCHEMA {schema} CASCADE; CREATE SCHEMA {schema}")
        with PostgresSaver(postgres_url) as new:
            assert request(new) == 1


def test_savers_in_memory_stay_apart():
    savers = [InMemorySaver(), InMemorySaver(), SqliteSaver(":memory:")]
    assert [request(saver) for saver in savers] == [1, 1, 1]


@pytest.mark.parametrize("pool_class", [psycopg_pool.ConnectionPool, psycopg_pool.AsyncConnectionPool])
def test_the_schema_and_role_that_a_pool_configures_are_kept(postgres_server, pool_class):
    name, configured = f"tenant {pool_class.__name__}", []
    postgres_server.execute(f'CREATE ROLE "{name}"; CREATE SCHEMA "{name}" AUTHORIZATION "{name}"')

    def configure(connection):
        configured.append(connection)
        return connection.execute(f'SET search_path = "{name}"; SET ROLE "{name}"')

    async def serve():
        pool = pool_class(postgres_server.url, kwargs={"autocommit": True}, configure=configure, open=False)
        with PostgresSaver(pool) as first, PostgresSaver(pool) as second:
            return request(first), request(second)

    assert asyncio.run(serve()) == (1, 2) and [connection.closed for connection in configured] == [True]
    with psycopg.connect(postgres_server.url) as connection:
        owners = "SELECT DISTINCT tableowner FROM pg_tables WHERE schemaname = %s"
        assert connection.execute(owners, [name]).fetchall() == [(name,)]
