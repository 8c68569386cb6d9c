"""Folds of owners, runs and what tasks record."""

from msgspec.structs import replace

from foldline.kernel.model import events as e
from foldline.kernel.model.fold import children, questions, signals, step_index
from foldline.kernel.model.fold.effects import keep, plan_reconciliation
from foldline.kernel.model.fold.steps import scope_at, take_input, withdraw_step
from foldline.kernel.model.fold.table import folds
from foldline.kernel.model.ids import ROOT, call_id, path_of, task_of
from foldline.kernel.model.thread import Request, Thread, Undo


@folds
def graph_used(thread: Thread, event: e.GraphUsed, at: int) -> None:
    thread.graph, thread.shape, thread.shape_at = event.graph, event.shape, at
    thread.version, thread.state_version = event.version, max(thread.state_version, event.version)
    if event.migration > thread.least_version:
        thread.least_version = event.migration
    thread.seed = thread.seed or f"{at}.{thread.position}"


@folds
def search_declared(thread: Thread, event: e.SearchDeclared, at: int) -> None:
    thread.search = event.keys


@folds
def claimed(thread: Thread, event: e.Claimed, at: int) -> None:
    if thread.owner:
        thread.crashes += 1
    thread.owner, thread.queued_at, thread.not_before = event.owner, None, 0
    thread.caller = event.call
    if event.call:
        thread.invocations[event.call] = thread.run
    thread.failure = None


@folds
def released(thread: Thread, event: e.Released, at: int) -> None:
    thread.owner = None
    thread.crashes = 0
    if thread.unsettled or thread.asks:
        plan_reconciliation(thread, at)
    if thread.questions:
        step_index.update(thread)


@folds
def erased(thread: Thread, event: e.Erased, at: int) -> None:
    blank = Thread(thread.id, thread.position, thread.hash, erased=not event.reusable)
    blank.spent, blank.forgotten = event.keys, event.requests
    for field in Thread.__struct_fields__:
        setattr(thread, field, getattr(blank, field))


@folds
def noted(thread: Thread, event: e.Noted, at: int) -> None:
    if event.data is None:
        thread.notes.pop(event.topic, None)
    else:
        thread.notes[event.topic] = event.data


def _enter_run(thread: Thread, run: int, event: e.RunStarted | e.Forked) -> None:
    if thread.request is not None and thread.ended is None and run != thread.run:
        thread.requests[thread.request] = replace(thread.requests[thread.request], replaced=True)
    if run != thread.run:
        thread.queue, thread.queued_at, thread.not_before = None, None, 0
    thread.run, thread.request, thread.config = run, event.request, event.config
    thread.ended = thread.failure = thread.undo = None
    if thread.owner and thread.caller:
        thread.invocations[thread.caller] = run


@folds
def run_started(thread: Thread, event: e.RunStarted, at: int) -> None:
    thread.runs += 1
    _enter_run(thread, thread.runs, event)
    if event.request is not None:
        thread.requests[event.request] = Request(thread.run, event.digest)
    (start,) = take_input(thread, ROOT, event.writes, event.defaults, at).tasks.values()
    start.changes = event.changes


@folds
def forked(thread: Thread, event: e.Forked, at: int) -> None:
    _enter_run(thread, event.run, event)
    thread.state_version = event.state_version
    withdraw_step(thread, ROOT, thread.scopes[ROOT])
    thread.checkpoints += 1  # a number of its own, so that the fork's questions get new ids
    thread.scopes = {path: scope_at(place, thread.checkpoints) for path, place in event.positions.items()}
    thread.calls = {context: slots.copy() for context, slots in event.calls.items()}
    thread.results = event.results.copy()
    signals.rewind(thread, event)
    for scope in thread.scopes.values():
        context, _, slot = scope.call.rpartition("/")
        caller = thread.scopes.get(path_of(context))
        if context and caller and task_of(context) in caller.tasks:  # format 1 did not list the calls
            thread.calls.setdefault(context, {}).setdefault(slot, None)
    if not thread.scopes[ROOT].tasks:
        thread.ended = "done"


@folds
def run_completed(thread: Thread, event: e.RunCompleted, at: int) -> None:
    thread.ended = "done"


@folds
def run_failed(thread: Thread, event: e.RunFailed, at: int) -> None:
    thread.failure = event.error


@folds
def retry_requested(thread: Thread, event: e.RetryRequested, at: int) -> None:
    thread.failure = None


@folds
def cancel_requested(thread: Thread, event: e.CancelRequested, at: int) -> None:
    reason = "cancelled" + ("" if event.compensate else " without compensation")
    reason += f" by {event.actor}" if event.actor else ""
    reason += f": {event.comment}" if event.comment else ""
    _begin_undo(thread, Undo(reason, False, event.actor, event.compensate))
    if not event.compensate:
        keep(thread)


@folds
def run_aborted(thread: Thread, event: e.RunAborted, at: int) -> None:
    _begin_undo(thread, Undo(event.reason, aborted=True))


def _begin_undo(thread: Thread, undo: Undo) -> None:
    thread.undo = undo
    thread.queue, thread.queued_at, thread.not_before = None, None, 0  # undoing waits for nothing
    thread.ended = thread.failure = None
    questions.close_all(thread)
    children.cancel_children(thread, undo.compensates)


@folds
def run_cancelled(thread: Thread, event: e.RunCancelled, at: int) -> None:
    thread.ended, thread.failure = "cancelled", None
    scope = thread.scopes[ROOT]
    scope.preview = None
    if scope.source == "input":
        thread.cancelled_input = [write for task in scope.tasks.values() for write in task.writes or ()]
    withdraw_step(thread, ROOT, scope)


@folds
def value_recorded(thread: Thread, event: e.ValueRecorded, at: int) -> None:
    thread.recorded[call_id(event.task, event.slot)] = event.value


@folds
def call_started(thread: Thread, event: e.CallStarted, at: int) -> None:
    thread.calls.setdefault(event.task, {})[event.slot] = None


@folds
def call_completed(thread: Thread, event: e.CallCompleted, at: int) -> None:
    call = call_id(event.task, event.slot)
    thread.results[call] = event
    if event.unmet:  # they are now the caller's to account for
        thread.under[call] = [effect for effect in thread.under[call] if effect not in event.unmet]


@folds
def call_delivered(thread: Thread, event: e.CallDelivered, at: int) -> None:
    call = call_id(event.task, event.slot)
    thread.results[call] = replace(thread.results[call], after=event.after)


@folds
def call_failed(thread: Thread, event: e.CallFailed, at: int) -> None:
    thread.results[call_id(event.task, event.slot)] = event
