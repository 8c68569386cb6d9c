import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest
from logs.appends import commit, follow, step, store

from foldline.adapters.logs.pooled import POOL_SIZE
from foldline.adapters.logs.urls import open_backend
from foldline.kernel.errors import LogError, LogUnavailable
from foldline.kernel.log.port import Refusal


def query(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


@pytest.mark.parametrize("latest", [1, 2**31 - 2, 2**32 - 2])
def test_the_feed_waits_for_a_commit_that_lands_late(postgres_url, opened, latest):
    backend = opened(postgres_url)
    query(postgres_url, f"SELECT setval('foldline_cursors', {latest})")
    store(backend, step("first"))
    with psycopg.connect(postgres_url) as app, app.transaction() as transaction:
        backend.append_within(transaction, step("late"))
        store(backend, step("early", 1), step("early", 2))
        ((cursor, first),) = follow(backend)
        assert first == commit("first", 1) and backend.feed_end() == cursor
    assert [c.thread_id for _, c in follow(backend, cursor)] == ["late", "early", "early"]


def test_other_transactions_do_not_hold_up_the_feed(fresh_url, opened):
    url, other = fresh_url("postgresql"), fresh_url("postgresql")
    backend = opened(url)
    with psycopg.connect(url) as app:
        opened(other).append_within(app, step("elsewhere"))
        store(backend, step("t"))
        assert [c for _, c in follow(backend)] == [commit("t", 1)]


def test_commits_are_synchronous_whatever_the_session_says(postgres_url, opened):
    backend = opened(f"{postgres_url}%20-csynchronous_commit%3Doff")
    query(
        postgres_url,
        """CREATE TABLE seen (setting text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN INSERT INTO seen VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON foldline_commits
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note();
        CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON foldline_records
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note()""",
    )
    store(backend, step("t", 1), step("t", 2, claims=["c"]))
    assert backend.append([step("u", claims=["c"]), step("v", claims=["d"])]) == [Refusal.CLAIMED, None]
    backend.put_records({b"k": b"v"})
    assert query(postgres_url, "SELECT setting FROM seen") == [("on",)] * 4


def test_work_goes_on_after_a_crash_but_not_without_fsync(postgres_server, opened):
    backend = opened(postgres_server.fresh_url())
    store(backend, step("t", 1))
    backend.listen(0)
    postgres_server.stop(crash=True)
    try:
        for _ in range(2):
            with pytest.raises(LogUnavailable):
                backend.append([step("t", 2)])
            backend.listen(0.01)
        postgres_server.start(fsync="off")
        with pytest.raises(LogError, match="set fsync = on"):
            backend.append([step("t", 2)])
    finally:
        postgres_server.restart()
    store(backend, step("t", 2))
    assert [c for _, c in follow(backend)] == [commit("t", 1), commit("t", 2)]


def test_behind_pgbouncer(postgres_server, opened):
    with postgres_server.pgbouncer() as url:
        backend = opened(url)

        def work(thread_id):
            for position in range(1, 13):
                store(backend, step(thread_id, position, wake_at=1, labels=["l"]))
                backend.beat(thread_id, 10)
                backend.put_records({thread_id.encode(): b"v"})
                backend.listen(0.001)
                assert len(backend.tail(thread_id).commits) == backend.head(thread_id).position == position

        with ThreadPoolExecutor(6) as pool:
            list(pool.map(work, "abcdef"))
        assert len(follow(backend)) == 72
        state = "SELECT name FROM pg_prepared_statements UNION ALL SELECT pg_listening_channels()"
        assert [query(url, state) for _ in range(8)] == [[]] * 8


def test_the_heartbeat_gets_through_when_every_connection_waits(postgres_url, opened):
    backend = opened(postgres_url)
    waiting = "SELECT COUNT(*) FROM pg_locks WHERE relation = 'foldline_heads'::regclass AND NOT granted"
    with ThreadPoolExecutor(POOL_SIZE + 2) as pool, psycopg.connect(postgres_url) as app:
        app.execute("LOCK TABLE foldline_heads")
        writers = [pool.submit(store, backend, step(f"t{n}")) for n in range(POOL_SIZE + 2)]
        while app.execute(waiting).fetchone()[0] < POOL_SIZE:
            assert not any(writer.done() for writer in writers)
        backend.beat("me", 100)
    assert [writer.result() for writer in writers] and backend.lease("me")


def test_libpq_options_and_odd_schemas(postgres_server, opened):
    postgres_server.execute('CREATE SCHEMA "it\'s-{Odd}%"')
    options = "options=-csearch_path%3D%22it's-{Odd}%25%22%20-cdefault_transaction_isolation%3Dserializable"
    backend = opened(f"{postgres_server.url}?application_name=shop&sslmode=disable&{options}")
    with psycopg.connect(postgres_server.url) as app:
        backend.append_within(app, step("t"))
        assert app.execute("SELECT 1 FROM pg_stat_activity WHERE application_name = 'shop'").fetchall()
    with ThreadPoolExecutor(6) as pool:
        refusals = list(pool.map(backend.append, [[step("t", 2)]] * 6))
    assert refusals.count([None]) == 1 and len(follow(backend)) == 2


def test_a_new_schema_on_the_search_path_does_not_hide_the_log(postgres_url, opened):
    store(opened(postgres_url), step("t"))
    query(postgres_url, "CREATE SCHEMA IF NOT EXISTS foldline_in_front")
    assert opened(postgres_url.replace("search_path%3D", "search_path%3Dfoldline_in_front,")).head("t")


def test_a_missing_database_is_not_worth_trying_again(postgres_server):
    with pytest.raises(LogError, match="does not exist") as caught:
        open_backend(f"{postgres_server.url}_missing")
    assert not isinstance(caught.value, LogUnavailable)


@contextmanager
def setting(server, name, value):
    def apply(statement, wanted):
        server.execute(statement)
        server.execute("SELECT pg_reload_conf()")
        while query(server.url, f"SHOW {name}") != [(wanted,)]:
            time.sleep(0.01)

    ((usual,),) = query(server.url, f"SHOW {name}")
    try:
        apply(f"ALTER SYSTEM SET {name} = '{value}'", value)
        yield
    finally:
        apply(f"ALTER SYSTEM RESET {name}", usual)


def test_a_commit_found_after_a_lost_reply_waits_for_the_standby(postgres_server, opened):
    def waiter(append):
        waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
        while not (found := query(postgres_server.url, waiting)):
            assert not append.done(), "it did not wait for the standby"
        return found[0][0]

    backend = opened(postgres_server.fresh_url())
    store(backend, step("t", 1))
    with ThreadPoolExecutor(1) as pool:
        with setting(postgres_server, "synchronous_standby_names", "absent"):
            postgres_server.execute("CHECKPOINT")  # the checkpointer is the one that applies the setting
            first = pool.submit(backend.append, [step("t", 2)])
            postgres_server.execute(f"SELECT pg_terminate_backend({waiter(first)}, 5000)")
            assert isinstance(first.exception(), LogUnavailable) and backend.head("t").position == 2
            again = pool.submit(backend.append, [step("t", 2)])
            waiter(again)
        assert again.result() == [Refusal.MOVED]


def test_a_server_that_is_read_only_for_a_while_is_an_outage(postgres_server, opened):
    backend = opened(postgres_server.fresh_url())
    with setting(postgres_server, "default_transaction_read_only", "on"):
        for write in (lambda: backend.append([step("t")]), lambda: backend.beat("me", 1)):
            with pytest.raises(LogUnavailable, match="read-only"):
                write()
    store(backend, step("t"))


def test_a_role_that_may_not_see_the_cursors_gets_no_empty_feed(postgres_server, opened):
    url = postgres_server.fresh_url()
    store(opened(url), step("t"))
    reader_url, role = postgres_server.reader_of(url)
    reader = opened(reader_url)
    for read in (reader.feed_end, lambda: follow(reader)):
        with pytest.raises(LogError, match="GRANT SELECT ON SEQUENCE foldline_cursors"):
            read()
    query(url, f"GRANT SELECT ON SEQUENCE foldline_cursors TO {role}")
    assert [c for _, c in follow(reader)] == [commit("t", 1)]
    writes = f"GRANT INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {url.rpartition('%3D')[2]} TO {role}"
    query(url, f"{writes}; GRANT USAGE ON SEQUENCE foldline_cursors TO {role}")
    store(reader, step("t", 2), step("t", 3, claims=["c"], records={b"k": b"v"}, erase=True))
