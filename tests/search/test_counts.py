import sqlite3
from collections import Counter
from contextlib import closing

import psycopg
import pytest

import foldline
from search.shop import on, orders, run


def counted(log):
    return {status: count for status, count in log.counts().items() if count}


def test_counts_follow_every_change_of_status(log):
    graph = orders(log)
    for number, then in enumerate(["", "ask", "ask", "fail", "fail", ""]):
        run(graph, f"t{number}", then=then)
    log.retry("t3")
    log.cancel("t1")
    log.erase("t0")
    assert counted(log) == {"erased": 1, "cancelled": 1, "waiting": 1, "ready": 1, "failed": 1, "done": 1}
    assert counted(log) == Counter(thread.status for thread in log.threads())


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_wrong_counts_are_found_and_repaired(fresh_url, kind):
    with foldline.connect(url := fresh_url(kind)) as log:
        run(orders(log), "a")
        db = sqlite3.connect(url.removeprefix("sqlite:///")) if kind == "sqlite" else psycopg.connect(url)
        with closing(db):
            db.execute("UPDATE foldline_counts SET threads = 2 * threads")
            db.commit()
        assert "counts by status" in log.verify().summary()
        log.rebuild()
        assert counted(log) == {"done": 1}


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ"])
def test_on_postgresql_no_commit_waits_for_the_counts_and_they_stay_small(postgres_url, level):
    with foldline.connect(postgres_url) as log, psycopg.connect(postgres_url) as app:
        graph = orders(log)
        graph.start({}, on("first"))
        app.execute(f"SET TRANSACTION ISOLATION LEVEL {level}")
        graph.start({}, on("held"), tx=app)
        if level == "READ COMMITTED":
            app.execute("SELECT foldline_sum_counts()")  # it now holds a lock on every row
        with psycopg.connect(postgres_url, autocommit=True) as other:
            other.execute("SET lock_timeout = '1s'")
            other.execute(
                "INSERT INTO foldline_heads"
                " SELECT n::text, 1, '', 'ready', 'g', 0 FROM generate_series(1, 3000) n"
            )
        assert counted(log) == {"ready": 3001}
        for number in range(300):
            graph.start({}, on(f"more {number}"), tx=app)
        app.commit()
        assert counted(log) == {"ready": 3302}
        assert app.execute("SELECT COUNT(*) FROM foldline_counts").fetchone()[0] < 2000
