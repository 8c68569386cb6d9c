"""Every state of an effect, and every move between them.

    state        means                              next
    (none)       never called                       intended, reused
    intended     an attempt is, or was, under way   completed, retrying, failed, in_doubt, not_done
    retrying     surely failed; `retry` has more    intended; void, if another call takes its key
    failed       surely failed; a replay raises it  void, if the failure escapes the node
    void         as if never called                 intended, reused
    in_doubt     may or may not have happened       completed, not_done, failed; intended if idempotent
    not_done     found not to have happened         the same; failed, if `retry` has no more
    completed    happened; a replay returns it      compensated; not_done or completed, by a person
    reused       another call holds its key         -
    compensated  happened and was undone            -

An outcome speaks only for its own attempt. One that contradicts what was settled meanwhile marks
the effect as disputed, in whatever state it is, and that stops the thread until a person resolves it.
"""

import shlex
from collections.abc import Callable, Container
from itertools import takewhile
from typing import Any, Literal, Protocol

from msgspec import Struct

from foldline.kernel.control import NOT_DONE, RetryPolicy, default_retry_on, micros
from foldline.kernel.decide import keys
from foldline.kernel.decide.interrupts import SchemaCheck
from foldline.kernel.errors import (
    AttemptsExhausted,
    EffectInDoubt,
    InvalidArgument,
    NotFound,
    StateConflict,
    ThreadBusy,
    ThreadErased,
)
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.ids import hashed, node_of
from foldline.kernel.model.quotas import Quota
from foldline.kernel.model.thread import Call, Effect, Thread
from foldline.kernel.values import Stored, digest, freeze_error, plain, same

_DEFAULT_RETRY = RetryPolicy()


class ResultType(Protocol):
    """What an effect is declared to return."""

    @property
    def schema(self) -> Stored: ...

    def problem(self, result: Stored) -> str | None:
        """Why the result does not fit the schema."""

    def restore(self, result: Any) -> Any:
        """A result that a person entered as JSON, as an instance of the type."""


class Policy(Struct, frozen=True, eq=False, weakref=True):
    """What `@effect` was told."""

    name: str
    origin: str
    function: Callable[..., Any]
    key: Callable[..., Any] | None = None
    timeout: float | None = None
    fails_on: tuple[type[BaseException], ...] = ()
    idempotent: bool = False
    retry: RetryPolicy | None = None
    reconcile: Callable[..., Any] | None = None
    settle: float = 60.0
    compensate: "Policy | None" = None
    returns: ResultType | None = None
    quota: Quota | None = None
    transactional: bool = False  # `function` takes a connection first; see driver/transactions.py
    parameters: tuple[str, ...] = ()  # the names of the arguments that are logged by position

    def arguments_of(self, effect: Effect) -> Stored:
        """Its logged arguments as today's function takes them: by name, if a deploy has moved a parameter."""
        args, kwargs = effect.args
        names = [name for name in self.parameters if name in effect.names or name not in ("self", "cls")]
        if all(name not in names or names.index(name) == place for place, name in enumerate(effect.names)):
            return effect.args
        named = dict(zip(effect.names, args, strict=False))
        first = [named.pop(name) for name in takewhile(named.__contains__, names)]
        return [first + args[len(effect.names) :], kwargs | named]

    @property
    def attempts(self) -> RetryPolicy:
        return self.retry or _DEFAULT_RETRY

    def due(self, effect: Effect) -> int:
        """When its next attempt may start. The jitter is the same for every process that asks."""
        chance = int(hashed(effect.key, effect.at)[:8], 16) / 16**8
        return effect.at + micros(self.attempts.pause(effect.tries, chance))

    def retries(self, error: Exception, tries: int) -> bool:
        """Whether a sure failure is tried anew: only if the effect has a `retry` of its own."""
        retry = self.retry
        if retry is None or tries >= retry.max_attempts:
            return False
        return retry.retry_on is default_retry_on or retry.covers(error)


