"""The end of a step, and whether a graph goes on after it."""

from collections.abc import Collection, Container, Iterable, Sequence
from itertools import count
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from foldline.kernel.control import ParentCommand
from foldline.kernel.decide import effects, interrupts, runs
from foldline.kernel.errors import GraphRecursionError
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.fold.steps import written
from foldline.kernel.model.ids import ROOT, START, path_of
from foldline.kernel.model.thread import FINISHED, Scope, Task, Thread
from foldline.kernel.plan import races
from foldline.kernel.plan.graph import Codec, Plan
from foldline.kernel.plan.reducing import still_holds
from foldline.kernel.plan.step_end import StepEnd, end_of_step
from foldline.kernel.values import freeze_error

Verdict = Literal["done", "paused", "failed", "stopped", "drained"]
"""A graph is "stopped" by a cancel, an abort, a dispute or a doubt that no task waits for."""


class Outcome(Struct, frozen=True):
    """How a task's attempts ended."""

    task: Task  # as it stands before these events
    events: list[e.Event]
    error: BaseException | None = None
    escape: ParentCommand | None = None


class CallerState(Struct, frozen=True):
    """What the caller that runs a graph knows, and the log does not."""

    path: str
    codec: Codec
    last_step: int  # that the recursion limit allows
    recursion_limit: int
    revisits: bool = False  # paused tasks run once, although nothing has been answered
    tried: Container[str] = ()  # paused tasks that have run in this call, and doubts that it cannot settle
    streams: bool = False  # it needs to see a step that ends
    error: BaseException | None = None  # of the first task that failed
    escaped: bool = False  # a task has addressed the parent graph
    leaving: bool = False  # the caller has gone
    draining: bool = False


class Progress(Struct, frozen=True):
    """With no verdict, the graph goes on."""

    verdict: Verdict | None = None
    error: BaseException | None = None
    ended: Scope | None = None  # the step that ended, with its tasks and the state before it
    tasks: list[Task] | None = None  # to run next, if a step has just been scheduled


GO_ON, DRAINED = Progress(), Progress("drained")


def runnable(plan: Plan, thread: Thread, path: str, revisits: bool, tried: Container[str]) -> list[Task]:
    """A paused task runs again when a wait has closed; or once, to see whether its pause still holds."""
    scope = thread.scopes[path]
    if scope.breakpoint in thread.questions:
        return []
    tasks = []
    for task in scope.tasks.values() if revisits else thread.awake(path):
        if (waits := task.waits) is None:
            if task.state not in FINISHED:
                tasks.append(task)
        elif not all(map(thread.is_open, waits)) or (
            task.id not in tried and (revisits or not thread.unsettled.keys().isdisjoint(waits))
        ):
            tasks.append(task)
    if plan.has_races and (won := races.won(plan, scope)):
        return [task for task in tasks if plan.nodes[task.node].race not in won]
    return tasks


def record(tx: Tx, outcomes: Iterable[Outcome]) -> None:
    for outcome in outcomes:
        for event in outcome.events:
            if type(event) is e.NodePaused:
                tx.emit(_shortened(tx.thread, event))
            elif type(event) is not e.RunAborted or tx.thread.undo is None:
                tx.emit(event)


def _shortened(thread: Thread, pause: e.NodePaused) -> e.NodePaused:
    """Refers to the task's last pause. Else each answer to one of many questions would log all the others."""
    before = thread.scopes[path_of(pause.task)].tasks[pause.task].waits
    if not before:
        return pause
    places: dict[object, int] = dict(zip(before, count()))
    waits: list[str | tuple[int, int]] = []
    for wait in pause.waits:
        if (place := places.get(wait)) is None:
            waits.append(wait)
        elif waits and isinstance(last := waits[-1], tuple) and last[1] == place:
            waits[-1] = last[0], place + 1
        else:
            waits.append((place, place + 1))
    return e.NodePaused(pause.task, waits)


def tasks_after(scope: Scope, path: str, outcomes: Sequence[Outcome]) -> Collection[Task]:
    """The step's tasks as they will be once the outcomes are logged. The scope does not change."""
    tasks = scope.tasks | {outcome.task.id: replace(outcome.task) for outcome in outcomes}
    record(Tx(Thread("", scopes={path: Scope(scope.values, tasks)}), 0), outcomes)
    return tasks.values()


def awaits_input_step(thread: Thread) -> bool:
    """Whether the run's input is logged and not yet applied, and nothing stands in the way of that."""
    scope = thread.scopes[ROOT]
    untouched = scope.source == "input" and [task.state for task in scope.tasks.values()] == ["wrote"]
    return untouched and not (thread.stopping or thread.questions or thread.failure)


def begin(tx: Tx, plan: Plan, end: StepEnd | None, caller: CallerState) -> Progress:
    """Applies input in the commit that logs it, unless START has routers, which must run first."""
    if plan.nodes[START].routers:
        return GO_ON
    (start,) = tx.thread.scopes[caller.path].tasks
    tx.emit(e.NodeRouted(start))
    return finish(tx, plan, (), end, caller)


