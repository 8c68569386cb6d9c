"""What an operator does with a queue and a deploy: in Python, by command and over HTTP."""

import json
import logging
import sqlite3
import threading
from contextlib import closing

import pytest
from command import in_process
from faults.processes import until
from flows import chain, thread
from starlette.testclient import TestClient

import foldline
from foldline import InvalidArgument, Queue, Worker, hand_back, interrupt, migrate_state
from foldline.web import create_app


def client(log, *graphs):
    app = create_app(log, graphs=graphs, token="key")
    return TestClient(app, base_url="http://localhost", headers={"Authorization": "Bearer key"})


def limit_of(log, id):
    (assigned,) = [event.data for event in log.events(id) if event.type == "QueueAssigned"]
    return assigned["concurrency"]


def ids(threads):
    return sorted(each.thread_id for each in threads)


def test_a_run_that_names_an_empty_queue_waits_for_the_running_one(log):
    go, began = threading.Event(), []
    graph = chain(log, lambda state: began.append(state["value"]) or (go.wait(10) and None))
    graph.start({"value": "declared"}, thread("a"), queue=Queue("jobs", concurrency=1))
    with Worker(graph):
        until(lambda: began)
        graph.start({"value": "named"}, thread("b"), queue="jobs")
        graph.start({"value": "free"}, thread("c"), queue="other")
        until(lambda: "free" in began)
        assert (log.thread("b").status, limit_of(log, "b")) == ("ready", 1)
        go.set()
        until(lambda: log.counts()["done"] == 3)


def test_declared_limits_reach_other_processes_and_follow_a_transaction(tmp_path):
    def named(id, url=f"sqlite:///{tmp_path}/log.db"):
        with foldline.connect(url) as other:
            chain(other, lambda state: None).start({}, thread(id), queue="jobs")
            return limit_of(other, id)

    with (
        foldline.connect(f"sqlite:///{tmp_path}/log.db") as log,
        closing(sqlite3.connect(tmp_path / "log.db")) as db,
    ):
        graph = chain(log, lambda state: None)
        assert named("first") is None
        graph.start({}, thread("a"), queue=Queue("jobs", concurrency=2))
        assert named("second") == 2
        for end, expected in [(db.rollback, 2), (db.commit, 3)]:
            db.execute("begin immediate")
            graph.start({}, thread(f"b{expected}"), tx=db, queue=Queue("jobs", concurrency=3))
            end()
            assert named(f"after-{expected}") == expected
        graph.start({}, thread("c"), queue=Queue("jobs"))
        assert named("lifted") is None
        graph.start({}, thread("d"), queue=Queue("jobs", per_key=1), key="k")
        log.export(tmp_path / "all.jsonl")
    with foldline.connect(copy := f"sqlite:///{tmp_path}/copy.db") as log:
        log.import_(tmp_path / "all.jsonl")
    with pytest.raises(InvalidArgument, match="needs a key"):
        named("imported", copy)


def test_further_starts_neither_read_nor_write_the_declared_limits(log, monkeypatch):
    graph, queue, calls = chain(log, lambda state: None), Queue("jobs", concurrency=2), []
    graph.start({}, thread("first"), queue=queue)
    for name in ("get_records", "put_records"):
        monkeypatch.setattr(log.event_store.backend, name, calls.append)
    now = log.event_store.clock.now()
    monkeypatch.setattr(log.event_store.clock, "now", lambda: now)
    for id, given in enumerate([queue, Queue("jobs", concurrency=2), "jobs"]):
        graph.start({}, thread(str(id)), queue=given)
    assert not calls


