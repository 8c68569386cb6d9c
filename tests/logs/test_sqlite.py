import multiprocessing
import random
import re
import resource
import sqlite3
import subprocess
import uuid
from contextlib import closing

import pytest
from logs.appends import commit, follow, step, store

from foldline.adapters.logs import sql, sqlite_wal
from foldline.adapters.logs.urls import open_backend
from foldline.kernel.errors import LogError, LogUnavailable

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.db"


@pytest.fixture
def backend(path, opened):
    return opened(f"sqlite:///{path}")


@pytest.fixture
def raw(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        yield connection


def on_disk(path):
    """Read by another process: closing a file here would drop this process's locks on it."""
    return subprocess.run(["cat", *path.parent.iterdir()], capture_output=True, check=True).stdout


def test_a_relative_path_is_fixed_when_the_log_opens(tmp_path, monkeypatch, opened):
    monkeypatch.chdir(tmp_path)
    backend = opened("sqlite:///订单 #1%20.db")
    monkeypatch.chdir(tmp_path.parent)
    store(backend, step("t"))
    assert backend.counts() == {"running": 1}
    assert opened(f"sqlite:///{tmp_path}/订单 #1%20.db", create=False).head("t")
    assert (tmp_path / "订单 #1%20.db").exists()


@pytest.mark.parametrize("content", [b"\n", b"id,amount\n", b"id,amount\n" * 1000])
def test_a_file_that_is_no_database_is_left_alone(path, content):
    path.write_bytes(content)
    with pytest.raises(LogError, match="not a SQLite database"):
        open_backend(f"sqlite:///{path}")
    assert path.read_bytes() == content and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["", "missing/log.db"])
def test_a_path_that_cannot_be_a_file(tmp_path, name):
    with pytest.raises(LogError, match="folder that exists"):
        open_backend(f"sqlite:///{tmp_path}/{name}")


def test_a_newer_format_is_left_alone(path):
    open_backend(f"sqlite:///{path}").close()
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("UPDATE foldline_format SET version = 99; PRAGMA journal_mode = DELETE")
    before = path.read_bytes()
    with pytest.raises(LogError, match="format 99"):
        open_backend(f"sqlite:///{path}")
    assert path.read_bytes() == before


def test_the_log_shares_an_applications_database(path, raw, opened):
    raw.executescript("CREATE TABLE orders (id); INSERT INTO orders VALUES (1)")
    before = path.read_bytes()
    with pytest.raises(LogError, match="no log"):
        open_backend(f"sqlite:///{path}", create=False)
    assert path.read_bytes() == before
    store(opened(f"sqlite:///{path}"), step("t"))
    assert raw.execute("SELECT id FROM orders").fetchall() == [(1,)]
    assert raw.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
    tables = raw.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
    assert [name for (name,) in tables if not name.startswith("foldline_")] == ["orders"]


def test_erasure_leaves_no_data_on_disk_and_wins_back_space(path, backend, raw):
    chance, threads = random.Random(2), list(range(400))

    def data(thread):
        return b"<secret %03d>" % thread * chance.choice([1, 3, 8, 20, 60, 400])

    for position in range(1, 6):
        chance.shuffle(threads)
        backend.append([step(f"t{n}", position, data(n), snapshot=data(n)) for n in threads])
    cursor = backend.feed_end()
    while len(threads) > 50:
        erased, threads = threads[:50], threads[50:]
        assert not any(backend.append([step(f"t{n}", 6, erase=True) for n in erased]))
        assert set(map(int, re.findall(rb"<secret (\d+)>", on_disk(path)))) == set(threads)
    assert raw.execute("SELECT COUNT(*) FROM foldline_commits").fetchone()[0] < 1500
    assert len(follow(backend, cursor)) == 350 and len(follow(backend)) == 350 + 5 * 50
    assert all(len(backend.read(f"t{n}", 0, 9)) == 5 for n in threads)


def test_erasure_leaves_nothing_of_a_record_past_its_padding(path, backend):
    chance, threads, padding = random.Random(2), list(range(400)), bytes(backend.record_padding)
    for position in range(1, 6):
        chance.shuffle(threads)
        bodies = {n: padding + b"<secret %03d>" % n * chance.choice([1, 3, 8, 20, 60]) for n in threads}
        backend.append([step(f"t{n}", position, records={b"%d" % n: bodies[n]}) for n in threads])
    while len(threads) > 50:
        erased, threads = threads[:50], threads[50:]
        backend.append([step(f"t{n}", 6, erase=True, records={b"%d" % n: None}) for n in erased])
        assert set(map(int, re.findall(rb"<secret (\d+)>", on_disk(path)))) == set(threads)


