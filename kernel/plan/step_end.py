"""What follows from a step's writes. Reducers and the predicates of breakpoints run here."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct

from foldline.kernel.model import events as e
from foldline.kernel.model.fold.steps import written
from foldline.kernel.model.thread import FINISHED, Scope, Task, after_writes
from foldline.kernel.plan.graph import Breakpoints, Codec, Plan
from foldline.kernel.plan.joins import successors
from foldline.kernel.plan.reducing import BadWrite, changes_of
from foldline.kernel.plan.writes import read, update_of
from foldline.kernel.values import Stored


class Stop(Struct, frozen=True):
    """A breakpoint. A predicate that raises stops too, since a guard that fails must let nothing by."""

    node: str
    value: Stored = None
    error: Exception | None = None


class StepEnd(Struct, frozen=True):
    """Either `event` or `refusal` is set if all of the step's tasks have finished."""

    changes: e.Changes | None = None  # of the writes so far, less a refused one
    event: e.StepEnded | None = None
    stop: Stop | None = None
    refusal: BadWrite | None = None


def end_of_step(plan: Plan, codec: Codec, scope: Scope, path: str, tasks: Collection[Task]) -> StepEnd:
    """`tasks` are those of the scope, as they will be once their outcomes are logged."""
    for task in tasks:
        if task.state not in FINISHED:
            return StepEnd(preview_of(plan, codec, scope.values, tasks))
    try:
        changes = changes_of(plan, codec, scope.values, tasks)
    except BadWrite as bad:
        return _refused(plan, codec, scope, tasks, bad)
    names, held = successors(plan, tasks, scope.held)
    return StepEnd(changes, e.StepEnded(names, changes, path, held))


def _refused(plan: Plan, codec: Codec, scope: Scope, tasks: Iterable[Task], bad: BadWrite) -> StepEnd:
    others = [task for task in tasks if task.id != bad.task.id]
    return StepEnd(preview_of(plan, codec, scope.values, others), refusal=bad)


def preview_of(
    plan: Plan, codec: Codec, values: dict[str, Stored], tasks: Iterable[Task]
) -> e.Changes | None:
    if writers := written(tasks):
        with suppress(BadWrite):  # the step's end will report it
            return changes_of(plan, codec, values, writers)
    return None


def stop_at(
    plan: Plan,
    codec: Codec,
    scope: Scope,
    ended: Collection[Task],
    event: e.StepEnded,
    before: Breakpoints,
    after: Breakpoints,
) -> Stop | None:
    """A step's breakpoint. A predicate `after` a node gets its update; one `before`, its input."""

    def update(task: Task) -> Any:
        return dict(update_of(codec, task.writes or (), plan.untracked))

    def input(task: Task) -> Any:
        if task.sent:
            return codec.thaw(task.sent.arg)
        return read(plan, codec, plan.state, after_writes(scope.values, ended, event.changes))

    sends = (to for task in ended for to in task.goto or () if isinstance(to, e.Sent))
    following = [*(Task("", name) for name in event.next), *(Task("", to.node, to) for to in sends)]
    stops: list[tuple[str, Callable[[Any], Any] | None, Callable[[], Any]]] = [
        (name, tests[name], partial(subject, task))
        for tasks, tests, subject in ((ended, after, update), (following, before, input))
        for task in tasks
        if (name := plan.nodes[task.node].name) in tests and task.state != "skipped"
    ]
    for name, test, argument in stops:
        try:
            if test is not None and (verdict := test(argument())):
                return Stop(name, codec.freeze(verdict))
        except Exception as error:
            error.add_note(f"in the predicate of the breakpoint at {name}")
            return Stop(name, error=error)
    return next((Stop(name) for name, test, _ in stops if test is None), None)
