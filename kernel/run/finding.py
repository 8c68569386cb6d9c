"""Finding work in the indexes: threads that are due, and threads whose owner is dead."""

from collections.abc import Iterator

from foldline.kernel.port import Head
from foldline.kernel.run.logbook import Logbook


def orphans(book: Logbook, graph: str) -> Iterator[Head]:
    """It reads the threads that are being run, and one lease for each process that runs them."""
    presence, alive = book.presence, dict[str, bool]()
    for status in ("running", "compensating"):
        for head in book.heads(status, graph=graph):
            if head.owner is not None:
                holder = head.owner if presence.is_local(head.owner) else head.owner.partition(".")[0]
                if holder not in alive:
                    alive[holder] = presence.is_alive(head.owner)
                if not alive[holder]:
                    yield head


def needs_a_turn(book: Logbook, head: Head) -> bool:
    if head.owner is not None:
        return not book.presence.is_alive(head.owner)
    return head.wake_at is not None and head.wake_at <= book.clock.now()
