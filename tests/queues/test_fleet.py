"""Queues and versions under real processes, Celery, the command and HTTP."""

import json
import time

import pytest
from command import in_process
from faults.processes import Child, die, until
from flows import chain, thread
from servers.redis import serve_own
from starlette.testclient import TestClient
from workers.depot import Depot

import foldline
from foldline import Queue, Worker, metrics
from foldline.web import create_app


@pytest.fixture
def depot_at(tmp_path, fresh_url):
    depots = []

    def open_depot(kind):
        depots.append(Depot(fresh_url(kind), tmp_path, 1))
        return depots[-1]

    yield open_depot
    for depot in depots:
        depot.close()


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_a_killed_workers_slots_come_back_and_its_runs_go_through_the_queue(depot_at, kind):
    depot, queue = depot_at(kind), Queue("jobs", concurrency=2)
    for name in "abcde":
        depot.graph.start({"value": "hold"}, thread(name), queue=queue)
    first = depot.worker()
    until(lambda: len(depot.noted("pack")) == 2)
    with Worker(depot.graph):
        time.sleep(0.2)
        assert depot.noted("pack") == ["a", "b"]
        depot.kill(first)
        until(lambda: len(depot.noted("pack")) == 4)
        until(lambda: [(each.queued, each.running) for each in depot.log.queues()] == [(3, 2)])
        assert len(depot.noted("pack")) == 4
        (depot.folder / "go").touch()
        until(lambda: depot.log.counts()["done"] == 5)
    assert depot.noted("charge") == depot.noted("ship") == list("abcde")
    assert depot.log.verify().ok


def test_a_run_that_kills_its_process_is_parked_and_frees_its_slot(fresh_url):
    def build(log):
        return chain(log, lambda state: die() if state["value"] == "poison" else None)

    url, queue = fresh_url("sqlite"), Queue("jobs", concurrency=1)
    with foldline.connect(url) as log:
        build(log).start({"value": "poison"}, thread("poison"), queue=queue)

    def work():
        Worker(build(foldline.connect(url, lease=0.2))).run()

    for _ in range(4):
        assert Child(work).was_killed()
    with foldline.connect(url, lease=0.2) as log, Worker(build(log)):
        build(log).start({"value": "fine"}, thread("fine"), queue=queue)
        until(lambda: (log.counts()["failed"], log.counts()["done"]) == (1, 1))
        assert "ended 4 times" in log.thread("poison").error and not log.queues()


def test_celery_keeps_to_a_queues_order_and_limit(depot_at):
    depot, queue = depot_at("sqlite"), Queue("jobs", concurrency=1)
    for priority, name in enumerate("abcd"):
        depot.graph.start({"value": "hold"}, thread(name), queue=queue, priority=priority)
    with serve_own() as broker:
        options = ["-c", "3", "-Q", "depot", "--without-mingle", "--without-gossip"]
        depot.spawn(
            "celery",
            "-A",
            "workers.deployed:app",
            "worker",
            *options,
            DEPOT_BROKER=broker.url,
            DEPOT_SWEEP="0.1",
        )
        until(lambda: depot.noted("pack"))
        time.sleep(0.4)
        assert depot.noted("pack") == ["d"]
        (depot.folder / "go").touch()
        until(lambda: depot.log.counts()["done"] == 4)
    assert (depot.folder / "ship").read_text().split() == list("dcba")


APP = """
from flows import chain
old = chain(None, lambda state: None, name="shop").builder.compile(name="shop", version=1)
new = old.builder.compile(name="shop", version=2, migrations={2: lambda state: state | {"n": 2}})
"""


def test_the_commands(fresh_url, tmp_path, monkeypatch):
    (tmp_path / "fleet_app.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FOLDLINE_LOG", url := fresh_url("sqlite"))
    foldline.connect(url).close()
    in_process(
        "start",
        "fleet_app:old",
        '{"n": 1}',
        "--thread",
        "t",
        "--queue",
        "jobs",
        "--rate",
        "5/s",
        "--key",
        "k",
    )
    assert "limits of a --queue" in in_process("start", "fleet_app:old", "--rate", "5/s", code=2)
    assert in_process("queues").split()[-3:] == ["5/s", "the", "code"]
    in_process("limit-queue", "jobs", "--concurrency", "3")
    (queue,) = json.loads(in_process("queues", "--json"))
    assert (queue["queued"], queue["concurrency"], queue["rate"]) == (1, 3, None)
    assert "either --reset" in in_process("limit-queue", "jobs", code=2)
    assert "1 thread migrated" in in_process("migrate-state", "fleet_app:new")
    assert [each["version"] for each in json.loads(in_process("versions", "--json"))] == [2]
    in_process("worker", "fleet_app:old", "--once")
    assert in_process("versions", "--left").splitlines()[1].split()[:3] == ["t", "shop", "2"]
    assert "hand-back" in in_process("check", "fleet_app:old", code=1)
    assert "1 thread handed back" in in_process("hand-back", "fleet_app:old")
    assert in_process("versions").splitlines()[1].split()[:2] == ["shop", "any"]
    in_process("worker", "fleet_app:old", "--once")
    assert "no live threads" in in_process("versions")


