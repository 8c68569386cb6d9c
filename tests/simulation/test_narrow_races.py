"""Orders of events too narrow for random histories to find quickly, each set up on purpose."""

import threading
import time
from contextlib import suppress

import pytest
from flows import Crash, Declined, chain, side_by_side, thread, types_of

from foldline import NOT_DONE, Command, EffectInDoubt, InvalidArgument, LogUnavailable, effect
from foldline.testing import Sandbox


def test_a_node_never_gets_a_late_result_that_loses_to_a_verdict():
    log = Sandbox().log
    backend = log.event_store.backend
    resolved, appending, returned = threading.Event(), threading.Event(), threading.Event()

    def slow_append(batch):
        del backend.append
        appending.set()
        returned.wait(0.1)
        return backend.append(batch)

    def reconcile():
        log.resolve("order", "verdict")
        backend.append = slow_append
        resolved.set()
        appending.wait(10)  # the late result has been folded, and the log will refuse it
        raise ConnectionError

    @effect(key=lambda: "order", timeout=0.2, reconcile=reconcile)
    def charge():
        resolved.wait(10)
        return "late"

    def pay(state):
        value = charge()
        returned.set()
        return {"value": value}

    assert chain(log, pay).invoke({}, thread())["value"] == "verdict"
    assert log.thread("t").effects[0].result == "verdict"


def test_a_caller_waits_for_a_lost_log_only_once_and_the_release_follows():
    sandbox = Sandbox()
    event_store, start = sandbox.log.event_store, sandbox.clock.time

    def refuse(batch):
        raise LogUnavailable("the network is down")

    def node(state):
        event_store.backend.append = refuse

    with pytest.raises(LogUnavailable):
        chain(sandbox.log, node).invoke({}, thread())
    assert (
        event_store.retry_seconds
        <= (sandbox.clock.time - start).total_seconds()
        < 2 * event_store.retry_seconds
    )
    del event_store.backend.append
    assert sandbox.log.thread("t").status == "running"
    event_store.leases.pending_writes.pop()()
    assert sandbox.log.thread("t").status == "ready"


def test_a_key_that_was_not_used_goes_to_the_corrected_call():
    log, amounts = Sandbox().log, []

    @effect(key=lambda amount: "order")
    def charge(amount):
        if amount == 1:
            raise Crash
        amounts.append(amount)

    graph = chain(log, lambda state: charge(state["n"]))
    with pytest.raises(Crash):
        graph.invoke({"n": 1}, thread())
    log.resolve("order", NOT_DONE)
    graph.invoke(Command(update={"n": 2}), thread())
    assert (amounts, log.thread("t").status) == ([2], "done")


def test_a_verdict_on_an_earlier_attempt_frees_no_call():
    log = Sandbox().log

    @effect(key=lambda: "order")
    def charge():
        raise ConnectionError

    graph = chain(log, lambda state: charge())
    with pytest.raises(EffectInDoubt):
        graph.invoke({}, thread())
    log.resolve("order", NOT_DONE, attempt=1)
    with pytest.raises(EffectInDoubt):
        graph.invoke(None, thread())
    with pytest.raises(InvalidArgument, match="attempt 2, not 1"):
        log.resolve("order", NOT_DONE, attempt=1)
    assert log.thread("t").status == "in_doubt"


def test_a_verdict_of_done_that_a_late_decline_disputes_can_be_taken_back():
    log, go, refunds = Sandbox().log, threading.Event(), []

    @effect(key=lambda: "order", timeout=0.2, fails_on=Declined, compensate=refunds.append)
    def charge():
        go.wait(10)
        raise Declined

    graph = chain(log, lambda state: {"value": charge()})
    with pytest.raises(EffectInDoubt):
        graph.invoke({}, thread())
    log.resolve("order", "paid")
    graph.invoke(None, thread())
    go.set()
    while log.thread("t").status == "done":
        time.sleep(0.01)
    log.resolve("order", NOT_DONE)
    log.cancel("t")
    assert (log.thread("t").status, log.thread("t").effects[0].status, refunds) == ("cancelled", "failed", [])


def test_a_repeated_verdict_does_not_wipe_out_a_late_success():
    log, go = Sandbox().log, threading.Event()
    charge = effect(lambda: go.wait(10), name="charge", key=lambda: "order", timeout=0.2)
    with pytest.raises(EffectInDoubt):
        chain(log, lambda state: {"value": charge()}).invoke({}, thread())
    log.resolve("order", NOT_DONE)
    go.set()
    while log.thread("t").status == "ready":
        time.sleep(0.01)
    with pytest.raises(InvalidArgument, match="did happen"):
        log.resolve("order", NOT_DONE)
    assert log.thread("t").status == "in_doubt"


def test_a_person_decides_on_undoing_a_call_whose_key_another_call_has_used_since():
    log, go, calls, refunds = Sandbox().log, threading.Event(), [], []

    @effect(key=lambda: "order", timeout=0.2, compensate=refunds.append)
    def charge():
        calls.append(1)
        if len(calls) == 1:
            go.wait(10)
        return "receipt"

    graph = chain(log, lambda state: {"value": charge()})
    with pytest.raises(EffectInDoubt):
        graph.invoke({}, thread())
    log.resolve("order", NOT_DONE)  # wrongly
    log.cancel("t")
    graph.invoke({}, thread("other"))
    go.set()
    while log.thread("t").status == "cancelled":
        time.sleep(0.01)
    log.resolve("order", "receipt")
    with pytest.raises(EffectInDoubt, match="made twice"):
        graph.invoke(None, thread())
    assert refunds == []  # it could have taken back the only charge, on which the other thread relies
    log.resolve("order:undo", "not needed")
    graph.invoke(None, thread())
    assert (log.thread("t").status, refunds) == ("cancelled", [])


@pytest.mark.timeout(20)
def test_a_key_that_a_late_decline_frees_goes_to_the_task_that_waits_for_it():
    log, calls, sent, go = Sandbox().log, [], threading.Event(), threading.Event()
    continued = []

    @effect(key=lambda: "order", timeout=0.2, fails_on=Declined)
    def charge():
        calls.append(1)
        if len(calls) == 1:
            sent.set()
            go.wait(10)
            raise Declined
        return "paid"

    def first(state):
        with suppress(Declined):
            charge()

    def second(state):
        sent.wait(10)
        if continued and not go.is_set():  # the decline is logged behind the back of this run
            while [event.type for event in log.audit("t", everything=True)].count("NodePaused") < 3:
                time.sleep(0.01)
            go.set()
            while "EffectFailed" not in types_of(log):
                time.sleep(0.01)
        return {"value": charge()}

    graph = side_by_side(log, first, second)
    with pytest.raises(EffectInDoubt):
        graph.invoke({}, thread())
    continued.append(True)
    assert (graph.invoke(None, thread())["value"], len(calls)) == ("paid", 2)
