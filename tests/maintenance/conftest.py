import sqlite3
from contextlib import closing

import pytest
from flows import State, thread

import foldline
from foldline import START, Command, StateGraph, effect, interrupt


class Order(State, total=False):
    amount: int


class Shop:
    """An order flow on one log, with the calls that it made. `value` is the business key."""

    def __init__(self, log):
        self.log, self.calls = log, []

        def refund(receipt, key, amount):
            self.calls.append(f"refund {key}")

        @effect(key=lambda key, amount: f"{key}:pay", compensate=refund)
        def charge(key, amount):
            self.calls.append(f"charge {key}")
            if amount < 0:
                raise ConnectionError("no reply")
            return {"receipt": f"receipt-of-{key}"}

        def approve(state):
            return {"seen": [interrupt({"amount": state["amount"]})]}

        def pay(state):
            return {"seen": [charge(state["value"], state["amount"])]}

        builder = StateGraph(Order).add_sequence([approve, pay]).add_edge(START, "approve")
        self.graph = builder.compile(checkpointer=log, name="orders")

    def ask(self, name, *, request=None, key=None, amount=5, note=""):
        order = {
            "request_id": request or f"req-{name}",
            "value": key or name,
            "amount": amount,
            "seen": [note],
        }
        return self.graph.invoke(order, thread(name))

    def approve(self, name):
        return self.graph.invoke(Command(resume="yes", actor="li", comment="checked"), thread(name))

    def order(self, name, **details):
        self.ask(name, **details)
        return self.approve(name)

    def fill(self):
        """A thread in each state that lasts, one with a snapshot, and an item in the store."""
        self.order("paid")
        self.order("copy", key="paid")
        self.order("long", note="x" * 6000)
        self.ask("waits")
        with pytest.raises(foldline.EffectInDoubt):
            self.order("doubt", amount=-1)
        self.order("gone")
        self.log.erase("gone", actor="dpo")
        self.log.store.put(("users", "1"), "name", {"text": "Li Wei"})
        return self


@pytest.fixture
def open_shop():
    logs = []

    def opened(url, **options):
        logs.append(foldline.connect(url, **options))
        return Shop(logs[-1])

    yield opened
    for log in logs:
        log.close()


@pytest.fixture
def db_path(tmp_path):
    return tmp_path / "log.db"


@pytest.fixture
def shop(open_shop, db_path):
    return open_shop(f"sqlite:///{db_path}")


@pytest.fixture
def sql(db_path):
    """Runs a statement on the shop's file, as someone with access to it could."""

    def run(statement, *parameters):
        with closing(sqlite3.connect(db_path)) as db, db:
            db.execute("DROP TRIGGER IF EXISTS foldline_commits_are_final")
            return db.execute(statement, parameters).fetchall()

    return run
