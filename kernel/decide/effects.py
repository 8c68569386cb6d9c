"""Every state of an effect, and every move between them.

    state        means                              next
    (none)       never called                       intended, reused
    intended     an attempt is, or was, under way   completed, retrying, failed, in_doubt, not_done
    retrying     surely failed; `retry` has more    intended; void, if another call takes its key
    failed       surely failed; a replay raises it  void, if the failure escapes the node
    void         as if never called                 intended, reused
    in_doubt     may or may not have happened       completed, not_done, failed; intended if idempotent
    not_done     found not to have happened         the same; failed, if `retry` has no more
    completed    happened; a replay returns it      compensated; not_done, if a person takes that back
    reused       another call holds its key         -
    compensated  happened and was undone            -

An outcome speaks only for its own attempt. One that contradicts what was settled meanwhile marks
the effect as disputed, in whatever state it is, and that stops the thread until a person resolves it.
"""

import enum
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from foldline.kernel.control import NOT_DONE, RetryPolicy, default_retry_on, micros
from foldline.kernel.errors import AttemptsExhausted, EffectInDoubt, NotFound, StateConflict
from foldline.kernel.model import events as e
from foldline.kernel.model.ids import node_of
from foldline.kernel.model.thread import Effect, Thread
from foldline.kernel.values import Stored, digest, freeze_error, plain

_DEFAULT_RETRY = RetryPolicy()


@dataclass(frozen=True, eq=False)
class Policy:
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

    @property
    def attempts(self) -> RetryPolicy:
        return self.retry or _DEFAULT_RETRY

    def retries(self, error: Exception, tries: int) -> bool:
        """Whether a sure failure is tried anew: only if the effect has a `retry` of its own."""
        retry = self.retry
        if retry is None or tries >= retry.max_attempts:
            return False
        return retry.retry_on is default_retry_on or retry.covers(error)


class Move(enum.Enum):
    CALL = enum.auto()
    RETURN = enum.auto()
    RAISE = enum.auto()
    DOUBT = enum.auto()  # log that the attempt was cut off
    ASK = enum.auto()  # reconcile
    GIVE_UP = enum.auto()
    STOP = enum.auto()  # for a person, or a late result
    REFUSE = enum.auto()


_MOVES = {
    "void": Move.CALL,
    "retrying": Move.CALL,
    "intended": Move.DOUBT,
    "failed": Move.RAISE,
    "completed": Move.RETURN,
    "reused": Move.RETURN,
    "compensated": Move.REFUSE,
}


def next_move(effect: Effect | None, policy: Policy, asked: bool) -> Move:
    """What a caller that has no attempt under way does with what the log holds."""
    if effect is None:
        return Move.CALL
    if effect.dispute is not None:
        return Move.STOP
    more = effect.tries < policy.attempts.max_attempts
    if effect.state == "not_done":
        return Move.CALL if more else Move.GIVE_UP
    if effect.state == "in_doubt":
        if policy.idempotent and effect.idempotent and more and not effect.manual:
            return Move.CALL
        return Move.ASK if policy.reconcile and not asked else Move.STOP
    return _MOVES[effect.state]


def ref(effect: Effect, attempt: int | None = None) -> tuple[str, str, str, int]:
    """The fields with which every event about this effect begins."""
    return effect.task, effect.slot, effect.key, effect.attempt if attempt is None else attempt


def intent(
    policy: Policy, seen: Effect | None, at: tuple[str, str, str], args: Stored, undoes: str | None, now: int
) -> e.EffectIntended:
    deadline = None if policy.timeout is None else now + micros(policy.timeout)
    first = seen is None or seen.args is None
    return e.EffectIntended(
        *at,
        attempt=seen.attempt + 1 if seen else 1,
        args=args if first else None,
        origin=policy.origin if first else "",
        business=policy.key is not None,
        undoable=policy.compensate is not None,
        idempotent=policy.idempotent,
        deadline=deadline,
        settles_at=deadline + micros(policy.settle) if deadline and policy.reconcile else None,
        undoes=undoes if first else None,
        last=policy.idempotent and (seen.tries if seen else 0) + 1 >= policy.attempts.max_attempts,
    )


def _is_open(effect: Effect, attempt: int) -> bool:
    return effect.attempt == attempt and effect.state in ("intended", "in_doubt")


def _happened(effect: Effect) -> bool:
    return effect.state in ("completed", "compensated")


def succeeded(
    thread: Thread, effect: Effect, attempt: int, result: Stored, problem: str | None, may_reclaim: bool
) -> Iterator[e.Event]:
    """An attempt returned. `problem` says why its result cannot be stored."""
    if _is_open(effect, attempt) or (effect.idempotent and effect.id in thread.unsettled):
        if problem is None:
            yield e.EffectCompleted(*ref(effect, attempt), result)
        else:
            yield e.EffectInDoubt(*ref(effect, attempt), problem, manual=True)
    elif not (_happened(effect) and (effect.attempt == attempt or effect.idempotent)):
        reason = f"attempt {attempt} succeeded after it was settled as not done: {plain(result)!r:.200}"
        reclaims = may_reclaim and effect.business and effect.key not in thread.keys
        yield e.EffectDisputed(*ref(effect, attempt), reason, result, reclaims)


