"""Input and edits as events. Users' reducers run here; `decide/` says whether the events may be logged."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec.structs import replace

from foldline.kernel.control import Command, ParentCommand
from foldline.kernel.errors import InvalidUpdateError
from foldline.kernel.model import events as e
from foldline.kernel.model.fold.steps import resolved
from foldline.kernel.model.ids import START
from foldline.kernel.model.thread import FINISHED, Scope, Task, after_writes
from foldline.kernel.patches import MISSING, Set
from foldline.kernel.plan import joins
from foldline.kernel.plan.graph import EXACT, Codec, Plan
from foldline.kernel.plan.reducing import BadWrite, changes_of
from foldline.kernel.plan.step_end import preview_of
from foldline.kernel.plan.writes import pairs_of, result_of, writes_of
from foldline.kernel.values import Stored

Signature = tuple[str | None, str | None]
"""An actor and a comment."""


def input_of(
    plan: Plan, codec: Codec, values: Mapping[str, Stored], input: Any
) -> tuple[e.Writes, dict[str, Stored]]:
    """The writes of START, and first values for the keys with reducers that have none yet."""
    keys = plan.input.keys
    pairs = [pair for pair in pairs_of(plan, input, "the input") if pair[0] in keys]
    return writes_of(plan, codec, values, pairs, "the input"), _defaults(plan, codec, values)


def _defaults(plan: Plan, codec: Codec, values: Mapping[str, Stored]) -> dict[str, Stored]:
    return {key: codec.freeze(make()) for key, make in plan.initials.items() if key not in values}


def as_task(plan: Plan, codec: Codec, values: dict[str, Stored], node: str, update: Any) -> Task:
    """An update as if this node had returned it. Unknown keys are dropped, unless they look misspelt."""
    given = update.update if isinstance(update, Command) else update
    for key in given.keys() - plan.keys.keys() if isinstance(given, dict) and plan.bare is None else ():
        import difflib

        if close := difflib.get_close_matches(str(key), plan.keys.keys() - given.keys(), 1, 0.8):
            raise InvalidUpdateError(
                f"the state has no key {key!r}, so nothing was changed. Is {close[0]!r} meant?"
            )
    try:
        writes, goto = result_of(plan, codec, values, update, node)
    except ParentCommand:
        raise InvalidUpdateError("an edit cannot address a parent graph; use that graph's config") from None
    return Task("", node, state="done", writes=resolved(values, writes), goto=goto)


def applied(plan: Plan, codec: Codec, values: dict[str, Stored], tasks: Sequence[Task]) -> dict[str, Stored]:
    values = _defaults(plan, codec, values) | values
    return after_writes(values, tasks, _changes(plan, codec, values, tasks))


def reduced_input(plan: Plan, values: dict[str, Stored], event: e.RunStarted) -> e.RunStarted:
    """For a run that is left to a worker. Input that the reducers refuse is refused now."""
    values = event.defaults | values
    start = Task("", START, None, "wrote", resolved(values, event.writes))
    return replace(event, changes=_changes(plan, EXACT, values, [start]))


def _changes(plan: Plan, codec: Codec, values: dict[str, Stored], tasks: Sequence[Task]) -> e.Changes:
    try:
        return changes_of(plan, codec, values, tasks)
    except BadWrite as bad:
        raise bad.error from None


def patch_between(codec: Codec, old: dict[str, Stored], new: dict[str, Stored]) -> e.Changes:
    cleared: e.Changes = {key: "clear" for key in old if key not in new}
    return cleared | {
        key: codec.diff(old[key], value) if key in old else Set(value)
        for key, value in new.items()
        if old.get(key, MISSING) is not value
    }


def pending_input(scope: Scope) -> list[Task]:
    """The task of START, if the input has been logged and is not yet applied."""
    return [task for task in scope.tasks.values() if task.node == START and task.writes]


def amendment(
    plan: Plan,
    codec: Codec,
    scope: Scope,
    path: str,
    edit: Task,
    who: Signature,
    source: Literal["update", "fork"] = "update",
) -> list[e.Event]:
    """New values under the open step, which keeps its tasks. Input goes first, or it would undo the edit."""
    first = pending_input(scope) if edit.writes else []
    new = applied(plan, codec, applied(plan, codec, scope.values, first) if first else scope.values, [edit])
    events: list[e.Event] = [e.NodeCompleted(task.id, routed=False) for task in first]
    patch, added = patch_between(codec, scope.values, new), edit.goto or []
    events.append(e.StateUpdated(patch, None, [], path, {}, source, *who, added, is_copy=source == "fork"))
    if (changes := preview_of(plan, codec, new, scope.tasks.values())) is not None:
        events.append(e.StepPaused(changes, path))
    return events


def replacement(
    plan: Plan,
    codec: Codec,
    scope: Scope,
    path: str,
    edits: Sequence[Task],
    who: Signature,
    first: Sequence[Task] = (),
) -> e.StateUpdated:
    """Ends the open step as if these tasks, and those that have finished, were all of it.

    A join that has filled, or a deferred node, still runs; unless there are no edits, which clears the step.
    The writes of `first` are applied too. An edit as an earlier node goes back to before the step, so its
    finished tasks are dropped: they would run again, and the nodes after them would then run twice.
    """
    names = [edit.node for edit in edits]
    replaced = {task.node for task in scope.tasks.values()}
    goes_back = names and all(name in scope.visits and name not in replaced for name in names)
    kept = () if goes_back else scope.tasks.values()
    finished = [task for task in kept if task.state in FINISHED and task.node not in names]
    new = applied(plan, codec, applied(plan, codec, scope.values, [*first, *finished]), edits)
    dropped = [] if edits else [Task(t.id, t.node, t.sent, "skipped") for t in scope.tasks.values()]
    held = joins.held_again(plan, scope, names) if edits else scope.held
    following, held = joins.successors(plan, [*finished, *edits, *dropped], held)
    sends = [to for task in (*finished, *edits) for to in task.goto or () if not isinstance(to, str)]
    patch = patch_between(codec, scope.values, new)
    results = {edit.node: edit.writes or [] for edit in edits if edit.node in replaced}
    as_nodes = list(dict.fromkeys(names))
    return e.StateUpdated(patch, [*following, *sends], as_nodes, path, held, "update", *who, results=results)
