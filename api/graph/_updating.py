"""`update_state`: edits of a thread's values, and of which nodes run next."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from foldline.kernel.concurrency import BLOCKING, finish
from foldline.kernel.control import Command
from foldline.kernel.decide import edits, runs, steps
from foldline.kernel.driver import Context, Run, Settings, Visit, opening, perform, require_idle
from foldline.kernel.errors import InvalidArgument, InvalidUpdateError, NotFound
from foldline.kernel.log import EventStore, edit, history
from foldline.kernel.model import END, ROOT, START, Scope, Task, Thread
from foldline.kernel.model import events as e
from foldline.kernel.plan import EXACT, Plan, read, routed

COPY = "__copy__"
INPUT = "__input__"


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
    path, thread_id, made = settings.path, settings.thread_id, [0]
    fork = (
        None if settings.checkpoint is None else history.fork_at(event_store, thread_id, settings.checkpoint)
    )

    def decide(thread: Thread, now: int) -> Iterator[e.Event]:
        yield from require_idle(event_store, thread)
        yield from runs.use_graph(plan, thread)
        if fork and not edits.stands_at(thread, settings.checkpoint):
            yield from edits.fork(thread, fork, marked=False)
        if path and path not in thread.scopes:
            raise NotFound(f"thread {thread.id} is not inside the subgraph {path}")
        if (inner := find_plan(thread)) is None:
            raise NotFound(
                f"graph {plan.name} cannot tell which graph runs at {path}; add that one as a node"
            )
        runs.require_nodes(plan, thread)
        for updates in supersteps:
            yield from _superstep(inner, settings, thread, updates)
        made[0] = thread.scopes[path].checkpoint
        root = thread.scopes[ROOT]
        if root.tasks and thread.can_move() and not edits.has_begun(thread, ROOT):
            # Whoever edits a thread also says when it goes on; a worker must not get there first.
            yield steps.gate(thread, ROOT, next(iter(root.tasks.values())).node)

    event_store.save_shape(plan)
    edit(event_store, thread_id, decide)
    return made[0]


def _superstep(
    plan: Plan, settings: Settings, thread: Thread, updates: Sequence[StateUpdate]
) -> Iterator[e.Event]:
    path, who = settings.path, (settings.actor, settings.comment)
    scope = thread.scopes.get(path, Scope())
    named = [(update.values, _writer(plan, scope, update)) for update in updates]
    (values, name), alone = named[0], len(named) == 1
    if alone and name is None and not (edits.has_begun(thread, path) or (values is None and scope.tasks)):
        name = _last_writer(plan, scope, values)
        named = [(values, name)]
    if alone and name is None:
        yield from edits.amend(plan, EXACT, thread, path, _as_edit(plan, scope, values), *who)
    elif alone and name == END and values is None:
        yield from edits.replace_step(plan, EXACT, thread, path, (), *who)
    elif alone and name == INPUT and path == ROOT:
        yield from opening.start(plan, EXACT, settings, thread, values, (None, None))
    elif alone and name == COPY:
        if path not in thread.scopes:
            raise InvalidUpdateError(f"thread {thread.id} has no checkpoint to copy")
        yield from edits.amend(plan, EXACT, thread, path, _as_edit(plan, scope, None), *who, "fork")
        if values:
            yield from _superstep(plan, settings, thread, updates_of(values))
    else:
        tasks = [_as_node(plan, settings, scope, values, name) for values, name in named]
        yield from edits.replace_step(plan, EXACT, thread, path, tasks, *who)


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
    return edits.as_task(plan, EXACT, scope.values, "update_state", values)


def _as_node(plan: Plan, settings: Settings, scope: Scope, values: Any, name: str | None) -> Task:
    node = plan.nodes.get(name or "")
    if node is None:
        raise InvalidUpdateError(f"as_node must name a node of graph {plan.name}, not {name!r}")
    task = edits.as_task(plan, EXACT, scope.values, node.name, values)
    if node.routers:
        seen = edits.applied(plan, EXACT, scope.values, [task])
        loop = Run(None, plan, settings, BLOCKING, opening.Opening(None, lambda schema, value: None)).loop
        loop.run.session.thread.scopes[ROOT] = Scope()
        for router in node.routers:
            input = read(plan, EXACT, router.action.view, seen, settings.recursion_limit)
            chosen = finish(perform(BLOCKING, Context(loop, task, "", Visit()), "edge", router.action, input))
            task.goto = [*(task.goto or ()), *routed(plan, EXACT, node, router, chosen)]
    return task
