"""Signals and children in commands, HTTP, telemetry, deploys, exports and the sandbox."""

import asyncio
import json
import sqlite3
import time

import pytest
from command import in_process
from faults.marks import in_memory
from flows import Declined, State, chain, thread
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from starlette.testclient import TestClient

import foldline
from foldline import START, StateGraph, Worker, check, otel, receive, replay, spawn
from foldline import _results as results
from foldline.testing import Sandbox, crash_everywhere
from foldline.web import create_app

SECRET = "4111-1111"


def ship(state):
    if state["n"] < 0:
        raise Declined("no stock")
    return {"n": state["n"] + 1}


def shop(log, names=("paid",), extra=0, spawns=True):
    child = chain(log, ship, name="shipping")

    def order(state):
        if receive("cancelled", timeout=0, default=None):
            return None
        signal = receive(*names) if names else None
        state = {"n": state["n"] + extra, "value": signal and signal.value}
        return state | {"n": spawn(child, state).result()["n"]} if spawns else state

    return chain(log, order, name="orders"), child


def run(log, thread_id="t", n=1):
    graphs = shop(log)
    graphs[0].invoke({"n": n}, thread(thread_id))
    log.signal(thread_id, "paid", SECRET, id="evt")
    Worker(*graphs).run_due()


def test_the_commands(fresh_url):
    with foldline.connect(url := fresh_url("sqlite")) as log:
        graphs = shop(log)
        graphs[0].invoke({"n": 1}, thread())

        def command(*arguments, code=0):
            return in_process(*arguments, "--log", url, code=code)

        assert "foldline signal t paid VALUE" in command("show", "t")
        assert "it is waiting" in command("result", "t", "--timeout", "0", code=1)
        assert "add --create" in command("signal", "typo", "paid", code=3)
        assert "no option --idd" in command("signal", "t", "paid", "--idd", code=2)
        command("signal", "early", "paid", "-5", "--create")
        assert (
            "Signals not received" in command("show", "early") and log.thread("early").signals[0].value == -5
        )
        send = ("signal", "t", "paid", '{"ref": 1}', "--id", "evt", "--actor", "psp", "--json")
        assert [json.loads(command(*send))["duplicate"] for _ in range(2)] == [False, True]
        Worker(*graphs).run_due()
        assert json.loads(command("result", "t")) == {"n": 2, "value": {"ref": 1}, "seen": []}
        assert "nothing can receive" in command("signal", "t", "paid", code=1)
        child = log.thread("t").children[0].thread_id
        assert child in command("show", "t") and f"thread {child} is done" in command("audit", "t")
        run(log, "bad", -1)
        assert "Declined: no stock" in command("result", "bad", code=1)


@in_memory
def test_the_routes(log):
    graphs = shop(log)
    graphs[0].invoke({"n": 1}, thread())
    app = create_app(log, token="key", read_token="reader")
    api = TestClient(app, "http://localhost", headers={"Authorization": "Bearer key"})
    body, path = {"name": "paid", "value": {"ref": 1}, "id": "evt", "actor": "psp"}, "/api/threads/t/signal"
    assert api.get("/api/threads/t").json()["awaits"][0]["signals"] == ["paid"]
    assert api.get("/api/threads/t/result?timeout=0.01").json()["ended"] is False
    assert api.post(path, json=body, headers={"Authorization": "Bearer reader"}).status_code == 403
    assert [api.post(path, json=body).json()["duplicate"] for _ in range(2)] == [False, True]
    with Worker(*graphs):
        found = api.get("/api/threads/t/result?timeout=20").json()
    assert (found["status"], found["values"]["value"], found["error"]) == ("done", {"ref": 1}, None)
    assert api.post(path, json={"name": "paid"}).status_code == 409
    assert api.post("/api/threads/new/signal", json=body).status_code == 404
    assert api.get("/api/threads/new/result").status_code == 404
    assert api.post("/api/threads/new/signal", json=body | {"create": True}).json()["status"] == "waiting"
    assert api.get("/api/threads/new").json()["signals"][0]["actor"] == "psp"
    assert len(api.get("/api/threads/t").json()["children"]) == 1
    events = {event["type"]: event for event in api.get("/api/audit/t").json()["events"]}
    assert events["ChildEnded"]["data"]["end"]["value"]["n"] == 2


