"""Any-of joins within a step: which races are over, and which can still be won."""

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
