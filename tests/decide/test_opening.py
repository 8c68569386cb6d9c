import pytest
from decide.history import AT_PAY, AT_REVIEW, OWNER, PAY, PLAN, REVIEW, WAITING, Given

from foldline import AlreadyAnswered, EmptyInputError, InvalidAnswer, RequestConflict, ThreadBlocked
from foldline.kernel.decide import interrupts, runs
from foldline.kernel.decide.opening import Opening, open_thread
from foldline.kernel.model import events as e

ME = "process.2"
PAID = [e.EffectIntended(PAY, "c##0", "k", 1, undoable=True), e.EffectCompleted(PAY, "c##0", "k", 1, "ch_1")]


def opened(given, kind, dead=None, **asked):
    events, result = given.when(open_thread, PLAN, Opening(kind, ME, **asked), dead, lambda *_: None)
    return events, result.then


def test_input_claims_a_new_thread():
    assert opened(Given(), "input") == ([e.Claimed(ME)], "start")


def test_there_is_nothing_to_continue_on_a_new_thread():
    with pytest.raises(EmptyInputError):
        opened(Given(), "continue")


def test_an_owner_is_waited_for_until_it_is_known_to_be_dead():
    assert opened(Given(*AT_REVIEW), "continue") == ([], "wait")
    assert opened(Given(*AT_REVIEW), "continue", dead=OWNER) == ([e.Claimed(ME)], "run")


def test_a_takeover_puts_the_call_under_way_in_doubt():
    events, _ = opened(Given(*AT_PAY, PAID[0]), "continue", dead=OWNER)
    assert events == [
        e.Claimed(ME),
        e.EffectInDoubt(PAY, "c##0", "k", 1, "the process ended during the call"),
    ]


def test_a_duplicate_of_a_waiting_request_changes_nothing():
    assert opened(Given(*WAITING), "input", request=("r1", "digest of the input")) == ([], "report")
    with pytest.raises(RequestConflict):
        opened(Given(*WAITING), "input", request=("r1", "another digest"))


def test_an_answer_is_logged_with_the_claim():
    events, then = opened(Given(*WAITING), "command", resume="yes", who=("li", None))
    assert (events, then) == ([e.Claimed(ME), e.Resumed(REVIEW, "q", "yes", "li")], "run")


@pytest.mark.parametrize(("earlier", "is_own"), [([], True), ([e.StateUpdated({})], False)])
def test_an_edit_with_an_answer_is_the_answerers_own_unless_another_came_first(earlier, is_own):
    (_, answer), then = opened(Given(*WAITING, *earlier), "command", resume="yes", edits=True)
    assert (answer.edited, then) == (is_own, "edit")


def test_a_worker_leaves_a_thread_that_is_not_due():
    assert opened(Given(*WAITING), "continue", interactive=False) == ([], "report")


def test_an_answer_counts_once():
    given = Given(*WAITING, e.Resumed(REVIEW, "q", "yes", "li"))
    assert given.when(interrupts.answer, "q", "yes", "li", None, None).events == []
    with pytest.raises(AlreadyAnswered, match="li"):
        given.when(interrupts.answer, "q", "no", "wu", None, None)
    with pytest.raises(InvalidAnswer):
        given.when(interrupts.answer, "unknown", "yes", "li", None, None)


def test_a_deadline_closes_a_question_and_refuses_a_later_answer():
    given = Given(*AT_REVIEW, e.Interrupted(REVIEW, "q", deadline=2 * 10**9))
    assert given.when(interrupts.expire).events == []
    with pytest.raises(AlreadyAnswered, match="deadline"):
        given.when(interrupts.answer, "q", "yes", None, None, None, later=10**9)
    assert given.when(interrupts.expire, later=10**9).events == [e.InterruptExpired(REVIEW, "q")]


def test_new_input_is_refused_while_the_run_has_something_to_undo():
    given = Given(*AT_PAY, *PAID, e.NodeCompleted(PAY), e.StepEnded(["review"]), e.Released())
    with pytest.raises(ThreadBlocked, match="undo"):
        given.when(runs.start, PLAN, e.RunStarted([]))


def test_a_cancel_ends_a_run_at_once_only_if_there_is_nothing_to_undo():
    assert Given(*WAITING).when(runs.cancel, "li", None).events == [e.CancelRequested("li"), e.RunCancelled()]
    paid = Given(*AT_PAY, *PAID, e.Released())
    assert paid.when(runs.cancel, "li", None).events == [e.CancelRequested("li")]
