"""Keeps `StepIndex`, by which a call need not look at each of a step's many paused tasks."""

from foldline.kernel.model.ids import ROOT, inside, path_of, route_to
from foldline.kernel.model.thread import FINISHED, StepIndex, Task, Thread, around, nodes_needed


def update(thread: Thread) -> None:
    """As the thread is released. Steps in any other state are looked at whole, and have no index."""
    if ROOT in thread.scopes and (len(thread.scopes) > 1 or len(thread.scopes[ROOT].tasks) > 1):
        thread.step_index = thread.step_index or StepIndex()
        if not _take_in(thread, thread.step_index, ROOT):
            thread.step_index = None


def _take_in(thread: Thread, index: StepIndex, path: str) -> bool:
    """Whether each awake task has finished or paused for questions, here and in the subgraphs below."""
    scope = thread.scopes[path]
    if path not in index.awake:
        index.awake[path], index.finished[path] = {id: place for place, id in enumerate(scope.tasks)}, 0
    awake = index.awake[path]
    index.nodes.setdefault(route_to(path), {}).update(
        dict.fromkeys(nodes_needed(scope, map(scope.tasks.__getitem__, awake)))
    )
    for id, place in [*awake.items()]:
        task = scope.tasks[id]
        if task.writes and not (task.previewed and scope.preview is not None):
            return False
        if task.state in FINISHED:
            index.finished[path] += 1
            del awake[id]
        elif (causes := _woken_by(thread, index, task)) is None:
            return False
        elif all(causes):
            for cause in causes:
                index.waiters.setdefault(cause, {})[id] = place
            del awake[id]
    return True


def _woken_by(thread: Thread, index: StepIndex, task: Task) -> list[str] | None:
    """For each wait, its key in `waiters`; empty if it can end unnoticed. None if the task can run."""
    causes = []
    for wait in task.waits or ():
        if question := thread.questions.get(wait):
            causes.append("" if question.asked.kind in ("signal", "child") else wait)
            _note_nodes(thread, index, question.asked.task)
        elif (path := thread.subgraph_at(wait)) and _take_in(thread, index, path):
            causes.append(inside(path) if thread.has_blocked_tasks(path) and not index.awake[path] else "")
        else:
            return None
    return causes or None


def _note_nodes(thread: Thread, index: StepIndex, asker: str) -> None:
    """Of subgraphs whose caller waits for one of their interrupts, and not for their step."""
    for path in dict.fromkeys(map(path_of, around(thread, asker))):
        if path not in index.awake and (scope := thread.scopes.get(path)):
            needed = dict.fromkeys(nodes_needed(scope, scope.tasks.values()))
            index.nodes.setdefault(route_to(path), {}).update(needed)
