"""Keeps `StepIndex`, by which a call need not look at each of a step's many paused tasks."""

from foldline.kernel.model.ids import ROOT, nodes_along, path_of
from foldline.kernel.model.thread import FINISHED, StepIndex, Task, Thread, around, nodes_needed


def update(thread: Thread) -> None:
    """As the thread is released. A step in any other state is looked at whole, and has no index."""
    index, thread.step_index = thread.step_index, None
    scope = thread.scopes.get(ROOT)
    if scope is None or len(scope.tasks) < 2:
        return
    index = index or StepIndex({id: place for place, id in enumerate(scope.tasks)})
    for id, place in [*index.awake.items()]:
        task = scope.tasks[id]
        if task.writes and not (task.previewed and scope.preview is not None):
            return
        if task.state in FINISHED:
            index.finished += 1
            del index.awake[id]
        elif not (task.waits and all(map(thread.questions.__contains__, task.waits))):
            return
        elif all(thread.questions[wait].asked.kind not in ("signal", "child") for wait in task.waits):
            for wait in task.waits:
                index.waiters.setdefault(wait, {})[id] = place
            del index.awake[id]
        _note_nodes(thread, index, task)
    index.nodes[ROOT] |= dict.fromkeys(nodes_needed(scope, ()))
    thread.step_index = index


def _note_nodes(thread: Thread, index: StepIndex, task: Task) -> None:
    """Those that the task needs, also in the subgraphs that it has paused in."""
    index.nodes.setdefault(ROOT, {}).update(dict.fromkeys(nodes_needed(None, [task])))
    askers = (thread.questions[wait].asked.task for wait in task.waits or ())
    for path in dict.fromkeys(path_of(outer) for asker in askers for outer in around(thread, asker)):
        if path and (scope := thread.scopes.get(path)):
            needed = dict.fromkeys(nodes_needed(scope, scope.tasks.values()))
            index.nodes.setdefault("|".join(nodes_along(path)), {}).update(needed)
