from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from logs.appends import commit, follow, step, store

from foldline.adapters.logs.mysql import DIALECT
from foldline.adapters.logs.urls import open_backend
from foldline.kernel.errors import LogError, LogUnavailable


@pytest.fixture
def server(server_of):
    return server_of("mysql")


@pytest.fixture
def url(server):
    return server.fresh_url()


@contextmanager
def setting(server, name, value):
    with server.connect() as connection, connection.cursor() as cursor:
        cursor.execute(f"SET @before = @@global.{name}, GLOBAL {name} = {value}")
        try:
            yield
        finally:
            cursor.execute(f"SET GLOBAL {name} = @before")


@pytest.mark.parametrize("value", [0, 2])
def test_a_server_that_does_not_flush_at_commit_is_refused(server, url, value):
    name = "innodb_flush_log_at_trx_commit"
    with setting(server, name, value), pytest.raises(LogError, match=f"set {name} = 1"):
        open_backend(url)


def test_a_body_past_max_allowed_packet_is_refused(server, url, opened):
    with setting(server, "max_allowed_packet", 2**20):
        backend = opened(url)
        with pytest.raises(LogError, match="max_allowed_packet") as caught:
            backend.append([step("a"), step("t", body=bytes(2**20))])
        assert not isinstance(caught.value, LogUnavailable) and not backend.counts()
        assert backend.append([step(f"t{n}", body=bytes(300_000)) for n in range(5)]) == [None] * 5


def test_the_feed_waits_for_a_commit_that_lands_late(server, url, opened):
    backend = opened(url)
    with ThreadPoolExecutor(2) as pool, server.connect(url.rpartition("/")[2]) as connection:
        cursor = connection.cursor()
        cursor.execute("BEGIN")
        cursor.execute("INSERT INTO foldline_labels VALUES ('l', 'late')")
        late = pool.submit(store, backend, step("late", labels=["l"]))  # draws its cursor, then waits
        running = "SELECT 1 FROM information_schema.processlist WHERE info LIKE 'INSERT%foldline_labels%'"
        while not cursor.execute(running):
            assert not late.done()
        store(backend, step("early"))
        read = pool.submit(follow, backend)
        with pytest.raises(TimeoutError):
            read.result(timeout=0.1)
    assert [c for _, c in read.result()] == [commit("late", 1), commit("early", 1)]


def test_work_goes_on_after_a_lost_connection(server, url, opened):
    backend = opened(url)
    with server.connect() as connection, connection.cursor() as cursor:
        cursor.execute(
            "SELECT id FROM information_schema.processlist WHERE db = %s", [url.rpartition("/")[2]]
        )
        cursor.executemany("KILL %s", cursor.fetchall())
    with pytest.raises(LogUnavailable):
        backend.append([step("t")])
    store(backend, step("t"))


def test_a_missing_database_is_named(url):
    with pytest.raises(LogError, match="database does not exist"):
        open_backend(f"{url}_missing")


@pytest.mark.parametrize("labels", [(), ("l",)])
def test_no_cursor_is_drawn_while_a_reader_finds_the_horizon(server, url, opened, labels):
    backend = opened(url)
    store(backend, step("t", 1))
    with ThreadPoolExecutor(1) as pool, server.connect(url.rpartition("/")[2]) as reader:
        reader.begin()
        reader.cursor().execute(DIALECT.settle_feed[0])
        write = pool.submit(store, backend, step("t", 2, labels=labels))
        with pytest.raises(TimeoutError):
            write.result(timeout=0.1)
    write.result()


def drop_triggers(server, url):
    """As a restore does, of a dump that was made without the TRIGGER privilege."""
    for name in ("foldline_heads_store_commit", "foldline_commits_are_final"):
        server.execute(f"DROP TRIGGER {url.rpartition('/')[2]}.{name}")


def test_without_its_triggers_no_commit_is_acknowledged_and_opening_repairs_them(server, url, opened):
    backend = opened(url)
    store(backend, step("t"), step("u"))
    drop_triggers(server, url)
    for batch in ([step("t", 2)], [step("t", 2), step("u", 2)]):
        with pytest.raises(LogError, match="TRIGGER privilege"):
            backend.append(batch)
    assert backend.head("t") == opened(url, create=False).head("t") == step("t").head
    assert dict(opened(url).counts()) == {"running": 2}
    store(backend, step("t", 2))
    assert backend.tail("t").commits == [commit("t", 1), commit("t", 2)]


def test_a_server_that_is_read_only_for_a_while_is_an_outage(server, url, opened):
    backend = opened(url)
    with setting(server, "transaction_read_only" if "MariaDB" not in server.version() else "tx_read_only", 1):
        reconnected = opened(url)
        with pytest.raises(LogUnavailable, match="READ ONLY"):
            reconnected.append([step("t")])
    store(reconnected, step("t"))
    assert backend.head("t")
