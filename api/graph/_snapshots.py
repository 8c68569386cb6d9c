"""Checkpoints in the form in which LangGraph gives them."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from foldline.config import task_path
from foldline.graph._logged_config import as_metadata
from foldline.graph._nesting import graphs_in, plan_at
from foldline.graph._output_views import OutputView, interrupts_of
from foldline.graph._past_checkpoints import checkpoint_at
from foldline.kernel.control import Interrupt, moment
from foldline.kernel.log import EventStore, history
from foldline.kernel.model import FINISHED, START, Task, Thread, inside, nodes_along, path_of
from foldline.kernel.plan import EXACT, Key, Plan, View
from foldline.kernel.values import thaw_error
from foldline.projections import checkpoints
from foldline.projections.checkpoints import Checkpoint, checkpoint_id

_PAGE = 2000
"""Checkpoints that are held at once. History is given newest first, and can be folded only oldest first."""

_CODEC = EXACT.for_readers()


class PregelTask(NamedTuple):
    id: str
    name: str
    path: tuple[Any, ...]
    error: Exception | None = None
    interrupts: tuple[Interrupt[Any], ...] = ()
    state: Any = None  # a subgraph's config, or with `subgraphs=True` its StateSnapshot
    result: Any = None


class StateSnapshot(NamedTuple):
    """A thread at one checkpoint: its values, what runs next, and its open questions."""

    values: Any
    next: tuple[str, ...]
    config: dict[str, Any]
    metadata: dict[str, Any] | None
    created_at: str | None
    parent_config: dict[str, Any] | None
    tasks: tuple[PregelTask, ...]
    interrupts: tuple[Interrupt[Any], ...]


def address(
    thread_id: str, path: str, checkpoint: int | None = None, parents: Mapping[str, int] | None = None
) -> dict[str, Any]:
    where: dict[str, Any] = {"thread_id": thread_id, "checkpoint_ns": path}
    if checkpoint:
        where["checkpoint_id"] = checkpoint_id(checkpoint)
        if parents:
            where["checkpoint_map"] = {p: checkpoint_id(n) for p, n in {**parents, path: checkpoint}.items()}
    return {"configurable": where}


class History:
    """The snapshots of one thread."""

    def __init__(self, event_store: EventStore, plan: Plan | None, thread_id: str) -> None:
        self._event_store, self._plan, self._thread_id = event_store, plan, thread_id

    def state(self, path: str, checkpoint: int | None, subgraphs: bool) -> StateSnapshot | None:
        if checkpoint is None:
            present = self._event_store.look(
                self._thread_id, lambda thread: self._present(thread, _callees(thread), path, subgraphs)
            )
            if present or not path:
                return present
            found = next(iter(self._page(path, None, None, 1, None)), None)
        else:
            found = checkpoint_at(self._event_store, self._thread_id, path, checkpoint)
        inner = (lambda below: self.state(below, None, True)) if subgraphs else None
        return self._past(found, inner) if found else None

    def history(
        self,
        path: str,
        only: int | None,
        filter: Mapping[str, Any] | None,
        before: int | None,
        limit: int | None,
    ) -> Iterator[StateSnapshot]:
        """Newest first."""
        while limit != 0:
            size = min(limit or _PAGE, _PAGE)
            page = self._page(path, filter, before, size, only)
            yield from map(self._past, reversed(page))
            if len(page) < size:
                return
            before, limit = page[0].id, limit and limit - size

    def _page(
        self, path: str, filter: Mapping[str, Any] | None, before: int | None, size: int, only: int | None
    ) -> deque[Checkpoint]:
        """The newest checkpoints that match. The fold starts further back until it has found enough."""

        def newest(after: int, moments: Iterator[history.Moment]) -> deque[Checkpoint]:
            kept: deque[Checkpoint] = deque(maxlen=size)
            for checkpoint in checkpoints.history(moments, path):
                if before is not None and checkpoint.id >= before:
                    break
                if checkpoint.id > after and only in (None, checkpoint.id):
                    metadata = _metadata(checkpoint) if filter else {}
                    if all(metadata.get(key) == value for key, value in (filter or {}).items()):
                        kept.append(checkpoint)
                    if only is not None:
                        break
            return kept

        start = only or (sys.maxsize if before is None else before - size)
        reach = size
        while True:
            thread, commits = history.start_before(self._event_store, self._thread_id, start)
            earlier = thread.checkpoints
            if not (earlier and size == _PAGE and start == sys.maxsize):  # a tail seldom fills such a page
                page = newest(earlier, history.folding(self._event_store, thread, commits))
                if len(page) == size or not earlier or only:
                    return page
            start, reach = earlier + 1 - reach, 8 * reach

    def _plan_of(self, checkpoint: Checkpoint) -> Plan | None:
        nodes = {task.node for task in checkpoint.tasks.values()}
        return self._plan and plan_at(self._plan, checkpoint.path, nodes)

    def _past(self, checkpoint: Checkpoint, inner: "Inner" = None) -> StateSnapshot:
        return snapshot_of(self._plan_of(checkpoint), self._thread_id, checkpoint, inner=inner)

    def _present(
        self, thread: Thread, callees: dict[str, str], path: str, deep: bool
    ) -> StateSnapshot | None:
        if (checkpoint := checkpoints.latest(thread, path)) is None:
            return None
        inner = (lambda below: self._present(thread, callees, below, True)) if deep else None
        return snapshot_of(self._plan_of(checkpoint), thread.id, checkpoint, callees, inner)


Inner = Callable[[str], StateSnapshot | None] | None
"""Gives the snapshot of the subgraph at a path."""


def _callees(thread: Thread) -> dict[str, str]:
    """For each task, the path of the subgraph that it has called last."""
    callees = {}
    for path, scope in thread.scopes.items():
        if scope.call:
            node, _, visit = scope.call.rpartition("|")[2].partition(":")
            callees[f"{inside(path_of(scope.call))}{node}:{visit.partition('/')[0]}"] = path
    return callees


def _metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    parents = {path: checkpoint_id(number) for path, number in checkpoint.parents.items()}
    own = {"source": checkpoint.source, "step": checkpoint.step, "parents": parents}
    return as_metadata(checkpoint.config) | own


def _unknown(checkpoint: Checkpoint) -> Plan:
    """A plan for a subgraph that cannot be found in the code. Its keys are those that were written."""
    written = (write[0] for task in checkpoint.tasks.values() for write in task.writes or ())
    keys = dict.fromkeys([*checkpoint.values, *written], Key())
    return Plan("", {}, keys, View(()), View(()), View(()), {})


def snapshot_of(
    known: Plan | None,
    thread_id: str,
    checkpoint: Checkpoint,
    callees: Mapping[str, str] | None = None,
    inner: Inner = None,
    *,
    by_name: bool = False,
) -> StateSnapshot:
    """`callees` is given only for the newest checkpoint, whose finished tasks are left out of `next`.

    As in LangGraph, Sends are listed first, and then nodes as they were added, or in a stream by name.
    """
    plan = known or _unknown(checkpoint)
    output_view = OutputView(plan, _CODEC, plan.whole)
    graphs: dict[str, list[Any]] = {}  # by node

    def state_of(task: Task) -> Any:
        node, path = plan.nodes.get(task.node), (callees or {}).get(task.id)
        if (inside_node := graphs.get(task.node)) is None:
            inside_node = graphs[task.node] = graphs_in(node) if node else []
        if not inside_node and (path is None or (node and node.subgraph)):
            return None
        if path is None:
            path = "|".join(nodes_along(task.id)) if inside_node[0].checkpointer is True else task.id
        return (inner and inner(path)) or address(thread_id, path)

    def task_of(task: Task) -> PregelTask:
        has_result = task.state == "done" or (task.node == START and callees is None)
        return PregelTask(
            id=task.id,
            name=plan.nodes[task.node].name if task.node in plan.nodes else task.node,
            path=task_path(task),
            error=None if task.error is None else thaw_error(task.error),
            interrupts=interrupts_of(checkpoint.questions.get(task.id, ()), _CODEC),
            state=state_of(task),
            result=output_view.result(task.writes) if has_result else None,
        )

    places = {} if by_name else plan.places
    listed = sorted(checkpoint.tasks.values(), key=lambda task: -1 if task.sent else places.get(task.node, 0))
    tasks = tuple(map(task_of, listed))
    over = {id for id, task in checkpoint.tasks.items() if callees is not None and task.state in FINISHED}
    path, parents = checkpoint.path, checkpoint.parents
    return StateSnapshot(
        values=output_view.values(checkpoint.values),
        next=tuple(task.name for task in tasks if task.id not in over),
        config=address(thread_id, path, checkpoint.id, parents),
        metadata=_metadata(checkpoint),
        created_at=moment(checkpoint.at).isoformat(),
        parent_config=address(thread_id, path, checkpoint.parent, parents) if checkpoint.parent else None,
        tasks=tasks,
        interrupts=(
            *(interrupt for task in tasks for interrupt in task.interrupts),
            *interrupts_of(checkpoint.questions.get("", ()), _CODEC),
        ),
    )
