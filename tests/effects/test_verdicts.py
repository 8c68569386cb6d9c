"""What people decide: the shape of a result, correcting one, and being second."""

from dataclasses import dataclass
from decimal import Decimal
from typing import TypedDict

import pytest
from flows import Crash, chain, thread

import foldline
from foldline import NOT_DONE, EffectInDoubt, InvalidArgument, effect, interrupt
from foldline.errors import AlreadyAnswered, InvalidAnswer, StateConflict


@pytest.fixture
def log():
    with foldline.connect("memory:") as opened:
        yield opened


@dataclass
class Receipt:
    id: str
    amount: Decimal


class Reply(TypedDict):
    amount: Decimal


def in_doubt(log, returns=None, refund=None):
    """A graph that has paid, perhaps, and the key of that call."""

    def charge():
        raise TimeoutError

    def pay(state):
        return {"value": paying()}

    charge.__annotations__ = {"return": returns} if returns else {}
    paying = effect(charge, compensate=refund)
    graph = chain(log, pay)
    with pytest.raises(EffectInDoubt) as doubt:
        graph.invoke({"n": 1}, thread())
    return graph, doubt.value.key


@pytest.mark.parametrize(
    ("returns", "entered", "given"),
    [
        (dict, {"id": "ch_1"}, {"id": "ch_1"}),
        (Receipt, {"id": "ch_1", "amount": "1.50"}, Receipt("ch_1", Decimal("1.50"))),
        (Receipt, Receipt("ch_1", Decimal(2)), Receipt("ch_1", Decimal(2))),
        (Reply, {"amount": "1.50", "more": 1}, {"amount": Decimal("1.50"), "more": 1}),
    ],
)
def test_a_result_must_fit_the_annotation_and_is_given_its_type(log, returns, entered, given):
    refunded = []
    graph, key = in_doubt(log, returns, lambda result: refunded.append(result))
    with pytest.raises(
        InvalidArgument, match="does not fit what effect charge returns: it must be an object"
    ):
        log.resolve(key, "ch_1")
    log.resolve(key, entered)
    assert graph.invoke(None, thread())["value"] == given
    log.cancel("t")
    graph.invoke(None, thread())
    assert refunded == [given]


@pytest.mark.parametrize("returns", [None, "OnlyForTypeChecking", complex, object])
def test_an_annotation_that_json_cannot_describe_takes_any_result(log, returns):
    graph, key = in_doubt(log, returns)
    log.resolve(key, "ch_1")
    assert graph.invoke(None, thread())["value"] == "ch_1"


def test_a_corrected_result_reaches_a_refund_that_could_not_use_the_first(log):
    refunded = []
    graph, key = in_doubt(log, refund=lambda receipt: refunded.append(receipt["id"]))
    log.resolve(key, "ch_1", "li")
    graph.invoke(None, thread())
    log.cancel("t")
    with pytest.raises(EffectInDoubt) as refund:
        graph.invoke(None, thread())
    with pytest.raises(StateConflict, match="as li resolved it"):
        log.resolve(key, {"id": "ch_1"}, "wu")
    seen = log.thread("t").etag
    log.resolve(key, {"id": "ch_1"}, "wu", correct=True, if_match=seen)
    with pytest.raises(StateConflict, match="has changed"):
        log.resolve(key, {"id": "ch_2"}, "li", correct=True, if_match=seen)
    log.resolve(refund.value.key, NOT_DONE)
    graph.invoke(None, thread())
    assert (refunded, log.thread("t").status) == (["ch_1"], "cancelled")
    assert log.thread("t").effects[1].args == [{"id": "ch_1"}]
    with pytest.raises(StateConflict, match="it is compensated"):
        log.resolve(key, {"id": "ch_3"}, correct=True)


def test_what_the_provider_returned_cannot_be_corrected(log):
    charge = effect(lambda: "ch_1", name="charge", key=lambda: "k")
    chain(log, lambda state: {"value": charge()}).invoke({"n": 1}, thread())
    with pytest.raises(StateConflict, match="a person did not give it"):
        log.resolve("k", "ch_2", correct=True)


@pytest.mark.parametrize("change", ["answer", "cancel", "done", "not done"])
def test_a_second_person_is_told_who_was_first_and_a_repeat_is_not(log, change):
    if change == "answer":
        id = chain(log, lambda state: interrupt("?")).invoke({"n": 1}, thread())["__interrupt__"][0].id
    else:
        _, key = in_doubt(log)
    make = {
        "answer": lambda actor: log.answer("t", id, "yes", actor),
        "cancel": lambda actor: log.cancel("t", actor),
        "done": lambda actor: log.resolve(key, "ch_1", actor),
        "not done": lambda actor: log.resolve(key, NOT_DONE, actor),
    }[change]
    for actor in ("li", "li", None):
        make(actor)
    with pytest.raises((AlreadyAnswered, StateConflict), match=r"(by|as) li\b"):
        make("wu")
    assert [event.actor for event in log.audit("t") if event.actor] == ["li"]


@dataclass
class Parcel:
    carrier: str

    def __post_init__(self):
        self.price = {"post": 5}[self.carrier]


def test_a_validator_that_raises_anything_asks_again(log):
    graph = chain(log, lambda state: {"n": interrupt("?", response_schema=Parcel).price})
    graph.invoke({"n": 1}, thread())
    with pytest.raises(InvalidAnswer, match="KeyError: 'pigeon'"):
        graph.invoke(foldline.Command(resume={"carrier": "pigeon"}), thread())
    assert log.thread("t").status == "waiting"
    assert graph.invoke(foldline.Command(resume={"carrier": "post"}), thread())["n"] == 5


def test_a_result_that_was_entered_unchecked_after_a_crash_never_reaches_the_node(log):
    @effect
    def charge() -> Receipt:
        raise Crash

    def pay(state):
        return {"value": charge()}

    graph = chain(log, pay)
    with pytest.raises(Crash):
        graph.invoke({"n": 1}, thread())
    key = log.thread("t").effects[0].key
    log.resolve(key, "paid")
    with pytest.raises(InvalidArgument, match=r"does not fit what effect charge returns.*correct=True"):
        graph.invoke(None, thread())
    log.resolve(key, {"id": "ch_1", "amount": "1.50"}, correct=True)
    assert graph.invoke(None, thread())["value"] == Receipt("ch_1", Decimal("1.50"))