def test_a_paused_queue_gives_no_run_and_each_change_is_in_its_audit(log):
    graph = chain(log, lambda state: None)
    graph.start({}, thread("a"), queue=Queue("jobs"))
    graph.start({}, thread("b"), queue=Queue("other"))
    log.limit_queue(Queue("jobs", rate="5/s"), "li", "the bank is slow")
    log.limit_queue(Queue("other", concurrency=1))
    log.limit_queue("jobs", "sam", pause=True)
    assert Worker(graph).run_due() == 1 and log.thread("a").status == "ready"
    assert [(each.paused, each.concurrency) for each in log.queues()] == [(True, None), (False, 1)]
    with pytest.raises(InvalidArgument, match="only its name"):
        log.limit_queue(Queue("jobs", concurrency=1), pause=True)
    log.limit_queue("jobs", "li")
    assert Worker(graph).run_due() == 1
    shown = [
        (e.actor, e.comment, e.data["rate"], e.data["paused"], e.data["reset"])
        for e in log.audit_queue("jobs")
    ]
    assert shown == [
        ("li", "the bank is slow", "5/s", False, False),
        ("sam", None, None, True, False),
        ("li", None, None, False, True),
    ]


@pytest.mark.parametrize("typed", ["Auftra\u0308ge", " Aufträge\n"])
def test_a_name_that_only_looks_the_same_is_the_same_queue(typed):
    with foldline.connect("memory:") as log:
        graph = chain(log, lambda state: None)
        graph.start({}, thread("a"), queue=Queue("Aufträge", concurrency=2))
        graph.start({}, thread("b"), queue=typed)
        log.limit_queue(typed, pause=True)
        assert limit_of(log, "b") == 2 and Worker(graph).run_due() == 0
        assert ids(log.threads(queue=typed)) == ["a", "b"] and len(log.audit_queue(typed)) == 1


def by_value(state):
    if state["value"] == "fail":
        raise TimeoutError
    if state["value"] == "ask":
        interrupt("Go?")


def test_a_queue_filter_finds_its_unfinished_runs_wherever_they_stand(log):
    graph = chain(log, by_value).builder.compile(log, name="shop", search=["value"])
    for queue in ("jobs", "other", None):
        for value in ("fail", "ask", "end"):
            graph.start({"value": value}, thread(f"{queue}-{value}"), queue=queue)
    Worker(graph).run_due()
    for queue in ("jobs", "other", None):
        graph.start({"value": "end"}, thread(f"{queue}-queued"), queue=queue)
        graph.start({"value": "end"}, thread(f"{queue}-later"), queue=queue, delay=60)
    graph.schedule("nightly", {"value": "end"}, every=3600)
    assert ids(log.threads(queue="jobs")) == ["jobs-ask", "jobs-fail", "jobs-later", "jobs-queued"]
    assert ids(log.threads(queue="jobs", where={"value": "end"})) == ["jobs-later", "jobs-queued"]
    assert ids(log.threads(queue="jobs", error="Timeout")) == ["jobs-fail"]
    assert sum(log.counts(queue="jobs").values()) == 4 and not any(log.counts(queue="jobz").values())
    assert len(log.select(queue="jobs", where={"value": "end"}).plan_erase().targets) == 2
    with pytest.raises(InvalidArgument, match="has left its queue"):
        log.threads("done", queue="jobs")
    assert log.select(queue="jobs").plan_retry().apply().changed == ["jobs-fail"]
    assert len(log.select(queue="jobs").plan_cancel().apply().changed) == 4
    assert not ids(log.threads(queue="jobs")) and len(ids(log.threads(queue="other"))) == 4


