"""Waiting for the result of another call that holds a business key."""

from collections.abc import Callable
from typing import Any, NoReturn

from foldline.kernel.concurrency.executor import Executor
from foldline.kernel.decide import effects, keys
from foldline.kernel.driver.context import Context
from foldline.kernel.driver.interrupts import ask
from foldline.kernel.errors import EffectInDoubt, LogError
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.session import commit, edit
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.ids import key_label
from foldline.kernel.model.thread import Call, Effect

_LONGEST_PAUSE = 600
_WAIT_BETWEEN_ATTEMPTS = 5.0
"""Seconds for which a live claimant is awaited between its attempts. It may be waiting for us."""


async def read_log(executor: Executor, context: Context, function: Callable[..., Any], *args: Any) -> Any:
    """Reads the log for a node. An error halts the node, which might take it for its call's."""
    try:
        return await context.loop.run.io(executor, function, *args)
    except LogError as error:
        context.halt(fatal=error)


async def share(executor: Executor, context: Context, call: Call) -> None:
    """Returns when the claimant's result is logged here too, or the key is free again."""
    run = context.loop.run
    pause, between_attempts = 0.002, 0.0
    while True:
        context.check()
        if (
            found := await read_log(executor, context, _claimants_call, run.event_store, context, call)
        ) is None:
            return
        thread_id, effect, is_active = found
        if effect.state == "completed" and not effect.dispute:
            await context.submit(executor, effects.reuse, call, effect.result, thread_id)
            if isinstance(run.pause_error, EffectInDoubt) and run.pause_error.key == call.key:
                run.pause_error = None
            return
        if not is_active or between_attempts >= _WAIT_BETWEEN_ATTEMPTS:
            _pause(context, call, thread_id, effect)
        await executor.sleep(run.session.clock, pause)
        between_attempts += 0 if effect.state == "intended" and not effect.dispute else pause
        pause = min(pause * 2, 0.5)


def _pause(context: Context, call: Call, thread_id: str, effect: Effect) -> NoReturn:
    """The thread waits without a process, and looks again after pauses that double."""
    context.loop.run.pause_error = effects.doubt_error(thread_id, effect) if effect.unknown else None
    value = {"waiting_for_key": call.key, "held_by": thread_id}
    pause = 1
    while True:  # pauses that are over return at once
        ask(context, e.Interrupted(context.id, "", value, kind="key", key=call.slot), pause * 1_000_000)
        pause = min(pause * 2, _LONGEST_PAUSE)


def _claimants_call(store: EventStore, context: Context, call: Call) -> tuple[str, Effect, bool] | None:
    """The claimant's thread and call, and whether anyone is working on that call."""
    run, mine, label = context.loop.run, context.thread, key_label(call.key)
    holder = store.with_retry(store.backend.claimant, label)
    if holder is None:
        if call.key in mine.keys:  # given up by a late outcome, which this run has not seen
            run.session.forget()
        return None

    def look(tx: Tx) -> tuple[Effect | None, bool, int, str | None]:
        thread = tx.thread
        return keys.share(tx, call, mine, run.active), call.key in thread.keys, thread.position, thread.owner

    effect, has_key, position, owner = (
        commit(run.session, look) if holder == mine.id else edit(store, holder, look)
    )
    if effect is None:
        # A thread that has no record of the key must have given up its claim just now.
        if not has_key and store.with_retry(store.backend.claimant, label) == holder:
            head = store.head(holder)
            if head is None or head.position == position:
                why = "is claimed but has no record; commits are lost. Run: foldline verify"
                raise keys.conflict(call, mine.id, holder, why)
        return None
    if holder == mine.id:
        return holder, effect, effect.id in run.active and effect.dispute is None
    if owner is not None and store.with_retry(store.leases.is_alive, owner):
        return holder, effect, True
    head = store.head(holder)  # its owner may have finished the call, and left, since the thread was read
    return holder, effect, head is not None and head.position > position
