"""The fold: the one way in which a thread changes, live or in replay. It runs no user code."""

from foldline.kernel.model.events import Event
from foldline.kernel.model.fold import effects, runs, steps
from foldline.kernel.model.fold.table import FOLDS
from foldline.kernel.model.thread import Thread, status_of

__all__ = ["FOLDS", "close_commit", "effects", "fold", "runs", "steps"]


def fold(thread: Thread, event: Event, at: int) -> None:
    FOLDS[type(event)](thread, event, at)


def close_commit(thread: Thread, position: int, hash: bytes, at: int) -> None:
    thread.position = position
    thread.hash = hash
    status = status_of(thread)
    if status != thread.status:
        thread.status = status
        thread.since = at
