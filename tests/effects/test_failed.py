"""`Failed(error)`: a doubt that is settled as a sure failure."""

import threading
from contextlib import suppress

import pytest
from command import in_process
from faults.processes import until
from flows import Declined, chain, thread
from starlette.testclient import TestClient

import foldline
from foldline import EffectInDoubt, Failed, InvalidArgument, RetryPolicy, StateConflict, effect
from foldline.testing import Sandbox
from foldline.web import create_app


class Blocked(Exception):
    pass


@pytest.fixture
def log(fresh_url):
    with foldline.connect(fresh_url("sqlite")) as opened:
        yield opened


def shop(log, calls, **options):
    @effect(**{"fails_on": (Declined, Blocked), "key": lambda: "pay", **options})
    def charge():
        calls.append("charge")
        raise TimeoutError

    def pay(state):
        try:
            charge()
        except Declined as error:
            return {"value": f"invoice, as {error}"}

    return chain(log, pay)


def in_doubt(log, calls, **options):
    graph = shop(log, calls, **options)
    with pytest.raises(EffectInDoubt):
        graph.invoke({}, thread())
    return graph


def failure(log):
    (event,) = (event for event in log.audit("t") if event.type == "EffectFailed")
    return event.data["by"], event.actor


def test_from_reconcile(log):
    calls = []
    graph = shop(log, calls, timeout=30, reconcile=lambda: Failed(Declined("it expired")))
    assert graph.invoke({}, thread())["value"] == "invoice, as it expired"
    assert (calls, failure(log)) == (["charge"], ("reconcile", None)) and foldline.replay(graph, "t").ok


def test_raising_it_in_reconcile_leaves_the_doubt(log):
    def reconcile():
        raise Declined

    in_doubt(log, [], timeout=30, reconcile=reconcile)


def test_a_later_attempt_is_not_settled_by_what_may_be_an_earlier_ones_failure():
    sandbox, calls = Sandbox(), []
    options = {"timeout": 5, "settle": 600, "reconcile": lambda: Failed(Declined("it expired"))}
    graph = shop(sandbox.log, calls, retry=RetryPolicy(max_attempts=2), **options)
    with pytest.raises(EffectInDoubt):
        graph.invoke({}, thread())
    sandbox.advance(590, graph)
    assert (calls, sandbox.log.thread("t").status) == (["charge"] * 2, "in_doubt")
    sandbox.advance(20, graph)
    assert (calls, sandbox.log.thread("t").status) == (["charge"] * 2, "done")


@pytest.mark.parametrize("error", [Declined("it expired"), "Declined: it expired"])
def test_from_a_person(log, error):
    calls = []
    graph = in_doubt(log, calls, idempotent=True, retry=RetryPolicy(0, max_attempts=2))
    for _ in range(2):
        log.resolve("pay", Failed(error), "li")
    with pytest.raises(StateConflict, match="as li resolved it"):
        log.resolve("pay", Failed(error), "bo")
    assert graph.invoke(None, thread())["value"] == "invoice, as it expired"
    assert (calls, failure(log)) == (["charge"] * 2, ("person", "li")) and log.verify().ok
    with pytest.raises(EffectInDoubt):  # the key is free
        graph.invoke({}, thread("u"))
    assert len(calls) == 4


@pytest.mark.parametrize(("fails_on", "raised"), [(Blocked, Blocked), ((), foldline.RecordedFailure)])
def test_text_that_names_no_class(log, fails_on, raised):
    graph = in_doubt(log, [], fails_on=fails_on)
    log.resolve("pay", Failed("银行 said: no"))
    with pytest.raises(raised, match="银行 said: no"):
        graph.invoke(None, thread())
    assert log.thread("t").status == "failed"


def test_a_late_success_disputes_it(log):
    go = threading.Event()
    slow = effect(lambda: go.wait(30), name="slow", timeout=0.05, key=lambda: "pay")

    def pay(state):
        slow()

    with suppress(EffectInDoubt):
        chain(log, pay).invoke({}, thread())
    log.resolve("pay", Failed("no"))
    go.set()
    until(lambda: log.thread("t").status == "in_doubt")
    with pytest.raises(StateConflict, match="did happen"):
        log.resolve("pay", Failed("no"))


def test_misuse(log):
    for error in (None, " ", Declined):
        with pytest.raises(InvalidArgument, match="takes an exception"):
            Failed(error)
    with pytest.raises(InvalidArgument, match="only a result"):
        log.resolve("pay", Failed("no"), correct=True)

    def pay(state):
        effect(lambda: Failed("no"), name="returning")()

    with pytest.raises(EffectInDoubt, match="is for reconcile="):
        chain(log, pay).invoke({}, thread())


def test_the_command(log):
    graph = in_doubt(log, [])
    for wrong in (["--failed", "no", "--not-done"], ["--failed", "--json"], ["--failed", ""]):
        in_process("resolve", "pay", *wrong, "--log", log.url, code=2)
    in_process("resolve", "pay", "--failed", "Declined: it expired", "--log", log.url)
    assert graph.invoke(None, thread())["value"] == "invoice, as it expired"


def test_the_routes(log):
    graph = in_doubt(log, [], compensate=lambda receipt: None)
    client = TestClient(create_app(log, token="k" * 32), headers={"Authorization": "Bearer " + "k" * 32})
    verdict = {"key": "pay", "error": "Declined: it expired"}
    assert client.post("/api/threads/t/resolve", json=verdict | {"done": True, "result": 1}).is_client_error
    assert client.post("/api/threads/t/resolve", json=verdict | {"done": False}).json()["status"] == "ready"
    assert graph.invoke(None, thread())["value"] == "invoice, as it expired"
    assert client.post("/api/threads/t/cancel", json={"compensate": False}).json()["status"] == "cancelled"
    assert log.audit("t")[-2].data == {"compensate": False}