@in_memory
def test_spans_and_metrics(log):
    exporter, reader, tracers = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(exporter))
    otel.instrument(log, tracers, MeterProvider([reader], shutdown_on_exit=False))
    run(log)
    spans = {span.name: span for span in exporter.get_finished_spans()}
    assert spans["graph shipping"].links[0].context.trace_id == spans["spawn shipping"].context.trace_id
    assert spans["graph shipping"].attributes["foldline.parent_thread_id"] == "t"
    assert "receive paid" in spans and not any(SECRET in span.to_json() for span in spans.values())
    counted = {
        (metric.name, point.attributes["event"]): point.value
        for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        if metric.name in ("foldline.signals", "foldline.children")
        for point in metric.data.data_points
    }
    assert counted == {
        ("foldline.signals", "sent"): 1,
        ("foldline.signals", "received"): 1,
        ("foldline.children", "spawned"): 1,
        ("foldline.children", "done"): 1,
    }


@in_memory
def test_replay_and_check_pass_at_each_stage_and_change_nothing(log):
    graph, child = shop(log)
    for id, n in (("t", 1), ("bad", -1), ("dropped", 1)):
        stages = [
            lambda id=id, n=n: graph.invoke({"n": n}, thread(id)),
            lambda id=id: log.signal(id, "paid", 1),
            Worker(graph).run_due,
            (lambda: log.cancel("dropped")) if id == "dropped" else Worker(child).run_due,
            Worker(graph).run_due,
        ]
        for stage in stages:
            stage()
            end = log.feed_end()
            assert (replay(graph, id).difference, check(graph, child).stranded) == (None, [])
            assert log.feed_end() == end
    assert replay(child, "t").difference is None


@in_memory
@pytest.mark.parametrize(
    ("change", "what"),
    [
        ({"names": ("settled",)}, "ends in another way"),
        ({"extra": 1}, "ends in another way"),
        ({"spawns": False}, "writes n otherwise"),
    ],
)
def test_replay_finds_a_change(log, change, what):
    run(log)
    end = log.feed_end()
    assert what in str(replay(shop(log, **change)[0], "t").difference)
    assert log.feed_end() == end


@in_memory
def test_replay_finds_a_receive_or_a_spawn_that_is_gone_or_new(log):
    child = chain(log, ship, name="shipping")

    def graph_of(*calls):
        builder = StateGraph(State).add_node(
            "node", lambda state: ([call() for call in calls] and None) or None
        )
        return builder.add_edge(START, "node").compile(checkpointer=log)

    receives, spawns = (lambda: receive("paid")), (lambda: spawn(child, {"n": 1}))
    log.signal("t", "paid")
    graph_of(receives, spawns).invoke({}, thread())
    graph_of().invoke({}, thread("u"))
    assert "no longer spawns shipping" in str(replay(graph_of(receives), "t").difference)
    assert "no longer receives signal paid" in str(replay(graph_of(spawns), "t").difference)
    assert "spawns shipping, and did not then" in str(replay(graph_of(spawns), "u").difference)
    assert log.counts()["ready"] == 1


@in_memory
def test_check_reports_a_spawn_whose_input_has_changed(log):
    log.signal("t", "paid")
    shop(log)[0].invoke({"n": 1}, thread())
    (stranded,) = check(*shop(log, extra=1)).stranded
    assert "spawns shipping with other input" in stranded.problems[0]


