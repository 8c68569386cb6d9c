"""The events that put a thread at an imported position. They go in one commit, and no node runs."""

from typing import Any

from foldline.kernel.control import Command
from foldline.kernel.decide import interrupts, runs
from foldline.kernel.errors import FoldlineError
from foldline.kernel.model import ROOT, Task, Thread, Tx, call_id, hashed
from foldline.kernel.model import events as e
from foldline.kernel.patches import Overwrite, Set
from foldline.kernel.plan import EXACT, preview_of, updates
from foldline.migrate._decoding import NotImportable, Question
from foldline.migrate._positions import OpenTask, Position

_TOPIC = "imported from LangGraph"


def imported_from(thread: Thread) -> dict[str, Any] | None:
    """The revision in the saver, and the position in the log, of the thread's last import."""
    return EXACT.thaw(thread.notes.get(_TOPIC))  # type: ignore[no-any-return]


def emit_thread(tx: Tx, position: Position, revision: str, actor: str | None, ids: dict[str, str]) -> None:
    """Fills `ids` with the new id of each question, under its old one."""
    runs.use_graph(tx, position.plan)
    tx.emit(e.Noted(_TOPIC, {"revision": revision, "position": tx.thread.position + 1}, actor))
    try:
        _Writer(tx, actor, ids).scope(position, ROOT)
    except FoldlineError as error:
        raise NotImportable(str(error)) from None


class _Writer:
    """Each event is folded as it is emitted, so `thread` shows the tasks that it scheduled."""

    def __init__(self, tx: Tx, actor: str | None, ids: dict[str, str]) -> None:
        self._tx, self._thread, self._actor, self._ids = tx, tx.thread, actor, ids

    def scope(self, position: Position, path: str) -> list[str]:
        """Returns the interrupts that the graph or subgraph waits for."""
        thread, plan = self._thread, position.plan
        values = {key: make() for key, make in plan.initials.items()} | position.values
        patch: e.Changes = {key: Set(EXACT.freeze(value)) for key, value in values.items()}
        goto: Command[Any] = Command(goto=[task.target for task in position.tasks])
        targets = updates.as_task(plan, EXACT, {}, "the import", goto).goto or []
        self._tx.emit(
            e.StateUpdated(patch, targets, position.last, path, position.held, "update", self._actor, _TOPIC)
        )
        waits: list[str] = []
        stopped: list[Task] = []
        for imported, task in zip(position.tasks, list(thread.scopes[path].tasks.values()), strict=True):
            if imported.result is not None:
                self._tx.emit(_completed(position, thread.scopes[path].values, task, imported.result))
            elif own := self._unfinished(imported, path, task):
                self._tx.emit(e.NodePaused(task.id, own))
                waits += own
            else:
                stopped.append(task)
        scope = thread.scopes[path]
        if (changes := preview_of(plan, EXACT, scope.values, scope.tasks.values())) is not None:
            self._tx.emit(e.StepPaused(changes, path))
        if position.tasks and (stopped or not waits):  # or a worker would go on unasked
            stop = interrupts.breakpoint(thread, path, (stopped or [task])[0].node)
            self._tx.emit(stop)
            waits.append(stop.id)
        return waits

    def _unfinished(self, imported: OpenTask, path: str, task: Task) -> list[str]:
        waits: list[str] = []
        if imported.subgraph is not None:
            started = _subgraph_started(task, imported.subgraph)
            self._tx.emit(started)
            waits = self.scope(imported.subgraph, started.path)
        if imported.question is not None:
            asker = task.id
            if imported.tool_call is not None:
                slot = _tool_slot(imported.tool_call)
                self._tx.emit(e.CallStarted(task.id, slot))
                asker = call_id(task.id, slot)
            asked = _question(self._thread, path, asker, imported.question)
            self._tx.emit(asked)
            self._ids[imported.question.id] = asked.id
            waits.append(asked.id)
        return waits


def _completed(position: Position, values: dict[str, Any], task: Task, result: Command[Any]) -> e.Event:
    done = updates.as_task(position.plan, EXACT, values, task.node, result)
    writes: e.Writes = [
        (key, Overwrite(value) if overwrites else Set(value)) for key, value, overwrites in done.writes or ()
    ]
    return e.NodeCompleted(task.id, writes, done.goto or [])


def _question(thread: Thread, path: str, asker: str, question: Question) -> e.Interrupted:
    """What the first `interrupt(value)` of a task or a tool call logs."""
    id = hashed(thread.id, thread.seed, thread.scopes[path].opened, asker, 1)
    return e.Interrupted(
        asker, id, EXACT.freeze(question.value), schema=EXACT.freeze(question.response_schema)
    )


def _subgraph_started(task: Task, subgraph: Position) -> e.SubgraphStarted:
    """What the task's first call of a subgraph logs."""
    return e.SubgraphStarted(task.id, task.id, "graph##0", [])


def _tool_slot(call: dict[str, Any]) -> str:
    """Under which a ToolNode records the call."""
    return f"@{call['name']}#{hashed(call['id'])[:16]}#0"
