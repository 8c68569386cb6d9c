"""Commits that share a database transaction with the application's own rows."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from foldline.kernel.control import GraphBubbleUp
from foldline.kernel.errors import LogError, LogUnavailable
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.port import Append, Head, Refusal
from foldline.kernel.model.fold import Tx


class Work(Struct, frozen=True):
    """A rule's result that asks for a database transaction around the commit.

    `finish` is given the Tx and the connection. It writes rows, emits the remaining events and returns
    the command's result. The session makes no other commit meanwhile.
    """

    finish: Callable[[Tx, Any], Any]
    locks: bool  # other writers of the thread must wait, so that a slow function cannot lose to them forever


class RolledBack(Exception):
    """Neither the rows nor the commit were stored. If `passing`, the cause was a deadlock or an outage."""

    def __init__(self, error: BaseException, passing: bool = False) -> None:
        self.error, self.passing = error, passing


def transact(store: EventStore, head: Head, locks: bool, work: Callable[[Any], Append]) -> Refusal | None:
    """As `Backend.transact`, on a thread that is at `head`. It finds out what became of a lost reply."""
    made: list[Append] = []
    lock = Append(head.position, head, None, False, expected_hash=head.hash)  # it changes nothing

    def guarded(connection: Any) -> Append:
        try:
            made.append(work(connection))
        except (Exception, GraphBubbleUp) as error:  # even a LogError is the function's own
            raise RolledBack(error) from error
        return made[0]

    try:
        return store.backend.transact(guarded, lock if locks else None)
    except LogUnavailable as error:
        # The lock waits for a transaction that is still committing, and is refused if that succeeds.
        if made:
            moved = store.with_retry(store.writer.write, lock)
            if moved and store.holds(made[0]):
                return None
        raise RolledBack(error, passing=True) from None
    except (LogError, RolledBack):
        raise
    except Exception as error:  # such as a deferred constraint
        raise RolledBack(error) from None
