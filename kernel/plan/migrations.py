"""Bringing a thread's state up to the graph's version and schema. Users' functions run here."""

from foldline.kernel.errors import InvalidUpdateError
from foldline.kernel.model import events as e
from foldline.kernel.model.fold.steps import written
from foldline.kernel.model.ids import ROOT
from foldline.kernel.model.thread import FINISHED, Scope, Task, Thread, Write, after_writes
from foldline.kernel.patches import Overwrite, Set
from foldline.kernel.plan.graph import EXACT, WHOLE, Plan
from foldline.kernel.plan.reducing import BadWrite, changes_of
from foldline.kernel.plan.step_end import preview_of
from foldline.kernel.plan.updates import Signature, applied, patch_between, pending_input
from foldline.kernel.values import Stored, freeze, same, thaw


def migration(plan: Plan, thread: Thread, who: Signature = (None, None)) -> list[e.Event]:
    """The events that migrate the state, if any is due. The open step keeps its tasks and questions."""
    since = thread.state_version
    targets = [version for version in plan.migrations if version > since]
    if not targets or (scope := thread.scopes.get(ROOT)) is None:
        return []
    # Writes that are logged and not yet applied are in the old schema, so they go in first: the input
    # always, and those of finished tasks if the migration changes a key that they wrote.
    early = [*pending_input(scope), *written(scope.tasks.values())]
    old = _as_logged(plan, thread, early) if early else scope.values
    new = _migrated(plan, thread, old, targets)
    if early and not pending_input(scope) and _can_wait(plan, scope, early, old, new):
        early, new = [], _migrated(plan, thread, scope.values, targets)
    # An ephemeral value is for the next step, and would be cleared by the end of this one.
    kept = {key for key in plan.ephemeral if key in new and new[key] is old.get(key)}
    events: list[e.Event] = [
        _rewritten(task, [write for write in task.writes or () if write[0] in kept]) for task in early
    ]
    comment = ": ".join(filter(None, (f"migrated from version {since} to {targets[-1]}", who[1])))
    events.append(e.StateUpdated(patch_between(EXACT, scope.values, new), actor=who[0], comment=comment))
    if not early and (changes := preview_of(plan, EXACT, new, scope.tasks.values())) is not None:
        events.append(e.StepPaused(changes))
    return events


def _logged_changes(scope: Scope) -> tuple[list[Task], e.Changes | None]:
    """The tasks whose writes the code that made them has reduced, and its result. None if there is none."""
    if start := pending_input(scope):
        return start, start[0].changes
    return [task for task in written(scope.tasks.values()) if task.previewed], scope.preview


def _as_logged(plan: Plan, thread: Thread, tasks: list[Task]) -> dict[str, Stored]:
    """The state with these tasks' writes, reduced by the code that made them if the log has its result."""
    scope = thread.scopes[ROOT]
    reduced, changes = _logged_changes(scope)
    if changes is not None and len(reduced) == len(tasks):
        return after_writes(scope.values, tasks, changes)
    for key in (write[0] for task in tasks for write in task.writes or ()):
        if key in scope.values and key not in plan.keys:
            raise InvalidUpdateError(
                f"thread {thread.id} stopped in a step that has written {key!r}, and this code cannot tell "
                "whether that key had a reducer. Keep the key in the state's schema until the step has ended"
            )
    return applied(plan, EXACT, scope.values, tasks)


def _can_wait(
    plan: Plan, scope: Scope, tasks: list[Task], old: dict[str, Stored], new: dict[str, Stored]
) -> bool:
    """Whether neither the migration nor today's reducers make a difference to what these tasks wrote."""
    keys = {write[0] for task in tasks for write in task.writes or ()}
    return all(new.get(key) is old[key] for key in keys) and not reduced_otherwise(plan, scope)


def reduced_otherwise(plan: Plan, scope: Scope) -> list[str]:
    """The keys that the open step has written, and that have gained or lost a reducer since."""
    tasks, logged = _logged_changes(scope)
    if logged is None:
        return []
    keys = {write[0] for task in tasks for write in task.writes or ()} & plan.keys.keys()
    try:
        changes = changes_of(plan, EXACT, scope.values, tasks)
    except BadWrite:
        return sorted((keys & logged.keys()) - plan.reducers.keys())
    then, now = (after_writes(scope.values, tasks, each) for each in (logged, changes))
    return sorted(key for key in keys & (logged.keys() ^ changes.keys()) if not same(then[key], now[key]))


def renamed_writes(plan: Plan, thread: Thread) -> list[e.Event]:
    """Logs the writes of open steps again under today's keys, if they were made under former names."""
    events: list[e.Event] = []
    for path, scope in thread.scopes.items():
        aliases = inner.aliases if (inner := plan.at(path)) else {}
        for task in scope.tasks.values() if aliases else ():
            if any(write[0] in aliases for write in task.writes or ()):
                writes = [(aliases.get(key, key), value, how) for key, value, how in task.writes or ()]
                events.append(_rewritten(task, writes))
    return events


def _rewritten(task: Task, writes: list[Write]) -> e.NodeCompleted:
    patches: e.Writes = [(key, Overwrite(v) if overwrites else Set(v)) for key, v, overwrites in writes]
    return e.NodeCompleted(task.id, patches, task.goto or [], routed=task.state in FINISHED, restated=True)


def _migrated(plan: Plan, thread: Thread, old: dict[str, Stored], targets: list[int]) -> dict[str, Stored]:
    """A value that has not changed is the very object that it was."""
    kept = {key: value for key, value in old.items() if key in plan.untracked}
    state = {key: thaw(value) for key, value in old.items() if key not in kept}
    for version in targets:
        migrate = plan.migrations[version]
        state = {WHOLE: migrate(state.get(WHOLE))} if WHOLE in plan.keys else migrate(state)
        if not isinstance(state, dict) or not all(type(key) is str for key in state):
            raise InvalidUpdateError(
                f"the migration to version {version} must return the whole state of thread {thread.id} "
                f"as a dict of its keys, not a {type(state).__name__}"
            )
    new = {key: freeze(value) for key, value in state.items()}
    return kept | {
        key: old[key] if key in old and same(old[key], value) else value for key, value in new.items()
    }
