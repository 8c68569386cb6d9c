import shutil
import socket
import threading
from contextlib import ExitStack
from decimal import Decimal
from urllib.parse import urlencode

import pytest
import uvicorn
from flows import State, thread
from playwright.sync_api import sync_playwright
from servers.process import unavailable
from starlette.applications import Starlette
from starlette.routing import Mount

import foldline
from foldline import END, START, EffectInDoubt, StateGraph, effect, interrupt
from foldline.web import create_app


class Shop:
    """check -> (approve, over 100) -> pay -> ship. The input's `value` is shown, and can make it go wrong."""

    def __init__(self, log):
        self.log, self.calls = log, []

        @effect(compensate=lambda receipt, how: self.calls.append("refund"))
        def charge(how):
            self.calls.append("charge")
            if how == "doubt":
                raise TimeoutError("no reply")
            return {"id": "ch_1"}

        def check(state):
            return {"seen": ["check"]}

        def approve(state):
            choices = ["approved", "rejected", Decimal("0.5")]
            return {"seen": [interrupt({"note": state["value"]}, name="manager", choices=choices)]}

        def pay(state):
            return {"seen": [charge(state["value"])]}

        def ship(state):
            if state["value"] == "fail":
                raise RuntimeError("仓库 <b>closed</b>")
            return {"n": 0}

        builder = StateGraph(State)
        for node in (check, approve, pay, ship):
            builder.add_node(node)
        builder.add_edge(START, "check").add_edge("approve", "pay").add_edge("pay", "ship").add_edge(
            "ship", END
        )
        builder.add_conditional_edges("check", lambda s: s["n"] > 100, {True: "approve", False: "pay"})
        self.graph = builder.compile(checkpointer=log, name="orders")

    def order(self, thread_id, n=1, value="", **more):
        try:
            self.graph.invoke({"n": n, "value": value, **more}, thread(thread_id))
        except (EffectInDoubt, RuntimeError):
            assert value in ("doubt", "fail")
        return self.log.thread(thread_id)

    def carry_on(self, thread_id):
        return self.graph.invoke(None, thread(thread_id))


@pytest.fixture(autouse=True)
def no_tokens_from_outside(monkeypatch):
    monkeypatch.delenv("FOLDLINE_TOKEN", raising=False)
    monkeypatch.delenv("FOLDLINE_READ_TOKEN", raising=False)


@pytest.fixture
def log():
    with foldline.connect("memory:") as opened:
        yield opened


@pytest.fixture
def shop(log):
    return Shop(log)


@pytest.fixture
def shop_on():
    return Shop


@pytest.fixture
def running(log):
    """`running(app)` serves it on loopback until the test ends, and gives its address."""

    def run(app):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none", timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        runner = threading.Thread(target=server.run, args=[[listener]])
        runner.start()
        stack.callback(runner.join)
        stack.callback(setattr, server, "should_exit", True)
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    with ExitStack() as stack:
        yield run


@pytest.fixture
def api(shop):
    from starlette.testclient import TestClient

    app = create_app(shop.log, graphs=[shop.graph], token="key")
    return TestClient(app, headers={"Authorization": "Bearer key"})


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        unavailable("chromium is not on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as launched:
        yield launched


@pytest.fixture
def visit(browser, log, running):
    """Opens a page. The test fails if a script throws, the CSP objects, or another server is asked."""
    complaints = []

    def open_page(where="", query=None, *, link="?token=key", around=lambda app: app, **options):
        app = create_app(log, **(options or {"token": "key"}))
        address = running(Starlette(routes=[Mount("/ops/flows", around(app))])) + "/ops/flows/"
        page = context.new_page()
        page.on("pageerror", complaints.append)
        page.on(
            "console",
            lambda note: (
                note.type == "error" and "Failed to load" not in note.text and complaints.append(note.text)
            ),
        )
        page.on("request", lambda request: request.url.startswith(address) or complaints.append(request.url))
        page.goto(f"{address}{link}#/{where}?{urlencode(query or {})}")
        return page

    with browser.new_context(has_touch=True) as context:
        yield open_page
    assert complaints == []
