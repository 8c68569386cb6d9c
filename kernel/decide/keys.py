"""Business keys: only the claimant calls, and every other run shares its result."""

from collections.abc import Container

from foldline.kernel.errors import EffectConflict
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.ids import content_of, key_label, name_of, node_of
from foldline.kernel.model.thread import Call, Effect, Thread


def is_free(thread: Thread, call: Call, active: Container[str]) -> bool:
    """Among the thread's own calls; the log's claim keeps other threads out."""
    holder = thread.keys.get(call.key, call.id)
    if holder != call.id and not _makes_way(thread.effects[holder], active):
        return False
    return not (thread.spent and key_label(call.key) in thread.spent)


def _makes_way(holder: Effect, active: Container[str]) -> bool:
    """A call of the same thread that did not happen, and whose node may never come back to it."""
    return holder.state in ("not_done", "retrying") and holder.dispute is None and holder.id not in active


def share(tx: Tx, call: Call, caller: Thread, active: Container[str]) -> Effect | None:
    """On the claimant's thread: its call, marked as shared so that it is not undone unseen.

    None if the key is free again.
    """
    thread = tx.thread
    if call.key not in thread.keys:
        if key_label(call.key) in thread.spent:
            raise conflict(call, caller.id, thread.id, "was erased with that thread")
        return None
    effect, is_own = thread.effects[thread.keys[call.key]], thread.id == caller.id
    if is_own and _makes_way(effect, active):
        return None
    if content_of(effect.slot) != content_of(call.slot):
        other = "other arguments" if effect.name == name_of(call.slot) else f"effect {effect.name}"
        raise conflict(call, caller.id, thread.id, f"was used with {other}")
    if effect.undone_by is not None:
        raise conflict(call, caller.id, thread.id, "was compensated")
    if (
        effect.state == "completed"
        and effect.shared_with is None
        and not (is_own and effect.run == caller.run)
    ):
        tx.emit(e.EffectShared(effect.task, effect.slot, effect.key, effect.attempt, caller.id))
    return effect


def conflict(call: Call, caller: str, holder: str, why: str) -> EffectConflict:
    return EffectConflict(
        f"effect {name_of(call.slot)} in node {node_of(call.task)} of thread {caller} cannot use the key "
        f"{call.key}: in thread {holder} that key {why}"
    )
