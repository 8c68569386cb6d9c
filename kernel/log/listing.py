"""The index lists threads by a status that is finer than the public one.

A waiting thread that asks nobody, since it only sleeps or waits for a business key, is listed as
ASLEEP. So those who look for open questions never have to open it. One with an approval that
sends reminders is listed as REMINDING, so that alerts need open no other to find those.
"""

from collections.abc import Mapping

from foldline.kernel.log.port import Head
from foldline.kernel.model.thread import Thread, wake_at

ASLEEP = "asleep"
REMINDING = "reminding"

IN_QUEUE = 2**52
"""The `wake_at` of a queued thread. It is never due, but writing it wakes the workers that listen."""


def public(listed: str) -> str:
    return "waiting" if listed in (ASLEEP, REMINDING) else listed


def lists_of(status: str) -> tuple[str, ...]:
    """Where the index has the threads of a public status."""
    return (status, ASLEEP, REMINDING) if status == "waiting" else (status,)


def place(since: int, thread_id: str) -> Head:
    """A position in a list of threads, for a page to follow."""
    return Head(thread_id, 0, b"", "", "", since)


def count_of(status: str, counts: Mapping[str, int]) -> int:
    return sum(counts.get(listed, 0) for listed in lists_of(status))


def head_of(thread: Thread) -> Head:
    status, since = thread.status, thread.since
    if thread.owner:
        return Head(thread.id, thread.position, thread.hash, status, thread.graph, since, thread.owner)
    if status == "waiting":  # since its oldest open question, however often it has been run meanwhile
        asks_nobody, since, _ = thread.by_age[0] if thread.by_age else (True, since, "")
        status = ASLEEP if asks_nobody else REMINDING if thread.reminders else status
    elif status == "in_doubt":  # asking the provider again does not make a doubt younger
        since = max(doubt.at for doubt in thread.doubts())
    wake = (
        IN_QUEUE if thread.queued_at is not None else thread.since if thread.has_outbox else wake_at(thread)
    )
    return Head(thread.id, thread.position, thread.hash, status, thread.graph, since, None, wake)
