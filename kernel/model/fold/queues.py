"""Folds of a run's place in a queue, and of which code may advance it."""

from foldline.kernel.model import events as e
from foldline.kernel.model.fold.table import folds
from foldline.kernel.model.thread import Thread, wake_at


@folds
def queue_assigned(thread: Thread, event: e.QueueAssigned, at: int) -> None:
    thread.queue, thread.assigned_at = event, at


@folds
def queue_entered(thread: Thread, event: e.QueueEntered, at: int) -> None:
    thread.queued_at = at


@folds
def run_left(thread: Thread, event: e.RunLeft, at: int) -> None:
    thread.queued_at = at


@folds
def run_delayed(thread: Thread, event: e.RunDelayed, at: int) -> None:
    thread.not_before = event.until


@folds
def handed_back(thread: Thread, event: e.HandedBack, at: int) -> None:
    thread.version, thread.least_version = None, 0
    if thread.queue is None:
        thread.queued_at = None


def follow_status(thread: Thread, at: int) -> None:
    """At the end of a commit, a run is in its queue if and only if a worker has something to do there."""
    if thread.owner is None:
        if (wake := wake_at(thread)) is None or wake > at:
            thread.queued_at = None
        elif thread.queued_at is None:
            thread.queued_at = at
