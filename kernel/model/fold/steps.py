"""Folds of tasks, steps and checkpoints."""

from collections.abc import Iterable

from foldline.kernel.model import events as e
from foldline.kernel.model.fold import questions, signals
from foldline.kernel.model.fold.effects import void
from foldline.kernel.model.fold.table import folds
from foldline.kernel.model.ids import ROOT, START, call_id, id_of_task, path_of
from foldline.kernel.model.thread import FINISHED, Scope, Task, Thread, Write, after_writes, visits_in
from foldline.kernel.patches import MISSING, Overwrite, Set, apply
from foldline.kernel.values import Stored


def resolved(values: dict[str, Stored], writes: e.Writes) -> list[Write]:
    whole = []
    for key, patch in writes:
        if type(patch) is Set:
            whole.append((key, patch.value, False))
        else:
            whole.append((key, apply(values.get(key, MISSING), patch), type(patch) is Overwrite))
    return whole


def mark_checkpoint(thread: Thread, scope: Scope, at: int, source: str) -> int:
    scope.at = at
    scope.source = source
    scope.parent = scope.checkpoint
    scope.step += 1
    scope.preview = None
    scope.checkpoint = thread.checkpoints = number = thread.checkpoints + 1
    return number


def withdraw_step(thread: Thread, path: str, scope: Scope) -> None:
    """Forgets the open step, with its questions and its subgraphs."""
    if scope.children:
        for child in scope.children:
            withdraw_step(thread, child, thread.scopes.pop(child))
        scope.children = []
    if path and thread.questions:
        questions.close(thread, scope.breakpoint or "")
        for task in scope.tasks.values():
            questions.withdraw(thread, task.waits or task.waited or ())
        if thread.step_index:
            thread.step_index.awake.pop(path, None)
    elif not path and (thread.questions or thread.calls or thread.results or thread.delayed):
        questions.close_all(thread)
        thread.calls, thread.results, thread.retries, thread.delayed = {}, {}, {}, {}
    if thread.received:
        signals.withdraw(thread, path)
    if scope.asked or scope.edit:
        for asked in scope.asked.values():
            for id, question in asked.items():
                if not question.takes_answer:  # a person's answer is kept, so that its repeat is known
                    thread.answers.pop(id, None)
        scope.asked, scope.edit = {}, None
    scope.tasks = {}
    scope.breakpoint = None


def _open_step(
    thread: Thread, path: str, scope: Scope, targets: Iterable[e.Target], at: int, source: str
) -> None:
    withdraw_step(thread, path, scope)
    scope.opened = mark_checkpoint(thread, scope, at, source)
    _schedule(thread, path, scope, targets)


def _schedule(thread: Thread, path: str, scope: Scope, targets: Iterable[e.Target], sends: int = 0) -> None:
    tasks, visits = scope.tasks, scope.visits
    equals: dict[str, int] = {}
    for target in targets:
        if isinstance(target, str):
            if (id := id_of_task(path, target, scope.run, visits.get(target, 0))) not in tasks:
                tasks[id] = Task(id, target)
            continue
        node = target.node
        id = first = f"{id_of_task(path, node, scope.run, visits.get(node, 0))}.{target.digest or sends}"
        while id in tasks:
            equals[first] = equals.get(first, 0) + 1
            id = f"{first}-{equals[first]}"
        tasks[id] = Task(id, node, target, index=sends)
        sends += 1
    if thread.under or thread.spawned:
        scope.redone = any(map(thread.has_visited, tasks))


def take_input(thread: Thread, path: str, writes: e.Writes, defaults: dict[str, Stored], at: int) -> Scope:
    """Input is what a task of START wrote."""
    scope = thread.scopes.get(path) or thread.scopes.setdefault(path, Scope())
    if scope.run != thread.run:
        scope.run, scope.visits = thread.run, {}
    if defaults:
        scope.values = defaults | scope.values
    scope.held, scope.last = {}, []
    _open_step(thread, path, scope, (START,), at, "input")
    (task,) = scope.tasks.values()
    task.state, task.writes = "wrote", resolved(scope.values, writes)
    return scope


