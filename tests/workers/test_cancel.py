import threading

import pytest
from faults.processes import Child, until
from flows import chain, thread, types_of

from foldline import effect, interrupt
from foldline.worker import Worker


class Trip:
    """Books twice, with a node of the test's between, and then confirms."""

    def __init__(self, log, between):
        self.calls = calls = []

        @effect(compensate=lambda result, what: calls.append(f"undo {what}"))
        def book(what):
            calls.append(what)

        def flight(state):
            book("flight")

        def hotel(state):
            book("hotel")

        def confirm(state):
            calls.append("confirm")

        self.graph = chain(log, flight, hotel, between, confirm)
        self.graph.start({}, thread())


UNDONE = ["flight", "hotel", "undo hotel", "undo flight"]


def test_a_cancel_that_arrives_as_a_step_ends_is_not_lost(log):
    def last_act(state):
        cancel = threading.Thread(target=log.cancel, args=("t", "li"))
        cancel.start()
        cancel.join()

    trip = Trip(log, last_act)
    Worker(trip.graph).run_due()
    assert (log.thread("t").status, trip.calls) == ("cancelled", UNDONE)


def test_a_cancel_while_no_process_runs_the_thread_is_not_lost(log):
    def wait(state):
        interrupt("go?")

    trip = Trip(log, wait)
    Worker(trip.graph).run_due()
    log.cancel("t", actor="li", comment="ill")
    assert (log.thread("t").status, log.thread("t").interrupts) == ("compensating", [])
    Worker(trip.graph).run_due()
    assert (log.thread("t").status, trip.calls) == ("cancelled", UNDONE)


def nothing(state):
    pass


def test_a_finished_run_is_undone_once(memory):
    trip = Trip(memory, nothing)
    for _ in range(3):
        Worker(trip.graph).run_due()
        memory.cancel("t")
    assert (memory.thread("t").status, trip.calls) == ("cancelled", [*UNDONE[:2], "confirm", *UNDONE[2:]])


def test_a_run_that_no_worker_has_taken_never_starts(memory):
    trip = Trip(memory, nothing)
    memory.cancel("t")
    assert (Worker(trip.graph).run_due(), memory.thread("t").status, trip.calls) == (0, "cancelled", [])


def test_a_compensation_that_fails_is_visible_and_can_be_continued(memory):
    def refund(result):
        if not undone:
            undone.append("tried")
            raise PermissionError("closed")

    @effect(compensate=effect(fails_on=PermissionError)(refund))
    def charge():
        pass

    def pay(state):
        charge()

    undone, graph = [], chain(memory, pay)
    graph.invoke({}, thread())
    memory.cancel("t")
    assert (Worker(graph).run_due(), Worker(graph).run_due()) == (1, 0)
    assert (memory.thread("t").status, "closed" in memory.thread("t").error) == ("failed", True)
    memory.retry("t")
    Worker(graph).run_due()
    assert memory.thread("t").status == "cancelled"


def test_the_cancel_of_a_killed_workers_thread_is_not_lost(depot_at, fresh_url):
    depot = depot_at(fresh_url("sqlite"), lease=0.3)
    worker = Child(Worker(depot.graph).run)
    depot.start("t", "hold")
    until(lambda: depot.noted("pack"))
    worker.kill()
    depot.log.cancel("t")
    with Worker(depot.graph):
        until(lambda: depot.status("t") == "cancelled")
    assert (depot.noted("pack"), depot.noted("ship")) == (["t"], [])


@pytest.mark.parametrize("how", ["erase", "delete_thread"])
def test_a_thread_that_is_erased_under_its_writer_does_not_come_back(log, how):
    @effect
    def call():
        erasure = threading.Thread(target=getattr(log, how), args=("t",), kwargs={"force": True})
        erasure.start()
        erasure.join()
        return "secret"

    def erased_meanwhile(state):
        return {"value": call()}

    trip = Trip(log, erased_meanwhile)
    assert (Worker(trip.graph).run_due(), Worker(trip.graph).run_due()) == (1, 0)
    assert (log.thread("t").status, log.thread("t").values) == ("erased", {})
    assert (types_of(log), trip.calls) == (["Erased"], ["flight", "hotel"])
