"""Effects that are not undone: `keep_effects()`, and a cancel without compensation."""

import asyncio

import pytest
from command import in_process
from flows import Declined, chain, thread, types_of

import foldline
from foldline import (
    Abort,
    Command,
    CompensationFailed,
    EffectInDoubt,
    RunCancelled,
    StateConflict,
    akeep_effects,
    effect,
    interrupt,
    keep_effects,
)


@pytest.fixture
def log(core_url):
    with foldline.connect(core_url) as opened:
        yield opened


class Billing:
    def __init__(self):
        self.refunds, self.on_refund = [], lambda: None

        def refund(receipt, month):
            self.on_refund()
            self.refunds.append(month)

        @effect(compensate=refund, fails_on=Declined)
        def charge(month):
            if month == "doubt":
                raise TimeoutError

        self.charge = charge


@pytest.fixture
def billing():
    return Billing()


def compensations(log):
    return [each.compensation for each in log.thread("t").effects if not each.compensates]


def test_only_later_effects_are_undone_however_often_the_node_runs(log, billing):
    def bill(state):
        billing.charge(1)
        keep_effects()
        billing.charge(2)
        interrupt("go on?"), interrupt("sure?")

    graph = chain(log, bill)
    graph.invoke({}, thread())
    graph.invoke(Command(resume=True), thread())
    assert compensations(log) == ["kept", "available"] and types_of(log).count("EffectsKept") == 1
    assert foldline.check(graph).ok and foldline.replay(graph, "t").ok
    log.cancel("t")
    graph.invoke(None, thread())
    assert (billing.refunds, log.thread("t").status) == ([2], "cancelled")


def test_it_holds_against_an_abort_from_an_async_node(log, billing):
    def bill(state):
        billing.charge(1)

    async def close(state):
        await akeep_effects()
        raise Abort("the subscription ends")

    with pytest.raises(Abort):
        asyncio.run(chain(log, bill, close).ainvoke({}, thread()))
    assert billing.refunds == []


@pytest.mark.parametrize("first", ["keep", "cancel"])
def test_a_cancel_and_a_keep_have_one_winner(log, billing, first):
    reached = []

    def bill(state):
        billing.charge(1)
        for step in sorted(["keep", "cancel"], key=lambda step: step != first):
            keep_effects() if step == "keep" else log.cancel("t")
        reached.append(True)

    with pytest.raises(RunCancelled):
        chain(log, bill).invoke({}, thread())
    assert (billing.refunds, reached) == (([], [True]) if first == "keep" else ([1], []))


def billed(log, billing, *months):
    def bill(state):
        for month in months:
            billing.charge(month)
        interrupt("go on?")

    return chain(log, bill)


def waiting(log, billing, *months):
    graph = billed(log, billing, *months)
    graph.invoke({}, thread())
    return graph


def test_a_cancel_without_compensation_needs_no_worker_and_is_final(log, billing):
    graph = waiting(log, billing, 1, 2)
    for _ in range(2):
        asyncio.run(log.acancel("t", "li", compensate=False))
    assert (log.thread("t").status, compensations(log)) == ("cancelled", ["kept", "kept"])
    with pytest.raises(StateConflict, match="already cancelled without compensation by li"):
        log.cancel("t", "li")
    with pytest.raises(foldline.InvalidArgument, match="True or False"):
        log.cancel("t", compensate="no")
    graph.invoke(None, thread())
    (cancel,) = (event for event in log.audit("t") if event.type == "CancelRequested")
    assert (billing.refunds, cancel.actor, cancel.data) == ([], "li", {"compensate": False})


def test_a_call_that_turns_out_to_have_happened_is_kept_too(log, billing):
    graph = billed(log, billing, 1, "doubt")
    with pytest.raises(EffectInDoubt) as doubt:
        graph.invoke({}, thread())
    log.cancel("t", compensate=False)
    assert log.thread("t").status == "in_doubt"
    log.resolve(doubt.value.key, "paid")
    graph.invoke(None, thread())
    assert (billing.refunds, log.thread("t").status) == ([], "cancelled")


def test_it_stops_a_compensation_that_is_under_way(log, billing):
    graph = waiting(log, billing, 1, 2, 3)
    log.cancel("t")
    billing.on_refund = lambda: log.cancel("t", compensate=False)
    graph.invoke(None, thread())
    assert (billing.refunds, compensations(log)) == ([3], ["kept", "kept", "compensated"])
    assert log.thread("t").status == "cancelled"


def test_it_gives_up_a_compensation_that_keeps_failing(log, billing):
    def refuse():
        raise Declined

    graph, billing.on_refund = waiting(log, billing, 1), refuse
    log.cancel("t")
    with pytest.raises(CompensationFailed):
        graph.invoke(None, thread())
    log.cancel("t", compensate=False)
    assert (log.thread("t").status, compensations(log)) == ("cancelled", ["kept"])


def test_it_is_refused_once_all_was_undone(log, billing):
    graph = waiting(log, billing, 1)
    log.cancel("t")
    graph.invoke(None, thread())
    with pytest.raises(StateConflict, match="already cancelled"):
        log.cancel("t", compensate=False)


def test_the_command(fresh_url, billing):
    with foldline.connect(fresh_url("sqlite")) as log:
        waiting(log, billing, 1)
        assert "is cancelled" in in_process("cancel", "t", "--no-compensate", "--log", log.url)
        assert "without compensation" in in_process("audit", "t", "--log", log.url)
        assert billing.refunds == []
