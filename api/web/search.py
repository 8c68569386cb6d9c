"""Finding a request or threads by an id as a person pastes it, or by the start of a thread's id."""

import re
import time
from contextlib import suppress

from msgspec import Struct

from foldline.kernel.errors import InvalidArgument, LimitExceeded
from foldline.kernel.log import EventStore, Head, place, public
from foldline.kernel.model import STATUSES, checked_id
from foldline.projections.threads import ThreadSummary, summary
from foldline.web.histories import Histories
from foldline.web.paging import decode_cursor, encode_cursor
from foldline.web.service import Call

_SCAN_SECONDS = 0.3
_PADDING = "[\\s\u200b-\u200f\u202a-\u202e\u2060\ufeff'\"`“”‘’]*"
_PADDED = re.compile(f"{_PADDING}(.*?){_PADDING}", re.DOTALL)


class Matches(Struct):
    text: str  # what was looked for: as given if that is an id, else without the spaces and quotes around it
    request: bool  # whether a request with this id has events
    thread: ThreadSummary | None  # the thread with exactly this id
    threads: list[ThreadSummary]  # those whose id only begins so, newest first
    next: str | None


def search(call: Call, text: str, after: str | None, limit: int) -> Matches:
    padded = _PADDED.fullmatch(text)
    assert padded is not None
    threads: list[str] = []
    with suppress(InvalidArgument, LimitExceeded):  # then it is no id as it stands
        threads = call.log.threads_of(text)
    if not threads:
        text = checked_id(padded[1], "searched id")
        threads = call.log.threads_of(text)
    head = call.log.event_store.head(text)
    exact = summary(head) if head and public(head.status) in STATUSES else None
    is_request = any(id != text or _has_events(call.service.histories, id) for id in threads)
    return Matches(text, is_request, exact, *_starting_with(call.log.event_store, text, after, limit))


def _has_events(histories: Histories, id: str) -> bool:
    """Whether the thread has a request of its own id, or runs without one."""
    with histories.of(id) as history:
        return bool(history.events_of(id).numbers)


def _starting_with(
    event_store: EventStore, start: str, after: str | None, limit: int
) -> tuple[list[ThreadSummary], str | None]:
    """No index is ordered by id, so this reads the list of all threads, for a bounded time per page."""
    deadline, last = time.monotonic() + _SCAN_SECONDS, place(*decode_cursor(after)) if after else None
    found: list[ThreadSummary] = []
    read: Head | None = None
    for head in event_store.heads(*STATUSES, after=last, newest_first=True):
        if read and (len(found) == limit or time.monotonic() > deadline):
            return found, encode_cursor(read.since, read.thread_id)
        read = head
        if head.thread_id.startswith(start) and head.thread_id != start:
            found.append(summary(head))
    return found, None