class Failure(Struct, frozen=True):
    """The verdict that a call in doubt surely failed."""

    error: Stored
    final: bool = True


Move = Literal[
    "call",
    "return",
    "raise",
    "doubt",  # log that the attempt was cut off
    "ask",  # reconcile
    "give_up",
    "stop",  # for a person, or a late result
    "refuse",
    "back_off",  # before the next attempt
    "admit",  # wait for its rate and concurrency limits
    "share",  # another call holds the business key
    "halt",  # the run is stopping
]

_MOVES: dict[str, Move] = {
    "void": "call",
    "retrying": "call",
    "intended": "doubt",
    "failed": "raise",
    "completed": "return",
    "reused": "return",
    "compensated": "refuse",
}


def next_move(effect: Effect | None, policy: Policy, asked: bool) -> Move:
    """What a caller that has no attempt under way does with what the log holds."""
    if effect is None:
        return "call"
    if effect.dispute is not None:
        return "stop"
    more = effect.tries < policy.attempts.max_attempts
    if effect.state == "not_done":
        return "call" if more else "give_up"
    if effect.state == "in_doubt":
        if policy.idempotent and effect.idempotent and more and not effect.manual:
            return "call"
        return "ask" if policy.reconcile and not asked else "stop"
    return _MOVES[effect.state]


def ref(effect: Effect, attempt: int | None = None) -> tuple[str, str, str, int]:
    """The fields with which every event about this effect begins."""
    return effect.task, effect.slot, effect.key, effect.attempt if attempt is None else attempt


class Caller(Struct, frozen=True):
    """What the caller of an effect has done about it, and may do."""

    asked: bool = False  # it has reconciled since the last attempt
    backed_off: bool = False
    only_doubts: bool = False  # a call that is found not to have happened is left to its node
    active: Container[str] = ()  # calls that the run's tasks are working on
    skew: int = 0  # how far the database's clock is ahead of the caller's, in microseconds
    admitted: bool = True  # by the effect's limits


def advance(tx: Tx, call: Call, policy: Policy, caller: Caller) -> tuple[Move, Effect | None]:
    """Takes an effect as far as the log alone can. With "call", the intent is among the events."""
    thread = tx.thread
    while True:
        effect = thread.effects.get(call.id)
        if caller.only_doubts and effect and not effect.unknown:
            return "return", effect
        move = next_move(effect, policy, caller.asked)
        if effect and move == "doubt":
            doubted(tx, effect, effect.attempt, "its node was stopped during the call")
        elif effect and move == "give_up":
            tx.emit(given_up(effect, f"its {effect.tries} attempts are used up"))
        elif move != "call":
            return move, effect
        elif effect and effect.tries and effect.state != "not_done" and not caller.backed_off:
            return "back_off", effect
        elif (thread.disputes if caller.only_doubts or call.undoes else thread.stopping) or (
            call.undoes and thread.effects[call.undoes].kept and not (effect and effect.unknown)
        ):
            return "halt", effect
        elif policy.key is not None and not keys.is_free(thread, call, caller.active):
            return "share", effect
        elif not caller.admitted:
            return "admit", effect
        else:
            tx.emit(_intent(policy, effect, call, tx.now, caller.skew))
            if not (call.undoes and not effect and _hold_if_shared(tx, thread.effects[call.id], call.undoes)):
                return "call", thread.effects[call.id]


def _intent(policy: Policy, seen: Effect | None, call: Call, now: int, skew: int) -> e.EffectIntended:
    deadline = None if policy.timeout is None else now + micros(policy.timeout)
    # A compensation is given the effect's result, which may have been corrected since its last attempt.
    first = seen is None or seen.args is None or bool(call.undoes and not same(seen.args, call.args))
    passed_again = policy.compensate or policy.reconcile or policy.idempotent
    return e.EffectIntended(
        call.task,
        call.slot,
        call.key,
        attempt=seen.attempt + 1 if seen else 1,
        args=call.args if first else None,
        origin=policy.origin if first else "",
        business=policy.key is not None,
        undoable=policy.compensate is not None,
        idempotent=policy.idempotent,
        deadline=deadline,
        settles_at=deadline + skew + micros(policy.settle) if deadline and policy.reconcile else None,
        undoes=call.undoes if first else None,
        last=policy.idempotent and (seen.tries if seen else 0) + 1 >= policy.attempts.max_attempts,
        transaction=policy.transactional,
        names=[*policy.parameters[: len(call.args[0])]] if first and passed_again else [],
    )