def test_a_queue_that_is_only_named_has_the_limits_that_the_application_declared(
    fresh_url, tmp_path, monkeypatch
):
    (tmp_path / "naming_app.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOLDLINE_LOG", url := fresh_url("sqlite"))
    with foldline.connect(url) as log:
        graph = chain(log, lambda state: None, name="shop")
        api = TestClient(create_app(log, graphs=[graph], token="key"), base_url="http://localhost")
        graph.start({}, thread(), queue=Queue("jobs", concurrency=2, rate="1/h"))
        assert Worker(graph).run_due() == 1 and not log.queues()
        log.limit_queue(Queue("jobs", concurrency=9))  # an override must not outlive its reset
        start = "start", "naming_app:old", "--thread=c", "--queue=jobs", "--key=k", "--priority=3"
        assert "concurrency 2, per key unlimited, rate 1/h" in in_process(*start)
        body = {"input": {}, "thread_id": "h", "queue": {"name": "jobs"}}
        assert api.post("/api/threads", json=body, headers={"Authorization": "Bearer key"}).status_code == 202
        for id in "ch":
            (assigned,) = [event.data for event in log.events(id) if event.type == "QueueAssigned"]
            assert (assigned["concurrency"], assigned["rate"]) == (2, "1/h")
        assert "queue jobs, key k, priority 3" in in_process("audit", "c")
        assert "queued since" in (shown := in_process("show", "c")) and "wakes" not in shown
        assert "holds no runs" in in_process("limit-queue", "jobz", "--rate=1/s")


def test_no_part_of_an_operators_request_is_dropped():
    assert "--status takes one value" in in_process("cancel", "--status", "failed", "--status=ready", code=2)
    with foldline.connect("memory:") as log:
        app = create_app(log, token="key")
        api = TestClient(app, base_url="http://localhost", headers={"Authorization": "Bearer key"})
        assert api.get("/api/threads?status=failed&status=ready").status_code == 422
        signal = {"action": "signal", "filter": {"graph": "shop"}, "name": "paid", "comment": "why"}
        assert "takes no" in api.post("/api/bulk/plan", json=signal).text
        for wrong in ({}, {"reset": True, "concurrency": 3}):
            assert api.post("/api/queues", json={"name": "jobs", **wrong}).status_code == 422
        assert not log.queues()
        assert api.post("/api/queues", json={"name": "jobs", "rate": None}).json()[0]["overridden"]


def test_http_and_metrics():
    with foldline.connect("memory:") as log:
        old = chain(log, lambda state: None, name="shop")
        new = old.builder.compile(log, name="shop", version=2)
        app = create_app(log, graphs=[new], token="key")
        api = TestClient(app, base_url="http://localhost", headers={"Authorization": "Bearer key"})
        body = {"input": {}, "thread_id": "t", "queue": {"name": "jobs", "per_key": 1}, "priority": 3}
        assert "needs a key" in api.post("/api/threads", json=body).text
        assert api.post("/api/threads", json=body | {"key": "acme"}).status_code == 202
        shown = api.get("/api/threads/t").json()
        assert (shown["version"], shown["queue"]["key"], shown["queue"]["priority"]) == (2, "acme", 3)
        assert 'foldline_queued_runs{queue="jobs"} 1.0' in metrics.collector(log).text()
        (queue,) = api.post("/api/queues", json={"name": "jobs", "rate": "9/m"}).json()
        assert (queue["queued"], queue["rate"], queue["per_key"]) == (1, "9/m", None)
        api.post("/api/queues", json={"name": "jobs", "reset": True})
        assert api.get("/api/queues").json()[0]["per_key"] == 1
        assert Worker(old).run_due() == 0
        assert [each["thread_id"] for each in api.get("/api/left-runs").json()] == ["t"]
        assert [(each["version"], each["left"]) for each in api.get("/api/versions").json()] == [(2, 1)]
        assert api.post("/api/threads/t/hand-back", json={"actor": "li"}).status_code == 200
        assert Worker(old).run_due() == 1
        assert api.post("/api/threads/t/hand-back", json={}).status_code == 409