def test_an_erasure_that_a_reader_holds_up_says_so(backend, raw, monkeypatch):
    monkeypatch.setattr(sql, "LOCK_WAIT", 0.1)
    store(backend, step("t"))
    raw.executescript("BEGIN; SELECT * FROM foldline_commits")
    for _ in range(2):
        with pytest.raises(LogError, match="wal_checkpoint") as caught:
            backend.append([step("t", 2, erase=True)])
        assert not isinstance(caught.value, LogUnavailable)
    assert backend.tail("t").commits == [commit("t", 2)]


def test_a_lock_that_is_never_released_is_reported_and_reading_goes_on(
    path, backend, raw, opened, monkeypatch
):
    monkeypatch.setattr(sql, "LOCK_WAIT", 0.1)
    raw.execute("BEGIN IMMEDIATE")
    with pytest.raises(LogUnavailable, match="keeps a transaction open"):
        backend.append([step("t")])
    assert opened(f"sqlite:///{path}").head("t") is None
    raw.execute("ROLLBACK")
    store(backend, step("t"))


def fill_the_disk(url):
    backend, stored = open_backend(url), 0
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        while True:
            store(backend, step("t", stored + 1, bytes(20_000)))
            stored += 1
    except LogError as error:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        store(backend, step("t", stored + 1))
        return stored, error


def test_a_full_disk_loses_nothing(path, opened):
    with FORK.Pool(1) as pool:
        stored, error = pool.apply(fill_the_disk, [f"sqlite:///{path}"])
    assert stored and type(error) is LogError and "disk is full" in str(error)
    assert [c.position for c in opened(f"sqlite:///{path}").tail("t").commits] == list(range(1, stored + 2))


def test_a_child_keeps_its_commits_when_the_parent_closes(path, backend, opened):
    store(backend, step("t", 1))
    turn = FORK.Barrier(2, timeout=30)

    def child():
        store(backend, step("t", 2))
        turn.wait()
        turn.wait()
        store(backend, step("t", 3))

    process = FORK.Process(target=child)
    process.start()
    turn.wait()
    backend.close()
    turn.wait()
    process.join()
    assert opened(f"sqlite:///{path}").tail("t").commits == [commit("t", n) for n in (1, 2, 3)]


def test_an_order_takes_under_3500_bytes(path, backend):
    chance = random.Random(3)
    for _ in range(20):
        orders = [str(uuid.UUID(int=chance.getrandbits(128))) for _ in range(25)]
        for position, status in enumerate(["running"] * 3 + ["waiting"] + ["running"] * 2 + ["done"], 1):
            index = {"status": status, "graph": "orders", "since": 2**50 + position}
            names = {1: "labels", 5: "claims", 6: "labels"}
            batch = []
            for order in orders:
                named = {names[position]: [chance.randbytes(16).hex()]} if position in names else {}
                batch.append(step(order, position, bytes(150), **index, **named))
            assert not any(backend.append(batch))
    backend.close()
    assert path.stat().st_size / 500 < 3500


def test_a_closed_log_says_so(backend):
    backend.close()
    with pytest.raises(LogError, match="closed"):
        backend.head("t")


def test_checkpoints_keep_the_wal_small_and_never_run_beside_a_writer(path, opened, monkeypatch):
    connect, lock_was_free, connections = sqlite3.connect, [], []

    def trace(statement):
        if "wal_checkpoint" in statement:
            with closing(connect(path, timeout=0)) as rival:
                try:
                    rival.execute("BEGIN IMMEDIATE")
                    lock_was_free.append(True)
                except sqlite3.OperationalError:
                    lock_was_free.append(False)

    def traced(*arguments, **options):
        connections.append(connection := connect(*arguments, **options))
        connection.set_trace_callback(trace)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    monkeypatch.setattr(sqlite_wal, "_CHECK_EVERY", 0)
    backend = opened(f"sqlite:///{path}")
    for position in range(1, 21):
        store(backend, step("t", position, bytes(2**20)))
        assert path.with_name("log.db-wal").stat().st_size < sqlite_wal.LIMIT + 2**21
    assert connections[1].execute("PRAGMA wal_autocheckpoint").fetchall() == [(0,)]
    store(backend, step("t", 21, erase=True))
    assert len(lock_was_free) > 4 and not any(lock_was_free)
