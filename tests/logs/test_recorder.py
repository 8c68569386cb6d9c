"""eventsourcing's projections and followers run on the feed."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from eventsourcing.persistence import ProgrammingError
from eventsourcing.projection import ApplicationSubscription
from eventsourcing.system import Follower
from format.programs import graph_of
from logs.appends import step

import foldline
from foldline.kernel.model import SYSTEM
from foldline.recorder import LogRecorder, application

EXAMPLE = Path(__file__).parents[2] / "examples" / "eventsourcing_projection.py"


@pytest.fixture
def log(core_url):
    with foldline.connect(core_url) as opened:
        yield opened


def order(log, thread_id, item="tea"):
    graph = graph_of(lambda state: {"out": [1 / (state["item"] != "fails")]}).compile(log)
    with suppress(ZeroDivisionError):
        graph.invoke({"item": item}, {"configurable": {"thread_id": thread_id}})


def test_the_example_counts_each_run_once(log, tmp_path):
    catch_up, view = runpy.run_path(str(EXAMPLE))["catch_up"], str(tmp_path / "view.db")
    assert catch_up(log, view) == {}
    order(log, "a")
    order(log, "b", "fails")
    assert catch_up(log, view) == {"RunCompleted": 1, "NodeFailed": 1}
    order(log, "c")
    log.event_store.backend.append([step(f"{SYSTEM}{n}") for n in range(40)])
    assert catch_up(log, view) == {"RunCompleted": 2, "NodeFailed": 1}


def test_a_follower_sees_each_commit_once_and_users_data_stays_data(log):
    class Seen(Follower):
        def policy(self, commit, processing_event):
            seen.append(commit)

    seen, follower, item = [], Seen(), {"_type_": "decimal_str", "_data_": "1"}
    follower.follow("foldline", application(log)().notification_log)
    for thread_id in "ab":
        order(log, thread_id, item)
        follower.pull_and_process("foldline")
    events = list(log.feed(everything=True))
    assert [
        (c.originator_id, c.originator_version, c.timestamp, e["data"]) for c in seen for e in c.events
    ] == [(event.thread_id, event.position, event.at, event.data) for event in events]
    assert "decimal_str" in seen[0].events_json


@pytest.mark.parametrize("end", ["stop", "close"])
def test_a_subscription_waits_for_new_commits_until_it_is_ended(log, end):
    order(log, "old")
    app = application(log)()
    with (
        ThreadPoolExecutor(1) as pool,
        ApplicationSubscription(app, app.recorder.max_notification_id()) as new,
    ):
        first = pool.submit(next, new)
        order(log, "new")
        commit, tracking = first.result()
        assert (commit.originator_id, commit.originator_version, tracking.application_name) == (
            "new",
            1,
            "foldline",
        )
        rest = pool.submit(list, new)
        new.stop() if end == "stop" else log.close()
        assert {commit.originator_id for commit, _ in rest.result()} <= {"new"}


def test_it_selects_and_never_inserts(log):
    for _ in range(3):
        order(log, "t")
    recorder = LogRecorder(log)
    everything = recorder.select_notifications(None, 99)
    ids = [notification.id for notification in everything]
    assert recorder.max_notification_id() == ids[-1]
    assert recorder.select_notifications(ids[1], 99, ids[3], inclusive_of_start=False) == everything[2:4]
    assert recorder.select_notifications(None, 99, topics=["other:Topic"]) == []
    newest = recorder.select_events("t", gt=1, lte=4, desc=True, limit=2)
    assert [event.state for event in newest] == [everything[3].state, everything[2].state]
    with pytest.raises(ProgrammingError, match="read-only"):
        recorder.insert_events(newest)
