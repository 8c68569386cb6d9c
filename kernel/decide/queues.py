"""Putting runs into queues, and leaving them to newer code or handing them back."""

from foldline.kernel.decide import runs
from foldline.kernel.errors import StateConflict
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.thread import wake_at


def assign(tx: Tx, queue: e.QueueAssigned | None, delay: int) -> None:
    """For a run that has just been started."""
    if queue is not None:
        tx.emit(queue)
    if delay:
        tx.emit(e.RunDelayed(tx.now + delay))


def enter(tx: Tx, position: int, event: e.QueueEntered | e.RunLeft) -> bool:
    """For a thread that a worker found due or orphaned at this position, and may not run at once."""
    thread, wake = tx.thread, wake_at(tx.thread)
    due = thread.owner is not None or (wake is not None and wake <= tx.now)
    if enters := due and thread.position == position and thread.queued_at is None:
        tx.emit(event)
    return enters


def hand_back(tx: Tx, actor: str | None, comment: str | None) -> None:
    thread = tx.thread
    runs.require_existing(thread)
    if thread.ended and not thread.least_version:
        raise StateConflict(f"thread {thread.id} is {thread.status}, so it has no run to hand back")
    if thread.version is not None:
        tx.emit(e.HandedBack(actor, comment))
