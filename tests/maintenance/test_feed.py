import json
import runpy
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from eventsourcing.system import NotificationLogReader
from flows import Crash, chain, thread

import foldline
from foldline import InvalidArgument
from foldline.kernel.log.session import edit
from foldline.kernel.model.events import Noted
from foldline.kernel.model.ids import SYSTEM

EXAMPLE = Path(__file__).parents[2] / "examples" / "orders_table.py"


def step(state):
    return {"n": 1}


def test_every_cursor_resumes_just_after_its_event(open_shop, log_url):
    shop = open_shop(log_url)
    log = shop.log
    start = log.feed_end()
    shop.order("a")
    middle = log.feed_end()
    shop.ask("b")
    events = list(log.feed(everything=True))
    assert len({(e.thread_id, e.position) for e in events}) < len(events)
    for index, event in enumerate(events):
        assert list(log.feed(event.cursor, everything=True)) == events[index + 1 :]
    assert list(log.feed(start, everything=True)) == events
    assert [e.type for e in log.feed(middle)] == ["RunStarted", "Interrupted"]
    assert [e.type for e in log.feed() if e.thread_id == "a"] == [e.type for e in log.audit("req-a")]
    assert list(log.feed(log.feed_end())) == []


def test_a_follower_misses_none_among_writers(log):
    graph, names = chain(log, step), {f"t{i}" for i in range(40)}

    def follow():
        seen = []
        for event in log.feed(follow=True):
            seen.append(event)
            if sum(e.type == "RunCompleted" for e in seen) == len(names):
                return seen
        return None

    with ThreadPoolExecutor(6) as pool:
        follower = pool.submit(follow)
        list(pool.map(lambda name: graph.invoke({"n": 0}, thread(name)), names))
        try:
            assert follower.result(30) == list(log.feed())
        finally:
            log.close()


def test_a_commit_that_lands_after_later_ones_is_not_missed(postgres_url):
    psycopg = pytest.importorskip("psycopg")
    with foldline.connect(postgres_url) as log, psycopg.connect(postgres_url) as tx:
        graph = chain(log, step)
        graph.invoke({"n": 0}, thread("first"))
        graph.start({"n": 0}, thread("slow"), tx=tx)
        graph.invoke({"n": 0}, thread("quick"))
        before = list(log.feed())
        assert "slow" not in {event.thread_id for event in before}
        tx.commit()
        seen = before + list(log.feed(before[-1].cursor))
        assert seen == list(log.feed())
        assert [e.thread_id for e in seen if e.type == "RunStarted"] == ["first", "slow", "quick"]


def test_following_ends_when_the_log_closes():
    log = foldline.connect("memory:")
    threading.Timer(0.05, log.close).start()
    assert list(log.feed(follow=True)) == []


@pytest.mark.parametrize("cursor", ["", "7", 7, "latest", b"00000000-1", "0123abcd-1-", "0123abcd-0-1"])
def test_text_that_is_no_cursor_is_refused_at_the_call(shop, cursor):
    with pytest.raises(InvalidArgument, match="not a feed cursor"):
        shop.log.feed(cursor)


def test_a_cursor_of_another_log_or_past_the_end_is_refused(shop, open_shop):
    shop.order("a")
    with pytest.raises(InvalidArgument, match="another log"):
        shop.log.feed(open_shop("memory:").log.feed_end())
    with pytest.raises(InvalidArgument, match="past the end"):
        shop.log.feed(shop.log.feed_end() + "0")


def test_a_cursor_outlives_the_erasure_of_its_commit(shop):
    shop.order("a")
    cursor = next(shop.log.feed()).cursor
    shop.ask("b")
    shop.log.erase("a")
    after = [(e.thread_id, e.type) for e in shop.log.feed(cursor)]
    assert after == [("b", "RunStarted"), ("b", "Interrupted"), ("a", "Erased")]


def test_eventsourcing_reads_the_same_events_and_neither_shows_system_threads(shop):
    shop.order("a")
    edit(shop.log.event_store, SYSTEM + "notes", lambda tx: tx.emit(Noted("topic", 1)))
    shop.order("b")
    expected = [(e.thread_id, e.position, e.type) for e in shop.log.feed(everything=True)]
    assert {thread_id for thread_id, _, _ in expected} == {"a", "b"}
    source = shop.log.notification_log
    reader = NotificationLogReader(source, section_size=3)
    read = list(reader.read(start=1))
    assert read == [n for page in reader.select(start=None) for n in page]
    assert expected == [
        (n.originator_id, n.originator_version, event["type"]) for n in read for event in json.loads(n.state)
    ]
    assert source.select(read[1].id, 9, stop=read[3].id, inclusive_of_start=False) == read[2:4]
    assert source.select(None, 9, topics=["other"]) == []


def test_the_example_counts_each_event_once_though_it_crashes_at_each(shop, db_path, tmp_path):
    shop.fill()
    catch_up = runpy.run_path(str(EXAMPLE))["catch_up"]
    apply, crashed = catch_up.__globals__["apply"], set()

    def apply_and_crash(db, event):
        apply(db, event)
        if event.cursor not in crashed:
            crashed.add(event.cursor)
            raise Crash

    catch_up.__globals__["apply"] = apply_and_crash
    with closing(sqlite3.connect(tmp_path / "report.db")) as db:
        for _ in shop.log.feed():
            with pytest.raises(Crash):
                catch_up(shop.log, db)
    shop.log.erase("long")
    command = [sys.executable, EXAMPLE, f"sqlite:///{db_path}", tmp_path / "report.db"]
    assert subprocess.check_output(command, text=True).splitlines() == [
        "req-copy\tcopy\t5\tdone\tli\t0",
        "req-doubt\tdoubt\t-1\tin doubt\tli\t0",
        "req-paid\tpaid\t5\tdone\tli\t1",
        "req-waits\twaits\t5\twaiting\tNone\t0",
    ]
