"""A commit that a later version wrote is not taken for damage."""

import logging
import sqlite3
from contextlib import closing

import msgspec
import pytest
from format.programs import graph_of
from msgspec.structs import replace

import foldline
from foldline.errors import LogDamaged, NewerFormat
from foldline.kernel.log import Append, chained
from foldline.worker import Worker

NEWER = {
    "event": b"\x01" + msgspec.msgpack.encode([1, [["Teleported", "away"]], None]),
    "envelope": b"\x7f whatever",
}


def add(log, body, hash=None):
    backend = log.event_store.backend
    head = backend.head("t")
    moved = replace(head, position=head.position + 1, hash=hash or chained(head.hash, body))
    assert backend.append([Append(head.position, moved, body)]) == [None]


@pytest.fixture
def log(tmp_path):
    with foldline.connect(f"sqlite:///{tmp_path}/log.db") as log:
        compiled(log).start({}, {"configurable": {"thread_id": "t"}})
    with foldline.connect(f"sqlite:///{tmp_path}/log.db") as log:
        yield log


def compiled(log):
    return graph_of(lambda state: None).compile(log, name="g")


@pytest.fixture(params=NEWER)
def body(request):
    return NEWER[request.param]


def test_it_asks_for_an_upgrade(log, body, tmp_path):
    add(log, body)
    add(log, body)
    for read in (lambda: log.thread("t"), lambda: log.export(tmp_path / "out"), lambda: log.erase("t")):
        with pytest.raises(NewerFormat, match="Upgrade Foldline"):
            read()
    for report in (log.verify(), log.rebuild()):
        assert [(problem.kind, problem.position) for problem in report.problems] == [("format", 2)]


def test_under_a_wrong_hash_it_is_damage(log, body):
    add(log, body, hash=bytes(32))
    with pytest.raises(LogDamaged, match="does not match its hash"):
        log.thread("t")


def test_what_is_not_messagepack_is_damage(log):
    add(log, b"\x01\x93\xc1")
    with pytest.raises(LogDamaged, match="cannot be read"):
        log.thread("t")


def test_verify_follows_the_chain_past_it(log, body):
    add(log, body)
    add(log, body, hash=bytes(32))
    assert [(problem.kind, problem.position) for problem in log.verify().problems] == [("commit", 3)]


def test_a_worker_leaves_it_to_newer_code(log, body, caplog):
    add(log, body)
    head = log.event_store.head("t")
    with caplog.at_level(logging.ERROR):
        Worker(compiled(log)).run_due()
    assert log.event_store.head("t") == head and "newer Foldline" in caplog.text


def test_a_newer_log_is_refused(log, tmp_path):
    with closing(sqlite3.connect(tmp_path / "log.db")) as connection, connection:
        connection.execute("UPDATE foldline_format SET version = 3")
    with pytest.raises(NewerFormat):
        foldline.connect(log.url)
