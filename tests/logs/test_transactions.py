"""Transactions that an application and the log share: `tx=` with each library, and `transact`."""

import asyncio
import sqlite3
from contextlib import closing, contextmanager, suppress
from urllib.parse import parse_qsl, urlsplit

import psycopg
import pymysql
import pytest
import sqlalchemy
from format.programs import graph_of
from logs.appends import commit, follow, step, store
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from stock import KINDS, engine_of

import foldline
from foldline.errors import InvalidArgument, LogError
from foldline.kernel.log import Refusal

INSERT = "INSERT INTO orders VALUES (1)"


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def with_orders(url):
    with engine_of(url).begin() as connection:
        connection.exec_driver_sql("CREATE TABLE orders (id int)")
    return url


def orders(url):
    with engine_of(url).connect() as connection:
        return connection.exec_driver_sql("SELECT COUNT(*) FROM orders").scalar()


@pytest.fixture
def url(kind, fresh_url):
    return with_orders(fresh_url(kind))


def start(log, tx, thread_id="订单 😀"):
    graph_of(lambda state: None).compile(log).start({}, {"configurable": {"thread_id": thread_id}}, tx=tx)


def stored(log):
    return orders(log.url), [thread.thread_id for thread in log.threads()]


class Undo(Exception):
    pass


@contextmanager
def driver(url):
    with closing(engine_of(url).raw_connection()) as pooled:
        yield pooled.driver_connection, pooled.cursor().execute
        pooled.commit()


@contextmanager
def sqlalchemy_connection(url):
    with engine_of(url).connect() as connection:
        yield connection, connection.exec_driver_sql
        connection.commit()


@contextmanager
def sqlalchemy_session(url):
    with Session(engine_of(url)) as session:
        yield session, lambda statement: session.execute(sqlalchemy.text(statement))
        session.commit()


@contextmanager
def django_connection(url):
    import django
    from django.conf import settings
    from django.db import connections, transaction
    from django.utils.connection import ConnectionProxy

    pymysql.install_as_MySQLdb()
    if not settings.configured:
        settings.configure()
        django.setup()
    parts = urlsplit(url)
    database = {
        "ENGINE": "django.db.backends." + parts.scheme.replace("sqlite", "sqlite3"),
        "NAME": parts.path[1:],
        "USER": parts.username or "",
        "PASSWORD": parts.password or "",
        "HOST": parts.hostname or "",
        "PORT": parts.port or "",
        "OPTIONS": dict(parse_qsl(parts.query)),
    }
    connections["orders"] = type(connections)({"default": database})["default"]
    connection = ConnectionProxy(connections, "orders")  # as django.db.connection is
    with closing(connection), transaction.atomic("orders"):
        yield connection, connection.cursor().execute


LIBRARIES = pytest.mark.parametrize(
    "opened_with", [driver, sqlalchemy_connection, sqlalchemy_session, django_connection]
)


@LIBRARIES
def test_a_run_is_stored_with_the_applications_rows_or_not_at_all(url, opened_with):
    with foldline.connect(url) as log:
        with suppress(Undo), opened_with(url) as (tx, execute):
            start(log, tx)
            execute(INSERT)
            raise Undo
        assert stored(log) == (0, [])
        with opened_with(url) as (tx, execute):
            execute(INSERT)
            start(log, tx)
            assert list(log.threads()) == []
        with opened_with(url) as (tx, _):
            start(log, tx, "alone")
        assert stored(log) == (1, ["订单 😀", "alone"]) and log.verify().ok


@LIBRARIES
def test_a_connection_to_another_database_is_refused(kind, url, fresh_url, request, opened_with):
    is_postgres = kind == "postgresql"
    other = (
        request.getfixturevalue("postgres_server").fresh_database_url() if is_postgres else fresh_url(kind)
    )
    with foldline.connect(url) as log:
        for _ in ("without a log", "with one"):
            with opened_with(other) as (tx, _), pytest.raises(LogError, match="another database"):
                start(log, tx)
            foldline.connect(other).close()


def test_autocommit_and_an_engine_are_refused(url):
    with foldline.connect(url) as log, engine_of(url).connect() as connection:
        with pytest.raises(LogError, match="autocommit"):
            start(log, connection.execution_options(isolation_level="AUTOCOMMIT"))
        with pytest.raises(LogError, match="Session or Connection, not Engine"):
            start(log, connection.engine)
        assert stored(log) == (0, [])


def test_async_psycopg_and_async_sqlalchemy(postgres_url):
    async def use(log):
        async with await psycopg.AsyncConnection.connect(postgres_url) as connection:
            for end in (connection.rollback, connection.commit):
                await asyncio.to_thread(start, log, connection, "a")
                await connection.execute(INSERT)
                assert stored(log) == (0, [])
                await end()
        async with AsyncSession(engine_of(postgres_url, create_async_engine)) as session:
            with pytest.raises(LogError, match="run_sync"):
                start(log, session)
            await session.run_sync(lambda tx: start(log, tx, "b"))
            assert stored(log) == (1, ["a"])
            await session.commit()

    with foldline.connect(with_orders(postgres_url)) as log:
        asyncio.run(use(log))
        assert stored(log) == (1, ["a", "b"])


def inserting(then):
    def work(connection):
        connection.cursor().execute(INSERT)
        return then(connection)

    return work


def test_rows_commit_with_their_append_or_not_at_all(url, opened):
    backend = opened(url)
    store(backend, step("t"), step("holder", claims=["c"]))
    assert backend.transact(inserting(lambda _: step("t"))) is Refusal.MOVED
    assert backend.transact(inserting(lambda _: step("t", 2, claims=["c"]))) is Refusal.CLAIMED
    with pytest.raises((sqlite3.Error, psycopg.Error, pymysql.Error), match="no_such_table"):
        backend.transact(inserting(lambda db: db.cursor().execute("DELETE FROM no_such_table")))
    assert orders(url) == 0 and len(follow(backend)) == 2
    assert backend.transact(inserting(lambda _: step("t", 2, records={b"k": b"v"}))) is None
    assert orders(url) == 1 and follow(backend)[-1][1] == commit("t", 2) and backend.get_records([b"k"])


def test_work_that_ends_the_transaction_gets_no_commit(url, opened):
    backend = opened(url)
    with pytest.raises(
        (sqlite3.Error, pymysql.Error, InvalidArgument), match=r"not authorized|XAER|leave commit"
    ):
        backend.transact(inserting(lambda db: db.commit() or step("t")))
    assert backend.head("t") is None
    assert orders(url) == 0
