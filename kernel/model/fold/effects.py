"""Folds of the effect ledger. `decide/effects.py` has the table of its states."""

from typing import Any

from msgspec.structs import replace

from foldline.kernel.model import events as e
from foldline.kernel.model.fold.table import folds
from foldline.kernel.model.ids import call_id, path_of
from foldline.kernel.model.thread import Effect, Thread, around, start_of

_UNSETTLED = frozenset({"intended", "in_doubt", "not_done", "retrying"})
_LONGEST_PAUSE = 3600
RECONCILE_RAISED = "; and reconcile raised "


def _of(thread: Thread, event: e.EffectEvent, at: int) -> Effect:
    id = call_id(event.task, event.slot)
    effect = thread.effects.get(id)
    if effect is None:
        if getattr(event, "undoes", None) is None:
            _index(thread, event.task, id)
        effect = Effect(id, event.task, event.slot, event.key, thread.run, thread.request, "void", at)
    return effect


def _index(thread: Thread, context: str, call: str) -> None:
    """Lists the effect under each context, task and subgraph call that it is made in."""
    for outer in around(thread, context):
        thread.under.setdefault(outer, []).append(call)
    while (path := path_of(context)) and (scope := thread.scopes.get(path)) and (context := scope.call):
        if context not in thread.starts:
            caller, _, slot = context.rpartition("/")
            thread.starts[context] = start_of(
                thread.calls.get(caller, {}).get(slot), scope.visits_before, path
            )


def _move(thread: Thread, old: Effect, at: int, **changes: Any) -> None:
    _put(thread, replace(old, at=at, **changes))


def _put(thread: Thread, new: Effect) -> None:
    thread.effects[new.id] = new
    if new.state in _UNSETTLED or new.dispute is not None:
        thread.unsettled[new.id] = None
    else:
        thread.unsettled.pop(new.id, None)


def void(thread: Thread, call: str, at: int) -> None:
    """A sure failure that escaped its node does not bind the node's next try."""
    if (effect := thread.effects.get(call)) is None:  # it is a child's
        thread.recorded.pop(call, None)
    elif effect.state == "failed":
        _move(thread, effect, at, state="void", tries=0)


def keep(thread: Thread) -> None:
    """Makes the completed effects of the current run final, and its finished children."""
    for effect in list(thread.effects.values()):
        if effect.undoable and effect.state == "completed" and effect.run == thread.run:
            _move(thread, effect, effect.at, undoable=False, kept=True)
    for id, child in thread.children.items():
        if child.end and child.end.status == "done" and not child.kept:
            thread.children[id] = replace(child, kept=True)


@folds
def effects_kept(thread: Thread, event: e.EffectsKept, at: int) -> None:
    thread.recorded[call_id(event.task, event.slot)] = None
    keep(thread)


def plan_reconciliation(thread: Thread, at: int) -> None:
    """Providers are asked again after pauses that double, and as soon as NOT_DONE would count."""
    doubts = [doubt for doubt in thread.doubts() if not doubt.dispute]
    times = [doubt.settles_at or at for doubt in doubts if doubt.settles_at or doubt.repeatable]
    thread.asks = thread.asks + 1 if times else 0
    pause = min(2 ** min(thread.asks - 1, 16), _LONGEST_PAUSE) * 1_000_000
    thread.ask_at = min([at + pause, *(time for time in times if time > at)]) if times else None


@folds
def intended(thread: Thread, event: e.EffectIntended, at: int) -> None:
    effect = replace(_of(thread, event, at))  # a copy
    if event.args is not None:
        effect.args, effect.origin, effect.undoes = event.args, event.origin, event.undoes
        effect.names = event.names
    effect.unsure, effect.state, effect.at = effect.state == "in_doubt", "intended", at
    effect.key, effect.attempt, effect.tries = event.key, event.attempt, effect.tries + 1
    effect.business, effect.undoable, effect.idempotent = event.business, event.undoable, event.idempotent
    effect.last, effect.deadline, effect.settles_at = event.last, event.deadline, event.settles_at
    effect.manual = effect.kept = False
    _put(thread, effect)
    if event.business:
        holder = thread.effects[thread.keys.get(event.key, effect.id)]
        if holder.id != effect.id:  # a call of this thread that did not happen makes way
            _move(thread, holder, at, state="void")
        thread.keys[event.key] = effect.id
    if effect.undoes:
        _move(thread, thread.effects[effect.undoes], at, undone_by=effect.id)


