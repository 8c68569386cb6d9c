"""Any-of joins within a step: the first success wins, and a failure counts only if it is the last."""

from collections.abc import Iterable, Iterator

from foldline.kernel.model import events as e
from foldline.kernel.model.thread import FINISHED, Scope, Task
from foldline.kernel.plan.graph import Join, Plan


def won(plan: Plan, scope: Scope) -> set[Join]:
    """The races that the open step's unfinished tasks have lost, in this step or an earlier one."""
    decided: set[Join] = set()
    again: set[Join] = set()
    for task in scope.tasks.values():
        node = plan.nodes[task.node]
        if (race := node.race) is None:
            continue
        if task.state == "done":
            decided.add(race)
        elif node.name in scope.held.get(race.id, ()):
            again.add(race)
    return decided | {join for join in plan.joins if join.any and join.id in scope.held and join not in again}


def beaten(plan: Plan, scope: Scope) -> list[Task]:
    races = won(plan, scope)
    return [t for t in scope.tasks.values() if t.state not in FINISHED and plan.nodes[t.node].race in races]


def has_rival(plan: Plan, scope: Scope, task: Task, race: Join) -> bool:
    """Whether another source can still succeed: in this step, or at the end of plain edges from it."""
    for other in reversed(scope.tasks.values()):
        node = plan.nodes[other.node]
        if node.race is race:
            if other.id != task.id and other.state not in FINISHED:
                return True
        elif node.name in plan.must_reach[race] and other.state not in ("handled", "skipped"):
            return True
    return False


def withdrawn(task: Task, events: Iterable[e.Event]) -> Iterator[e.Event]:
    """A task's events when it is out of the race. Its writes are dropped; its failure is only logged."""
    yield from (event for event in events if isinstance(event, e.NodeFailed | e.NodePaused))
    yield e.NodeSkipped(task.id)


def reopened(plan: Plan, scope: Scope, race: Join) -> list[e.Event]:
    """All have failed, so all of them race again when the thread is continued."""
    lost = (t for t in scope.tasks.values() if t.state == "skipped" and plan.nodes[t.node].race is race)
    return [e.NodeFailed(task.id, task.error, "rewrite") for task in lost if task.error is not None]
