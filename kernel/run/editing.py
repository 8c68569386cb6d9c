"""Changes to a thread that need no run: they append, and whoever runs the thread next carries on."""

from collections.abc import Iterator, Sequence
from typing import Any

from foldline.kernel import events as e
from foldline.kernel.errors import InvalidUpdateError, NotFound, ThreadBusy
from foldline.kernel.names import ROOT, START, key_label
from foldline.kernel.plan import EXACT, Plan
from foldline.kernel.rules import edits, effects, runs, steps
from foldline.kernel.rules.writes import read, routed
from foldline.kernel.run import history, opening
from foldline.kernel.run.context import Context, Visit, perform
from foldline.kernel.run.driver import Run
from foldline.kernel.run.hosts import BLOCKING, finish
from foldline.kernel.run.journal import Journal, edit
from foldline.kernel.run.logbook import Logbook
from foldline.kernel.run.settings import Settings
from foldline.kernel.thread import Scope, Task, Thread
from foldline.kernel.values import Stored

Update = tuple[Any, str | None]
"""Values, and the node that is to have written them."""


def evict_if_dead(book: Logbook, thread: Thread) -> Iterator[e.Event]:
    if thread.owner and not book.patiently(book.presence.is_alive, thread.owner):
        yield from runs.evict(thread)


def require_idle(book: Logbook, thread: Thread) -> Iterator[e.Event]:
    runs.require_unerased(thread)
    yield from evict_if_dead(book, thread)
    if thread.owner:
        raise ThreadBusy(f"thread {thread.id} is being run by another caller; try again later")


def start(book: Logbook, plan: Plan, settings: Settings, input: Any, tx: object = None) -> bool:
    """Logs a run for a worker. False if the request is a duplicate."""
    request = opening.identify(plan, settings, input)

    def decide(thread: Thread, now: int) -> Iterator[e.Event]:
        runs.require_unerased(thread)
        if not runs.is_duplicate(thread, *request):
            yield from require_idle(book, thread)
            yield from opening.start(plan, EXACT, settings, thread, input, request)
            scope = thread.scopes[ROOT]
            edits.applied(plan, EXACT, scope.values, list(scope.tasks.values()))  # refuses bad input now

    if tx is None:  # else this would wait for the application's own write lock; the worker saves it
        book.save_shape(plan)
    journal = Journal(book, settings.thread_id, likely_new=True, tx=tx)
    try:
        return bool(journal.commit(decide))
    finally:
        journal.close()


def cancel(book: Logbook, thread_id: str, actor: str | None, comment: str | None) -> None:
    def decide(thread: Thread, now: int) -> Iterator[e.Event]:
        yield from evict_if_dead(book, thread)
        yield from runs.cancel(thread, actor, comment)

    edit(book, thread_id, decide)


def resolve(book: Logbook, key: str, result: Stored, actor: str | None, comment: str | None) -> str:
    """Gives the id of the effect's thread."""

    def decide(thread: Thread, now: int) -> Iterator[e.Event]:
        yield from evict_if_dead(book, thread)
        yield from effects.resolve(thread, key, result, actor, comment)

    known: list[str] = []
    for thread_id in _threads_that_may_hold(book, key):
        thread = book.load(thread_id).thread
        if any(doubt.key == key for doubt in thread.doubts()):
            known = [thread_id]
            break
        if any(effect.key == key for effect in thread.effects.values()):
            known.append(thread_id)
    if not known:
        raise NotFound(f"no effect with the key {key} is in doubt")
    edit(book, known[0], decide)
    return known[0]


def _threads_that_may_hold(book: Logbook, key: str) -> Iterator[str]:
    backend, label = book.backend, key_label(key)
    if claimant := book.patiently(backend.claimant, label):
        yield claimant
    yield from book.patiently(backend.labelled, label)
    for status in ("running", "compensating"):  # a crash that nobody has noticed leaves no label
        yield from (head.thread_id for head in book.heads(status) if head.owner)


def update(book: Logbook, plan: Plan, settings: Settings, supersteps: Sequence[Sequence[Update]]) -> int:
    """Edits the state at the settings' path and checkpoint. Gives the new checkpoint."""
    path, made = settings.path, [0]
    inner = plan.at(path)
    if inner is None:
        raise NotFound(f"graph {plan.name} has no subgraph at {path}")
    fork = (
        None
        if settings.checkpoint is None
        else history.fork_at(book, settings.thread_id, settings.checkpoint)
    )

    def decide(thread: Thread, now: int) -> Iterator[e.Event]:
        yield from require_idle(book, thread)
        yield from runs.use_graph(plan, thread)
        if fork and not edits.stands_at(thread, settings.checkpoint):
            yield from edits.fork(thread, fork, marked=False)
        if path and path not in thread.scopes:
            raise NotFound(f"thread {thread.id} is not inside the subgraph {path}")
        runs.require_nodes(plan, thread)
        for updates in supersteps:
            yield from _superstep(inner, settings, thread, updates)
        made[0] = thread.scopes[path].checkpoint
        root = thread.scopes[ROOT]
        if thread.can_move() and not (root.gate in thread.questions or edits.has_begun(thread, ROOT)):
            # Whoever edits a thread also says when it goes on; a worker must not get there first.
            yield steps.gate(thread, ROOT, next(iter(root.tasks.values())).node)

    book.save_shape(plan)
    edit(book, settings.thread_id, decide)
    return made[0]


def _superstep(
    plan: Plan, settings: Settings, thread: Thread, updates: Sequence[Update]
) -> Iterator[e.Event]:
    path, who = settings.path, (settings.actor, settings.comment)
    scope = thread.scopes.get(path, Scope())
    (values, as_node), *others = updates
    if as_node is None and not others:
        if edits.has_begun(thread, path) or (values is None and scope.tasks):
            edit = edits.as_task(plan, EXACT, scope.values, "update_state", values)
            yield from edits.amend(plan, EXACT, thread, path, edit, *who)
            return
        updates = [(values, _last_writer(plan, scope))]
    tasks = [_as_node(plan, settings, scope, values, name) for values, name in updates]
    yield from edits.replace_step(plan, EXACT, thread, path, tasks, *who)


def _last_writer(plan: Plan, scope: Scope) -> str:
    names = {node.name for node in plan.nodes.values()} - {START}
    last = list(names) if len(names) == 1 else scope.last or [START]
    if len(last) > 1:
        raise InvalidUpdateError(f"{' and '.join(last)} ran last together; name one as as_node=")
    return last[0]


def _as_node(plan: Plan, settings: Settings, scope: Scope, values: Any, name: str | None) -> Task:
    node = plan.nodes.get(name or "")
    if node is None:
        raise InvalidUpdateError(f"as_node must name a node of graph {plan.name}, not {name!r}")
    task = edits.as_task(plan, EXACT, scope.values, node.name, values)
    if node.routers:
        seen = edits.applied(plan, EXACT, scope.values, [task])
        loop = Run(None, plan, settings, BLOCKING, opening.Opening(None, lambda schema, value: None)).loop
        loop.run.journal.thread.scopes[ROOT] = Scope()
        for router in node.routers:
            input = read(plan, EXACT, router.action.view, seen, settings.recursion_limit)
            chosen = finish(perform(BLOCKING, Context(loop, task, "", Visit()), "edge", router.action, input))
            task.goto = [*(task.goto or ()), *routed(plan, EXACT, node, router, chosen)]
    return task
