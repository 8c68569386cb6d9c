"""Signals: anyone adds one to a thread's inbox, and only the thread's owner takes one out."""

from collections.abc import Container, Iterator

from foldline.kernel.decide import records, runs
from foldline.kernel.errors import LimitExceeded, StateConflict
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.thread import Thread, around

MAX_INBOX = 1000


def send(tx: Tx, event: e.Signalled) -> None:
    thread = tx.thread
    runs.require_unerased(thread)
    if thread.ended or thread.undo is not None:
        state = thread.ended or "being cancelled"
        raise StateConflict(f"thread {thread.id} is {state}, so nothing can receive the signal {event.name}")
    if len(thread.inbox) >= MAX_INBOX:
        raise LimitExceeded(
            f"thread {thread.id} has {MAX_INBOX:,} signals that it has not received, which is the limit. "
            f"Send {event.name} again once it has caught up"
        )
    tx.emit(event)


def take(tx: Tx, event: e.SignalReceived, held_at: str | None) -> None:
    """`held_at` is the slot at which an earlier form of the same code received it."""
    if records.is_open(tx.thread, event.task):
        if held_at is not None:
            give_back(tx, event.task, held_at)
        if event.number in tx.thread.inbox:
            tx.emit(event)


def give_up(tx: Tx, wait: e.Interrupted) -> None:
    if wait.id in tx.thread.questions:
        tx.emit(e.InterruptExpired(wait.task, wait.id))


def give_back(tx: Tx, context: str, slot: str, waits: tuple[str, ...] = ()) -> None:
    """With `waits`, only if one of them would take it."""
    thread = tx.thread
    signal = thread.received.get(context, {}).get(slot)
    asked = (thread.questions[id].asked for id in thread.expanded(waits) if id in thread.questions)
    if signal and (not waits or any(map(signal.fits, asked))):
        tx.emit(e.SignalReturned(context, slot, signal.number, signal.name))


def held_under(thread: Thread, calls: Container[str]) -> Iterator[tuple[str, str]]:
    """The context and slot of each signal that these subtasks and subgraph calls hold, at any depth."""
    for context, held in list(thread.received.items()):
        if any(outer in calls for outer in around(thread, context)):
            yield from ((context, slot) for slot in list(held))
