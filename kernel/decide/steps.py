"""The end of a step, its preview when it cannot end, and breakpoints."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from foldline.kernel.model import events as e
from foldline.kernel.model.fold.steps import written
from foldline.kernel.model.ids import hashed, inside
from foldline.kernel.model.thread import Scope, Task, Thread
from foldline.kernel.plan.graph import Breakpoints, Codec, Plan
from foldline.kernel.plan.joins import successors
from foldline.kernel.plan.reducing import BadWrite, changes_of
from foldline.kernel.plan.writes import read, update_of
from foldline.kernel.values import Stored


def end_step(plan: Plan, codec: Codec, scope: Scope, path: str) -> e.StepEnded:
    tasks = scope.tasks.values()
    changes = changes_of(plan, codec, scope.values, tasks)
    names, held = successors(plan, tasks, scope.held)
    return e.StepEnded(names, changes, path, held)


def preview(plan: Plan, codec: Codec, thread: Thread, path: str) -> Iterator[e.Event]:
    scope = thread.scopes[path]
    if tasks := written(scope):
        with suppress(BadWrite):  # the step's end will report it
            yield e.StepPaused(changes_of(plan, codec, scope.values, tasks), path)


def gate(thread: Thread, path: str, node: str, value: Stored = None) -> e.Interrupted:
    """A breakpoint before the open step."""
    id = hashed(thread.id, thread.seed, path, thread.scopes[path].checkpoint)
    return e.Interrupted(f"{inside(path)}{node}:", id, value, kind="breakpoint")


def breakpoint_at(
    plan: Plan,
    codec: Codec,
    thread: Thread,
    path: str,
    ended: Iterable[Task],
    before: Breakpoints,
    after: Breakpoints,
) -> tuple[e.Interrupted | None, Exception | None]:
    """Where to stop, and the error of a predicate, which stops too: a guard that fails lets nothing by.

    A predicate in `after` is given the node's update; one in `before`, the node's input.
    """
    scope = thread.scopes[path]

    def update(task: Task) -> Any:
        return dict(update_of(codec, task.writes or ()))

    def input(task: Task) -> Any:
        return codec.thaw(task.sent.arg) if task.sent else read(plan, codec, plan.state, scope.values)

    stops: list[tuple[str, Callable[[Any], Any] | None, Callable[[], Any]]] = [
        (name, tests[name], partial(subject, task))
        for tasks, tests, subject in ((ended, after, update), (scope.tasks.values(), before, input))
        for task in tasks
        if (name := plan.nodes[task.node].name) in tests and task.state != "skipped"
    ]
    for name, test, argument in stops:
        try:
            if test is not None and (verdict := test(argument())):
                return gate(thread, path, name, codec.freeze(verdict)), None
        except Exception as error:
            error.add_note(f"in the predicate of the breakpoint at {name}")
            return gate(thread, path, name), error
    return next((gate(thread, path, name) for name, test, _ in stops if test is None), None), None
