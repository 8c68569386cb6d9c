import asyncio
import json

import httpx

from foldline.web import User, create_app

KEY = {"Authorization": "Bearer key"}


def messages(lines):
    fields = {}
    for line in lines:
        if line:
            name, _, value = line.partition(": ")
            fields[name] = json.loads(value) if name == "data" else value
        else:
            yield fields
            fields = {}


def caught_up(api, headers=None, **query):
    reply = api.get("/api/events", params={"follow": False, **query}, headers=headers)
    assert reply.headers["content-type"].startswith("text/event-stream")
    return list(messages(reply.text.split("\n")[:-1]))


def test_it_resumes_after_any_message_with_no_gap_and_no_repeat(api, shop):
    shop.order("a", value="行\n\ndata: x")
    shop.order("b", 500)
    whole = caught_up(api, after="start")
    assert [message["data"]["type"] for message in whole[1:]] == [event.type for event in shop.log.feed()]
    assert whole[1]["data"]["data"]["writes"]["value"] == "行\n\ndata: x"
    for index, message in enumerate(whole):
        assert caught_up(api, {"Last-Event-ID": message["id"]}, after="start")[1:] == whole[index + 1 :]
    only_b = [message for message in whole[1:] if message["data"]["thread_id"] == "b"]
    assert caught_up(api, after="start", thread_id="b")[1:] == only_b


def test_it_follows_from_now(shop, running):
    shop.order("old")
    with httpx.stream(
        "GET", running(create_app(shop.log, token="key")) + "/api/events", headers=KEY
    ) as reply:
        stream = messages(reply.iter_lines())
        assert next(stream) == {"id": shop.log.feed_end()}
        shop.order("new")
        event = next(stream)["data"]
        assert (event["type"], event["thread_id"]) == ("RunStarted", "new")


def test_the_log_is_not_read_ahead_of_a_slow_client(shop, monkeypatch):
    for number in range(100):
        shop.order(f"t{number}", value="x" * 20_000)
    backend, read = shop.log.event_store.backend, []
    feed, end = backend.feed, backend.feed_end()
    monkeypatch.setattr(
        backend, "feed", lambda after, limit: read.append(after + limit) or feed(after, limit)
    )
    scope = {
        "type": "http",
        "method": "GET",
        "path": "/api/events",
        "query_string": b"after=start",
        "headers": [(b"host", b"localhost"), (b"authorization", b"Bearer key")],
    }

    async def stall():
        gone = asyncio.Event()

        async def receive():
            await gone.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            if b"data" in message.get("body", b""):
                await asyncio.sleep(0.3)
                gone.set()
                await asyncio.sleep(60)

        await create_app(shop.log, token="key")(scope, receive, send)

    asyncio.run(stall())
    assert 0 < max(read) < end / 4


def test_a_login_that_ends_ends_its_stream(log, running, monkeypatch):
    monkeypatch.setattr("foldline.web.stream.HEARTBEAT", 0.05)
    users = [User("ann", "reader")]
    with httpx.stream(
        "GET", running(create_app(log, login=lambda request: users[0])) + "/api/events"
    ) as reply:
        users[0] = None
        *_, last = messages(reply.iter_lines())
    assert (last["event"], last["data"]["error"]) == ("problem", "Unauthorized")
