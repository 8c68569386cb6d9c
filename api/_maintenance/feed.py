"""All events of all threads, in one order that a reader can leave and take up again.

A cursor is `log-commit` or `log-commit-count`: which log, the backend's cursor of a commit, and how
many of that commit's events have been given, if not all.
"""

import re
import threading
from collections.abc import AsyncIterator, Iterator

from foldline._async_forms import async_form, async_iterator_form
from foldline._maintenance.log_identity import identities
from foldline.kernel.errors import InvalidArgument, LogError
from foldline.kernel.log import FIRST_PAGE, Commit, EventStore, next_page
from foldline.kernel.model import SYSTEM
from foldline.projections.audit import AuditEvent, entry, is_bookkeeping

_CURSOR = re.compile(r"([0-9a-f]{8})-([0-9]{1,19})(?:-([0-9]{1,9}))?")
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25


def commits(event_store: EventStore, after: int = 0) -> Iterator[tuple[int, Commit]]:
    """The commits past the cursor, with their cursors, until the reader has caught up."""
    limit = FIRST_PAGE
    while page := event_store.with_retry(event_store.backend.feed, after, limit):
        yield from page
        after, limit = page[-1][0], next_page(limit, sum(len(commit.body) for _, commit in page))


def end(event_store: EventStore) -> str:
    return f"{identities(event_store)[0]}-{event_store.with_retry(event_store.backend.feed_end)}"


def events(
    event_store: EventStore, after: str | None, *, follow: bool, everything: bool
) -> Iterator[AuditEvent]:
    """Not itself a generator, so that a bad cursor is refused at the call."""
    number, given = (0, None) if after is None else _parsed(event_store, after)
    start = number if given is None else number - 1
    identity = identities(event_store)[0]

    def read() -> Iterator[AuditEvent]:
        for cursor, commit in followed(event_store, start) if follow else commits(event_store, start):
            if commit.thread_id.startswith(SYSTEM):
                continue
            batch = event_store.envelope.decode(commit)
            skip = given if cursor == number and given else 0
            for count, event in enumerate(batch.events[skip:], skip + 1):
                if everything or not is_bookkeeping(event):
                    place = f"{identity}-{cursor}-{count}"
                    yield entry(commit.thread_id, commit.position, batch, event, cursor=place)

    return read()


async def aevents(
    event_store: EventStore, after: str | None, *, follow: bool, everything: bool
) -> AsyncIterator[AuditEvent]:
    """It pauses on the event loop, so a follower holds no thread and can be cancelled at once."""
    read, pause = async_iterator_form(events), _SHORTEST_PAUSE
    try:
        while True:
            cursor = await async_form(end)(event_store)
            async for event in read(event_store, after, follow=False, everything=everything):
                yield event
                cursor, pause = event.cursor or cursor, _SHORTEST_PAUSE
            if not follow:
                return
            await event_store.clock.asleep(pause)
            after, pause = cursor, min(pause * 2, _LONGEST_PAUSE)
    except LogError:
        if not (follow and event_store.closed):
            raise


def followed(
    event_store: EventStore, after: int, stop: threading.Event | None = None
) -> Iterator[tuple[int, Commit]]:
    """Until the log is closed or `stop` is set.

    It polls, because `listen` reports only work for workers, and would take a worker's wake-up.
    """
    pause = _SHORTEST_PAUSE
    try:
        while not (stop and stop.is_set()):
            for cursor, commit in commits(event_store, after):
                yield cursor, commit
                after, pause = cursor, _SHORTEST_PAUSE
            event_store.clock.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)
    except LogError:
        if not event_store.closed:
            raise


def _parsed(event_store: EventStore, cursor: object) -> tuple[int, int | None]:
    match = _CURSOR.fullmatch(cursor.strip()) if isinstance(cursor, str) else None
    if match is None or (match[3] and not int(match[2])):
        raise InvalidArgument(
            f"{cursor!r:.80} is not a feed cursor: pass an event's .cursor, the result of feed_end(), "
            "or None to begin with the first event"
        )
    if match[1] not in identities(event_store):
        raise InvalidArgument(f"the cursor {cursor} is from another log; read this one from its beginning")
    if int(match[2]) > event_store.with_retry(event_store.backend.feed_end):
        raise InvalidArgument(
            f"the cursor {cursor} lies past the end of this log. If the log was restored from a backup, "
            "build the projection again from the beginning"
        )
    return int(match[2]), int(match[3]) if match[3] else None
