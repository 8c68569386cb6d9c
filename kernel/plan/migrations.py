"""Bringing a thread's state up to the graph's version. Users' functions run here."""

from foldline.kernel.errors import InvalidUpdateError
from foldline.kernel.model import events as e
from foldline.kernel.model.fold.steps import written
from foldline.kernel.model.ids import ROOT
from foldline.kernel.model.thread import Thread
from foldline.kernel.plan.graph import EXACT, WHOLE, Plan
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
    old = applied(plan, EXACT, scope.values, early) if early else scope.values
    new = _migrated(plan, thread, old, targets)
    keys = {key for task in early for key, _, _ in task.writes or ()}
    if early and not pending_input(scope) and all(new.get(key) is old[key] for key in keys):
        early, new = [], _migrated(plan, thread, scope.values, targets)
    events: list[e.Event] = [
        e.NodeCompleted(task.id, [], task.goto or [], routed=task.state in ("done", "handled"))
        for task in early
    ]
    comment = ": ".join(filter(None, (f"migrated from version {since} to {targets[-1]}", who[1])))
    events.append(e.StateUpdated(patch_between(EXACT, scope.values, new), actor=who[0], comment=comment))
    if not early and (changes := preview_of(plan, EXACT, new, scope.tasks.values())) is not None:
        events.append(e.StepPaused(changes))
    return events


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
