import pytest
from decide.history import AT_PAY, AT_REVIEW, PAY, PLAN, REVIEW, Given

from foldline import GraphRecursionError
from foldline.kernel.decide.steps import CallerState, Outcome, after_ledger, finish, tasks_after
from foldline.kernel.model import Task
from foldline.kernel.model import events as e
from foldline.kernel.patches import Set
from foldline.kernel.plan import EXACT
from foldline.kernel.plan.step_end import StepEnd, Stop

USUAL = {"path": "", "codec": EXACT, "last_step": 10, "recursion_limit": 10}
TO_PAY, TO_THE_END = StepEnd({}, e.StepEnded(["pay"])), StepEnd({}, e.StepEnded([]))


def finished(given, task, events, end=StepEnd(), **caller_state):  # noqa: B008
    outcome = Outcome(Task(task, task.partition(":")[0]), events)
    return given.when(finish, PLAN, [outcome], end, CallerState(**USUAL | caller_state))


def test_a_step_ends_in_the_commit_of_its_last_task_and_gives_the_next_tasks():
    events, progress = finished(Given(*AT_REVIEW), REVIEW, [e.NodeCompleted(REVIEW)], TO_PAY)
    assert events == [e.NodeCompleted(REVIEW), TO_PAY.event]
    assert (progress.verdict, [task.id for task in progress.tasks]) == (None, [PAY])


def test_the_last_step_completes_the_run_and_releases_the_thread():
    events, progress = finished(Given(*AT_PAY), PAY, [e.NodeCompleted(PAY)], TO_THE_END)
    assert events[1:] == [TO_THE_END.event, e.RunCompleted(), e.Released()]
    assert progress.verdict == "done"


def test_a_pause_releases_the_thread():
    given = Given(*AT_REVIEW, e.Interrupted(REVIEW, "q"))
    events, progress = finished(given, REVIEW, [e.NodePaused(REVIEW, ["q"])])
    assert (events, progress.verdict) == ([e.NodePaused(REVIEW, ["q"]), e.Released()], "paused")


def test_a_pause_refers_to_the_waits_that_the_task_had_before():
    given = Given(*AT_REVIEW, *(e.Interrupted(REVIEW, id) for id in "abcdx"), e.NodePaused(REVIEW, [*"abcd"]))
    events, _ = finished(given, REVIEW, [e.NodePaused(REVIEW, [*"abxd"])])
    assert events[0] == e.NodePaused(REVIEW, [(0, 2), "x", (3, 4)])
    assert (given.thread.scopes[""].tasks[REVIEW].waits, [*given.thread.questions]) == ([*"abxd"], [*"abdx"])


def test_a_question_that_was_answered_before_its_pause_is_logged_keeps_the_run_going():
    given = Given(*AT_REVIEW, e.Interrupted(REVIEW, "q"), e.Resumed(REVIEW, "q", "yes"))
    events, progress = finished(given, REVIEW, [e.NodePaused(REVIEW, ["q"])])
    assert (events, progress.verdict) == ([e.NodePaused(REVIEW, ["q"])], None)


def test_a_cancel_keeps_the_step_from_ending_and_the_thread_owned():
    given = Given(*AT_REVIEW, e.CancelRequested())
    events, progress = finished(given, REVIEW, [e.NodeCompleted(REVIEW)], TO_PAY)
    assert (events, progress.verdict) == ([e.NodeCompleted(REVIEW)], "stopped")
    assert given.when(after_ledger, None, None).events == [e.RunCancelled(), e.Released()]


@pytest.mark.parametrize(
    ("tried", "verdict", "last"),
    [((), "stopped", []), ({f"{PAY}/c##0"}, "paused", [e.Released()])],
)
def test_a_doubt_holds_the_step_and_is_tried_before_the_thread_is_released(tried, verdict, last):
    call = (PAY, "c##0", "key", 1)
    given = Given(*AT_PAY, e.EffectIntended(*call), e.EffectInDoubt(*call, "no reply"))
    events, progress = finished(given, PAY, [e.NodeCompleted(PAY)], TO_THE_END, tried=tried)
    assert (events, progress.verdict) == ([e.NodeCompleted(PAY), *last], verdict)


def test_a_breakpoint_follows_the_end_of_the_step():
    end = StepEnd({}, TO_PAY.event, Stop("pay", "large order"))
    (_, _, stop, released), progress = finished(Given(*AT_REVIEW), REVIEW, [e.NodeCompleted(REVIEW)], end)
    assert (stop.kind, stop.value, released) == ("breakpoint", "large order", e.Released())
    assert progress.verdict == "paused"


def test_a_drain_stops_between_two_steps():
    events, progress = finished(Given(*AT_REVIEW), REVIEW, [e.NodeCompleted(REVIEW)], TO_PAY, draining=True)
    assert (events[1:], progress.verdict) == ([TO_PAY.event, e.Released()], "drained")


def test_the_recursion_limit_fails_the_run():
    events, progress = finished(Given(*AT_REVIEW), REVIEW, [e.NodeCompleted(REVIEW)], TO_PAY, last_step=0)
    assert [type(event) for event in events[1:]] == [e.StepEnded, e.RunFailed, e.Released]
    assert (progress.verdict, type(progress.error)) == ("failed", GraphRecursionError)


def test_without_users_code_the_rule_works_out_the_end_of_the_step_itself():
    events, progress = finished(Given(*AT_REVIEW), REVIEW, [e.NodeCompleted(REVIEW)], None)
    assert (events[1:], [task.id for task in progress.tasks]) == ([TO_PAY.event], [PAY])


def test_foreseeing_the_outcomes_changes_nothing_in_the_thread():
    scope = Given(*AT_REVIEW).thread.scopes[""]
    outcome = Outcome(scope.tasks[REVIEW], [e.NodeCompleted(REVIEW, [("amount", Set(5))], ["pay"])])
    (task,) = tasks_after(scope, "", [outcome])
    assert (task.state, task.writes, task.goto) == ("done", [("amount", 5, False)], ["pay"])
    assert scope.tasks == {REVIEW: Task(REVIEW, "review")}
