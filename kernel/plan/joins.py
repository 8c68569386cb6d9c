"""Which nodes follow a step: edges, joins and deferred nodes.

What must be remembered between steps is in `held`:

    target:n      an all-of join: the sources that have arrived. It stays full until its target has run.
    target:n      an any-of join that has been won: the sources that have had their turn. It stays
                  while another branch may still reach a source, which is then skipped.
    node:defer    a deferred node that waits until nothing else is left to run.
"""

from collections.abc import Collection, Iterable

from foldline.kernel.model.events import Held
from foldline.kernel.model.ids import END
from foldline.kernel.model.thread import FINISHED, Scope, Task
from foldline.kernel.plan.graph import Join, Node, Plan

_DEFER = ":defer"


def successors(plan: Plan, tasks: Collection[Task], held: Held) -> tuple[list[str], Held]:
    """The nodes that these ended tasks trigger, in name order, and what is held for later steps."""
    names: list[str] = []
    for task in tasks:
        for target in task.goto or ():
            if type(target) is str:
                names.append(plan.nodes[target].name)
        if task.state == "done":  # after an error handler, only its goto counts
            names += plan.nodes[task.node].edges
    if held or plan.has_holds:
        return _with_holds(plan, tasks, set(names), held)
    return sorted(set(names)) if len(names) > 1 else names, held


def _with_holds(plan: Plan, tasks: Collection[Task], names: set[str], held: Held) -> tuple[list[str], Held]:
    held = {_renamed(plan, id): [plan.nodes[n].name for n in sources] for id, sources in held.items()}
    for join in plan.joins:
        if (_pass_any if join.any else _pass_all)(plan, join, tasks, held) and join.target != END:
            names.add(join.target)
    sent = {to.node for task in tasks for to in task.goto or () if not isinstance(to, str)}
    names = _defer(plan, names, bool(sent), held)
    under_way = {*names, *sent, *(id.removesuffix(_DEFER) for id in held)}
    for join in plan.joins:
        if join.any and plan.may_reach[join].isdisjoint(under_way):
            held.pop(join.id, None)
    return sorted(names), held


def _renamed(plan: Plan, id: str) -> str:
    target, _, which = id.partition(":")
    return f"{plan.nodes[target].name}:{which}"


def _sources(plan: Plan, join: Join, tasks: Iterable[Task], states: Collection[str]) -> set[str]:
    return {plan.nodes[task.node].name for task in tasks if task.state in states} & join.sources


def _pass_all(plan: Plan, join: Join, tasks: Collection[Task], held: Held) -> bool:
    arrived = set(held.pop(join.id, ()))
    if arrived >= join.sources and any(plan.nodes[t.node].name == join.target and not t.sent for t in tasks):
        arrived = set()
    arrived |= _sources(plan, join, tasks, ("done",))
    if arrived:
        held[join.id] = sorted(arrived)
    return arrived >= join.sources


def _pass_any(plan: Plan, join: Join, tasks: Collection[Task], held: Held) -> bool:
    """Whether an any-of join fires. Late sources are skipped, so any source that succeeds has won."""
    won = bool(_sources(plan, join, tasks, ("done",)))
    if won or join.id in held:
        earlier = () if won else held[join.id]
        held[join.id] = sorted({*earlier, *_sources(plan, join, tasks, FINISHED)})
    return won


def _defer(plan: Plan, names: set[str], sends: bool, held: Held) -> set[str]:
    deferred = {name for name in names if plan.nodes[name].defer}
    held.update({f"{name}{_DEFER}": [] for name in sorted(deferred)})
    if names != deferred or sends:
        return names - deferred
    released = [id for id in held if id.endswith(_DEFER)]
    for id in released:
        del held[id]
    return {id.removesuffix(_DEFER) for id in released}


def held_again(plan: Plan, scope: Scope, ended: Collection[str]) -> Held:
    """What is held when an edit replaces the open step: its deferred nodes have yet to run."""
    open_ones = (t.node for t in scope.tasks.values() if t.state not in FINISHED and t.sent is None)
    return scope.held | {f"{n}{_DEFER}": [] for n in open_ones if plan.nodes[n].defer and n not in ended}


def triggers(plan: Plan, node: Node, task: Task) -> tuple[str, ...]:
    """What could have scheduled the task, under LangGraph's names."""
    if task.sent is not None:
        return ("__pregel_push",)
    name = node.name
    joins = (f"join:{'+'.join(join.order)}:{name}" for join in plan.joins if join.target == name)
    return (f"branch:to:{name}", *sorted(joins))