def reuse(tx: Tx, call: Call, result: Stored, source: str) -> None:
    tx.emit(e.EffectReused(call.task, call.slot, call.key, 0, result, source))


def take_over(tx: Tx, call: Call, original: Effect) -> None:
    """Gives a call the outcome of an equal one that its node made from another place in its code."""
    if original.state == "failed":
        tx.emit(e.EffectFailed(call.task, call.slot, call.key, 0, original.error, True, original.id))
    else:
        tx.emit(e.EffectReused(call.task, call.slot, call.key, 0, original.result, tx.thread.id, original.id))


def report(tx: Tx, call: str, seed: str, rule: Callable[..., None], args: tuple[Any, ...]) -> Effect:
    """Applies one of the rules below for an outcome, which needs no ownership of the thread."""
    effect = tx.thread.effects.get(call)
    if effect is None or tx.thread.seed != seed:
        raise ThreadErased(f"thread {tx.thread.id} was erased while it ran")
    rule(tx, effect, *args)
    return tx.thread.effects[call]


def reopen(tx: Tx, call: str, since: int = 0) -> bool:
    """Lets a retry call anew after a sure failure. Its caller may have acted on one from before `since`."""
    effect = tx.thread.effects.get(call)
    if effect is None or effect.state != "failed" or effect.at < since:
        return False
    tx.emit(e.EffectNotDone(*ref(effect), "retry"))
    return True


def _is_open(effect: Effect, attempt: int) -> bool:
    return effect.attempt == attempt and effect.state in ("intended", "in_doubt")


def _happened(effect: Effect) -> bool:
    return effect.state in ("completed", "compensated")


def succeeded(
    tx: Tx, effect: Effect, attempt: int, result: Stored, problem: str | None, may_reclaim: bool
) -> None:
    """An attempt returned. `problem` says why its result cannot be stored."""
    thread = tx.thread
    if _is_open(effect, attempt) or (effect.idempotent and effect.id in thread.unsettled):
        if problem is None:
            tx.emit(e.EffectCompleted(*ref(effect, attempt), result))
        else:
            tx.emit(e.EffectInDoubt(*ref(effect, attempt), problem, manual=True))
    elif not (_happened(effect) and (effect.attempt == attempt or effect.idempotent)):
        reason = f"attempt {attempt} succeeded after it was settled as not done: {plain(result)!r:.200}"
        reclaims = may_reclaim and effect.business and effect.key not in thread.keys
        tx.emit(e.EffectDisputed(*ref(effect, attempt), reason, result, reclaims))


def surely_failed(tx: Tx, effect: Effect, attempt: int, error: Stored, final: bool) -> None:
    if _is_open(effect, attempt):
        tx.emit(e.EffectFailed(*ref(effect), error, final))
    elif _happened(effect) and effect.attempt == attempt and not effect.idempotent:
        reason = f"attempt {attempt} failed with {error['type']} after it was settled as done"
        tx.emit(e.EffectDisputed(*ref(effect), reason))


def doubted(tx: Tx, effect: Effect, attempt: int, reason: str) -> None:
    if effect.state == "intended" and effect.attempt == attempt:
        tx.emit(e.EffectInDoubt(*ref(effect), reason))


def never_sent(tx: Tx, effect: Effect, attempt: int) -> None:
    if _is_open(effect, attempt):
        tx.emit(e.EffectNotDone(*ref(effect), "caller"))


