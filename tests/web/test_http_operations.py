import threading
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from urllib.parse import quote

import httpx
import jsonschema
import pytest
from fastapi import FastAPI
from flows import chain, thread
from openapi_spec_validator import validate
from starlette.testclient import TestClient

import foldline
from foldline.func import entrypoint
from foldline.web import create_app

KEY = {"Authorization": "Bearer key"}


def signatures(log, request_id):
    return [(event.type, event.actor, event.comment) for event in log.audit(request_id) if event.actor]


def test_an_order_is_started_answered_and_audited(api, shop):
    body = {"input": {"n": 500, "value": "椅子"}, "request_id": "r1", "actor": "shop"}
    started = api.post("/api/threads", json=body)
    assert (started.status_code, started.json()) == (202, {"thread_id": "r1", "status": "ready"})
    shop.carry_on("r1")
    (question,) = api.get("/api/threads/r1").json()["interrupts"]
    assert (question["value"], question["choices"]) == ({"note": "椅子"}, ["approved", "rejected", "0.5"])
    answer = {"interrupt_id": question["id"], "value": "approved", "actor": "李", "comment": "好"}
    assert api.post("/api/threads/r1/answer", json=answer).json()["status"] == "ready"
    shop.carry_on("r1")

    assert api.post("/api/threads", json=body).json()["status"] == "done"
    assert api.post("/api/threads", json=body | {"input": {"n": 1}}).status_code == 409
    assert shop.calls == ["charge"]
    assert signatures(shop.log, "r1") == [("RunStarted", "shop", None), ("Resumed", "李", "好")]
    audit = api.get("/api/audit/r1").json()
    assert [event["type"] for event in audit["events"]] == [event.type for event in shop.log.audit("r1")]
    assert api.get("/api/audit/r1?offset=2&limit=3").json()["events"] == audit["events"][2:5]
    assert "李" in api.get("/api/audit/r1/csv").text


def test_a_second_answer_is_a_conflict_and_a_wrong_one_leaves_the_question(api, shop):
    id = shop.order("t", 500).interrupts[0].id

    def answer(value):
        return api.post("/api/threads/t/answer", json={"interrupt_id": id, "value": value})

    assert (answer("maybe").status_code, shop.log.thread("t").status) == (422, "waiting")
    assert [answer("approved").status_code, answer("approved").status_code] == [200, 200]
    refused = answer("rejected")
    assert (refused.status_code, refused.json()["error"]) == (409, "AlreadyAnswered")
    assert signatures(shop.log, "t") == [("Resumed", "token", None)]


@pytest.mark.parametrize(
    ("choice", "sent"),
    [(Decimal("0.5"), "0.5"), (2.0, 2), ((1, "a"), [1, "a"]), (2**60, str(2**60)), (None, None)],
)
def test_a_choice_comes_back_with_its_own_type(api, log, choice, sent):
    def ask(state):
        return {"value": foldline.interrupt("?", choices=[choice, 1])}

    graph = chain(log, ask)
    id = graph.invoke({"n": 1}, thread())["__interrupt__"][0].id
    assert api.post("/api/threads/t/answer", json={"interrupt_id": id, "value": True}).status_code == 422
    for _ in range(2):
        assert api.post("/api/threads/t/answer", json={"interrupt_id": id, "value": sent}).status_code == 200
    assert repr(graph.invoke(None, thread())["value"]) == repr(choice)


def test_resolve_retry_and_cancel_record_their_actor(api, shop):
    key = shop.order("a", value="doubt").effects[0].key
    shop.order("b", value="fail")
    verdict = {"key": key, "done": True, "result": {"id": "found"}, "actor": "ann"}
    assert api.post("/api/threads/b/resolve", json=verdict).status_code == 404
    assert api.post("/api/threads/a/resolve", json={"key": key, "done": True}).status_code == 422
    assert api.post("/api/threads/a/resolve", json=verdict | {"done": False}).status_code == 422
    assert api.post("/api/threads/a/resolve", json=verdict).json()["status"] == "ready"
    assert shop.carry_on("a")["seen"][-1] == {"id": "found"}
    assert api.post("/api/threads/b/retry").json()["status"] == "ready"
    assert api.post("/api/threads/b/cancel", json={"comment": "no"}).json()["status"] == "compensating"
    assert signatures(shop.log, "a") == [("EffectCompleted", "ann", None)]
    assert signatures(shop.log, "b") == [
        ("RetryRequested", "token", None),
        ("CancelRequested", "token", "no"),
    ]


def test_a_verdict_on_an_earlier_attempt_does_not_settle_a_later_one(api, shop):
    verdict = {"key": shop.order("t", value="doubt").effects[0].key, "done": False, "attempt": 1}
    assert api.post("/api/threads/t/resolve", json=verdict).status_code == 200
    with pytest.raises(foldline.EffectInDoubt):
        shop.carry_on("t")
    assert "attempt 2, not 1" in api.post("/api/threads/t/resolve", json=verdict).json()["message"]
    assert shop.log.thread("t").status == "in_doubt"


