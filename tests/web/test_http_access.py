import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest
from fastapi import FastAPI, HTTPException
from starlette.testclient import TestClient

from foldline import InvalidArgument
from foldline.web import User, create_app, serve

KEY = {"Authorization": "Bearer key"}


def every_operation(api):
    for path, methods in api.get("/api/openapi.json").json()["paths"].items():
        yield from ((method, re.sub(r"{\w+}", "t", path)) for method in methods)


def mounted(log, **options):
    host = FastAPI()
    host.mount("/ops", create_app(log, **options))
    return TestClient(host)


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer "}, {"Authorization": "Bearer None"}])
def test_mounted_with_no_options_it_lets_nobody_in(api, log, headers):
    client = mounted(log)
    operations = [*every_operation(api), ("get", "/")]
    assert len(operations) > 15
    assert {
        client.request(method, f"/ops{path}", headers=headers).status_code for method, path in operations
    } == {401}


def test_the_token_is_random_unless_it_is_set(log, monkeypatch):
    assert create_app(log).token != create_app(log).token
    monkeypatch.setenv("FOLDLINE_TOKEN", "")
    assert len(create_app(log).token) > 40
    monkeypatch.setenv("FOLDLINE_TOKEN", "key")
    assert mounted(log).get("/ops/api/threads", headers=KEY).status_code == 200
    assert mounted(log, login=lambda request: None).get("/ops/api/threads", headers=KEY).status_code == 401
    for options in ({"token": ""}, {"token": "a b"}, {"read_token": "key"}, {"hosts": ["https://a.test/"]}):
        with pytest.raises(InvalidArgument):
            create_app(log, **options)


def test_the_login_link_trades_the_token_for_a_cookie(log):
    client = mounted(log, token="a-long-key")
    assert client.get("/ops/?token=wrong").status_code == 401
    assert client.get("/ops/api/threads?token=a-long-key").status_code == 401
    page = client.get("/ops?token=a-long-key")
    assert (page.status_code, page.url.path, page.url.query) == (200, "/ops/", b"")
    cookie = page.history[-1].headers["set-cookie"]
    assert {"HttpOnly", "Path=/ops", "SameSite=lax"} <= set(cookie.split("; "))
    assert "a-long-key" not in cookie
    assert "unsafe" not in page.headers["content-security-policy"]
    assert client.get("/ops/api/threads").headers["cache-control"] == "no-store"
    client.request("DELETE", "/ops/api/session", json={})
    assert client.get("/ops/api/threads").status_code == 401


@pytest.mark.parametrize(
    "options",
    [
        {"token": "key", "read_only": True},
        {"token": "other", "read_token": "key"},
        {"login": lambda request: User("ann", "reader")},
        {"login": lambda request: User("ann", "operator"), "read_only": True},
    ],
)
def test_a_reader_changes_nothing(api, shop, options):
    shop.order("t", value="fail")
    client = mounted(shop.log, graphs=[shop.graph], **options)
    assert client.get("/ops/api/threads/t", headers=KEY).json()["status"] == "failed"
    changes = [path for method, path in every_operation(api) if method == "post"]
    assert len(changes) > 5
    assert {client.post(f"/ops{path}", json={}, headers=KEY).status_code for path in changes} == {403}


def test_the_applications_login_supplies_the_actor(shop):
    async def login(request):
        name = request.headers.get("x-user")
        if name == "banned":
            raise HTTPException(403, "not for you")
        return True if name == "mistake" else name and User(name, "operator")

    shop.order("t", 500)
    client = mounted(shop.log, login=login)

    def cancel(user, **body):
        return client.post("/ops/api/threads/t/cancel", json=body, headers={"x-user": user} if user else {})

    assert [cancel(user).status_code for user in (None, "banned", "mistake")] == [401, 403, 500]
    assert cancel("ann", actor="bob").status_code == 403
    assert cancel("ann").status_code == 200
    assert [event.actor for event in shop.log.audit("t") if event.actor] == ["ann"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://testserver:81"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Content-Type": "text/plain"}, 403),
        ({"Origin": "http://testserver"}, 200),
        ({"Sec-Fetch-Site": "same-origin"}, 200),
    ],
)
def test_another_page_cannot_use_a_login(shop, headers, status):
    shop.order("t", 500)
    client = mounted(shop.log, token="key")
    client.get("/ops/?token=key")
    assert client.post("/ops/api/threads/t/cancel", json={}, headers=headers).status_code == status
    assert shop.log.thread("t").status == ("cancelled" if status == 200 else "waiting")


def test_only_known_host_names_are_answered(log, running):
    address = running(create_app(log, token="key", hosts=["Ops.example.test"]))
    known = ["localhost:80", "127.0.0.1", "[::1]:8765", "ops.example.test:443"]
    unknown = [
        "other.test",
        "localhost.other.test",
        "127.0.0.1.other.test",
        "other.test@localhost",
        "testserver",
    ]
    with httpx.Client(headers=KEY) as client:
        for host in known + unknown:
            reply = client.get(f"{address}/api/threads", headers={"Host": host})
            assert reply.status_code == (200 if host in known else 400), host


def test_a_large_body_is_refused_with_or_without_a_length(shop, running):
    shop.order("t", 500)
    url = running(create_app(shop.log, token="key", max_body=100)) + "/api/threads/t/cancel"
    for content in (b"{}".ljust(101), iter([b"{}".ljust(60), b" " * 41])):
        assert httpx.post(url, content=content, headers=KEY).status_code == 413
    assert httpx.post(url, content=b"{}".ljust(100), headers=KEY).status_code == 200


def test_serve_prints_a_link_that_logs_in_and_stops_with_a_stream_open():
    program = (
        "import foldline, foldline.web; foldline.web.serve(foldline.connect('memory:'), port=0, token='key')"
    )
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            link, address = re.search(
                r"((http://127\.0\.0\.1:\d+)/\?token=\S+)", server.stdout.readline()
            ).groups()
            with httpx.Client(follow_redirects=True, timeout=20) as client:
                assert client.get(f"{address}/api/threads").status_code == 401
                assert client.get(f"{address}/api/threads", headers=KEY).status_code == 200
                assert not link.endswith("=key")
                assert client.get(link).status_code == 200
                with client.stream("GET", f"{address}/api/events") as stream:
                    server.send_signal(signal.SIGINT)
                    assert stream.read().startswith(b"id: ")
            assert (server.communicate(timeout=20), server.returncode) == (("", ""), 0)
        finally:
            server.kill()


def test_a_port_in_use_is_named(log):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(InvalidArgument, match="another port"),
    ):
        serve(log, port=taken.getsockname()[1])


def test_the_missing_extra_is_named():
    program = "import sys; sys.modules['starlette'] = None; import foldline.web"
    assert (
        "foldline[web]"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )


def test_logging_out_ends_that_login_on_every_server_and_no_other(log, monkeypatch):
    def status(cookies):
        client = mounted(log, token="key")  # another process, or this one after a restart
        client.cookies = cookies
        return client.get("/ops/api/threads").status_code

    leaving, staying = mounted(log, token="key"), mounted(log, token="key")
    for client in (leaving, staying):
        client.get("/ops/?token=key")
    old = dict(leaving.cookies)
    assert status(old) == 200
    leaving.request("DELETE", "/ops/api/session", json={})
    assert (status(old), status(dict(staying.cookies))) == (401, 200)
    assert log.verify().ok
    later = log.event_store.clock.now() + 31 * 86400 * 10**6
    monkeypatch.setattr(log.event_store.clock, "now", lambda: later)
    assert status(dict(staying.cookies)) == 401