def versions_on(log):
    old = chain(log, by_value).builder.compile(log, name="shop", version=1)
    return old, old.builder.compile(
        log, name="shop", version=2, migrations={2: lambda s: s | {"n": 1 // s["n"]}}
    )


def test_a_dry_run_writes_nothing_and_the_real_one_names_its_actor(log):
    old, new = versions_on(log)
    for id, n in {"good": 1, "bad": 0}.items():
        old.invoke({"value": "ask", "n": n}, thread(id))
    for change, graph, failed in [(migrate_state, new, ["bad"]), (hand_back, old, [])]:
        end = log.feed_end()
        tried = change(graph, dry_run=True)
        assert (tried.changed, list(tried.failed), log.feed_end()) == (["good"], failed, end)
        assert change(graph, "li", "release 2") == tried
        assert not change(graph).changed
    assert [(e.type, e.comment) for e in log.audit("good") if e.actor == "li"] == [
        ("StateUpdated", "migrated from version 1 to 2: release 2"),
        ("HandedBack", "release 2"),
    ]


def test_a_run_that_ends_meanwhile_is_no_failure(log, monkeypatch):
    (old, new), load = versions_on(log), log.event_store.load

    def load_before_a_worker(id):
        monkeypatch.undo()
        found = load(id)
        Worker(new).run_due()
        return found

    new.start({"value": "end"}, thread())
    monkeypatch.setattr(log.event_store, "load", load_before_a_worker)
    changes = hand_back(old)
    assert changes.ok and not changes.changed and log.counts()["done"] == 1


APP = """
from {module} import versions_on
old, new = versions_on(None)
"""


def test_the_commands(fresh_url, tmp_path, monkeypatch):
    (tmp_path / "operated_app.py").write_text(APP.format(module=__name__))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOLDLINE_LOG", url := fresh_url("sqlite"))
    with foldline.connect(url) as log:
        old, _ = versions_on(log)
        for id, queue in {"a": "jobs", "b": "other"}.items():
            old.start({"value": "ask", "n": 1}, thread(id), queue=queue)
        assert "no operator" in in_process("audit", "--queue=jobs", code=3)
        assert "paused" in in_process("limit-queue", "jobs", "--pause", "--actor=li", "--comment=incident 7")
        assert "either --reset" in in_process("limit-queue", "jobs", "--pause", "--rate=1/s", code=2)
        assert "an operator: paused" in in_process("queues")
        assert in_process("audit", "--queue=jobs").split()[-3:] == ["paused:", "incident", "7"]
        assert ',"li",' in in_process("audit", "--queue=jobs", "--csv")
        assert [each["thread_id"] for each in json.loads(in_process("list", "--queue=jobs", "--json"))] == [
            "a"
        ]
        assert "changed 1" in in_process("cancel", "--queue=other", "--yes")
        assert (
            in_process("migrate-state", "operated_app:new", "--dry-run") == "a\n1 thread would be migrated\n"
        )
        in_process("migrate-state", "operated_app:new", "--actor=li")
        assert "1 thread would be handed back" in in_process("hand-back", "operated_app:old", "--dry-run")
        assert "give either" in in_process("hand-back", "--thread=a", "--dry-run", code=2)
        in_process("hand-back", "--thread=a", "--actor=li")
        assert [e.type for e in log.audit("a") if e.actor == "li"] == ["StateUpdated", "HandedBack"]


def test_http():
    with foldline.connect("memory:") as log:
        old, new = versions_on(log)
        for id, queue in {"a": "jobs", "b": "other"}.items():
            old.start({"value": "ask", "n": 1}, thread(id), queue=queue)
        api, by = client(log, new), {"actor": "li", "comment": "why"}
        assert api.post("/api/queues", json={"name": "jobs", "pause": True, **by}).json()[0]["paused"]
        (event,) = api.get("/api/queue-audit?name=jobs").json()
        assert (event["type"], event["actor"], event["comment"]) == ("QueueLimited", "li", "why")
        assert [each["thread_id"] for each in api.get("/api/threads?queue=jobs").json()["threads"]] == ["a"]
        assert api.get("/api/counts?queue=jobs&most=5").json()["ready"] == 1
        plan = api.post("/api/bulk/plan", json={"action": "cancel", "filter": {"queue": "other"}}).json()
        assert [target["id"] for target in plan["targets"]] == ["b"]
        assert client(log).post("/api/migrate-state", json={}).status_code == 422
        for server, path in [(api, "/api/migrate-state"), (client(log, old), "/api/hand-back")]:
            for body in ({"dry_run": True}, by):
                assert sorted(server.post(path, json=body).json()["changed"]) == ["a", "b"]
        assert [e.type for e in log.audit("a") if e.actor == "li"] == ["StateUpdated", "HandedBack"]


def test_a_worker_logs_each_end_once(log, caplog):
    graph = chain(log, by_value)
    for value in ("fail", "end"):
        graph.start({"value": value}, thread(value))
    with caplog.at_level(logging.INFO, "foldline"):
        Worker(graph).run_due()
    ends = sorted((r.getMessage().partition(":")[0], r.levelname) for r in caplog.records if " is " in r.msg)
    assert ends == [("thread end is done", "INFO"), ("thread fail is failed", "WARNING")]
