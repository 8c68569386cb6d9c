"""examples/marketplace, end to end: a real API, worker and PostgreSQL, and SIGKILL in mid-call.

The partners run in this process, so that a test can kill the caller between a call and its reply.
"""

import itertools
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import httpx
import psycopg
import pytest
import uvicorn
from command import COMMAND, environment
from servers.process import free_port

import foldline

EXAMPLES = Path(__file__).parents[2] / "examples"
GRAPHS = [f"marketplace.flows:{name}" for name in ("orders", "shipments", "subscriptions")]
PARTNER = {"X-Webhook-Secret": "secret"}


def eventually(look):
    deadline = time.monotonic() + 40
    while not (found := look()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


class Shop:
    def __init__(self, url, stack):
        port, partners_port = free_port(), free_port()
        self.url, self.processes, self.kills, self.numbers = url, {}, {}, itertools.count(1)
        self.variables = {
            "FOLDLINE_LOG": url,
            "SHOP_URL": f"http://127.0.0.1:{port}",
            "PARTNERS_URL": f"http://127.0.0.1:{partners_port}",
            "WEBHOOK_SECRET": "secret",
            "WEBHOOK_WAIT": "5",
            "MONTH": "0.3",
            "LEASE": "1",
        }
        serve = [sys.executable, "-m", "uvicorn", "--no-access-log", "marketplace.app:app", f"--port={port}"]
        self.commands = {
            "api": serve,
            "worker": [*COMMAND, "worker", *GRAPHS],
            "tables": [*serve[:2], "marketplace.tables"],
        }
        self.log = stack.enter_context(foldline.connect(url))
        self.db = stack.enter_context(psycopg.connect(url, autocommit=True))
        self.http = stack.enter_context(httpx.Client(base_url=self.variables["SHOP_URL"], timeout=30))
        self.tokens = {name: self.log.tokens.create(name, roles=["finance"]) for name in ("ana", "li", "bo")}
        self._serve_partners(partners_port, stack)
        stack.callback(lambda: [self.kill(name) for name in self.processes])
        for name in ("tables", "worker", "api"):
            self.start(name)
        assert self.processes["tables"].wait() == 0

    def _serve_partners(self, port, stack):
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(EXAMPLES)
            for name, value in self.variables.items():
                patch.setenv(name, value)
            self.partners = import_module("marketplace.partners")

        async def app(scope, receive, send):
            async def reply(message):
                if scope["method"] == "POST" and self.kills.pop(scope["path"], False):
                    self.kill("worker")
                    self.start("worker")
                await send(message)

            await self.partners.app(scope, receive, reply)

        server = uvicorn.Server(uvicorn.Config(app, port=port, lifespan="off", log_config=None))
        thread = threading.Thread(target=server.run)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)

    def start(self, name):
        variables = environment(**self.variables)
        self.processes[name] = subprocess.Popen(self.commands[name], cwd=EXAMPLES, env=variables)
        if name == "api":
            eventually(self._is_up)

    def _is_up(self):
        try:
            return self.http.get("/ops/")
        except httpx.TransportError:
            return None

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def send(self, who, method, path, **body):
        headers = {"Authorization": f"Bearer {self.tokens[who]}"}
        return self.http.request(method, path, json=body, headers=headers)

    def order(self, card, number=None, **items):
        number = number or next(self.numbers)
        self.send("ana", "PUT", f"/orders/{number}", items=items, card=card, address="old").raise_for_status()
        return number

    def waits(self, number, node):
        eventually(lambda: (seen := self.state(number))["status"] == "waiting" and seen["at"] == [node])

    def ends(self, number):
        return eventually(lambda: (seen := self.state(number))["status"] in ("done", "cancelled") and seen)

    def state(self, number):
        seen = self.send("ana", "GET", f"/orders/{number}").json()
        assert seen["status"] != "failed", seen
        return seen

    def vote(self, who, number, value=True):
        path = f"/ops/api/threads/order-{number}/answer"
        return self.send(who, "POST", path, interrupt_id="finance", value=value).status_code

    def move(self, number, address):
        return self.send("ana", "PUT", f"/orders/{number}/address", address=address).status_code

    def pack(self, number, seller):
        eventually(lambda: self.http.post(f"/webhooks/packed/{number}/{seller}", headers=PARTNER).is_success)

    def stock(self):
        return dict(self.db.execute("SELECT sku, stock FROM products"))

    def money(self, thread_id):
        """Each charge's amount, and how often it was refunded."""
        refunded = [refund["charge"] for refund in list(self.partners.refunds.values())]
        charges = [each for each in list(self.partners.charges.values()) if each["reference"] == thread_id]
        return [(charge["amount"], refunded.count(charge["id"])) for charge in charges]

    def addresses(self, order):
        parcels = {parcel["id"]: parcel["address"] for parcel in self.partners.parcels.values()}
        return {seller: parcels[id] for seller, id in order["parcels"].items()}

    def is_blocked(self):
        return self.db.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone()


@pytest.fixture(scope="module")
def running(server_of):
    with ExitStack() as stack:
        shop = Shop(server_of("postgresql").fresh_url(), stack)
        yield shop
        assert shop.log.verify().ok


@pytest.fixture
def shop(running):
    running.db.execute("UPDATE products SET stock = 10")
    return running


