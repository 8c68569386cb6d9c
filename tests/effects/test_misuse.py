"""A mistake gets an error that names it, before anything is called."""

import threading
from datetime import timedelta

import pytest
from flows import Declined, chain, thread

import foldline
from foldline import NOT_DONE, EffectInDoubt, FoldlineError, InvalidArgument, effect, interrupt


@pytest.fixture
def log():
    with foldline.connect("memory:") as log:
        yield log


def charge(order, amount):
    return amount


async def key_later(order, amount):
    return order


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"timout": 3}, "timout"),
        ({"timeout": 0}, "timeout"),
        ({"timeout": "3s"}, "timeout"),
        ({"timeout": float("nan")}, "timeout"),
        ({"timeout": timedelta(seconds=-1)}, "timeout"),
        ({"key": "order"}, "key"),
        ({"key": key_later}, "key"),
        ({"key": lambda order: order}, "key"),
        ({"reconcile": charge}, "timeout"),
        ({"reconcile": lambda: NOT_DONE, "timeout": 3}, "reconcile"),
        ({"compensate": lambda order, amount: None}, "compensate"),
        ({"settle": -1}, "settle"),
        ({"fails_on": Declined()}, "fails_on"),
        ({"fails_on": "Declined"}, "fails_on"),
        ({"fails_on": KeyboardInterrupt}, "fails_on"),
        ({"idempotent": "no"}, "idempotent"),
        ({"retry": 0}, "retry"),
        ({"retry": True}, "retry"),
    ],
)
def test_options_that_cannot_work_are_refused_where_the_effect_is_defined(options, named):
    with pytest.raises(InvalidArgument, match=named):
        effect(charge, **options)


@pytest.mark.parametrize("key", [None, "", "x" * 256, "a\nb", ("a", 1)], ids=lambda key: repr(key)[:10])
def test_a_key_that_is_no_id_stops_the_call(log, key):
    calls = []
    call = effect(lambda: calls.append(1), name="charge", key=lambda: key)

    def pay(state):
        call()

    with pytest.raises(FoldlineError, match="key of effect charge"):
        chain(log, pay).invoke({}, thread())
    assert (calls, log.thread("t").status) == ([], "failed")


@pytest.mark.parametrize(
    ("args", "error"),
    [((1,), TypeError), ((1, threading.Lock()), foldline.UnstorableValue)],
    ids=["few", "lock"],
)
def test_arguments_that_do_not_fit_fail_the_node_and_leave_no_doubt(log, args, error):
    call = effect(charge)

    def pay(state):
        call(*args)

    with pytest.raises(error):
        chain(log, pay).invoke({}, thread())
    assert (log.thread("t").status, log.thread("t").effects) == ("failed", [])


def test_an_effect_cannot_ask_a_question(log):
    call = effect(lambda: interrupt("ok?"), name="charge")

    def pay(state):
        call()

    with pytest.raises(EffectInDoubt, match="inside an effect"):
        chain(log, pay).invoke({}, thread())
    assert log.thread("t").interrupts == []


def test_a_doubt_is_resolved_once_and_by_its_own_key(log):
    call = effect(lambda: 1 / 0, name="charge", key=lambda: "o1")

    def pay(state):
        return {"value": call()}

    graph = chain(log, pay)
    with pytest.raises(EffectInDoubt, match="foldline resolve o1"):
        graph.invoke({}, thread())
    with pytest.raises(foldline.NotFound, match="o2"):
        log.resolve("o2", "receipt")
    with pytest.raises(foldline.UnstorableValue):
        log.resolve("o1", threading.Lock())
    log.resolve("o1", None, actor="li")
    log.resolve("o1", None, actor="li")
    for other in ("receipt", NOT_DONE):
        with pytest.raises(InvalidArgument, match="not in doubt"):
            log.resolve("o1", other)
    assert graph.invoke(None, thread())["value"] is None


@pytest.mark.parametrize("found", [None, False, ConnectionError("provider down")], ids=repr)
def test_a_reconcile_that_found_nothing_or_failed_does_not_complete_the_effect(log, found):
    def find():
        if isinstance(found, Exception):
            raise found
        return found

    call = effect(lambda: 1 / 0, name="charge", timeout=60, reconcile=find)

    def pay(state):
        call()

    with pytest.raises(EffectInDoubt):
        chain(log, pay).invoke({}, thread())


def test_a_compensation_that_lacks_a_default_of_its_effect_is_refused():
    with pytest.raises(InvalidArgument, match="compensate"):
        effect(lambda order, currency="EUR": None, compensate=lambda result, order, currency: None)


def test_an_effect_that_returns_not_done_is_not_taken_for_done(log):
    call = effect(lambda: NOT_DONE, name="charge")

    def pay(state):
        call()

    with pytest.raises(FoldlineError):
        chain(log, pay).invoke({}, thread())