def surely_failed(
    thread: Thread, effect: Effect, attempt: int, error: Stored, final: bool
) -> Iterator[e.Event]:
    if _is_open(effect, attempt):
        yield e.EffectFailed(*ref(effect), error, final)
    elif _happened(effect) and effect.attempt == attempt and not effect.idempotent:
        reason = f"attempt {attempt} failed with {error['type']} after it was settled as done"
        yield e.EffectDisputed(*ref(effect), reason)


def doubted(thread: Thread, effect: Effect, attempt: int, reason: str) -> Iterator[e.Event]:
    if effect.state == "intended" and effect.attempt == attempt:
        yield e.EffectInDoubt(*ref(effect), reason)


def never_sent(thread: Thread, effect: Effect, attempt: int) -> Iterator[e.Event]:
    if _is_open(effect, attempt):
        yield e.EffectNotDone(*ref(effect), "caller")


def reconciled(
    thread: Thread, effect: Effect, attempt: int, found: Stored, asked_at: int, running: bool
) -> Iterator[e.Event]:
    """A slow call can land after the provider said "not found", so that counts only once it is old."""
    if effect.state != "in_doubt" or effect.attempt != attempt:
        return
    if found is not NOT_DONE:
        yield e.EffectCompleted(*ref(effect), found, "reconcile")
    elif effect.settles_at is not None and asked_at >= effect.settles_at and not (running or effect.manual):
        yield e.EffectNotDone(*ref(effect), "reconcile")


def cut_off(thread: Thread, reason: str) -> Iterator[e.Event]:
    """The owner goes, or has gone, with calls under way."""
    for effect in thread.doubts():
        yield from doubted(thread, effect, effect.attempt, reason)


def given_up(effect: Effect, why: str) -> e.EffectFailed:
    error = AttemptsExhausted(f"effect {effect.name} (key {effect.key}) did not happen, and {why}")
    return e.EffectFailed(*ref(effect), freeze_error(error))


def close_unfinished(thread: Thread) -> Iterator[e.Event]:
    """At the end of a run, calls that will not be tried again give up their keys."""
    for effect in [thread.effects[call] for call in thread.unsettled]:
        if not effect.unknown:
            yield given_up(effect, "its run has ended")


def resolve(
    thread: Thread,
    key: str,
    result: Stored,
    actor: str | None,
    comment: str | None,
    attempt: int | None = None,
) -> Iterator[e.Event]:
    """A person's verdict, on `attempt` if they name one. The same verdict again changes nothing."""
    effect = next((doubt for doubt in thread.doubts() if doubt.key == key), None)
    if effect is None:
        known = [effect for effect in thread.effects.values() if effect.key == key]
        if not known:
            raise NotFound(f"no effect has the key {key}")
        last = known[-1]
        if last.state == "not_done" if result is NOT_DONE else _has_result(last, result):
            return
        raise StateConflict(f"effect {last.name} (key {key}) is not in doubt: it is {last.state}")
    if effect.state == "intended":
        raise StateConflict(f"effect {effect.name} (key {key}) is being called now; wait for its outcome")
    if result is NOT_DONE and _must_have_happened(effect):  # the verdict may be older than the late result
        raise StateConflict(
            f"effect {effect.name} (key {key}) did happen: {effect.dispute}. Resolve it as done"
        )
    if attempt not in (None, effect.attempt):
        raise StateConflict(
            f"effect {effect.name} (key {key}) is in doubt about attempt {effect.attempt}, not {attempt}; "
            "check with the provider again"
        )
    if result is not NOT_DONE:
        yield e.EffectCompleted(*ref(effect), result, "person", actor, comment)
    elif effect.state == "in_doubt" or (effect.state == "completed" and effect.disputed == effect.attempt):
        yield e.EffectNotDone(*ref(effect), "person", actor, comment)
    if effect.dispute is not None:
        yield e.DisputeClosed(*ref(effect), actor, comment)
        if thread.ended:
            yield from close_unfinished(thread)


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


def hold_if_shared(thread: Thread, undo: Effect, undoes: str) -> Iterator[e.Event]:
    """Another call relies on the result, or may be the same one to the provider. So a person decides."""
    effect = thread.effects[undoes]
    if effect.shared_with is not None:
        why = f"a run of thread {effect.shared_with} reused the result of {effect.name}"
    elif effect.business and thread.keys.get(effect.key) != effect.id:
        why = f"{effect.name} was made twice under its key, and the provider may have counted it once"
    else:
        return
    advice = "Resolve it as not done to have it called, or as done to go on without it"
    yield e.EffectInDoubt(*ref(undo), f"it has not been called, because {why}. {advice}", manual=True)


def doubt_error(thread_id: str, effect: Effect) -> EffectInDoubt:
    where = f"effect {effect.name} (key {effect.key}) in node {node_of(effect.task)} of thread {thread_id}"
    why = effect.reason or "its call has not returned"
    what = f"needs a person: {effect.dispute}" if effect.dispute else f"may or may not have happened: {why}"
    other = "" if _must_have_happened(effect) else "   or   --not-done"
    return EffectInDoubt(
        f"{where} {what}. Check with the provider, then:\n"
        f"  foldline resolve {shlex.quote(effect.key)} --done '<result>'{other}",
        effect.key,
    )
