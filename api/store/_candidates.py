"""Which items a search has to test, in the order of its results.

Nothing tells in advance which lookup narrows a search most, or whether it pays at all. So each round
reads a page for every lookup, in one round trip, and goes as far as the best of them reaches.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Final

from foldline.kernel.log import MAX_RECORD_KEY, Scan
from foldline.store._terms import Interval, Lookup, end_of_term
from foldline.store._versions import ENTRIES, INDEXED, UNINDEXED

_FIRST_PAGE, _LARGEST_PAGE = 16, 4096
_ENTRIES_PER_ITEM: Final = 16
"""An interval's entries are of use only if all are read. So many cost about twice as much as one item."""

_END: Final = b"\xff"  # after every place, since UTF-8 has no such byte
_BELOW: Final = b""  # names the scan that tells whether a namespace has others below it

_Source = tuple[list[bytes], list[Interval]]  # prefixes that places follow, and intervals of entries


def candidates(
    scan_keys: Callable[[Sequence[Scan]], Sequence[Sequence[bytes]]],
    labels: bytes,
    lookups: Sequence[Lookup],
    wanted: int,
) -> Iterator[list[bytes]]:
    """Pages of places in and below a namespace. `wanted` is how many results the search may take."""
    if len(INDEXED) + len(labels) >= MAX_RECORD_KEY:
        return
    after, size = (
        b"",
        _FIRST_PAGE if lookups and lookups[0].intervals else min(wanted + 1, _LARGEST_PAGE // 16),
    )
    is_local = any(lookup.intervals for lookup in lookups)
    sources = _sources([lookup.within(labels) for lookup in lookups] if is_local else lookups)
    while after != _END:
        scans: dict[bytes | Interval, Scan] = {}
        for prefixes, intervals in sources:
            for prefix in prefixes:
                if len(prefix) + len(labels) < MAX_RECORD_KEY:
                    scans[prefix] = (prefix + labels, (prefix + after)[:MAX_RECORD_KEY], size, None)
            for low, high in intervals:
                scans[low, high] = (ENTRIES, low, size * _ENTRIES_PER_ITEM, high)
        if is_local and not after:
            scans[_BELOW] = (INDEXED + labels, INDEXED + labels + b"\1", 1, None)
        pages = dict(zip(scans, scan_keys([*scans.values()]), strict=True))
        if pages.get(_BELOW):
            is_local, sources = False, _sources(lookups)
            continue
        read = [found for source in sources if (found := _read(source, pages, size, labels, after))]
        after, places = max(read, key=lambda found: found[0])
        for reach, others in read:
            if others is not places:
                places = {place for place in places if place > reach or place in others}
        yield sorted(place for place in places if place <= after)
        if size == _LARGEST_PAGE:
            sources = [source for source in sources if not source[1]]
        size = min(4 * size, _LARGEST_PAGE)


def _sources(lookups: Sequence[Lookup]) -> list[_Source]:
    """One of them has no interval, so that each round gets further."""
    sources: list[_Source] = [
        ([UNINDEXED, *(ENTRIES + term for term in terms)], [(ENTRIES + a, ENTRIES + b) for a, b in intervals])
        for terms, intervals in lookups
    ]
    return [*sources, ([UNINDEXED, INDEXED], [])] if all(lookup.intervals for lookup in lookups) else sources


def _read(
    source: _Source, pages: Mapping[bytes | Interval, Sequence[bytes]], size: int, labels: bytes, after: bytes
) -> tuple[bytes, set[bytes]] | None:
    """The place up to which the pages hold all of the source, and its places. None if there is none."""
    reach, places = _END, set()
    for interval in source[1]:
        if len(keys := pages[interval]) == size * _ENTRIES_PER_ITEM:
            return None
        for key in keys:
            if (place := key[end_of_term(key, len(ENTRIES)) :]) > after and place.startswith(labels):
                places.add(place)
    for prefix in source[0]:
        if keys := pages.get(prefix, ()):
            start = len(prefix)
            places |= {key[start:] for key in keys}
            if len(keys) == size:
                reach = min(reach, keys[-1][start:])
    return reach, places
