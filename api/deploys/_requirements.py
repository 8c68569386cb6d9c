"""What a live thread needs in order to go on, and today's code does not have."""

from collections.abc import Iterator

from foldline.deploys._segments import task_of
from foldline.kernel.decide import to_undo
from foldline.kernel.driver import registry
from foldline.kernel.model import FINISHED, Effect, Thread, path_of
from foldline.kernel.plan import Plan


def lacks(plan: Plan, thread: Thread) -> Iterator[str]:
    for node in plan.missing(thread):
        yield f"it needs node {node}, which the graph does not have. Keep it, or name it in renamed_from="
    for effect in to_undo(thread):
        yield from _lack(plan, effect, "may have to be undone", "compensate")
    for effect in thread.doubts():
        if effect.undoes is None and (effect.settles_at or effect.idempotent):
            yield from _lack(plan, effect, "has no outcome yet", "reconcile" if effect.settles_at else None)
    for effect in thread.effects.values():
        if effect.state == "completed" and not effect.undoable and _is_met_again(thread, effect):
            yield from _lack(plan, effect, "was made by a node that will run again", None)


def _is_met_again(thread: Thread, effect: Effect) -> bool:
    """Under another name, its node would not find the record, and would make the call anew."""
    id = task_of(effect.task)
    scope = thread.scopes.get(path_of(id))
    task = scope.tasks.get(id) if scope else None
    return task is not None and task.state not in FINISHED and not thread.undoing


def _lack(plan: Plan, effect: Effect, why: str, option: str | None) -> Iterator[str]:
    found = registry.find(plan, effect)
    if not found:
        problem = "this code defines no effect of that name"
    elif option is None:
        return
    elif len(found) > 1:
        problem = "this code defines several effects of that name"
    elif getattr(found[0], option) is None:
        problem = f"it no longer has its {option}="
    else:
        return
    yield f"effect {effect.name} (key {effect.key}) {why}, but {problem}"
