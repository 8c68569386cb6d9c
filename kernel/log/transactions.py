"""Commits that share a database transaction with the application's own rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from foldline.kernel.control import GraphBubbleUp
from foldline.kernel.errors import LogError, LogUnavailable
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.port import Append, Refusal
from foldline.kernel.model.fold import Tx


class Work(Struct, frozen=True):
    """A rule's result that asks for a database transaction around the commit.

    `write` is given the connection, and the session makes no other commit meanwhile. `finish` is given
    the Tx and what `write` returned; it emits the remaining events, and gives the command's result.
    """

    write: Callable[[Any], Any]
    finish: Callable[[Tx, Any], Any]


class RolledBack(Exception):
    """Neither the rows nor the commit were stored. If `passing`, the cause was a deadlock or an outage."""

    def __init__(self, error: BaseException, passing: bool = False) -> None:
        self.error, self.passing = error, passing


def transact(
    store: EventStore, work: Callable[[Any], Append], again: Callable[[], Append | None]
) -> Refusal | None:
    """As `Backend.transact`. It finds out what became of a commit whose reply was lost."""
    sent: Append | None = None

    def guarded(step: Callable[..., Any], *args: Any) -> Any:
        nonlocal sent
        try:
            return (sent := step(*args))
        except (Exception, GraphBubbleUp) as error:  # even a LogError from `work` is the function's own
            raise RolledBack(error, step is again and isinstance(error, LogUnavailable)) from error

    try:
        return store.backend.transact(partial(guarded, work), partial(guarded, again))
    except LogUnavailable as error:
        if sent and _was_stored(store, sent):
            return None
        raise RolledBack(error, passing=True) from None
    except (LogError, RolledBack):
        raise
    except Exception as error:  # such as a deferred constraint
        raise RolledBack(error) from None


def _was_stored(store: EventStore, append: Append) -> bool:
    """An empty append waits for a transaction that is still committing, and then loses to it."""
    head = replace(append.head, position=append.expected, hash=append.expected_hash)
    probe = Append(append.expected, head, None, False, expected_hash=append.expected_hash)
    return store.with_retry(store.writer.write, probe) is not None and store.holds(append)
