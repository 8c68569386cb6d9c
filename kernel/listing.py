"""The index lists threads by a status that is finer than the public one.

A waiting thread that asks nobody, since it only sleeps or waits for a business key, is listed as
ASLEEP. So those who look for open questions never have to open it.
"""

from collections.abc import Mapping

from foldline.kernel.port import Head

ASLEEP = "asleep"


def public(listed: str) -> str:
    return "waiting" if listed == ASLEEP else listed


def lists_of(status: str) -> tuple[str, ...]:
    """Where the index has the threads of a public status."""
    return (status, ASLEEP) if status == "waiting" else (status,)


def place(since: int, thread_id: str) -> Head:
    """A position in a list of threads, for a page to follow."""
    return Head(thread_id, 0, b"", "", "", since)


def count_of(status: str, counts: Mapping[str, int]) -> int:
    return sum(counts.get(listed, 0) for listed in lists_of(status))