def reconciled(tx: Tx, effect: Effect, attempt: int, found: Stored, asked_at: int, running: bool) -> None:
    """Logs what `reconcile` found. A slow call may land after "not found", so that counts only later."""
    if effect.state != "in_doubt" or effect.attempt != attempt:
        return
    settled = effect.settles_at is not None and asked_at >= effect.settles_at
    if _is_result(found):
        tx.emit(e.EffectCompleted(*ref(effect), found, "reconcile"))
    elif running or effect.manual:
        return
    elif found is NOT_DONE and settled:
        tx.emit(e.EffectNotDone(*ref(effect), "reconcile"))
    elif found is not NOT_DONE and (settled or attempt == 1):  # else it may be an earlier attempt's failure
        tx.emit(e.EffectFailed(*ref(effect), found.error, found.final, by="reconcile"))


def _is_result(verdict: Stored) -> bool:
    return verdict is not NOT_DONE and type(verdict) is not Failure


def reconcile_failed(tx: Tx, effect: Effect, error: str) -> None:
    if effect.state == "in_doubt" and not (effect.reason or "").endswith(error):
        tx.emit(e.ReconcileFailed(*ref(effect), error))


def declare_result(tx: Tx, effect: Effect, schema: Stored) -> None:
    if not same(effect.result_schema, schema):
        tx.emit(e.ResultDeclared(*ref(effect), schema))


def cut_off(tx: Tx, reason: str) -> None:
    """Puts the calls under way in doubt, since their owner goes or has gone."""
    for effect in tx.thread.doubts():
        doubted(tx, effect, effect.attempt, reason)


def given_up(effect: Effect, why: str, seen: bool = True) -> e.EffectFailed:
    error = AttemptsExhausted(f"effect {effect.name} (key {effect.key}) did not happen, and {why}")
    return e.EffectFailed(*ref(effect), freeze_error(error), seen=seen)


def close_unfinished(tx: Tx) -> None:
    """At the end of a run, calls that will not be tried again give up their keys."""
    for effect in [tx.thread.effects[call] for call in tx.thread.unsettled]:
        if not effect.unknown:
            tx.emit(given_up(effect, "its run has ended", seen=False))


def resolve(
    tx: Tx,
    key: str,
    result: Stored,
    actor: str | None,
    comment: str | None,
    attempt: int | None,
    check: SchemaCheck,
) -> None:
    """A person's verdict, on `attempt` if they name one. Their own verdict again changes nothing."""
    thread = tx.thread
    effect = next((doubt for doubt in thread.doubts() if doubt.key == key), None)
    if effect is None:
        last = _last_with_key(thread, key)
        if not _is_repeat(last, result, actor):
            by = f", as {last.resolved_by} resolved it" if last.resolved_by else ""
            raise StateConflict(f"effect {last.name} (key {key}) is not in doubt: it is {last.state}{by}")
        return
    if effect.state == "intended":
        raise StateConflict(f"effect {effect.name} (key {key}) is being called now; wait for its outcome")
    if not _is_result(result) and _must_have_happened(effect):  # the verdict may predate the late result
        raise StateConflict(
            f"effect {effect.name} (key {key}) did happen: {effect.dispute}. Resolve it as done"
        )
    if attempt not in (None, effect.attempt):
        raise StateConflict(
            f"effect {effect.name} (key {key}) is in doubt about attempt {effect.attempt}, not {attempt}; "
            "check with the provider again"
        )
    if _is_result(result):
        _require_fit(effect, result, check)
        tx.emit(e.EffectCompleted(*ref(effect), result, "person", actor, comment))
    elif effect.state == "in_doubt" or (effect.state == "completed" and effect.disputed == effect.attempt):
        if result is NOT_DONE:
            tx.emit(e.EffectNotDone(*ref(effect), "person", actor, comment))
        else:
            tx.emit(e.EffectFailed(*ref(effect), result.error, True, None, "person", actor, comment))
    if effect.dispute is not None:
        tx.emit(e.DisputeClosed(*ref(effect), actor, comment))
        if thread.ended:
            close_unfinished(tx)


