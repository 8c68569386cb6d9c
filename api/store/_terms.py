"""The index of items' fields: the terms that a value has, and those that a filter looks up.

A term is a field's checksum, a kind, and a number or the start of a text in bytes that sort as it does.
Different values may share a term. So a lookup only narrows a search, and the filter itself decides.

An interval of terms spans all namespaces. So what is usually asked for by range, numbers and texts that
begin with a digit, has a second, *local* term, whose checksum covers the item's namespace too.
"""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, Final, NamedTuple
from zlib import crc32

from foldline.kernel.values import Stored
from foldline.store._filters import is_operation

_NUMBER, _TEXT = b"n", b"t"
_OTHER: Final = b"o"
"""A value that any filter on its field, or on a field inside it, has to test: an enum, say, or a model."""

_FIELD_BYTES, _NUMBER_BYTES, _TEXT_START = 4, 8, 20
_TEXT_END: Final = 4  # a zero byte, and three of the whole text's checksum
LONGEST_TERM: Final = _FIELD_BYTES + 1 + _TEXT_START + _TEXT_END

_MAX_FIELDS: Final = 64  # of one item
_MAX_CHOICES: Final = 32  # of one $in
_MAX_LOOKUPS: Final = 4  # of one filter
_SCALARS: Final = frozenset({str, int, float, bool})
_LOCAL_TEXTS: Final = (_TEXT + b"0", _TEXT + b":")  # the interval of those that begin with a digit
_NAMED_NUMBERS: Final = ("inf", "infinity", "nan")
_FROM_BELOW, _FROM_ABOVE = ("$gt", "$gte"), ("$lt", "$lte")

_double: Final = struct.Struct(">d").pack
_COMPLEMENT: Final = bytes(range(255, -1, -1))


Interval = tuple[bytes, bytes]


class Lookup(NamedTuple):
    """Each item that passes the filter has one of these terms, or one strictly between a pair of bounds."""

    terms: list[bytes]
    intervals: list[Interval]

    def within(self, labels: bytes) -> "Lookup":
        """For the items of this one namespace."""
        intervals = []
        for low, high in self.intervals:
            field, low, high = low[:_FIELD_BYTES], low[_FIELD_BYTES:], high[_FIELD_BYTES:]
            start, end = _LOCAL_TEXTS if low.startswith(_TEXT) else (low, high)
            parts = (
                (field, low, min(high, start)),
                (_local(field, labels), max(low, start), min(high, end)),
                (field, max(low, end), high),
            )
            intervals += [(prefix + first, prefix + last) for prefix, first, last in parts if first < last]
        return Lookup(self.terms, intervals)


def end_of_term(key: bytes, start: int) -> int:
    """Where the term ends that begins at `start`."""
    value = start + _FIELD_BYTES + 1
    if (kind := key[value - 1 : value]) == _TEXT:
        return key.index(0, value) + _TEXT_END
    return value + _NUMBER_BYTES if kind == _NUMBER else value


def terms_of(value: Stored, labels: bytes) -> list[bytes] | None:
    """None if the item cannot be indexed. Lists and None have no term, since no lookup can match them."""
    if type(value) is not dict or len(value) > _MAX_FIELDS:
        return None
    terms, dicts, room = [], [(b"", value)], _MAX_FIELDS - len(value)
    for outer, fields in dicts:
        for name, part in fields.items():
            field, kind = _field(outer, name), type(part)
            if kind in _SCALARS:
                terms.append(field + (term := _term(part)))
                if kind is not str or _LOCAL_TEXTS[0] < term < _LOCAL_TEXTS[1]:
                    terms.append(_local(field, labels) + term)
                if kind is str and (number := _as_number(part)) is not None:
                    terms += [field + _term(number), _local(field, labels) + _term(number)]
            elif kind is dict and len(part) <= room:
                dicts.append((field, part))
                room -= len(part)
            elif kind is not list and part is not None:
                terms.append(field + _OTHER)
    return terms


def lookups_for(filter: Mapping[Any, Any]) -> list[Lookup]:
    """For a filter that has been checked. Those for equal values come first."""
    return sorted(_lookups(filter, b"", []), key=lambda lookup: len(lookup.intervals))[:_MAX_LOOKUPS]


def _lookups(filter: Mapping[Any, Any], outer: bytes, outer_others: list[bytes]) -> Iterator[Lookup]:
    for name, wanted in filter.items():
        if type(name) is not str:
            continue
        field = _field(outer, name)
        others = [*outer_others, field + _OTHER]
        if not isinstance(wanted, Mapping):
            wanted = {"$eq": wanted}
        elif not is_operation(wanted):
            yield from _lookups(wanted, field, others)
            continue
        choices = [wanted["$eq"]] if "$eq" in wanted else wanted.get("$in", [None])
        if len(choices) <= _MAX_CHOICES and _SCALARS.issuperset(map(type, choices)):
            yield Lookup(others + [field + _term(choice) for choice in choices], [])
        else:
            for intervals in _intervals(wanted):
                yield Lookup(others, [(field + low, field + high) for low, high in intervals])


def _intervals(operation: Mapping[str, Any]) -> Iterator[list[Interval]]:
    """A bound that is a number written as text orders numbers in one way, and other texts in another.

    So only bounds of the same kinds can be combined.
    """
    groups = defaultdict[tuple[bytes, ...], dict[str, list[bytes]]](dict)
    for name, bound in operation.items():
        if name in _FROM_BELOW + _FROM_ABOVE and type(bound) in _SCALARS:
            number = _as_number(bound) if type(bound) is str else None
            terms = [_ordered_part(each) for each in (bound, number) if each is not None]
            groups[tuple(term[:1] for term in terms)][name] = terms
    for kinds, bounds in groups.items():
        yield [
            (
                max((bounds[name][n] for name in _FROM_BELOW if name in bounds), default=kind),
                _past(min((bounds[name][n] for name in _FROM_ABOVE if name in bounds), default=kind)),
            )
            for n, kind in enumerate(kinds)
        ]


def _past(start: bytes) -> bytes:
    """The first bytes that sort after all that begin with `start`."""
    start = start.rstrip(b"\xff")
    return start[:-1] + bytes([start[-1] + 1])


@lru_cache(maxsize=1024)
def _field(outer: bytes, name: str) -> bytes:
    return crc32(outer + name.encode(errors="surrogatepass")).to_bytes(_FIELD_BYTES)


def _local(field: bytes, labels: bytes) -> bytes:
    return crc32(field + labels).to_bytes(_FIELD_BYTES)


def _as_number(text: str) -> float | None:
    if text[:1].isalpha() and text.rstrip().lower() not in _NAMED_NUMBERS:  # spares most texts an exception
        return None
    try:
        return float(text)
    except ValueError:
        return None


def _ordered_part(value: str | float) -> bytes:
    """Its term without a text's checksum."""
    return _term(value)[: 1 - _TEXT_END] if isinstance(value, str) else _term(value)


def _term(value: str | float) -> bytes:
    """Equal for 1, 1.0 and True, as they are. NaN matches nothing, so it may sort anywhere."""
    if isinstance(value, str):
        data = value.encode("utf-8", "surrogatepass")
        return _TEXT + data[:_TEXT_START].partition(b"\0")[0] + (crc32(data) >> 8).to_bytes(_TEXT_END)
    try:
        number = value + 0.0  # also turns -0.0 into 0.0
    except OverflowError:
        number = math.inf if value > 0 else -math.inf
    return _NUMBER + (_double(number).translate(_COMPLEMENT) if number < 0 else _double(-number))
