"""Reading the index: the heads of the threads under a term or a range of terms, and their rows."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from operator import attrgetter

import msgspec

from foldline.kernel.errors import LogDamaged
from foldline.kernel.log import EventStore, Head, search

Place = tuple[int, str]
"""A thread's `since` and id, by which every list of threads is ordered."""

PAGE = 256
_LARGEST_PAGE = 4096
_END_OF_TIME = 2**62
_DAMAGED = "the search index cannot be read. Run: foldline rebuild"
_decode_row = msgspec.msgpack.Decoder(search.Row).decode


place_of: Callable[[Head], Place] = attrgetter("since", "thread_id")


def scan(
    event_store: EventStore, graph: str, prefix: bytes, after: bytes = b"", before: bytes | None = None
) -> Iterator[Head]:
    limit, backend = PAGE, event_store.backend
    while True:
        (page,) = event_store.with_retry(backend.scan_keys, [(prefix, after, limit, before)])
        for key in page:
            try:
                start, name, status, wake_at = key.rsplit(b"\0", 3)
                if len(name) >= search.MAX_NAME:
                    name = event_store.with_retry(backend.get_records, [key]).get(key, b"")
                since, wakes = int.from_bytes(start[-search.SINCE_BYTES :]), int(wake_at) if wake_at else None
                head = Head(name.decode(), 0, b"", status.decode(), graph, since, None, wakes)
            except ValueError:
                raise LogDamaged(_DAMAGED) from None
            if name:  # else the entry has just moved
                yield head
        if len(page) < limit:
            return
        after, limit = page[-1], min(2 * limit, _LARGEST_PAGE)


def under(
    event_store: EventStore, graph: str, prefix: bytes, low: int, high: int | None, reverse: bool
) -> Iterator[Head]:
    """The threads under one term with `low <= since < high`, in order."""

    def between(start: int, end: int) -> Iterator[Head]:
        after, before = (prefix + at.to_bytes(search.SINCE_BYTES) for at in (start, end))
        return scan(event_store, graph, prefix, after, before)

    high = _END_OF_TIME if high is None else high
    if not reverse:
        yield from between(low, high)
        return
    # Records are only scanned forwards. So this narrows a span of time until it fits a page, reads that
    # backwards, and goes on with a wider span before it.
    start, now = low, event_store.clock.now()
    while high > low:
        heads = between(start, high)
        page = list(islice(heads, PAGE))
        if len(page) < PAGE or high - start == 1:
            yield from reversed([*page, *heads])
            start, high = max(low, start - 2 * max(min(high, now) - start, 1)), start
        else:
            reached = page[-1].since
            end = now if reached < now < high else high if high < _END_OF_TIME else 2 * reached - start + 2
            start = min(max(end - (end - reached) // 4, start + 1), high - 1)


def rows_of(event_store: EventStore, thread_ids: Iterable[str]) -> dict[str, search.Row]:
    records = event_store.with_retry(event_store.backend.get_records, list(map(search.row_key, thread_ids)))
    try:
        return {row.thread_id: row for row in map(_decode_row, records.values())}
    except (msgspec.DecodeError, UnicodeError):
        raise LogDamaged(_DAMAGED) from None
