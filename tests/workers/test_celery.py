"""Celery workers in processes of their own, on a real Redis broker."""

import time

import pytest
from celery import Celery
from faults.processes import until
from servers.redis import serve_own

from foldline import InvalidArgument
from foldline.celery import register


@pytest.fixture
def broker():
    with serve_own() as server:
        yield server


def celery_worker(depot, broker, sweep, *options):
    arguments = [
        "-A",
        "workers.deployed:app",
        "worker",
        "-c",
        "2",
        "-Q",
        "depot",
        "--without-mingle",
        "--without-gossip",
        *options,
    ]
    return depot.spawn("celery", *arguments, DEPOT_BROKER=broker.url, DEPOT_SWEEP=str(sweep))


def test_a_commit_sends_a_message_and_repeated_messages_are_harmless(depot, broker):
    celery_worker(depot, broker, sweep=3600)
    with Celery(broker=broker.url) as app:
        register(app, depot.graph, queue="depot")
        with pytest.raises(InvalidArgument, match="name= of its own"):
            register(app, depot.graph)
        depot.start("first")
        until(lambda: depot.status("first") == "done")
        depot.start("held", "hold")
        until(lambda: "held" in depot.noted("pack"))
        for arguments in [("depot", "first"), ("depot", "held"), ("depot", "nobody"), ("other", "first")] * 2:
            app.send_task("foldline.run", arguments, queue="depot")
        until(lambda: broker.call("LLEN", "depot") == 0)
        (depot.folder / "go").touch()
        depot.start("last")
        until(lambda: depot.log.counts()["done"] == 3)
    assert depot.noted("charge") == depot.noted("pack") == depot.noted("ship") == ["first", "held", "last"]


def test_sweeps_find_lost_messages_timers_ticks_and_the_threads_of_killed_workers(
    depot_at, fresh_url, broker
):
    depot = depot_at(fresh_url("postgresql"), lease=2)
    first = celery_worker(depot, broker, sweep=0.2)
    for name in "ab":
        depot.start(name, "hold")  # this process sends no message
    until(lambda: depot.noted("pack") == ["a", "b"])
    depot.kill(first)
    broker.call("FLUSHALL")
    (depot.folder / "go").touch()
    depot.start("nap", "nap")
    depot.graph.schedule("once", {}, at=depot.log.thread("nap").since)
    celery_worker(depot, broker, sweep=0.2)
    until(lambda: depot.log.counts()["done"] == 4)
    assert depot.noted("charge") == depot.noted("ship") == sorted(t.thread_id for t in depot.log.threads())


def test_a_broker_that_is_away_fails_no_start(depot, broker, caplog):
    broker.kill()
    with Celery(broker=broker.url) as app:
        app.conf.broker_transport_options = {"max_retries": 0}
        register(app, depot.graph)
        depot.start("t")
        assert depot.status("t") == "ready"
        until(lambda: "a sweep will send it" in caplog.text)


def test_at_the_soft_time_limit_a_run_keeps_its_slot_until_its_step_has_ended(depot, broker):
    celery_worker(depot, broker, 3600, "--concurrency=1", "--soft-time-limit=0.5")
    with Celery(broker=broker.url) as app:
        register(app, depot.graph, queue="depot")
        depot.start("held", "hold")
        until(lambda: depot.noted("pack") == ["held"])
        depot.start("next")
        until(lambda: any("Soft time limit" in line for line in depot.noted("output")))
        time.sleep(0.5)  # in which a freed slot would take the next message
        assert (depot.status("held"), depot.status("next")) == ("running", "ready")
        (depot.folder / "go").touch()
        until(lambda: depot.log.counts()["done"] == 2)
    assert (depot.folder / "ship").read_text().split() == ["next", "held"]  # it drained, and was queued again
    assert depot.noted("charge") == depot.noted("pack") == ["held", "next"]


def test_a_backoff_holds_no_slot_and_waits_for_no_sweep(depot, broker):
    celery_worker(depot, broker, sweep=600)
    with Celery(broker=broker.url) as app:
        register(app, depot.graph, queue="depot")
        for name in "abc":
            depot.start(name, "declined")
        until(lambda: len(depot.noted("declined")) == 6 and depot.log.counts()["waiting"] == 3)
        depot.start("urgent")
        until(lambda: depot.status("urgent") == "done")
