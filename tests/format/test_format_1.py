"""A log that format 1 wrote opens whole, and its threads go on.

`format-1.sqlite` was written once, by running this file. It is never written again: a new format
gets a file of its own beside it.
"""

import operator
import shutil
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, TypedDict
from zoneinfo import ZoneInfo

import pytest

import foldline
from foldline import END, START, Command, Send, StateGraph, effect, interrupt

FILE = Path(__file__).with_name("format-1.sqlite")


@dataclass(frozen=True)
class Item:
    name: str
    price: Decimal


CARGO = {
    "item": Item("茶", Decimal("1.50")),
    "when": datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
    "odd": {(1, 2): {2**70, b"\0"}},
}


class Order(TypedDict, total=False):
    request_id: str
    cargo: Any
    n: int
    packed: Annotated[list, operator.add]
    receipt: str
    approval: str


def shop(log, calls):
    @effect(
        key=lambda order: f"{order}:pay", compensate=lambda receipt, order: calls.append(f"refund {order}")
    )
    def charge(order):
        calls.append(f"charge {order}")
        if order == "doubtful":
            raise ConnectionResetError
        return f"receipt for {order}"

    def pay(order):
        receipt = charge(order["request_id"])
        return {"receipt": receipt, "approval": interrupt("ship?", name="manager", choices=["yes", "no"])}

    def after_count(order):
        return "count" if order["n"] < 80 else [Send("pack", box) for box in range(3)]

    class Payment(TypedDict, total=False):
        request_id: str
        receipt: str
        approval: str

    builder = StateGraph(Order)
    builder.add_node("count", lambda order: {"n": order.get("n", 0) + 1})
    builder.add_node("pack", lambda box: {"packed": [box]})
    builder.add_node("checkout", StateGraph(Payment).add_node(pay).add_edge(START, "pay").compile())
    builder.add_edge(START, "count").add_conditional_edges("count", after_count)
    return builder.add_edge("pack", "checkout").add_edge("checkout", END).compile(log, name="shop")


def config(thread_id):
    return {"configurable": {"thread_id": thread_id}}


def approve(graph, log, thread_id):
    return graph.invoke(
        Command(resume={log.thread(thread_id).interrupts[0].id: "yes"}, actor="li"), config(thread_id)
    )


def write(path):
    with foldline.connect(f"sqlite:///{path}") as log:
        graph = shop(log, [])
        for name in ("waiting", "done", "erased"):
            graph.invoke(
                {"request_id": name, "cargo": CARGO, "n": 0 if name == "waiting" else 79}, config(name)
            )
        approve(graph, log, "done")
        log.erase("erased", actor="li")
        with pytest.raises(foldline.EffectInDoubt):
            graph.invoke({"request_id": "doubtful", "n": 79}, config("doubtful"))
        log.store.put(("users", "1"), "cargo", CARGO)


@pytest.fixture(params=["as stored", "rebuilt"])
def log(request, tmp_path):
    with foldline.connect(f"sqlite:///{shutil.copy(FILE, tmp_path)}", types=[Item]) as opened:
        if request.param == "rebuilt":
            opened.rebuild()
        yield opened


def test_it_opens_whole(log):
    assert log.verify().ok
    assert {thread.thread_id: thread.status for thread in log.threads()} == {
        "waiting": "waiting",
        "done": "done",
        "erased": "erased",
        "doubtful": "in_doubt",
    }
    assert log.thread("waiting").values == {
        "request_id": "waiting",
        "cargo": CARGO,
        "n": 80,
        "packed": [0, 1, 2],
    }
    assert log.store.get(("users", "1"), "cargo").value == CARGO
    assert [event.actor for event in log.audit("done") if event.type == "Resumed"] == ["li"]


def test_its_threads_go_on_and_repeat_no_call(log):
    calls = []
    graph = shop(log, calls)
    assert approve(graph, log, "waiting")["receipt"] == "receipt for waiting"
    assert graph.invoke({"request_id": "done", "cargo": CARGO, "n": 79}, config("done"))["approval"] == "yes"
    log.resolve("doubtful:pay", "found")
    graph.invoke(None, config("doubtful"))
    assert approve(graph, log, "doubtful")["receipt"] == "found"
    with pytest.raises(foldline.EffectConflict, match="erased"):
        graph.invoke({"request_id": "erased", "n": 79}, config("again"))
    log.cancel("done")
    graph.invoke(None, config("done"))
    assert calls == ["refund done"]


if __name__ == "__main__":
    assert not FILE.exists()
    write(FILE)
