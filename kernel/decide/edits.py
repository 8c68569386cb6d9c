"""Changing a thread from outside: forks and edits of its state. The log itself is never rewritten."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from foldline.kernel.control import Command, ParentCommand
from foldline.kernel.decide import runs, steps
from foldline.kernel.errors import InvalidUpdateError, ThreadBlocked
from foldline.kernel.model import events as e
from foldline.kernel.model.fold.steps import after_writes, resolved
from foldline.kernel.model.ids import ROOT
from foldline.kernel.model.thread import FINISHED, Scope, Task, Thread
from foldline.kernel.patches import MISSING, Set
from foldline.kernel.plan import joins
from foldline.kernel.plan.graph import Codec, Plan
from foldline.kernel.plan.reducing import BadWrite, changes_of
from foldline.kernel.plan.writes import result_of
from foldline.kernel.values import Stored


def stands_at(thread: Thread, checkpoint: int | None) -> bool:
    return any(scope.checkpoint == checkpoint for scope in thread.scopes.values())


def fork(thread: Thread, event: e.Forked, *, marked: bool) -> Iterator[e.Event]:
    """A fork that nothing else follows is marked by a checkpoint, so that history shows its branch."""
    runs.require_withdrawable(thread, "a fork")
    yield event
    if marked:
        yield e.StateUpdated({}, source="fork")


def as_task(plan: Plan, codec: Codec, values: dict[str, Stored], node: str, update: Any) -> Task:
    """An update as if this node had returned it."""
    try:
        writes, goto = result_of(plan, codec, values, update, node)
    except ParentCommand:
        raise InvalidUpdateError("an edit cannot address a parent graph; use that graph's config") from None
    return Task("", node, state="done", writes=resolved(values, writes), goto=goto)


def applied(plan: Plan, codec: Codec, values: dict[str, Stored], tasks: Sequence[Task]) -> dict[str, Stored]:
    values = {key: codec.freeze(make()) for key, make in plan.initials.items() if key not in values} | values
    try:
        return after_writes(values, tasks, changes_of(plan, codec, values, tasks))
    except BadWrite as bad:
        raise bad.error from None


def _patch(codec: Codec, old: dict[str, Stored], new: dict[str, Stored]) -> e.Changes:
    cleared: e.Changes = {key: "clear" for key in old if key not in new}
    return cleared | {
        key: codec.diff(old[key], value) if key in old else Set(value)
        for key, value in new.items()
        if old.get(key, MISSING) is not value
    }


def has_begun(thread: Thread, path: str) -> bool:
    """Whether the open step has anything to lose: a question, a finished task, a subgraph or an effect."""
    scope = thread.scopes.get(path)
    if scope is None:
        return False
    ran = any(task.waits or task.state != "open" for task in scope.tasks.values())
    return bool(ran or scope.children or runs.made_in_open_step(thread, path))


def amend(
    plan: Plan,
    codec: Codec,
    thread: Thread,
    path: str,
    edit: Task,
    actor: str | None,
    comment: str | None,
    source: Literal["update", "fork"] = "update",
) -> Iterator[e.Event]:
    """New values under the open step, which keeps its tasks and its interrupts' ids."""
    old = thread.scopes.get(path, Scope()).values
    patch = _patch(codec, old, applied(plan, codec, old, [edit]))
    yield e.StateUpdated(patch, None, [], path, {}, source, actor, comment, edit.goto or [])
    yield from steps.preview(plan, codec, thread, path)


def replace_step(
    plan: Plan,
    codec: Codec,
    thread: Thread,
    path: str,
    edits: Sequence[Task],
    actor: str | None,
    comment: str | None,
) -> Iterator[e.Event]:
    """Ends the open step as if these tasks, and those that have finished, were all of it.

    A join that has filled, or a deferred node, still runs; unless there are no edits, which clears the step.
    """
    runs.require_withdrawable(thread, "an update as a node", path)
    scope = thread.scopes.get(path, Scope())
    names = [edit.node for edit in edits]
    finished = [task for task in scope.tasks.values() if task.state in FINISHED and task.node not in names]
    new = applied(plan, codec, applied(plan, codec, scope.values, finished), edits)
    dropped = [] if edits else [Task(t.id, t.node, t.sent, "skipped") for t in scope.tasks.values()]
    held = joins.held_again(plan, scope, names) if edits else scope.held
    following, held = joins.successors(plan, [*finished, *edits, *dropped], held)
    targets = [] if thread.ended == "cancelled" else [*following, *_sends([*finished, *edits])]
    patch = _patch(codec, scope.values, new)
    yield e.StateUpdated(patch, targets, list(dict.fromkeys(names)), path, held, "update", actor, comment)


def _sends(tasks: Iterable[Task]) -> list[e.Target]:
    return [target for task in tasks for target in task.goto or () if not isinstance(target, str)]


def steer(plan: Plan, codec: Codec, thread: Thread, command: Command[Any]) -> Iterator[e.Event]:
    """`Command(update=, goto=)` as input. Its goto adds to the nodes that are next."""
    if command.graph is not None:
        raise InvalidUpdateError("a Command given as input cannot name a graph")
    if thread.undo is not None:
        raise ThreadBlocked(f"the run of thread {thread.id} was cancelled; give it new input instead")
    values = thread.scopes.get(ROOT, Scope()).values
    edit = as_task(plan, codec, values, "Command", Command(update=command.update, goto=command.goto))
    yield from amend(plan, codec, thread, ROOT, edit, command.actor, command.comment)
