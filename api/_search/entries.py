"""Reading the index: the places of the threads under a term or a range of terms, and their rows."""

from collections.abc import Iterable, Iterator
from itertools import islice

import msgspec

from foldline.kernel.errors import LogDamaged
from foldline.kernel.log import EventStore, search

Place = tuple[int, str]
"""A thread's `since` and id, by which every list of threads is ordered."""

PAGE = 256
_LARGEST_PAGE = 4096
_END_OF_TIME = 2**62
_decode_row = msgspec.msgpack.Decoder(search.Row).decode


def place_of(key: bytes, body: bytes) -> Place:
    thread_id = body.decode()
    end = len(key) - len(search.row_key(thread_id)) + len(search.ROWS)
    return int.from_bytes(key[end - search.SINCE_BYTES : end]), thread_id


def scan(
    event_store: EventStore, prefix: bytes, after: bytes = b"", before: bytes | None = None
) -> Iterator[Place]:
    limit = PAGE
    while True:
        page = event_store.with_retry(event_store.backend.scan_records, prefix, after, limit, before)
        yield from (place_of(*record) for record in page)
        if len(page) < limit:
            return
        after, limit = page[-1][0], min(2 * limit, _LARGEST_PAGE)


def under(
    event_store: EventStore, prefix: bytes, low: int, high: int | None, reverse: bool
) -> Iterator[Place]:
    """The places under one term with `low <= since < high`, in order."""

    def between(start: int, end: int) -> Iterator[Place]:
        return scan(event_store, prefix, *(prefix + at.to_bytes(search.SINCE_BYTES) for at in (start, end)))

    high = _END_OF_TIME if high is None else high
    if not reverse:
        yield from between(low, high)
        return
    # Records are only scanned forwards. So this narrows a span of time until it fits a page, reads that
    # backwards, and goes on with a wider span before it.
    start, now = low, event_store.clock.now()
    while high > low:
        places = between(start, high)
        page = list(islice(places, PAGE))
        if len(page) < PAGE or high - start == 1:
            yield from reversed([*page, *places])
            start, high = max(low, start - 2 * max(min(high, now) - start, 1)), start
        else:
            reached = page[-1][0]
            end = now if reached < now < high else high if high < _END_OF_TIME else 2 * reached - start + 2
            start = min(max(end - (end - reached) // 4, start + 1), high - 1)


def rows_of(event_store: EventStore, thread_ids: Iterable[str]) -> dict[str, search.Row]:
    records = event_store.with_retry(event_store.backend.get_records, list(map(search.row_key, thread_ids)))
    try:
        return {row.thread_id: row for row in map(_decode_row, records.values())}
    except (msgspec.DecodeError, UnicodeError):
        raise LogDamaged("a row of the search index cannot be read. Run: foldline rebuild") from None