def test_an_order_is_filled_once_though_its_processes_are_killed_at_every_stage(shop):
    parcels = len(shop.partners.parcels)
    with psycopg.connect(shop.url) as rival:  # the worker takes the desk, and dies waiting for the lamp
        rival.execute("SELECT 1 FROM products WHERE sku = 'lamp' FOR UPDATE")
        number = shop.order("early", desk=1, lamp=2)
        eventually(shop.is_blocked)
        shop.kill("worker")
    assert shop.stock() == {"desk": 10, "lamp": 10}
    shop.start("worker")
    shop.waits(number, "approve")
    shop.order("early", number, desk=1, lamp=2)
    assert [shop.vote(who, number) for who in ("ana", "li", "li")] == [403, 200, 200]
    assert shop.move(number, "wrong") == shop.move(number, "new") == 202
    shop.kill("api")
    shop.start("api")
    shop.waits(number, "approve")

    shop.kills |= {"/charges": True, "/parcels": True}
    assert shop.vote("bo", number) == 200
    shop.waits(number, "ship")
    assert shop.move(number, "too late") == 409
    for seller in ("lumen", "lumen", "oakworks"):
        shop.pack(number, seller)
    order = shop.ends(number)
    assert (order["status"], shop.kills) == ("done", {})
    assert shop.addresses(order) == {"lumen": "new", "oakworks": "new"}
    assert len(shop.partners.parcels) == parcels + 2
    assert (shop.stock(), shop.money(f"order-{number}")) == ({"desk": 9, "lamp": 8}, [(68_000, 0)])
    trail = shop.log.audit(f"order-{number}")
    assert [event.actor for event in trail if event.type == "Voted"] == ["li", "bo"]
    taken_over = sorted(event.thread_id.partition("/")[2] for event in trail if event.type == "Claimed")
    # The order twice, and the one or two shipments that were running at the last kill
    assert taken_over in (["", "", "lumen"], ["", "", "oakworks"], ["", "", "lumen", "oakworks"])


def test_a_webhook_may_come_early_twice_or_never(shop):
    numbers = {card: shop.order(card, lamp=1) for card in ("early", "twice", "never")}
    for card, number in numbers.items():
        shop.pack(number, "lumen")
        assert (shop.ends(number)["status"], shop.money(f"order-{number}")) == ("done", [(4_000, 0)])
        types = [event.type for event in shop.log.events(f"order-{number}")]
        assert types.count("Signalled") == types.count("SignalReceived") == (card != "never")
        if card == "early":
            assert types[types.index("Signalled") - 1] == "EffectIntended"
    late = {"id": "late", "charge": "ch_0", "reference": f"order-{numbers['never']}", "status": "succeeded"}
    assert shop.http.post("/webhooks/charges", json=late, headers=PARTNER).status_code == 200
    assert shop.http.post("/webhooks/charges", json=late).status_code == 401
    assert shop.stock()["lamp"] == 7


def test_an_order_that_falls_through_gives_its_stock_back(shop):
    rejected, declined = shop.order("good", desk=2), shop.order("declined", lamp=3)
    too_many = shop.order("good", desk=1, lamp=11)
    shop.waits(rejected, "approve")
    assert (shop.vote("li", rejected), shop.vote("bo", rejected, False)) == (200, 200)
    for number, reason in {rejected: "rejected", declined: "is failed", too_many: "out of stock"}.items():
        assert reason in shop.ends(number)["reason"]
    assert shop.money(f"order-{rejected}") == shop.money(f"order-{too_many}") == []
    assert (shop.stock(), shop.move(rejected, "new")) == ({"desk": 10, "lamp": 10}, 409)


def test_a_cancel_reaches_the_sellers_and_refunds_once_across_a_kill(shop):
    number = shop.order("good", lamp=4)
    shop.waits(number, "ship")
    shop.kills["/refunds"] = True
    shop.send("li", "POST", f"/ops/api/threads/order-{number}/cancel").raise_for_status()
    assert (shop.ends(number)["status"], shop.kills) == ("cancelled", {})
    assert shop.log.thread(f"order-{number}/lumen").status == "cancelled"
    assert (shop.money(f"order-{number}"), shop.stock()["lamp"]) == ([(16_000, 1)], 10)


def test_an_address_that_was_accepted_is_used_however_close_to_the_dispatch_it_came(shop):
    for _ in range(4):
        number, accepted = shop.order("early", lamp=1), "old"
        for address in map(str, itertools.count()):
            if (status := shop.move(number, address)) != 202:
                break
            accepted = address
        shop.pack(number, "lumen")
        assert (status, shop.addresses(shop.ends(number))) == (409, {"lumen": accepted})


@pytest.mark.parametrize("by", ["its buyer", "an operator"])
def test_a_subscription_that_is_stopped_keeps_the_months_that_were_paid(shop, by):
    number = next(shop.numbers)
    id = f"subscription-{number}-ana"
    shop.kills["/charges"] = by == "its buyer"
    shop.send("ana", "PUT", f"/subscriptions/{number}", card="twice").raise_for_status()
    eventually(lambda: shop.log.thread(id).values.get("months", 0) >= 3)
    assert shop.send("li", "DELETE", f"/subscriptions/{number}").status_code == 404
    if by == "its buyer":
        shop.send("ana", "DELETE", f"/subscriptions/{number}").raise_for_status()
    else:
        shop.send("li", "POST", f"/ops/api/threads/{id}/cancel").raise_for_status()
    eventually(lambda: shop.log.thread(id).status == ("done" if by == "its buyer" else "cancelled"))
    months, money = shop.log.thread(id).values["months"], shop.money(id)
    assert money[:months] == [(900, 0)] * months
    assert len(money) <= months + (by == "an operator")  # a cancel may come in the middle of a charge