def test_an_encrypted_export_keeps_links_inboxes_and_ids(tmp_path, fresh_url):
    key = foldline.generate_key()
    with foldline.connect(f"sqlite:///{tmp_path}/log.db", key=key) as log:
        log.signal("t", "paid", SECRET, id=SECRET)
        log.signal("t", "later", SECRET)
        shop(log)[0].invoke({"n": 1}, thread())
        log.export(tmp_path / "export.jsonl")
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.iterdir())
    with foldline.connect(fresh_url("sqlite"), key=key) as log:
        log.import_(tmp_path / "export.jsonl")
        assert not log.signal("t", "paid", id=SECRET)
        Worker(*shop(log)).run_due()
        assert (log.result("t", 0)["value"], log.thread("t").signals[0].name) == (SECRET, "later")
        assert log.verify().ok


def test_lost_ids_of_signals_are_found_and_rebuilt(tmp_path):
    with foldline.connect(f"sqlite:///{tmp_path}/log.db") as log:
        run(log)
        with sqlite3.connect(tmp_path / "log.db") as db:
            db.execute("DELETE FROM foldline_labels WHERE thread_id = 't'")
        db.close()
        assert "id of a signal" in log.verify().summary()
        log.rebuild()
        assert log.verify().ok and not log.signal("t", "paid", id="evt")


def test_a_crash_anywhere_changes_nothing():
    def scenario(sandbox: Sandbox):
        graph, child = shop(sandbox.log)
        sandbox.invoke(graph, {"n": 1}, thread())
        sandbox.log.signal("t", "paid", 7)
        sandbox.advance(60, graph, child)
        assert sandbox.log.result("t", 0) == {"n": 2, "value": 7, "seen": []}
        assert sandbox.log.counts()["done"] == len([*sandbox.log.threads()]) == 2

    assert len(crash_everywhere(scenario)) > 20


def test_a_thousand_callers_share_their_queries(core_url):
    with foldline.connect(core_url) as log:
        graph, backend, reads = chain(log, ship), log.event_store.backend, []
        graph.start({"n": 1}, thread())
        for name in ("head", "heads_of", "tail"):
            read = getattr(backend, name)
            setattr(backend, name, lambda *arguments, read=read: reads.append(1) or read(*arguments))

        async def main():
            waits = [asyncio.create_task(log.aresult("t", 20)) for _ in range(1000)]
            await asyncio.sleep(0.05)
            await graph.ainvoke(None, thread())
            return await asyncio.gather(*waits)

        assert [values["n"] for values in asyncio.run(main())] == [2] * 1000
        assert len(reads) < 300


def test_results_read_in_turn_wait_for_no_poll(core_url, monkeypatch):
    monkeypatch.setattr(results, "_SHORTEST_PAUSE", 3600)
    monkeypatch.setattr(results, "_LONGEST_PAUSE", 3600)
    with foldline.connect(core_url) as log:
        chain(log, ship).invoke({"n": 1}, thread())
        assert [log.result("t")["n"] for _ in range(3)] == [2] * 3


@pytest.mark.parametrize("end", ["done", "erased"])
def test_postgresql_announces_an_end_to_those_who_wait(postgres_url, monkeypatch, end):
    """With polls an hour apart, only a notification can end the wait."""
    monkeypatch.setattr(results, "_SHORTEST_PAUSE", 3600)
    monkeypatch.setattr(results, "_LONGEST_PAUSE", 3600)
    with foldline.connect(postgres_url) as log, foldline.connect(postgres_url) as other:
        graph = chain(other, ship)
        graph.start({"n": 1}, thread())
        listens = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1 AND mode = 'ShareLock'"

        async def main():
            wait = asyncio.create_task(log.aresult("t", 20))
            deadline = time.monotonic() + 20
            while not other.event_store.backend._rows(listens) and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
            graph.invoke(None, thread()) if end == "done" else other.erase("t")
            return await asyncio.gather(wait, return_exceptions=True)

        (outcome,) = asyncio.run(main())
        assert outcome == {"n": 2, "seen": []} if end == "done" else type(outcome) is foldline.ThreadErased
