import pytest
from decide.history import AT_PAY, NOW, PAY, Given

from foldline import NOT_DONE, RetryPolicy
from foldline.kernel.decide import effects
from foldline.kernel.decide.effects import Caller, Policy
from foldline.kernel.model import events as e
from foldline.kernel.model.thread import Call

SLOT = "charge#digest#0"
CALL, REF = Call(f"{PAY}/{SLOT}", PAY, SLOT, "key", [[10], {}]), (PAY, SLOT, "key", 1)
INTENDED = e.EffectIntended(*REF, [[10], {}], settles_at=NOW + 60)
IN_DOUBT = [INTENDED, e.EffectInDoubt(*REF, "no reply")]
DECLINED = {"type": "Declined", "message": ""}


def charge(amount):
    raise AssertionError("a rule calls nothing")


def advanced(history, caller=Caller(), **options):  # noqa: B008
    policy = Policy("charge", "shop.charge", charge, **options)
    events, (move, _) = Given(*AT_PAY, *history).when(effects.advance, CALL, policy, caller)
    return [type(event) for event in events], move


@pytest.mark.parametrize(
    ("history", "options", "events", "move"),
    [
        ([], {}, [e.EffectIntended], "call"),
        ([e.CancelRequested()], {}, [], "halt"),
        ([INTENDED, e.EffectCompleted(*REF, "ch_1")], {}, [], "return"),
        ([INTENDED, e.EffectFailed(*REF, DECLINED)], {}, [], "raise"),
        ([INTENDED, e.EffectFailed(*REF, DECLINED, final=False)], {}, [], "back_off"),
        ([INTENDED], {}, [e.EffectInDoubt], "stop"),
        (IN_DOUBT, {"reconcile": charge}, [], "ask"),
        (IN_DOUBT, {"idempotent": True}, [], "stop"),  # it was not declared so when it was called
        ([*IN_DOUBT, e.EffectNotDone(*REF, "reconcile")], {}, [e.EffectIntended], "call"),
        (
            [*IN_DOUBT, e.EffectNotDone(*REF, "reconcile")],
            {"retry": RetryPolicy(max_attempts=1)},
            [e.EffectFailed],
            "raise",
        ),
        ([e.EffectIntended(PAY, "charge#digest#1", "key", 1, business=True)], {"key": str}, [], "share"),
    ],
)
def test_what_a_call_does_with_what_the_log_holds(history, options, events, move):
    assert advanced(history, **options) == (events, move)


def test_settle_is_logged_on_the_databases_clock():
    policy = Policy("charge", "", charge, timeout=1, settle=2, reconcile=charge)
    (intent,), _ = Given(*AT_PAY).when(effects.advance, CALL, policy, Caller(skew=500))
    assert (intent.deadline, intent.settles_at) == (NOW + 10**6, NOW + 3 * 10**6 + 500)


@pytest.mark.parametrize(
    ("found", "asked_at", "running", "events"),
    [
        ("ch_1", NOW, False, [e.EffectCompleted(*REF, "ch_1", "reconcile")]),
        (NOT_DONE, NOW + 59, False, []),
        (NOT_DONE, NOW + 60, True, []),
        (NOT_DONE, NOW + 60, False, [e.EffectNotDone(*REF, "reconcile")]),
    ],
)
def test_not_done_counts_only_once_the_call_has_settled_and_ended(found, asked_at, running, events):
    given = Given(*AT_PAY, *IN_DOUBT)
    assert (
        given.when(effects.reconciled, given.thread.effects[CALL.id], 1, found, asked_at, running).events
        == events
    )


def test_a_late_success_settles_a_doubt_but_disputes_a_verdict():
    for verdict, outcome in (([], e.EffectCompleted), ([e.EffectNotDone(*REF, "person")], e.EffectDisputed)):
        given = Given(*AT_PAY, *IN_DOUBT, *verdict)
        (event,), _ = given.when(effects.succeeded, given.thread.effects[CALL.id], 1, "ch_1", None, True)
        assert (type(event), event.result) == (outcome, "ch_1")
