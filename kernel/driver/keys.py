"""Business keys: only the claimant calls, and every other run waits for its result."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from foldline.kernel.decide.effects import doubt_error, ref
from foldline.kernel.driver.interrupts import ask
from foldline.kernel.errors import EffectConflict, EffectInDoubt, LogError
from foldline.kernel.log.session import KeyClaimed, edit
from foldline.kernel.model import events as e
from foldline.kernel.model.ids import key_label
from foldline.kernel.model.thread import Effect, Thread

if TYPE_CHECKING:
    from foldline.kernel.driver.effects import Call

_LONGEST_PARK = 600
_PATIENCE = 5.0
"""Seconds for which a live claimant is awaited between its attempts. It may be waiting for us."""


def require_free(thread: Thread, call: "Call") -> None:
    """The log's claim keeps other threads out; this keeps out the thread's own other calls."""
    holder = thread.keys.get(call.key, call.id)
    taken = holder != call.id and not _makes_way(thread.effects[holder], call)
    if taken or (thread.spent and key_label(call.key) in thread.spent):
        raise KeyClaimed(call.key)


def _makes_way(holder: Effect, call: "Call") -> bool:
    """A call of the same thread that did not happen, and whose node may never come back to it."""
    unmade = holder.state in ("not_done", "retrying") and holder.dispute is None
    return unmade and holder.id not in call.run.settling


async def reuse(call: "Call") -> None:
    """Returns when the claimant's result is logged here too, or the key is free again."""
    context, run = call.context, call.run
    pause, between_attempts = 0.002, 0.0
    while True:
        context.check()
        try:
            found = await run.io(call.executor, _share, call)
        except LogError as error:
            context.halt(fatal=error)
        if found is None:
            return
        thread_id, effect, attended = found
        if effect.state == "completed" and not effect.dispute:
            event = e.EffectReused(context.id, call.slot, call.key, 0, effect.result, thread_id)
            await context.commit(call.executor, lambda thread, now, event=event: [event])  # type: ignore[misc]
            if isinstance(run.obstacle, EffectInDoubt) and run.obstacle.key == call.key:
                run.obstacle = None
            return
        if not attended or between_attempts >= _PATIENCE:
            _park(call, thread_id, effect)
        await call.executor.sleep(call.event_store.clock, pause)
        between_attempts += 0 if effect.state == "intended" and not effect.dispute else pause
        pause = min(pause * 2, 0.5)


def _park(call: "Call", thread_id: str, effect: Effect) -> NoReturn:
    """The thread waits without a process, and looks again after pauses that double."""
    call.run.obstacle = doubt_error(thread_id, effect) if effect.unknown else None
    value = {"waiting_for_key": call.key, "held_by": thread_id}
    pause = 1
    while True:  # pauses that are over return at once
        ask(call.context, f"key {call.slot}", pause * 1_000_000, value=value, kind="key")
        pause = min(pause * 2, _LONGEST_PARK)


def _share(call: "Call") -> tuple[str, Effect, bool] | None:
    """Marks the claimant's result as shared, in its own stream, so that it is not undone unseen."""
    event_store, mine = call.event_store, call.context.thread
    holder = event_store.with_retry(event_store.backend.claimant, key_label(call.key))
    if holder is None:
        if call.key in mine.keys:  # given up by a late outcome, which this run has not seen
            call.run.session.forget()
        return None
    found: list[tuple[Effect, str | None]] = []

    def share(thread: Thread, now: int) -> Iterator[e.Event]:
        found.clear()
        if call.key not in thread.keys:
            if key_label(call.key) in thread.spent:
                raise _conflict(call, holder, "was erased with that thread")
            _require_released(call, thread)
            return
        effect = thread.effects[thread.keys[call.key]]
        if holder == mine.id and _makes_way(effect, call):
            return
        if effect.slot.rpartition("#")[0] != call.slot.rpartition("#")[0]:
            other = "other arguments" if effect.name == call.policy.name else f"effect {effect.name}"
            raise _conflict(call, holder, f"was used with {other}")
        if effect.undone_by is not None:
            raise _conflict(call, holder, "was compensated")
        found.append((effect, thread.owner))
        same_run = holder == mine.id and effect.run == mine.run
        if effect.state == "completed" and effect.shared_with is None and not same_run:
            yield e.EffectShared(*ref(effect), mine.id)

    if holder == mine.id:
        call.run.session.commit(share)
    else:
        edit(event_store, holder, share)
    if not found:
        return None
    effect, owner = found[0]
    if holder == mine.id:
        return holder, effect, effect.id in call.run.settling and effect.dispute is None
    return holder, effect, owner is not None and event_store.with_retry(event_store.leases.is_alive, owner)


def _require_released(call: "Call", holder: Thread) -> None:
    """A thread that has no record of the key must have given up its claim just now."""
    event_store = call.event_store
    if event_store.with_retry(event_store.backend.claimant, key_label(call.key)) == holder.id:
        head = event_store.head(holder.id)
        if head is None or head.position == holder.position:
            raise _conflict(
                call, holder.id, "is claimed but has no record; commits are lost. Run: foldline verify"
            )


def _conflict(call: "Call", holder: str, why: str) -> EffectConflict:
    return EffectConflict(
        f"effect {call.policy.name} in {call.context.where} cannot use the key {call.key}: "
        f"in thread {holder} that key {why}"
    )
