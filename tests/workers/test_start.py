"""`start` inside the application's own transaction."""

import sqlite3
from contextlib import closing

import psycopg
import pytest
from faults.processes import until
from flows import chain, thread

import foldline
from foldline import LogError, RequestConflict, ThreadBusy
from foldline.worker import Worker


def count(state):
    return {"n": state["n"] + 1}


@pytest.fixture(params=["sqlite", "postgresql"])
def shop(request, fresh_url):
    """A log, a graph on it, and the application's connection to the same database."""
    url = fresh_url(request.param)
    with foldline.connect(url) as log:
        on_sqlite = request.param == "sqlite"
        with closing(
            sqlite3.connect(url.removeprefix("sqlite:///")) if on_sqlite else psycopg.connect(url)
        ) as db:
            db.execute("CREATE TABLE orders (id text)")
            db.commit()
            yield log, chain(log, count), db


def order(graph, db, n=1):
    db.execute("INSERT INTO orders VALUES ('o1')")
    return graph.start({"request_id": "o1", "n": n}, thread(), tx=db)


def test_the_run_is_committed_with_the_row(shop):
    log, graph, db = shop
    assert order(graph, db) == "t"
    assert (Worker(graph).run_due(), list(log.threads())) == (0, [])
    with Worker(graph):
        db.commit()
        until(lambda: log.thread("t").status == "done")
    assert (log.thread("t").values["n"], db.execute("SELECT * FROM orders").fetchall()) == (2, [("o1",)])


def test_the_run_is_rolled_back_with_the_row(shop):
    log, graph, db = shop
    order(graph, db)
    db.rollback()
    assert (Worker(graph).run_due(), list(log.threads()), log.audit("o1")) == (0, [], [])
    assert db.execute("SELECT * FROM orders").fetchall() == []
    order(graph, db, n=5)
    db.commit()
    Worker(graph).run_due()
    assert log.thread("t").values["n"] == 6
    assert log.verify().ok


def test_a_duplicate_starts_nothing_and_a_refusal_leaves_the_transaction_usable(shop):
    _, graph, db = shop
    order(graph, db)
    db.commit()
    order(graph, db)
    with pytest.raises(RequestConflict):
        order(graph, db, n=2)
    with pytest.raises(ThreadBusy):
        graph.start({"n": 1}, thread(), tx=db)
    db.commit()
    assert (Worker(graph).run_due(), db.execute("SELECT count(*) FROM orders").fetchone()) == (1, (3,))


@pytest.mark.timeout(20)
def test_one_transaction_can_start_many_threads_but_each_only_once(shop):
    _, graph, db = shop
    for name in "ab":
        graph.start({"n": 1}, thread(name), tx=db)
    with pytest.raises(ThreadBusy):
        graph.start({"n": 2}, thread("a"), tx=db)
    db.commit()
    assert Worker(graph).run_due() == 2


def test_a_log_in_memory_has_no_transactions(memory):
    with closing(sqlite3.connect(":memory:")) as db, pytest.raises(LogError, match="SQLite or PostgreSQL"):
        chain(memory, count).start({"n": 1}, thread(), tx=db)
