"""What holds for the SQL logs, seen from an application's own connection."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pymysql
import pytest
from logs.appends import commit, follow, step, store
from psycopg.rows import dict_row

from foldline.adapters.logs.urls import open_backend
from foldline.kernel.errors import LogError
from foldline.kernel.log.port import Refusal

with_transactions = pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
on_all = pytest.mark.parametrize("kind", ["sqlite", "postgresql", "mysql"])


@pytest.fixture
def url(kind, fresh_url):
    return fresh_url(kind)


@pytest.fixture
def backend(url, opened):
    return opened(url)


@pytest.fixture
def connect(kind, server_of):
    def native(url, autocommit):
        if kind == "sqlite":
            connection = sqlite3.connect(
                url.removeprefix("sqlite:///"), isolation_level=None if autocommit else ""
            )
            connection.row_factory = lambda cursor, row: dict(sqlite3.Row(cursor, row))
            return connection
        if kind == "postgresql":
            return psycopg.connect(url, autocommit=autocommit, row_factory=dict_row)
        return server_of(kind).connect(url.rpartition("/")[2])

    with ExitStack() as stack:
        yield lambda url, autocommit=False: stack.enter_context(closing(native(url, autocommit)))


@pytest.fixture
def app(backend, url, connect):
    connection = connect(url)
    connection.execute("CREATE TABLE orders (id int)")
    connection.commit()
    return connection


def orders(app):
    return app.execute("SELECT id FROM orders").fetchall()


@on_all
@pytest.mark.parametrize("change", ["body = hash", "position = 9", "seq = 99"])
def test_a_commit_cannot_be_updated(backend, url, connect, change):
    store(backend, step("t"))
    with pytest.raises((sqlite3.Error, psycopg.Error, pymysql.Error), match="cannot be changed"):
        connect(url, autocommit=True).cursor().execute(f"UPDATE foldline_commits SET {change}")
    assert backend.tail("t").commits == [commit("t", 1)]


@on_all
def test_a_newer_format_is_refused(backend, url, connect):
    connect(url, autocommit=True).cursor().execute("UPDATE foldline_format SET version = version + 1")
    with pytest.raises(LogError, match="Upgrade Foldline"):
        open_backend(url)


@on_all
def test_a_failure_in_the_middle_of_an_append_stores_none_of_it(backend, url, connect):
    connect(url, autocommit=True).cursor().execute("DROP TABLE foldline_labels")
    with pytest.raises(LogError, match="foldline_labels"):
        backend.append([step("t", labels=["l"])])
    assert backend.head("t") is None and not follow(backend)
    store(backend, step("t"))


@with_transactions
@pytest.mark.parametrize("through_cursor", [False, True])
def test_an_append_ends_with_the_applications_transaction(backend, app, through_cursor):
    for end, kept in ((app.rollback, 0), (app.commit, 1)):
        start = step("t", labels=["l"], claims=["c"], wake_at=1)
        assert backend.append_within(app.cursor() if through_cursor else app, start) is None
        app.execute("INSERT INTO orders VALUES (1)")
        assert backend.head("t") is None
        end()
        assert len(orders(app)) == len(follow(backend)) == len(backend.labelled("l")) == kept
    assert backend.due("g", 1, 9) == [start.head] and backend.tail("t").commits == [commit("t", 1)]


@with_transactions
def test_a_refusal_leaves_the_transaction_usable(backend, app):
    store(backend, step("t", claims=["c"]))
    app.execute("INSERT INTO orders VALUES (1)")
    assert backend.append_within(app, step("t")) is Refusal.MOVED
    assert backend.append_within(app, step("u", claims=["c"])) is Refusal.CLAIMED
    assert backend.append_within(app, step("v")) is None
    app.commit()
    assert orders(app) == [{"id": 1}] and [c.thread_id for _, c in follow(backend)] == ["t", "v"]


@with_transactions
def test_a_failure_leaves_the_transaction_usable(backend, app):
    app.execute("INSERT INTO orders VALUES (1)")
    app.execute("DROP TABLE foldline_labels")
    with pytest.raises(LogError, match="tx= failed"):
        backend.append_within(app, step("t", labels=["l"]))
    app.commit()
    assert orders(app) == [{"id": 1}] and backend.head("t") is None


@with_transactions
def test_a_connection_in_autocommit_needs_a_transaction(backend, url, connect):
    connection = connect(url, autocommit=True)
    with pytest.raises(LogError, match="autocommit"):
        backend.append_within(connection, step("t"))
    connection.execute("BEGIN")
    assert backend.append_within(connection, step("t")) is None


@with_transactions
@pytest.mark.parametrize("has_a_log", [False, True])
def test_a_connection_to_another_database_is_refused(kind, request, fresh_url, opened, connect, has_a_log):
    def database():
        return (
            fresh_url(kind)
            if kind == "sqlite"
            else request.getfixturevalue("postgres_server").fresh_database_url()
        )

    backend, other = opened(database()), database()
    if has_a_log:
        opened(other)
    connection = connect(other)
    with pytest.raises(LogError, match="another database"):
        backend.append_within(connection, step("t"))
    assert connection.execute("SELECT 1 AS one").fetchall() == [{"one": 1}]


@pytest.mark.parametrize("kind", ["memory", "sqlite", "postgresql"])
def test_a_wake_time_ends_the_wait_of_a_listener(backend):
    backend.listen(0.01)
    with ThreadPoolExecutor(1) as pool:
        wait = pool.submit(backend.listen, 60)
        store(backend, step("quiet"))
        with pytest.raises(TimeoutError):
            wait.result(timeout=0.1)
        store(backend, step("t", wake_at=1))
        wait.result(timeout=30)
