"""A `@transaction` under SIGKILL, lost replies and a takeover. Its rows and its record go together."""

import os
import signal
import time

import pytest
from flows import chain, thread, types_of
from stock import KINDS, insert, rows, with_stock

import foldline
from faults.processes import FORK, die, until
from faults.proxy import proxied
from foldline import ThreadBusy, Worker, transaction

SERVERS = pytest.mark.parametrize("kind", ["postgresql", "mysql"])


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def log(kind, fresh_url):
    with foldline.connect(with_stock(fresh_url(kind)), lease=0.2) as opened:
        yield opened


def ordering(log, skus="ab", inside=lambda sku: None, between=lambda sku: None):
    @transaction
    def reserve(db, sku):
        insert(db, sku)
        inside(sku)
        return os.getpid()

    def order(state):
        foldline.uuid4()
        return {"seen": [(reserve(sku), between(sku))[0] for sku in skus]}

    return chain(log, order)


def recorded(log):
    effects = log.thread("t").effects
    assert all(effect.status == "completed" for effect in effects)
    return sorted(effect.args[0] for effect in effects)


@pytest.mark.parametrize(("where", "kept"), [("inside", ["a"]), ("between", ["a", "b"])])
def test_a_kill_leaves_no_doubt(log, fork, where, kept):
    doomed = ordering(log, "abc", **{where: lambda sku: sku == "b" and die()})
    assert fork(doomed.invoke, {}, thread()).was_killed()
    assert rows(log.url) == recorded(log) == kept
    ordering(log, "abc").invoke(None, thread())
    assert rows(log.url) == recorded(log) == ["a", "b", "c"] and "EffectInDoubt" not in types_of(log)


def test_workers_are_killed_at_any_moment(log, fork):
    skus = [f"{n:03}" for n in range(120)]
    graph = ordering(log, skus)
    graph.start({}, thread())
    for kill in range(4):
        before = log.event_store.head("t").position
        worker = fork(Worker(graph).run)
        until(lambda: (head := log.event_store.head("t")).position > before + 2 or head.status == "done")  # noqa: B023
        time.sleep(kill * 0.0007)
        worker.kill()
        until(lambda: rows(log.url) == recorded(log), 5)  # a commit may land between the two reads
        if log.thread("t").status == "failed":  # parked, since its processes keep dying
            log.retry("t")
    graph.invoke(None, thread())
    assert rows(log.url) == recorded(log) == skus and log.verify().ok


@SERVERS
def test_a_process_that_froze_in_the_function_stores_nothing_after_a_takeover(log, fork):
    frozen = FORK.Event()

    def freeze(sku):
        frozen.set()
        os.kill(os.getpid(), signal.SIGSTOP)

    child = fork(ordering(log, inside=freeze).invoke, {}, thread())
    assert frozen.wait(30)
    until(lambda: not log.event_store.leases.is_alive(log.event_store.head("t").owner))
    assert ordering(log).invoke(None, thread())["seen"] == [os.getpid()] * 2
    child.thaw()
    assert isinstance(child.outcome(), ThreadBusy)
    assert rows(log.url) == recorded(log) == ["a", "b"]


@SERVERS
@pytest.mark.parametrize(("lost", "calls"), [("row", 2), ("append", 3), ("commit", 2)])
def test_the_connection_is_cut_in_place_of_a_reply(log, kind, lost, calls):
    made, append = [], b"foldline_append" if kind == "postgresql" else b"INTO foldline_commits"
    pending = [{"row": b"INSERT INTO reserved", "append": append, "commit": b"COMMIT"}[lost]]

    def loses(request):
        return pending and (made or lost == "row") and pending[0] in request and pending.pop()

    with proxied(log.url) as proxy, foldline.connect(proxy.url) as far:
        proxy.loses_reply_to = loses
        ordering(far, inside=made.append).invoke({}, thread())
    assert proxy.lost_replies == 1 and len(made) == calls
    assert rows(log.url) == recorded(log) == ["a", "b"] and types_of(log).count("ValueRecorded") == 1