def finish(
    tx: Tx, plan: Plan, outcomes: Iterable[Outcome], end: StepEnd | None, caller: CallerState
) -> Progress:
    """Logs the last outcomes of a graph's tasks. Then ends the step, and says whether to go on.

    If users' reducers or predicates have a say in the step's `end`, the caller has worked it out.
    """
    record(tx, outcomes)
    thread, path, error = tx.thread, caller.path, caller.error
    if thread.undo is not None or thread.disputes:
        return Progress("stopped", error)
    scope, ended = thread.scopes[path], None
    if end is None:
        end = _while_blocked(plan, thread, path) if thread.step_index else None
        end = end or end_of_step(plan, caller.codec, scope, path, scope.tasks.values())
    if thread.by_deadline and not path:  # a subgraph's deadline wakes the task that calls it
        interrupts.expire(tx)
    held_up = error or caller.escaped or not scope.tasks or (thread.unsettled and thread.doubts(path))
    if end.event is not None and not held_up:
        ended = replace(scope) if caller.streams else None
        tx.emit(end.event)
        if end.stop is not None:
            tx.emit(interrupts.breakpoint(thread, path, end.stop.node, end.stop.value))
            error = end.stop.error
        elif scope.tasks and scope.step <= caller.last_step and not (caller.leaving or caller.draining):
            return Progress(None, None, ended, None if plan.has_races else [*scope.tasks.values()])
    elif end.refusal is not None and not held_up:
        error = end.refusal.error
        tx.emit(e.NodeFailed(end.refusal.task.id, freeze_error(error), "rewrite"))
    verdict, error = _verdict(plan, thread, caller, error, end.event is not None and not held_up)
    if verdict is not None:
        if error and not path and thread.failure is None:
            tx.emit(e.RunFailed(freeze_error(error)))
        if end.changes is not None and not (end.refusal and held_up) and written(thread.awake(path)):
            tx.emit(e.StepPaused(end.changes, path))
        if not path:
            verdict = _end_call(tx, verdict, caller.tried)
    return Progress(verdict, error, ended)


def _while_blocked(plan: Plan, thread: Thread, path: str) -> StepEnd | None:
    """How a step with blocked tasks stands, if that follows from the few tasks that have just run."""
    if not thread.has_blocked_tasks(path):
        return None
    if not (tasks := written(thread.awake(path))):
        return StepEnd()
    preview = thread.scopes[path].preview
    return StepEnd(preview.copy()) if preview and still_holds(plan, preview, tasks) else None


def _verdict(
    plan: Plan, thread: Thread, caller: CallerState, error: BaseException | None, is_new: bool
) -> tuple[Verdict | None, BaseException | None]:
    """`is_new`: the open step has only just been scheduled."""
    scope = thread.scopes[caller.path]
    if error:
        return "failed", error
    if caller.escaped:
        return "drained", None
    if scope.breakpoint in thread.questions:
        return "paused", None
    if scope.step > caller.last_step:
        return "failed", _too_deep(plan, thread, caller.recursion_limit)
    if not scope.tasks:
        return "paused" if thread.unsettled and thread.doubts(caller.path) else "done", None
    if caller.leaving:
        return "drained", None
    if is_new or runnable(plan, thread, caller.path, caller.revisits, caller.tried):
        return "drained" if caller.draining else None, None
    return "paused", None


def _too_deep(plan: Plan, thread: Thread, limit: int) -> GraphRecursionError:
    return GraphRecursionError(
        f"Recursion limit of {limit} reached by graph {plan.name!r}{thread.id and ' in thread '}{thread.id}. "
        "If it needs more steps, raise recursion_limit in the config"
    )


def _end_call(tx: Tx, verdict: Verdict, tried: Container[str]) -> Verdict:
    """Releases the thread in the commit that brings the verdict, unless doubts are yet to be tried."""
    thread = tx.thread
    if verdict == "done":
        effects.close_unfinished(tx)
        tx.emit(e.RunCompleted())
    elif verdict == "paused" and thread.unsettled and any(x.id not in tried for x in thread.doubts()):
        return "stopped"
    runs.release(tx)
    return verdict


def after_ledger(tx: Tx, error: BaseException | None, failure: Exception | None) -> Progress:
    """After doubts were tried and compensations made. `failure` is that of a compensation."""
    thread = tx.thread
    if failure:
        tx.emit(e.RunFailed(freeze_error(failure)))
    elif thread.undoing and not thread.doubts():
        if not effects.to_undo(thread):
            effects.close_unfinished(tx)
            tx.emit(e.RunCancelled())
        elif not thread.delays():  # a late result came meanwhile
            return Progress("stopped", error)
    elif not thread.stopping:
        return Progress(None, error)
    runs.release(tx)
    return Progress("stopped", failure or error)
