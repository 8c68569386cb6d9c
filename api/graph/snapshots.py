"""Checkpoints in the form in which LangGraph gives them."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from foldline.kernel.control import Interrupt, moment
from foldline.kernel.names import START
from foldline.kernel.plan import Plan
from foldline.kernel.run import history
from foldline.kernel.run.logbook import Logbook
from foldline.kernel.run.settings import Settings
from foldline.kernel.thread import FINISHED, Task, Thread
from foldline.kernel.values import thaw, thaw_error
from foldline.projections import checkpoints
from foldline.projections.checkpoints import Checkpoint, checkpoint_id
from foldline.projections.threads import interrupt_of


class StateUpdate(NamedTuple):
    values: Any
    as_node: str | None = None
    task_id: str | None = None


class PregelTask(NamedTuple):
    id: str
    name: str
    path: tuple[Any, ...]
    error: Exception | None = None
    interrupts: tuple[Interrupt[Any], ...] = ()
    state: "dict[str, Any] | StateSnapshot | None" = None
    result: Any = None


class StateSnapshot(NamedTuple):
    values: Any
    next: tuple[str, ...]
    config: dict[str, Any]
    metadata: dict[str, Any] | None
    created_at: str | None
    parent_config: dict[str, Any] | None
    tasks: tuple[PregelTask, ...]
    interrupts: tuple[Interrupt[Any], ...]


def address(thread_id: str, path: str, checkpoint: int | None = None) -> dict[str, Any]:
    where = {"thread_id": thread_id, "checkpoint_ns": path}
    return {"configurable": where | {"checkpoint_id": checkpoint_id(checkpoint)} if checkpoint else where}


def state_of(book: Logbook, plan: Plan, settings: Settings, subgraphs: bool) -> StateSnapshot:
    thread_id, path = settings.thread_id, settings.path
    if settings.checkpoint is None:
        thread = book.load(thread_id).thread
        if (found := checkpoints.latest(thread, path)) is not None:
            return _snapshot(plan, thread_id, found, thread, subgraphs)
    if settings.checkpoint is not None or path:
        for snapshot in history_of(book, plan, settings, limit=1):
            return snapshot
    return StateSnapshot({}, (), dict(settings.config), None, None, None, (), ())


def history_of(
    book: Logbook,
    plan: Plan,
    settings: Settings,
    filter: Mapping[str, Any] | None = None,
    before: int | None = None,
    limit: int | None = None,
) -> Iterator[StateSnapshot]:
    """Newest first."""
    kept: deque[Checkpoint] = deque(maxlen=limit)
    for checkpoint in checkpoints.history(history.moments(book, settings.thread_id), settings.path):
        if before is not None and checkpoint.id >= before:
            break
        if settings.checkpoint in (None, checkpoint.id):
            if not filter or all(_metadata(checkpoint).get(key) == value for key, value in filter.items()):
                kept.append(checkpoint)
            if settings.checkpoint is not None:
                break
    while kept:
        yield _snapshot(plan, settings.thread_id, kept.pop())


def _metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.config
    parents = {path: checkpoint_id(number) for path, number in checkpoint.parents.items()}
    own = {"source": checkpoint.source, "step": checkpoint.step, "parents": parents}
    return {**thaw(config.get("configurable", {})), **thaw(config.get("metadata", {})), **own}


def _snapshot(
    plan: Plan, thread_id: str, checkpoint: Checkpoint, now: Thread | None = None, subgraphs: bool = False
) -> StateSnapshot:
    """`now` is the thread, if this is where it stands."""
    inner = plan.at(checkpoint.path)

    def task_of(task: Task) -> PregelTask:
        state: dict[str, Any] | StateSnapshot | None = None
        node = inner.nodes.get(task.node) if inner else None
        below = (
            [path for path, scope in now.scopes.items() if scope.call.startswith(f"{task.id}/")]
            if now
            else []
        )
        below = [path for path in below if path.count("|") <= task.id.count("|") + 1]
        if below or (node and node.subgraph):
            path = below[-1] if below else task.id
            found = checkpoints.latest(now, path) if now and subgraphs else None
            state = _snapshot(plan, thread_id, found, now, True) if found else address(thread_id, path)
        finished = task.state in FINISHED or (task.node == START and now is None)
        return PregelTask(
            id=task.id,
            name=node.name if node else task.node,
            path=("__pregel_push", int(task.id.rpartition(".")[2]), False)
            if task.sent
            else ("__pregel_pull", task.node),
            error=None if task.error is None else thaw_error(task.error),
            interrupts=tuple(interrupt_of(q, thaw) for q in checkpoint.questions.get(task.id, ())),
            state=state,
            result={key: thaw(value) for key, value, _ in task.writes or ()} if finished else None,
        )

    tasks = tuple(map(task_of, checkpoint.tasks.values()))
    open_ones = {id for id, task in checkpoint.tasks.items() if now is None or task.state not in FINISHED}
    return StateSnapshot(
        values={
            key: thaw(value) for key, value in checkpoint.values.items() if not inner or key in inner.keys
        },
        next=tuple(task.name for task in tasks if task.id in open_ones),
        config=address(thread_id, checkpoint.path, checkpoint.id),
        metadata=_metadata(checkpoint),
        created_at=moment(checkpoint.at).isoformat(),
        parent_config=address(thread_id, checkpoint.path, checkpoint.parent) if checkpoint.parent else None,
        tasks=tasks,
        interrupts=tuple(interrupt for task in tasks for interrupt in task.interrupts),
    )
