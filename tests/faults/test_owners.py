"""One writer runs a thread: live owners, frozen ones, and ones that are told to stop."""

import contextlib
import signal
import time

import pytest
from flows import chain, thread, types_of

import foldline
from faults.processes import until
from foldline import NOT_DONE, EffectInDoubt, ThreadBusy, effect


def slow_order(log, provider):
    """Its charge lands at once, and replies when the test says "go"."""

    @effect(key=lambda: "o1:pay")
    def charge():
        receipt = provider.do("charge")
        until(lambda: provider.done("go"))
        return receipt

    def pay(state):
        return {"value": charge()}

    def ship(state):
        provider.do("ship")

    return chain(log, pay, ship)


def take_over(graph):
    with pytest.raises(EffectInDoubt):
        graph.invoke(None, thread())


def test_a_call_of_three_leases_is_not_started_again_by_a_polling_worker(shared, provider, fork):
    graph = slow_order(shared, provider)
    fork(graph.invoke, {}, thread())
    until(lambda: provider.done("charge"))
    with foldline.Worker(graph):
        time.sleep(3 * shared.event_store.lease)  # the length of the call; no assertion rests on it
        provider.do("go")
        until(lambda: shared.thread("t").status == "done")
    assert (provider.count("charge"), provider.count("ship")) == (1, 1)


def test_a_caller_is_told_that_a_live_process_runs_the_thread(fresh_url, provider, fork):
    with foldline.connect(fresh_url("sqlite")) as log:
        graph = slow_order(log, provider)
        owner = fork(graph.invoke, {}, thread())
        until(lambda: provider.done("charge"))
        with pytest.raises(ThreadBusy, match="thread t"):
            graph.invoke(None, thread())
        with pytest.raises(foldline.InvalidArgument, match="being called now"):
            log.resolve("o1:pay", NOT_DONE)
        provider.do("go")
        assert owner.outcome()["value"] == "charge-1"
        assert "EffectInDoubt" not in types_of(log)


def test_a_frozen_owner_runs_no_further_node_and_its_result_settles_the_doubt(shared, provider, fork):
    graph = slow_order(shared, provider)
    owner = fork(graph.invoke, {}, thread())
    until(lambda: provider.done("charge"))
    owner.freeze_outside_a_write(shared)
    take_over(graph)
    provider.do("go")
    owner.thaw()
    assert isinstance(owner.outcome(), ThreadBusy)
    assert (shared.thread("t").status, provider.done("ship")) == ("ready", [])
    assert graph.invoke(None, thread())["value"] == "charge-1"
    assert (provider.count("charge"), provider.count("ship")) == (1, 1)


def test_a_late_success_that_contradicts_a_person_stops_the_thread(shared, provider, fork):
    graph = slow_order(shared, provider)
    owner = fork(graph.invoke, {}, thread())
    until(lambda: provider.done("charge"))
    owner.freeze_outside_a_write(shared)
    take_over(graph)
    shared.resolve("o1:pay", NOT_DONE, actor="li")
    provider.do("go")
    owner.thaw()
    owner.outcome()
    with pytest.raises(EffectInDoubt, match="succeeded after it was settled"):
        graph.invoke(None, thread())
    shared.resolve("o1:pay", "charge-1", actor="li")
    assert graph.invoke(None, thread())["value"] == "charge-1"
    assert provider.count("charge") == 1


def test_ctrl_c_in_a_call_propagates_leaves_a_doubt_and_gives_up_the_thread(durable_url, provider, fork):
    with foldline.connect(durable_url, lease=3600) as log:
        graph = slow_order(log, provider)
        owner = fork(graph.invoke, {}, thread())
        until(lambda: provider.done("charge"))
        owner.signal(signal.SIGINT)
        assert isinstance(owner.outcome(), KeyboardInterrupt)
        assert log.thread("t").status == "in_doubt"
        take_over(graph)
    assert provider.count("charge") == 1


def test_a_thread_that_is_erased_during_a_call_does_not_come_back(shared, provider, fork):
    graph = slow_order(shared, provider)
    owner = fork(graph.invoke, {}, thread())
    until(lambda: provider.done("charge"))
    shared.erase("t", actor="li", force=True)
    provider.do("go")
    assert isinstance(owner.outcome(), foldline.ThreadErased)
    assert (shared.thread("t").status, shared.thread("t").values) == ("erased", {})
    with pytest.raises(foldline.EffectConflict, match="erased"):
        graph.invoke({}, thread("again"))
    assert (provider.count("charge"), provider.done("ship")) == (1, [])


def test_ten_processes_set_up_one_empty_database_and_charge_one_order_once(durable_url, provider, race):
    charge = effect(lambda: provider.do("charge"), name="charge", key=lambda: "o1:pay")

    def pay(state):
        return {"value": charge()}

    def client(number):
        with foldline.connect(durable_url) as log:
            graph = chain(log, pay)
            while True:
                with contextlib.suppress(ThreadBusy):
                    return graph.invoke({"request_id": "o1"}, thread(f"t{number % 5}"))["value"]

    assert race(*(lambda number=number: client(number) for number in range(10))) == ["charge-1"] * 10
    assert provider.count("charge") == 1