def _task(thread: Thread, id: str, waits: list[str] | None = None) -> Task:
    """The task, which has run again: questions that it no longer waits for are withdrawn."""
    task = thread.scopes[path := id.rpartition("|")[0]].tasks[id]
    if thread.step_index and id not in thread.step_index.awake.get(path, (id,)):
        thread.step_index = None  # it was run without a reason that the index knows
    if before := task.waits or task.waited:
        questions.withdraw(thread, set(before).difference(waits) if waits else before)
    task.waits, task.waited = waits, None
    return task


def _drop_writes(thread: Thread, task: Task) -> None:
    if task.previewed:
        thread.scopes[path_of(task.id)].preview = None
    thread.step_index = None
    task.writes, task.goto, task.changes, task.previewed = None, None, None, False


def _forget_calls(thread: Thread, tasks: Iterable[str]) -> None:
    """An earlier call of a kept state left these tasks unfinished. The next call's tasks get the same ids."""
    if within := tuple(task + end for task in tasks for end in "/|"):
        thread.calls = {id: calls for id, calls in thread.calls.items() if not f"{id}/".startswith(within)}
        thread.results = {id: end for id, end in thread.results.items() if not id.startswith(within)}


@folds
def subgraph_started(thread: Thread, event: e.SubgraphStarted, at: int) -> None:
    if event.path in thread.scopes:
        _forget_calls(thread, thread.scopes[event.path].tasks)
    scope = take_input(thread, event.path, event.writes, event.defaults, at)
    scope.call, scope.graph = call_id(event.task, event.slot), event.graph
    scope.visits_before = visits_in(scope, thread.run)
    (start,) = scope.tasks.values()
    input = {key: value for key, value, _ in start.writes or ()}
    thread.calls.setdefault(event.task, {})[event.slot] = input if input or event.graph else None
    if event.path.startswith(event.task):
        thread.scopes[path_of(event.task)].children.append(event.path)


@folds
def node_completed(thread: Thread, event: e.NodeCompleted, at: int) -> None:
    scope = thread.scopes[event.task.rpartition("|")[0]]
    task = scope.tasks[event.task]
    if (task.waits is not None or task.waited) and not event.restated:
        _task(thread, event.task)
    if task.writes:  # an edit or a deploy replaces them
        _drop_writes(thread, task)
    task.writes = resolved(scope.values, event.writes)
    task.goto = event.goto
    if task.state in ("handling", "handled"):
        task.state = "handled"
    else:
        task.state = "done" if event.routed else "wrote"
        task.error = None


@folds
def node_routed(thread: Thread, event: e.NodeRouted, at: int) -> None:
    task = _task(thread, event.task)
    task.state, task.error = "done", None
    task.goto = [*(task.goto or ()), *event.goto]


@folds
def node_failed(thread: Thread, event: e.NodeFailed, at: int) -> None:
    path = path_of(event.task)
    task = thread.scopes[path].tasks[event.task]
    if event.keeps_waits:
        task.waited = task.waits or task.waited
    task.waits = thread.step_index = None
    task.failures = task.failures + 1 if event.then == "retry" else 0
    if task.state != "handling":  # a handler is always told the node's own error
        task.error = event.error
    if event.then == "handle":
        task.state = "handling"
    elif event.then == "rewrite" and task.node != START:
        _drop_writes(thread, task)
        task.state = "open"
    if path == ROOT and event.then in ("fail", "rewrite") and thread.undo is None:
        thread.failure = event.error
    if event.escaped:
        void(thread, event.escaped, at)
    _renew_attempts(thread, event.task)


def _renew_attempts(thread: Thread, context: str) -> None:
    """The subtasks under a context that has failed get all their attempts when it runs again."""
    for call in [call for call in thread.retries if call.startswith((f"{context}/", f"{context}|"))]:
        del thread.retries[call]


@folds
def attempt_failed(thread: Thread, event: e.AttemptFailed, at: int) -> None:
    call = call_id(event.task, event.slot)
    _renew_attempts(thread, call)
    thread.retries[call] = (thread.retries.get(call, (0,))[0] + 1, event)


@folds
def node_paused(thread: Thread, event: e.NodePaused, at: int) -> None:
    before, waits = thread.scopes[path_of(event.task)].tasks[event.task].waits or [], list[str]()
    for wait in event.waits:
        waits += [wait] if isinstance(wait, str) else before[slice(*wait)]
    task = _task(thread, event.task, waits)
    if task.state != "handling":
        task.error = None