def correct(
    tx: Tx, key: str, result: Stored, actor: str | None, comment: str | None, check: SchemaCheck
) -> None:
    """Replaces a result that a person gave. Replays and the compensation get the new one."""
    effect = _last_with_key(tx.thread, key)
    if effect.resolved_by is not None and _is_repeat(effect, result, actor):
        return
    if not effect.correctable:
        why = "a person did not give it" if effect.state == "completed" else f"it is {effect.state}"
        raise StateConflict(f"the result of effect {effect.name} (key {key}) cannot be corrected: {why}")
    if tx.thread.owner:
        raise ThreadBusy(f"thread {tx.thread.id} is running, and may be using the result; try again later")
    _require_fit(effect, result, check)
    tx.emit(e.EffectCompleted(*ref(effect), result, "person", actor, comment, corrects=True))


def _last_with_key(thread: Thread, key: str) -> Effect:
    """A call that only reused a result is passed over for the one that was made."""
    known = [effect for effect in thread.effects.values() if effect.key == key]
    if not known:
        raise NotFound(f"no effect has the key {key}")
    return next((effect for effect in reversed(known) if effect.state != "reused"), known[-1])


def _is_repeat(effect: Effect, result: Stored, actor: str | None) -> bool:
    if type(result) is Failure:
        agrees = effect.state in ("failed", "void") and effect.error is not None
    else:
        agrees = effect.state == "not_done" if result is NOT_DONE else _has_result(effect, result)
    return agrees and (effect.resolved_by is None or actor in (None, effect.resolved_by))


def _require_fit(effect: Effect, result: Stored, check: SchemaCheck) -> None:
    if effect.result_schema is not None and (problem := check(effect.result_schema, result)):
        raise InvalidArgument(f"the result does not fit what effect {effect.name} returns: {problem}")


def _must_have_happened(effect: Effect) -> bool:
    """A late success is disputed, and no other result stands for the call."""
    return effect.dispute is not None and not (_happened(effect) or effect.state == "reused")


def _has_result(effect: Effect, result: Stored) -> bool:
    return _happened(effect) and digest(effect.result) == digest(result)


def to_undo(thread: Thread) -> list[Effect]:
    """What the current run did and can undo, newest first."""
    effects = thread.effects.values()
    made = [x for x in effects if x.run == thread.run and x.state == "completed" and x.undoable]
    return sorted(made, key=lambda effect: effect.order, reverse=True)


def keep(tx: Tx, event: e.EffectsKept) -> bool:
    """False if a cancel or an abort came first."""
    if tx.thread.undo is None:
        tx.emit(event)
    return tx.thread.undo is None


def _hold_if_shared(tx: Tx, undo: Effect, undoes: str) -> bool:
    """Leaves a compensation to a person if another call relies on the result, or shares its key."""
    thread = tx.thread
    effect = thread.effects[undoes]
    if effect.shared_with is not None:
        why = f"a run of thread {effect.shared_with} reused the result of {effect.name}"
    elif effect.business and thread.keys.get(effect.key) != effect.id:
        why = f"{effect.name} was made twice under its key, and the provider may have counted it once"
    else:
        return False
    advice = "Resolve it as not done to have it called, or as done to go on without it"
    tx.emit(e.EffectInDoubt(*ref(undo), f"it has not been called, because {why}. {advice}", manual=True))
    return True


def doubt_error(thread_id: str, effect: Effect) -> EffectInDoubt:
    where = f"effect {effect.name} (key {effect.key}) in node {node_of(effect.task)} of thread {thread_id}"
    why = effect.reason or "its call has not returned"
    what = f"needs a person: {effect.dispute}" if effect.dispute else f"may or may not have happened: {why}"
    other = "" if _must_have_happened(effect) else "   or   --not-done   or   --failed '<error>'"
    return EffectInDoubt(
        f"{where} {what}. Check with the provider, then:\n"
        f"  foldline resolve {shlex.quote(effect.key)} --done '<result>'{other}",
        effect.key,
    )
