"""The fold: the one way in which a thread changes, live or in replay. It runs no user code."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from foldline.kernel.model.events import Event
from foldline.kernel.model.fold import children, effects, queues, runs, steps
from foldline.kernel.model.fold.table import FOLDS
from foldline.kernel.model.thread import Thread, status_of

__all__ = ["FOLDS", "Tx", "close_commit", "effects", "fold", "queues", "runs", "steps"]


class Tx(Struct, gc=False):
    """What a rule decides on. An emitted event is folded at once, so the rule reads its own writes."""

    thread: Thread
    now: int
    events: list[Any] = []

    def emit_all(self, events: Iterable[Event]) -> None:
        for event in events:
            self.emit(event)

    def emit(self, event: Event) -> None:
        self.events.append(event)
        FOLDS[type(event)](self.thread, event, self.now)


def fold(thread: Thread, event: Event, at: int) -> None:
    FOLDS[type(event)](thread, event, at)


def close_commit(thread: Thread, position: int, hash: bytes, at: int) -> None:
    thread.position = position
    thread.hash = hash
    status = status_of(thread)
    if status != thread.status:
        thread.status = status
        thread.since = at
        if thread.parent:
            children.note_end(thread, thread.parent)
    if thread.queue or thread.queued_at is not None:
        queues.follow_status(thread, at)
