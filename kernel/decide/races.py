"""Any-of joins within a step: the first success wins, and a failure counts only if it is the last."""

from collections.abc import Iterable

from foldline.kernel.decide.steps import Outcome, record
from foldline.kernel.errors import Abort
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.thread import FINISHED
from foldline.kernel.plan import races
from foldline.kernel.plan.graph import Plan


def judge(tx: Tx, plan: Plan, path: str, outcomes: Iterable[Outcome], last: bool) -> list[Outcome]:
    """Logs the outcomes, and gives those that count. With `last`, no other task is running."""
    scope, counted = tx.thread.scopes[path], []
    won = races.won(plan, scope)
    for outcome in sorted(outcomes, key=lambda outcome: outcome.error is not None):  # successes first
        task, failed = scope.tasks[outcome.task.id], outcome.error is not None
        race = None if isinstance(outcome.error, Abort) else plan.nodes[task.node].race
        if race and (race in won or (failed and races.has_rival(plan, scope, task, race))):
            for event in outcome.events:  # its writes are dropped
                if isinstance(event, e.NodeFailed | e.NodePaused):
                    tx.emit(event)
            tx.emit(e.NodeSkipped(task.id))
            continue
        if race and failed:  # all have failed, so all race again when the thread is continued
            for lost in scope.tasks.values():
                if lost.state == "skipped" and lost.error and plan.nodes[lost.node].race is race:
                    tx.emit(e.NodeFailed(lost.id, lost.error, "rewrite"))
        record(tx, [outcome])
        counted.append(outcome)
        if race and task.state == "done":
            won.add(race)
    if last and not tx.thread.stopping:
        for task in scope.tasks.values():
            if task.state not in FINISHED and plan.nodes[task.node].race in won:
                tx.emit(e.NodeSkipped(task.id))
    return counted
