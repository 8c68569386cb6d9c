import threading
import time
from itertools import islice

import pytest
from flows import State, chain, thread, types_of

import foldline
from foldline import START, InvalidArgument, NotFound, StateGraph, effect
from foldline.kernel.log import history
from foldline.projections.audit import trail


def step(state):
    return {"seen": [state.get("n")]}


def test_a_request_is_followed_across_threads_in_order(open_shop, log_url):
    shop = open_shop(log_url)
    shop.ask("z", request="r")
    shop.ask("a", request="r")
    shop.approve("z")
    shop.order("z", request="other", key="k")
    events = shop.log.audit("r")
    assert [(e.thread_id, e.type, e.node, e.key, e.actor, e.comment) for e in events] == [
        ("z", "RunStarted", None, None, None, None),
        ("z", "Interrupted", "approve", None, None, None),
        ("a", "RunStarted", None, None, None, None),
        ("a", "Interrupted", "approve", None, None, None),
        ("z", "Resumed", "approve", None, "li", "checked"),
        ("z", "NodeCompleted", "approve", None, None, None),
        ("z", "EffectIntended", "pay", "z:pay", None, None),
        ("z", "EffectCompleted", "pay", "z:pay", None, None),
        ("z", "NodeCompleted", "pay", None, None, None),
        ("z", "RunCompleted", None, None, None, None),
    ]
    assert events[0].at.tzinfo and shop.log.audit("unknown") == []
    details = shop.log.thread("a")
    assert (details.status, details.values["amount"], details.effects) == ("waiting", 5, [])
    assert [question.value for question in details.interrupts] == [{"amount": 5}]
    with pytest.raises(NotFound):
        shop.log.thread("unknown")


def test_nodes_of_subgraphs_are_named_with_their_path(shop):
    outer = StateGraph(State).add_node("review", chain(None, step)).add_edge(START, "review")
    outer.compile(checkpointer=shop.log).invoke({"n": 1}, thread())
    done = [(e.path, e.node) for e in shop.log.audit("t") if e.type == "NodeCompleted"]
    assert done == [(("review",), "step"), ((), "review")]


def test_a_fork_belongs_to_the_request_that_it_goes_back_to(shop):
    graph = chain(shop.log, step)
    graph.invoke({"request_id": "first", "n": 1}, thread())
    before = next(s for s in graph.get_state_history(thread()) if s.next == ("step",))
    for i in range(30):
        graph.invoke({"request_id": f"r{i}", "n": i}, thread())
    graph.invoke(None, before.config)
    graph.update_state(thread(), {"seen": ["edited"]})
    first = ["RunStarted", "NodeCompleted", "RunCompleted"]
    assert types_of(shop.log, "r7") == types_of(shop.log, "r29") == first
    assert types_of(shop.log, "first")[:4] == [*first, "Forked"]
    assert types_of(shop.log, "first")[-3:] == ["NodeCompleted", "RunCompleted", "StateUpdated"]
    assert shop.log.audit("first")[1].checkpoint == before.config["configurable"]["checkpoint_id"]
    with_values = trail(history.moments(shop.log.event_store, "t"), everything=True)
    assert list(shop.log.events("t", everything=True)) == list(with_values)


def test_the_states_of_a_compensation_are_shown(shop):
    shop.order("a")
    assert [(e.status, e.compensation) for e in shop.log.thread("a").effects] == [("completed", "available")]
    shop.log.cancel("a", actor="li", comment="returned")
    assert (shop.log.thread("a").status, shop.log.thread("a").effects[0].compensation) == (
        "compensating",
        "due",
    )
    shop.graph.invoke(None, thread("a"))
    assert [(e.type, e.compensation) for e in shop.log.audit("req-a")][-4:] == [
        ("CancelRequested", None),
        ("EffectIntended", "compensating"),
        ("EffectCompleted", "compensated"),
        ("RunCancelled", None),
    ]
    charge, refund = shop.log.thread("a").effects
    assert (charge.status, refund.compensates) == ("compensated", "a:pay") and shop.log.verify().ok


def test_a_late_outcome_belongs_to_the_request_that_made_the_call(shop):
    release = threading.Event()

    @effect(key=lambda: "slow", timeout=0.05)
    def slow():
        release.wait(30)
        return "late"

    def call(state):
        return {"value": state["n"] or slow()}

    graph = chain(shop.log, call)
    with pytest.raises(foldline.EffectInDoubt):
        graph.invoke({"request_id": "first", "n": 0}, thread())
    shop.log.resolve("slow", foldline.NOT_DONE)
    shop.log.cancel("t")
    for i in range(1, 20):
        graph.invoke({"request_id": f"r{i}", "n": i}, thread())
    release.set()
    while shop.log.thread("t").status == "done":
        time.sleep(0.01)
    assert "EffectDisputed" in types_of(shop.log, "first")
    assert "EffectDisputed" not in types_of(shop.log, "r19")


def test_threads_are_paged_without_loss_when_their_times_tie(log, monkeypatch):
    monkeypatch.setattr(log.event_store.clock, "now", lambda: 1_800_000_000_000_001)
    graph, other = chain(log, step, name="g"), chain(log, step, name="other")
    names = sorted([*(f"t{i}" for i in range(104)), "A", "a", "a ", "é", "李", "\uffee", "😀"])
    for name in names:
        graph.start({"n": 1}, thread(name))
    other.invoke({"n": 1}, thread("b"))
    names_and_b = sorted([*names, "b"])
    assert [t.thread_id for t in log.threads("ready", "g")] == names
    for newest_first in (False, True):
        seen = []
        while page := list(
            islice(log.threads(newest_first=newest_first, after=seen[-1] if seen else None), 37)
        ):
            seen += page
        assert [t.thread_id for t in seen] == names_and_b[:: -1 if newest_first else 1]
    assert [(t.thread_id, t.status) for t in log.threads(graph="other")] == [("b", "done")]
    monkeypatch.setattr(log.event_store.clock, "now", lambda: 1_800_000_060_000_001)
    assert (len(list(log.threads(older_than=59))), list(log.threads(older_than=61))) == (112, [])
    with pytest.raises(InvalidArgument, match="waiting"):
        log.threads(status="paused")
