"""All events of all threads, in one order that a reader can leave and take up again.

A cursor is `log-commit` or `log-commit-count`: which log, the backend's cursor of a commit, and how
many of that commit's events have been given, if not all.
"""

import re
import threading
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import contextmanager

from foldline._async_forms import async_iterator_form
from foldline._maintenance.log_identity import identities
from foldline.kernel.concurrency import BLOCKING, Executor, async_executor, finish
from foldline.kernel.errors import InvalidArgument, LogError
from foldline.kernel.log import FIRST_PAGE, Commit, EventStore, next_page
from foldline.kernel.model import SYSTEM
from foldline.projections.audit import AuditEvent, entry, is_bookkeeping

_CURSOR = re.compile(r"([0-9a-f]{8})-([0-9]{1,19})(?:-([0-9]{1,9}))?")
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25

Row = tuple[int, Commit]
"""A commit, after the backend's cursor of it."""


class _Pages:
    """The commits past a cursor. A reader that follows waits for more, until `stop` is set.

    It polls, because `listen` reports only work for workers, and would take a worker's wake-up.
    """

    def __init__(
        self, event_store: EventStore, after: int, follow: bool, stop: threading.Event | None = None
    ) -> None:
        self._event_store, self._follow, self._stop = event_store, follow, stop
        self._after, self._limit = after, FIRST_PAGE

    async def next(self, executor: Executor) -> Sequence[Row]:
        """Empty at the end."""
        pause = _SHORTEST_PAUSE
        while not (self._stop and self._stop.is_set()):
            if page := await executor.io(self._read):
                return page
            if not self._follow:
                break
            await executor.sleep(self._event_store.clock, pause)
            pause = min(pause * 2, _LONGEST_PAUSE)
        return ()

    def _read(self) -> Sequence[Row]:
        page = self._event_store.with_retry(self._event_store.backend.feed, self._after, self._limit)
        if page:
            size = sum(len(commit.body) for _, commit in page)
            self._after, self._limit = page[-1][0], next_page(self._limit, size)
        else:
            self._limit = FIRST_PAGE
        return page


class _Entries:
    """The events past a cursor, as the audit gives them. A bad cursor is refused here."""

    def __init__(self, event_store: EventStore, after: str | None, everything: bool) -> None:
        self._number, self._given = (0, None) if after is None else _parsed(event_store, after)
        self.start = self._number if self._given is None else self._number - 1
        self._envelope, self._identity = event_store.envelope, identities(event_store)[0]
        self._everything = everything

    def of(self, rows: Iterable[Row]) -> Iterator[AuditEvent]:
        for cursor, commit in rows:
            if commit.thread_id.startswith(SYSTEM):
                continue
            batch = self._envelope.decode(commit)
            skip = self._given if cursor == self._number and self._given else 0
            for count, event in enumerate(batch.events[skip:], skip + 1):
                if self._everything or not is_bookkeeping(event):
                    place = f"{self._identity}-{cursor}-{count}"
                    yield entry(commit.thread_id, commit.position, batch, event, cursor=place)


@contextmanager
def _until_closed(event_store: EventStore, follow: bool) -> Iterator[None]:
    """To a reader that follows, the closing of the log is the feed's end, and no error."""
    try:
        yield
    except LogError:
        if not (follow and event_store.closed):
            raise


def commits(
    event_store: EventStore, after: int = 0, *, follow: bool = False, stop: threading.Event | None = None
) -> Iterator[Row]:
    """Until the reader has caught up; with `follow`, until the log is closed or `stop` is set."""
    pages = _Pages(event_store, after, follow, stop)
    with _until_closed(event_store, follow):
        while page := finish(pages.next(BLOCKING)):
            yield from page


def end(event_store: EventStore) -> str:
    return f"{identities(event_store)[0]}-{event_store.with_retry(event_store.backend.feed_end)}"


def events(
    event_store: EventStore, after: str | None, *, follow: bool, everything: bool
) -> Iterator[AuditEvent]:
    """Not itself a generator, so that a bad cursor is refused at the call."""
    entries = _Entries(event_store, after, everything)
    return entries.of(commits(event_store, entries.start, follow=follow))


async def aevents(
    event_store: EventStore, after: str | None, *, follow: bool, everything: bool
) -> AsyncIterator[AuditEvent]:
    """It pauses on the event loop, so a follower holds no thread and can be cancelled at once."""
    executor = async_executor()
    with _until_closed(event_store, follow):
        entries = await executor.io(_Entries, event_store, after, everything)
        pages = _Pages(event_store, entries.start, follow)
        while page := await pages.next(executor):
            async for event in async_iterator_form(entries.of)(page):
                yield event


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