@pytest.mark.parametrize("prefix", ["", "/ops/运维 1"])
def test_any_id_is_reached_under_any_prefix(shop, running, prefix):
    host = FastAPI()
    host.mount(prefix, create_app(shop.log, token="key"))
    ids = ["a", "a/events", "a/../b", "..", ".", "-", "100%", "a%2Fb", "订单/甲", "a ", "a?b#c&d+e"]
    for id in ids:
        shop.order(id, value=id)
    with httpx.Client(base_url=running(host) + quote(prefix), headers=KEY) as client:
        for id in ids:
            assert client.get("/api/threads/-", params={"thread_id": id}).json()["values"]["value"] == id
            escaped = quote(id, safe="").replace(".", "%2E")
            assert client.get(f"/api/threads/{escaped}").json()["values"]["value"] == id
            assert client.get(f"/api/audit/{escaped}").json()["threads"] == [id]
            assert client.post(f"/api/threads/{escaped}/cancel").json()["thread_id"] == id


def test_threads_come_in_pages_by_status(core_url, shop_on):
    with foldline.connect(core_url) as log:
        shop, api = shop_on(log), TestClient(create_app(log, token="key"), headers=KEY)
        for number in range(7):
            shop.order(f"订单/{number}", 500 * (number % 2))
        for newest_first in (False, True):
            found, page = [], {"next": ""}
            while page["next"] is not None:
                query = {"limit": 2, "after": page["next"], "newest_first": newest_first}
                page = api.get("/api/threads", params=query).json()
                found += [summary["thread_id"] for summary in page["threads"]]
            assert found == sorted((f"订单/{number}" for number in range(7)), reverse=newest_first)
        assert len(api.get("/api/threads?status=waiting&graph=orders").json()["threads"]) == 3
        assert api.get("/api/threads?older_than=3600").json()["threads"] == []
        assert api.get("/api/counts").json()["done"] == 4
        assert len(api.get("/api/inbox").json()["cases"]) == 3
        assert sum(api.get("/api/statistics").json()["series"]["finished"]) == 4


