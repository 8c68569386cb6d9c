"""Checkpoints: the state between two steps, with the tasks that follow it."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from foldline.kernel.model import Question, Task, Thread, Write, path_of
from foldline.kernel.model import events as e
from foldline.kernel.values import Stored


class Checkpoint(Struct):
    id: int
    parent: int  # 0 for the first
    path: str
    step: int
    source: str
    at: int
    values: dict[str, Stored]
    tasks: dict[str, Task]  # as they were when their step ended, or are now
    questions: dict[str, list[Question]]  # by task; under "", the breakpoint before the step
    config: dict[str, Stored]
    request: str | None
    parents: dict[str, int]  # the checkpoints of the graphs around it, by path


def checkpoint_id(number: int) -> str:
    """Ids sort as text in the order in which they were made."""
    return f"{number:012}"


def _checkpoint(thread: Thread, path: str, values: dict[str, Stored]) -> Checkpoint:
    scope = thread.scopes[path]
    parents, outer = {}, scope
    while outer.call:
        outer_path = path_of(outer.call)
        outer = thread.scopes[outer_path]
        parents[outer_path] = outer.checkpoint
    return Checkpoint(
        id=scope.checkpoint,
        parent=scope.parent,
        path=path,
        step=scope.step,
        source=scope.source,
        at=scope.at,
        values=values,
        tasks=scope.tasks,
        questions={},
        config=thread.config,
        request=thread.request,
        parents=parents,
    )


def latest(thread: Thread, path: str, *, preview: bool = True) -> Checkpoint | None:
    """Where the thread stands; the preview has the writes of the tasks that have finished since."""
    scope = thread.scopes.get(path)
    if scope is None:
        return None
    checkpoint = _checkpoint(thread, path, scope.current if preview else scope.values)
    for task in scope.tasks.values():
        if questions := thread.asked_by(task):
            checkpoint.questions[task.id] = questions
    if scope.breakpoint is not None and scope.breakpoint in thread.questions:
        checkpoint.questions[""] = [thread.questions[scope.breakpoint]]
    return checkpoint


def _as_edited(task: Task, results: Mapping[str, list[Write]]) -> Task:
    """A copy of the task as an edit left it: under the edit's own checkpoint it may run on."""
    return replace(task, state="done", writes=results[task.node]) if task.node in results else replace(task)


def history(moments: Iterable[tuple[Thread, e.Batch, e.Event]], path: str) -> Iterator[Checkpoint]:
    """The checkpoints at this path on all branches, oldest first, each with the state before its step."""
    current: Checkpoint | None = None
    newest = 0
    for thread, _, event in moments:
        scope = thread.scopes.get(path)
        if scope is not None and scope.checkpoint > newest:
            if current is not None:
                if type(event) is e.StateUpdated:
                    results = event.results if scope.parent == current.id else {}
                    current.tasks = {id: _as_edited(task, results) for id, task in current.tasks.items()}
                yield current
            current, newest = _checkpoint(thread, path, scope.values), scope.checkpoint
        elif current and scope and type(event) is e.NodePaused and event.task in current.tasks:
            asked = thread.asked_by(scope.tasks[event.task])
            if asked:
                current.questions[event.task] = asked
    if current is not None:
        yield current
