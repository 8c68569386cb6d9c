"""`update_state`: edits of a thread's values, and of which nodes run next."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from foldline.kernel.concurrency import BLOCKING, finish
from foldline.kernel.control import Command
from foldline.kernel.decide import edits, interrupts, runs
from foldline.kernel.driver import (
    Context,
    LoopState,
    RunState,
    Settings,
    attempt,
    new_run,
    require_idle,
    use_code,
)
from foldline.kernel.errors import InvalidArgument, InvalidUpdateError, NotFound
from foldline.kernel.log import EventStore, Session, edit, history
from foldline.kernel.model import END, FINISHED, ROOT, START, Scope, Task, Thread, Tx
from foldline.kernel.model import events as e
from foldline.kernel.plan import EXACT, Plan, read, routed, updates

COPY = "__copy__"
INPUT = "__input__"
Visits = dict[str, dict[str, int]]
"""How often each node has run, by the path of its graph."""


class StateUpdate(NamedTuple):
    """Values, and the node or the open task that is to have written them."""

    values: Any
    as_node: str | None = None
    task_id: str | None = None


def update(
    event_store: EventStore,
    plan: Plan,
    settings: Settings,
    supersteps: Sequence[Sequence[StateUpdate]],
    find_plan: Callable[[Thread], Plan | None],
) -> int:
    """Edits the state at the settings' path and checkpoint, all or nothing. Gives the new checkpoint."""
    path, thread_id, checkpoint = settings.path, settings.thread_id, settings.checkpoint
    fork = None if checkpoint is None else history.fork_at(event_store, thread_id, checkpoint)

    def decide(tx: Tx) -> int:
        thread = tx.thread
        require_idle(tx, event_store)
        runs.require_version(plan, thread)
        awaits_worker = thread.status in ("ready", "running")
        if fork and not edits.stands_at(thread, checkpoint):
            edits.fork(tx, fork, marked=False)
            awaits_worker = False
        use_code(tx, plan)
        if path and path not in thread.scopes:
            raise NotFound(f"thread {thread.id} is not inside the subgraph {path}")
        if (inner := find_plan(thread)) is None:
            raise NotFound(
                f"graph {plan.name} cannot tell which graph runs at {path}; add that one as a node"
            )
        runs.require_nodes(plan, thread)
        for given in supersteps:
            _superstep(tx, event_store, inner, settings, given)
        root = thread.scopes[ROOT]
        if root.tasks and not awaits_worker and thread.can_move() and not edits.has_begun(thread, ROOT):
            # Whoever edits a thread that stood still also says when it goes on; a worker must not.
            tx.emit(interrupts.breakpoint(thread, ROOT, next(iter(root.tasks.values())).node))
        return thread.scopes[path].checkpoint

    event_store.save_plan(plan)
    return edit(event_store, thread_id, decide)


def _superstep(
    tx: Tx, event_store: EventStore, plan: Plan, settings: Settings, given: Sequence[StateUpdate]
) -> None:
    thread, path, who = tx.thread, settings.path, (settings.actor, settings.comment)
    scope = thread.scopes.get(path, Scope())
    named = [(update.values, _writer(plan, scope, update)) for update in given]
    (values, name), alone = named[0], len(named) == 1
    if alone and name is None and not (edits.has_begun(thread, path) or (values is None and scope.tasks)):
        name = _last_writer(plan, scope, values)
        named = [(values, name)]
    if alone and name is None:
        tx.emit_all(updates.amendment(plan, EXACT, scope, path, _as_edit(plan, scope, values), who))
    elif alone and name == END and values is None:
        edits.replace_step(tx, updates.replacement(plan, EXACT, scope, path, (), who))
    elif alone and name == INPUT and path == ROOT:
        runs.start(tx, plan, new_run(tx, plan, EXACT, settings, values, (None, None)))
    elif alone and name == COPY:
        if path not in thread.scopes:
            raise InvalidUpdateError(f"thread {thread.id} has no checkpoint to copy")
        tx.emit_all(updates.amendment(plan, EXACT, scope, path, _as_edit(plan, scope, None), who, "fork"))
        if values:
            _superstep(tx, event_store, plan, settings, updates_of(values))
    else:
        # Input that `start` has logged is kept. In a fork or a bulk update, the edit stands in for it.
        first = updates.pending_input(scope) if thread.status == "ready" and not settings.checkpoint else []
        tasks = [_as_node(plan, settings, scope, values, name) for values, name in named]
        event = updates.replacement(plan, EXACT, scope, path, tasks, who, first)
        edits.replace_step(tx, event, _earlier_visits(event_store, thread, event))