@pytest.mark.parametrize(
    ("request_line", "body", "status", "cause"),
    [
        ("GET /api/threads/none", "", 404, "no thread none"),
        ("GET /api/threads/none/events", "", 404, "no thread none"),
        ("GET /api/threads/t/checkpoint?number=99", "", 404, "end at number"),
        ("GET /api/audit/none", "", 404, "no request none"),
        ("GET /api/nothing", "", 404, "openapi.json"),
        ("GET /assets/none.js", "", 404, "Not Found"),
        ("PUT /api/threads", "", 405, "GET"),
        ("GET /api/threads?status=stuck", "", 422, "stuck"),
        ("GET /api/threads?staus=done", "", 422, "staus"),
        ("GET /api/threads?limit=0", "", 422, "limit"),
        ("GET /api/threads?older_than=nan", "", 422, "older_than"),
        ("GET /api/threads?after=%E6%97%A0", "", 422, "`next`"),
        ("GET /api/inbox?graph=%00", "", 422, "control character"),
        ("GET /api/events?after=7", "", 422, "cursor"),
        ("GET /api/threads/" + "x" * 256, "", 422, "255"),
        ("GET /api/threads/t?thread_id=u", "", 400, "both"),
        ("POST /api/threads/none/cancel", "", 404, "no thread none"),
        ("POST /api/threads/t/retry", "", 409, "only a failed thread"),
        ("POST /api/threads/t/cancel", "{", 400, "not JSON"),
        ("POST /api/threads/t/cancel", b'{"comment": "\xff"}', 400, "UTF-8"),
        ("POST /api/threads/t/cancel", '{"coment": "x"}', 422, "coment"),
        ("POST /api/threads/t/cancel", '{"actor": ""}', 422, "actor"),
        ("POST /api/threads/t/answer", '{"interrupt_id": "x"}', 422, "value"),
        ("POST /api/threads", '{"input": {"valeu": 1}}', 422, "takes no valeu"),
        ("POST /api/threads", '{"input": {}, "graph": "x"}', 422, "name one of orders"),
        ("POST /api/threads", '{"input": {"value": ' + "[" * 300 + "]" * 300 + "}}", 422, "200"),
        ("POST /api/threads", '{"input": {"value": ' + "[" * 100_000, 400, "JSON"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_gets_its_cause_and_changes_nothing(api, shop, request_line, body, status, cause):
    shop.order("t")
    end = shop.log.feed_end()
    reply = api.request(*request_line.split(), content=body)
    assert reply.status_code == status
    assert cause in reply.json()["message"]
    assert shop.log.feed_end() == end


def test_a_body_may_begin_with_a_byte_order_mark(api, shop):
    shop.order("t", 500)
    reply = api.post("/api/threads/t/cancel", content='{"actor": "李"}'.encode("utf-8-sig"))
    assert reply.json()["status"] == "cancelled"


def test_a_graph_without_named_keys_takes_any_input(log):
    @entrypoint(checkpointer=log)
    def echo(input):
        return input

    builder = foldline.StateGraph(dict).add_node("same", lambda state: state).add_edge(foldline.START, "same")
    graphs = [echo, builder.compile(checkpointer=log)]
    api = TestClient(create_app(log, graphs=graphs, token="key"), headers=KEY)
    for graph in graphs:
        id = api.post("/api/threads", json={"graph": graph.name, "input": {"any": 1}}).json()["thread_id"]
        assert graph.invoke(None, thread(id)) == {"any": 1}
        assert api.get(f"/api/threads/{id}/checkpoint").json()["graph"]["nodes"][-1]["visits"] == 1


def test_graphs_must_run_on_the_served_log(shop):
    with foldline.connect("memory:") as other, pytest.raises(foldline.InvalidArgument, match="same log"):
        create_app(other, graphs=[shop.graph])


def test_the_description_is_valid_and_fits_the_replies(api, shop):
    shop.order("t", 500, request_id="t")
    shop.order("u", value="doubt")
    description = api.get("/api/openapi.json").json()
    validate(description)
    checked = 0
    for path, methods in description["paths"].items():
        if (
            described := methods.get("get", {})
            .get("responses", {})
            .get("200", {})
            .get("content", {})
            .get("application/json")
        ):
            for id in "tu":
                needed = (
                    p["name"] for p in methods["get"]["parameters"] if p["required"] and p["in"] == "query"
                )
                reply = api.get(path.format(thread_id=id, request_id=id), params=dict.fromkeys(needed, id))
                assert reply.status_code == 200, path
                jsonschema.validate(
                    reply.json(), described["schema"] | {"components": description["components"]}
                )
            checked += 1
    assert checked >= 10


def test_metrics_are_served(api, shop):
    shop.order("t", value="doubt")
    reply = api.get("/metrics")
    assert reply.headers["content-type"].startswith("text/plain")
    assert any("in_doubt" in line and line.endswith((" 1", " 1.0")) for line in reply.text.splitlines())


def test_a_slow_log_does_not_hold_up_the_event_loop(log, running, monkeypatch):
    entered, release = threading.Event(), threading.Event()
    monkeypatch.setattr(log.event_store.backend, "counts", lambda: (entered.set(), release.wait(20), {})[-1])
    address = running(create_app(log, token="key"))
    slow = threading.Thread(target=httpx.get, args=[f"{address}/api/counts"], kwargs={"headers": KEY})
    slow.start()
    try:
        assert entered.wait(10)
        assert httpx.get(f"{address}/api/session", headers=KEY).status_code == 200
        assert slow.is_alive()
    finally:
        release.set()
        slow.join()


def test_a_retry_or_cancel_is_refused_if_the_thread_is_not_as_its_sender_saw_it(api, shop):
    seen = {"if_match": shop.order("t", value="fail").etag}
    assert api.post("/api/threads/t/retry", json=seen).status_code == 200
    with pytest.raises(RuntimeError):
        shop.carry_on("t")
    for verb in ("retry", "cancel"):
        refused = api.post(f"/api/threads/t/{verb}", json=seen)
        assert (refused.status_code, refused.json()["error"]) == (409, "StateConflict")
    undo = api.get("/api/threads/t/undo").json()
    assert [effect["name"] for effect in undo["undone"]["newest"]] == ["charge"]
    for _ in range(2):
        assert api.post("/api/threads/t/cancel", json={"if_match": undo["etag"]}).status_code == 200
    assert [event["type"] for event in api.get("/api/threads/t/decisions").json()] == [
        "RetryRequested",
        "CancelRequested",
    ]


def test_a_run_under_way_can_be_cancelled_by_an_etag_from_an_earlier_step(log):
    etags = []

    def look(state):
        etags.append(log.thread("t").etag)

    def stop(state):
        log.cancel("t", if_match=etags[0])

    with pytest.raises(foldline.RunCancelled):
        chain(log, look, stop).invoke({"n": 1}, thread())


@dataclass
class Delivery:
    day: date
    price: Decimal
    parcels: list[int]
    at: datetime | None = None


@pytest.mark.parametrize(
    ("change", "path", "message"),
    [
        ({"day": "15/01/2027"}, ["day"], "must be a date"),
        ({"day": "2027-02-30"}, ["day"], "must be a date"),
        ({"price": "12,50"}, ["price"], "must be a number"),
        ({"parcels": [1, "2"]}, ["parcels", 1], "must be a whole number"),
        ({"at": "tomorrow"}, ["at"], "must be a date and time"),
        ({"at": 5}, ["at"], "must be text or null"),
    ],
)
def test_an_answer_that_does_not_fit_names_its_field(api, log, change, path, message):
    def ask(state):
        foldline.interrupt("?", response_schema=Delivery)

    id = chain(log, ask).invoke({"n": 1}, thread())["__interrupt__"][0].id
    value = {"day": "2027-01-15", "price": "12.50", "parcels": []} | change
    reply = api.post("/api/threads/t/answer", json={"interrupt_id": id, "value": value})
    (field,) = reply.json()["fields"]
    assert (reply.status_code, field["path"], log.thread("t").status) == (422, path, "waiting")
    assert field["message"].startswith(message)