@folds
def node_skipped(thread: Thread, event: e.NodeSkipped, at: int) -> None:
    task = _task(thread, event.task)
    _drop_writes(thread, task)
    task.state = "skipped"
    if task.error is not None and thread.failure == task.error:
        thread.failure = None


@folds
def step_ended(thread: Thread, event: e.StepEnded, at: int) -> None:
    scope = thread.scopes[event.path]
    tasks = scope.tasks.values()
    scope.values = after_writes(scope.values, tasks, event.changes)
    targets: list[e.Target] = [*event.next]
    visits = scope.visits
    last: list[str] = []
    for task in tasks:
        if task.node not in last:
            last.append(task.node)
            visits[task.node] = visits.get(task.node, 0) + 1
        for target in task.goto or ():
            if type(target) is e.Sent:
                targets.append(target)
    scope.last = last
    scope.held = event.held
    thread.crashes = 0
    if thread.received:
        signals.consume(thread, event.path, scope)
    _open_step(thread, event.path, scope, targets, at, "loop")


@folds
def step_paused(thread: Thread, event: e.StepPaused, at: int) -> None:
    thread.scopes[event.path].preview = event.changes
    for task in written(thread.awake(event.path)):
        task.previewed = True


def written(tasks: Iterable[Task]) -> list[Task]:
    return [task for task in tasks if task.writes and task.node != START]


@folds
def state_updated(thread: Thread, event: e.StateUpdated, at: int) -> None:
    scope = thread.scopes.setdefault(event.path, Scope(step=-1))
    before, scope.values = scope.values, after_writes(scope.values, (), event.patch)
    thread.edits += 1
    thread.step_index = None
    if event.next is None:
        old, new = ({key: values.get(key) for key in event.patch} for values in (before, scope.values))
        scope.edit = (old, new) if any(task.waits for task in scope.tasks.values()) else None
        parent = scope.parent if event.is_copy else scope.checkpoint
        mark_checkpoint(thread, scope, at, event.source)
        scope.parent = parent
        if event.added:
            sends = sum(task.sent is not None for task in scope.tasks.values())
            _schedule(thread, event.path, scope, event.added, sends)
            thread.ended = None
        elif not thread.scopes[ROOT].tasks:
            thread.ended = thread.ended or "done"
        return
    # A task that is withdrawn before it ran keeps its id for its next turn.
    tasks = scope.tasks.values()
    for node in {task.node for task in tasks if task.state in FINISHED or task.node in event.as_nodes}:
        scope.visits[node] = scope.visits.get(node, 0) + 1
    if event.visits is not None:
        scope.visits = event.visits.copy()
    for path, visits in event.kept.items():
        withdraw_step(thread, path, kept := thread.scopes[path])
        kept.call, kept.visits = "", visits.copy()
    scope.last, scope.held = event.as_nodes, event.held
    signals.consume(thread, event.path, scope)
    _open_step(thread, event.path, scope, event.next, at, event.source)
    if event.path == ROOT:
        thread.failure = None
        if thread.ended != "cancelled":
            thread.ended = None if event.next else "done"


def position_of(scope: Scope) -> e.Position:
    tasks = [
        e.Scheduled(task.id, task.node, task.sent, (task.writes or []) if task.node == START else [])
        for task in scope.tasks.values()
    ]
    return e.Position(
        checkpoint=scope.checkpoint,
        step=scope.step,
        values=scope.values,
        tasks=tasks,
        visits=scope.visits.copy(),
        held=scope.held,
        last=scope.last,
        run=scope.run,
        call=scope.call,
        children=scope.children.copy(),
        graph=scope.graph,
        parent=scope.parent,
    )


def scope_at(position: e.Position, opened: int) -> Scope:
    tasks = {
        t.id: Task(t.id, t.node, None, "wrote", t.input) if t.node == START else Task(t.id, t.node, t.sent)
        for t in position.tasks
    }
    for index, task in enumerate(task for task in tasks.values() if task.sent):
        task.index = index
    return Scope(
        values=position.values,
        tasks=tasks,
        visits=position.visits.copy(),
        held=position.held,
        last=position.last,
        step=position.step,
        checkpoint=position.checkpoint,
        opened=opened,
        run=position.run,
        call=position.call,
        children=position.children.copy(),
        graph=position.graph,
        parent=position.parent,
        redone=True,
    )
