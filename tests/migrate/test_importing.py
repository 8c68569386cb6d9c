"""Running an import: values, repeats, refusals, and the command."""

import dataclasses
import datetime as dt
import decimal
import enum
import pickle
import sqlite3
import uuid
import zoneinfo
from collections import deque
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import msgspec
import pydantic
import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

import foldline
from foldline import Command, InvalidArgument, LogError
from foldline.migrate import import_langgraph
from migrate.conftest import thread
from migrate.test_positions import chain, order, resume, step

sqlite_only = pytest.mark.parametrize("move", ["sqlite"], indirect=True)


class Risk(enum.Enum):
    LOW = 1


class Point(NamedTuple):
    x: int


@dataclasses.dataclass
class Line:
    risk: Risk
    total: int = dataclasses.field(init=False, default=0)


class Invoice(pydantic.BaseModel):
    due: dt.date
    number: int = pydantic.Field(0, alias="no")


def test_values_keep_their_types(move):
    line = Line(Risk.LOW)
    line.total = 9
    values = [
        *(line, Point(1), Invoice(due=dt.date(2026, 1, 2), no=7), {1: b"x"}, {1, 2}, deque([1])),
        *(dt.datetime(2026, 1, 2, tzinfo=dt.UTC), dt.time(3, 4), dt.timedelta(1), zoneinfo.ZoneInfo("UTC")),
        *(decimal.Decimal("1.10"), uuid.UUID(int=5), Path("a/b"), "文字", 1.5),
    ]
    move.build(order).invoke({"trail": values}, thread())
    assert move.run().skipped == {}
    found = move.new.get_state(thread()).values["trail"][:-1]
    assert (found, [*map(type, found)]) == (values, [*map(type, values)])


def test_a_class_that_has_moved_is_named_in_types(move):
    @dataclasses.dataclass
    class Local:
        x: int

    move.build(order).invoke({"trail": [Local(1)]}, thread())
    assert "Local, which is no data class that the program has loaded" in move.run().skipped["t"]
    assert move.run(types=[Local]).imported == ["t"]
    assert move.new.get_state(thread()).values["trail"][0] == Local(1)


def test_running_it_again_brings_only_what_has_changed(move):
    old = move.build(order)
    for id in ("same", "t", "answered here", "answered in both"):
        old.invoke({}, thread(id))
    seen = []
    assert len(move.run(progress=lambda *now: seen.append(now)).imported) == 4
    assert seen == [("importing", done, 4) for done in (1, 2, 3, 4)]
    for id in ("answered here", "answered in both"):
        move.new.invoke(Command(resume="new"), thread(id))
    move.new_calls.clear()
    resume(move, "old")
    old.update_state(thread("answered in both"), {"amount": 1})
    report = move.run()
    assert (report.imported, report.present) == (["t"], ["answered here", "same"])
    assert "both in LangGraph and in the log" in report.skipped["answered in both"]
    assert move.assert_same_position().interrupts == ()
    assert move.log.thread("t").status == "done"
    assert move.run().imported == []


@sqlite_only
def test_a_thread_of_the_log_is_never_overwritten_or_revived(move):
    old = move.build(order)
    for id in ("own", "erased"):
        old.invoke({"amount": 1}, thread(id))
    move.new.update_state(thread("own"), {"amount": 2})
    move.run()
    move.log.erase("erased")
    assert move.run().skipped.keys() == {"own", "erased"}
    assert move.log.thread("own").values["amount"] == 2


@sqlite_only
def test_a_thread_that_does_not_fit_is_reported_and_the_others_are_brought(move):
    move.build(lambda lg, calls: chain(lg, other=step(calls, "other"))).invoke({}, thread("other graph"))
    move.build(lambda lg, calls: order(lg, calls).add_node("gone", step(calls, "")).add_edge("quote", "gone"))
    move.old.invoke({}, thread("removed node"))
    move.build(
        lambda lg, calls: lg.StateGraph(dict).add_node("quote", lambda s: s).add_edge(lg.START, "quote")
    )
    move.old.invoke({"x": 1}, thread("other keys"))
    move.build(order).invoke({}, thread())
    move.old.invoke({}, thread("bad\nid"))
    report = move.run()
    assert (report.imported, report.ok) == (["t"], False)
    assert "nodes ['other']" in report.skipped["other graph"]
    assert "node gone" in report.skipped["removed node"]
    assert "'__root__', which is no key" in report.skipped["other keys"]
    assert "control character" in report.skipped["bad\nid"]
    assert move.run(threads=["absent"]).skipped == {"absent": "the saver has no such thread"}


class Unusual:
    pass


def test_a_pickle_is_never_loaded(move, monkeypatch):
    move.saver.serde = JsonPlusSerializer(pickle_fallback=True)
    move.build(order).invoke({"trail": [Unusual()]}, thread())
    monkeypatch.setattr(pickle, "loads", pytest.fail)
    assert "stored as pickle" in move.run().skipped["t"]


@sqlite_only
@pytest.mark.parametrize("damage", ["function", "cut", "shape"])
def test_a_bad_row_is_reported_and_calls_nothing(move, tmp_path, damage):
    move.build(order).invoke({}, thread())
    call = msgspec.msgpack.Ext(0, msgspec.msgpack.encode(["os", "mkdir", str(tmp_path / "made")]))
    data = {"function": msgspec.msgpack.encode(call), "cut": b"\x85\xa1", "shape": b"\x01"}[damage]
    with closing(sqlite3.connect(move.url.removeprefix("sqlite:///"))) as database, database:
        database.execute("UPDATE checkpoints SET checkpoint = ?", [data])
    assert list(move.run().skipped) == ["t"]
    assert not (tmp_path / "made").exists()


def test_the_source_is_only_read(move):
    move.build(order).invoke({}, thread())
    if move.url.startswith("sqlite"):
        move.saver.conn.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        version = move.saver.conn.execute("PRAGMA data_version").fetchone()
        assert move.run().imported == ["t"]
        assert move.saver.conn.execute("PRAGMA data_version").fetchone() == version
    else:
        move.url += "%20-cdefault_transaction_read_only%3Don"
        assert move.run().imported == ["t"]


@sqlite_only
def test_a_source_that_is_no_saver_is_refused(move, tmp_path):
    move.build(order)
    (tmp_path / "empty.db").touch()
    for name in ("empty.db", "absent.db"):
        with pytest.raises(LogError, match="cannot read a LangGraph saver"):
            import_langgraph(f"sqlite:///{tmp_path / name}", move.new)
    assert not (tmp_path / "absent.db").exists()
    with pytest.raises(InvalidArgument, match=r"mysql://li:\*\*\*@localhost/db' is not the URL of a saver"):
        import_langgraph("mysql://li:secret@localhost/db", move.new)


@sqlite_only
def test_an_imported_question_is_answered_on_every_log(move, log_url):
    with foldline.connect(log_url) as move.log:
        move.build(order).invoke({}, thread())
        [id] = move.run().questions["t"].values()
        move.log.answer("t", id, "yes", actor="li")
        assert move.new.invoke(None, thread())["trail"] == ["quote", "ask yes", "pay"]


def test_the_log_may_share_the_database_of_the_saver(move):
    with foldline.connect(move.url) as move.log:
        move.build(order).invoke({}, thread())
        move.run()
        move.assert_same_ending("yes")