def _earlier_visits(event_store: EventStore, thread: Thread, event: e.StateUpdated) -> Visits | None:
    """An update as an earlier node goes back, like a fork: the nodes that run again find their effects."""
    scope = thread.scopes.get(event.path, Scope())
    following = {to if isinstance(to, str) else to.node for to in event.next or ()}
    current = {task.node for task in scope.tasks.values()}
    if not any(task.state in FINISHED for task in scope.tasks.values()):
        current.update(scope.last)  # the open step is only set up again
    if not current.isdisjoint(event.as_nodes) or all(x.run != thread.run for x in thread.effects.values()):
        return None
    past: dict[int, tuple[int, set[str], set[str], Visits]] = {}
    for then, _, _ in history.moments(event_store, thread.id):
        if (at := then.scopes.get(event.path)) and at.run == scope.run and at.checkpoint not in past:
            visits = {path: each.visits.copy() for path, each in then.scopes.items() if each.run == at.run}
            if at.parent in past and past[at.parent][3][event.path] == at.visits:
                visits = past[at.parent][3]  # an edit within the step, whose subgraphs may have run since
            past[at.checkpoint] = at.parent, {*at.last}, {t.node for t in at.tasks.values()}, visits
    branch, checkpoint = [], scope.checkpoint if scope.checkpoint in past else scope.parent
    while checkpoint in past:
        branch.append(past[checkpoint][1:])
        checkpoint = past[checkpoint][0]
    after_it = (visits for last, _, visits in branch if not last.isdisjoint(event.as_nodes))
    before_its_successors = (
        visits for _, open_nodes, visits in branch if not following.isdisjoint(open_nodes)
    )
    return next(after_it, None) or next(before_its_successors, None)


def updates_of(given: Any) -> list[StateUpdate]:
    fit = isinstance(given, list | tuple) and all(
        isinstance(u, list | tuple) and 0 < len(u) < 4 for u in given
    )
    if not fit or not given:
        raise InvalidArgument(f"expected a list of StateUpdate(values, as_node), not {given!r:.80}")
    return [StateUpdate(*update) for update in given]


def _writer(plan: Plan, scope: Scope, update: StateUpdate) -> str | None:
    if update.task_id is None:
        return update.as_node
    task = scope.tasks.get(update.task_id)
    if task is None or update.as_node not in (None, plan.nodes[task.node].name):
        raise InvalidUpdateError(f"{update.task_id!r} is no open task of {update.as_node or 'this thread'}")
    return task.node


def _last_writer(plan: Plan, scope: Scope, values: Any) -> str | None:
    """None if there is no route to choose again. Then the open step stays, with what a goto put in it."""
    if len(scope.last) > 1:
        raise InvalidUpdateError(f"{' and '.join(scope.last)} ran last together; name one as as_node=")
    node = plan.nodes.get(scope.last[0] if scope.last else START)
    if node is None or (scope.tasks and not node.routers and not isinstance(values, Command)):
        return None
    return node.name


def _as_edit(plan: Plan, scope: Scope, values: Any) -> Task:
    return updates.as_task(plan, EXACT, scope.values, "update_state", values)


def _as_node(plan: Plan, settings: Settings, scope: Scope, values: Any, name: str | None) -> Task:
    node = plan.nodes.get(name or "")
    if node is None:
        raise InvalidUpdateError(f"as_node must name a node of graph {plan.name}, not {name!r}")
    task = updates.as_task(plan, EXACT, scope.values, node.name, values)
    if node.routers:
        seen = updates.applied(plan, EXACT, scope.values, [task])
        loop = LoopState(RunState(None, Session(None, ""), "", EXACT), plan, ROOT, settings, BLOCKING)
        for router in node.routers:
            input = read(plan, EXACT, router.action.view, seen, settings.recursion_limit)
            chosen = finish(attempt(BLOCKING, Context(loop, task, ""), "edge", router.action, input))
            task.goto = [*(task.goto or ()), *routed(plan, EXACT, node, router, chosen)]
    return task
