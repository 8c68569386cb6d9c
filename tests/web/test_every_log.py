"""One day of operating, on each durable log: the worker, the feed, the commands, the API and alerts."""

import json
from itertools import islice

import httpx
from command import in_process
from faults.processes import until
from flows import chain, thread

import foldline
from foldline.web import create_app


def test_stuck_orders_are_cleared_without_the_applications_code(durable_url, shop_on, running, tmp_path):
    def command(*arguments):
        return json.loads(in_process(*arguments, "--json", "--log", durable_url))

    def nap(state):
        foldline.sleep(3600)

    def reach(**wanted):
        until(lambda: {each.thread_id: each.status for each in seen.threads()} == wanted)

    with foldline.connect(durable_url) as own, foldline.connect(durable_url, create=False) as seen:
        shop, naps, alerted = shop_on(own), chain(own, nap, name="naps"), []
        address = running(create_app(seen, token="key"))
        with (
            httpx.Client(base_url=address, headers={"Authorization": "Bearer key"}) as api,
            foldline.Worker(shop.graph, naps),
        ):
            naps.start({}, thread("nap"))
            for id, n, value in [("ask", 500, "订单"), ("doubt", 1, "doubt"), ("fail", 1, "fail")]:
                shop.graph.start({"n": n, "value": value, "request_id": f"req-{id}"}, thread(id))
            reach(nap="waiting", ask="waiting", doubt="in_doubt", fail="failed")
            foldline.Alerts(seen, alerted.append, waiting=0).check()
            assert [alert.thread_id for alert in alerted] == ["doubt", "fail", "ask"]
            assert {each["thread_id"] for each in command("list", "--status", "waiting")} == {"nap", "ask"}
            assert api.get("/api/counts").json()["waiting"] == 2
            assert 'foldline_threads{status="waiting"} 2.0' in api.get("/metrics").text

            (case,) = api.get("/api/inbox").json()["cases"]
            answer = {"interrupt_id": case["interrupts"][0]["id"], "value": "approved", "actor": "li"}
            assert api.post("/api/threads/ask/answer", json=answer).status_code == 200
            command("resolve", alerted[0].key, "--done", '{"id": "ch_2"}', "--actor", "wu")
            stale = api.post("/api/threads/doubt/resolve", json={"key": alerted[0].key, "done": False})
            assert (stale.status_code, stale.json()["error"]) == (409, "StateConflict")
            assert api.post("/api/threads/fail/cancel", json={}).status_code == 200
            reach(nap="waiting", ask="done", doubt="done", fail="cancelled")
            assert sorted(shop.calls) == ["charge"] * 3 + ["refund"]

            audit = [event["type"] for event in api.get("/api/audit/req-ask").json()["events"]]
            assert audit == [event["type"] for event in command("audit", "req-ask")]
            feed = list(seen.feed())
            assert audit == [event.type for event in feed if event.thread_id == "ask"]
            with api.stream("GET", "/api/events", headers={"Last-Event-ID": feed[-3].cursor}) as stream:
                ids = (line[4:] for line in stream.iter_lines() if line.startswith("id: "))
                assert feed[-1].cursor in islice(ids, 3)
            assert api.get("/api/threads/ask/checkpoint").json()["values"]["value"] == "订单"
            assert api.get("/api/statistics").status_code == 200

        command("prune", "--older-than", "0", "--archive", tmp_path / "old.jsonl")
        reach(nap="waiting", ask="erased", doubt="erased", fail="erased")
        assert seen.verify().ok
        assert seen.rebuild().repaired == 0