def _person(event: e.EffectCompleted | e.EffectFailed | e.EffectNotDone) -> str | None:
    return event.actor or "" if event.by == "person" else None


@folds
def completed(thread: Thread, event: e.EffectCompleted, at: int) -> None:
    effect = replace(_of(thread, event, at))  # a copy
    thread.completions += 1
    effect.state = state = "compensated" if effect.state == "compensated" else "completed"
    effect.order = effect.order if event.corrects else thread.completions
    effect.result, effect.resolved_by, effect.unsure, effect.at = event.result, _person(event), False, at
    _put(thread, effect)
    if event.corrects and effect.copy:
        _move(thread, thread.effects[effect.copy], at, result=event.result)
    if effect.undoes:
        _move(thread, thread.effects[effect.undoes], at, state="compensated")
    elif thread.undo and not thread.undo.compensates:
        keep(thread)
    elif (
        thread.ended == "cancelled" and state == "completed" and effect.undoable and effect.run == thread.run
    ):
        thread.ended = None  # it turns out to have happened after all, so there is more to undo


@folds
def failed(thread: Thread, event: e.EffectFailed, at: int) -> None:
    effect = _of(thread, event, at)
    if event.by != "caller":  # it speaks for every attempt
        effect = replace(effect, unsure=False, resolved_by=_person(event))
    state = "in_doubt" if effect.unsure else "failed" if event.final else "retrying"
    _move(thread, effect, at, state=state, error=event.error)
    _link(thread, event)
    if state == "failed" and not effect.dispute and thread.keys.get(effect.key) == effect.id:
        del thread.keys[effect.key]
    if not event.seen:
        void(thread, effect.id, at)


@folds
def in_doubt(thread: Thread, event: e.EffectInDoubt, at: int) -> None:
    _move(thread, _of(thread, event, at), at, state="in_doubt", reason=event.reason, manual=event.manual)


@folds
def result_declared(thread: Thread, event: e.ResultDeclared, at: int) -> None:
    effect = _of(thread, event, at)
    _move(thread, effect, effect.at, result_schema=event.schema)


@folds
def reconcile_failed(thread: Thread, event: e.ReconcileFailed, at: int) -> None:
    effect = _of(thread, event, at)
    reason = (effect.reason or "").partition(RECONCILE_RAISED)[0]
    _move(thread, effect, effect.at, reason=reason + RECONCILE_RAISED + event.error)


@folds
def not_done(thread: Thread, event: e.EffectNotDone, at: int) -> None:
    effect = _of(thread, event, at)
    if event.by == "caller" and effect.unsure:  # it speaks only for its own attempt
        _move(thread, effect, at, state="in_doubt")
    else:
        tries = 0 if event.by in ("person", "retry") else effect.tries
        _move(thread, effect, at, state="not_done", unsure=False, tries=tries, resolved_by=_person(event))


@folds
def disputed(thread: Thread, event: e.EffectDisputed, at: int) -> None:
    effect = _of(thread, event, at)
    thread.disputes += effect.dispute is None
    _move(thread, effect, at, dispute=event.reason, disputed=event.attempt)
    if event.reclaims:
        thread.keys[effect.key] = effect.id


@folds
def dispute_closed(thread: Thread, event: e.DisputeClosed, at: int) -> None:
    effect = _of(thread, event, at)
    thread.disputes -= effect.dispute is not None
    _move(thread, effect, at, dispute=None)
    if effect.state in ("failed", "void") and thread.keys.get(effect.key) == effect.id:
        del thread.keys[effect.key]


@folds
def reused(thread: Thread, event: e.EffectReused, at: int) -> None:
    _move(thread, _of(thread, event, at), at, state="reused", key=event.key, result=event.result)
    _link(thread, event)


def _link(thread: Thread, event: e.EffectReused | e.EffectFailed) -> None:
    if event.original:
        original, taker = thread.effects[event.original], thread.effects[call_id(event.task, event.slot)]
        _move(thread, original, original.at, copy=taker.id)
        thread.has_copies = True
        _move(thread, taker, taker.at, args=original.args, origin=original.origin, names=original.names)


@folds
def shared(thread: Thread, event: e.EffectShared, at: int) -> None:
    _move(thread, _of(thread, event, at), at, shared_with=event.thread)
