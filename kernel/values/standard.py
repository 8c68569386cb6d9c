"""The standard library's types that MessagePack lacks: how each is taken apart and rebuilt."""

import ipaddress
import pathlib
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from itertools import chain
from typing import Any, Final
from uuid import UUID
from zoneinfo import ZoneInfo

from msgspec import UNSET, Struct

from foldline.kernel.values.form import SECRET_MARK, Code, Refused
from foldline.kernel.values.placeholders import LOCKS, AsWritten, NewLock, Secret, Withheld, refuse
from foldline.kernel.values.zones import UTC_PARTS, build_zone, split_clock, split_zone


class Kind(Struct, frozen=True):
    code: int
    types: tuple[type, ...]  # matched exactly: a subclass would come back as its parent
    shape: type  # of the payload
    split: Callable[[Any], Any]
    build: Callable[[Any], Any]


def _by_name(*types: type) -> dict[str, type]:
    return {cls.__name__: cls for cls in types}


# Stored text picks from these tables, and can reach nothing else.
_FACTORIES: Final = _by_name(list, dict, set, frozenset, tuple, int, float, bool, str, bytes, Decimal, deque)
_PATHS: Final = _by_name(
    pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.PosixPath, pathlib.WindowsPath
)
_ADDRESSES: Final = _by_name(
    ipaddress.IPv4Address,
    ipaddress.IPv4Network,
    ipaddress.IPv4Interface,
    ipaddress.IPv6Address,
    ipaddress.IPv6Network,
    ipaddress.IPv6Interface,
)


def _flat(mapping: Mapping[Any, Any]) -> list[Any]:
    return list(chain.from_iterable(mapping.items()))


def pairs(flat: list[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(flat[::2], flat[1::2], strict=True)


def _split_default_dict(value: defaultdict[Any, Any]) -> list[Any]:
    factory = value.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise Refused("a defaultdict whose factory is not a built-in type")
    return [*_flat(value), factory and factory.__name__]


def _clock(code: Code, cls: type[datetime] | type[time]) -> Kind:
    parse, naive, in_utc = cls.fromisoformat, [0], [0, *UTC_PARTS]

    def build(parts: list[Any]) -> datetime | time:
        value = parse(parts[0])
        if parts[1:] == (in_utc if value.tzinfo else naive):  # the text says it all
            return value
        return value.replace(fold=parts[1], tzinfo=build_zone(parts[2:]) if parts[2:] else None)

    return Kind(code, (cls,), list, split_clock, build)


def _named(code: Code, table: Mapping[str, type]) -> Kind:
    return Kind(
        code, tuple(table.values()), list, lambda v: [str(v), type(v).__name__], lambda p: table[p[1]](p[0])
    )


_KINDS: Final = (
    Kind(Code.TUPLE, (tuple,), list, list, tuple),
    Kind(Code.SET, (set,), list, list, set),
    Kind(Code.FROZENSET, (frozenset,), list, list, frozenset),
    Kind(Code.DICT, (dict,), list, _flat, lambda p: dict(pairs(p))),
    Kind(Code.ORDERED_DICT, (OrderedDict,), list, _flat, lambda p: OrderedDict(pairs(p))),
    Kind(
        Code.DEFAULT_DICT,
        (defaultdict,),
        list,
        _split_default_dict,
        lambda p: defaultdict(p[-1] and _FACTORIES[p[-1]], pairs(p[:-1])),
    ),
    Kind(Code.COUNTER, (Counter,), list, _flat, lambda p: Counter(dict(pairs(p)))),
    Kind(
        Code.DEQUE,
        (deque,),
        dict,
        lambda v: {"items": list(v), "maxlen": v.maxlen},
        lambda p: deque(p["items"], p["maxlen"]),
    ),
    Kind(
        Code.INT,
        (int,),
        bytes,
        lambda v: v.to_bytes(v.bit_length() // 8 + 1, signed=True),
        lambda p: int.from_bytes(p, signed=True),
    ),
    Kind(
        Code.TEXT,
        (str,),
        bytes,
        lambda v: v.encode(errors="surrogatepass"),
        lambda p: p.decode(errors="surrogatepass"),
    ),
    Kind(Code.BYTEARRAY, (bytearray,), bytes, bytes, bytearray),
    Kind(Code.DECIMAL, (Decimal,), str, str, Decimal),
    Kind(Code.FRACTION, (Fraction,), list, lambda v: [*v.as_integer_ratio()], lambda p: Fraction(p[0], p[1])),
    Kind(Code.COMPLEX, (complex,), list, lambda v: [v.real, v.imag], lambda p: complex(p[0], p[1])),
    Kind(Code.RANGE, (range,), list, lambda v: [v.start, v.stop, v.step], lambda p: range(*p)),
    Kind(Code.UUID, (UUID,), bytes, lambda v: v.bytes, lambda p: UUID(bytes=p)),
    Kind(Code.DATE, (date,), str, date.isoformat, date.fromisoformat),
    _clock(Code.TIME, time),
    _clock(Code.DATETIME, datetime),
    Kind(
        Code.TIMEDELTA,
        (timedelta,),
        list,
        lambda v: [v.days, v.seconds, v.microseconds],
        lambda p: timedelta(*p),
    ),
    Kind(Code.ZONE, (timezone, ZoneInfo), list, split_zone, build_zone),
    _named(Code.PATH, _PATHS),
    _named(Code.ADDRESS, _ADDRESSES),
    Kind(
        Code.PATTERN,
        (re.Pattern,),
        list,
        lambda v: [v.pattern, v.flags],
        lambda p: re.compile(p[0], p[1] & ~re.DEBUG.value),
    ),
    Kind(Code.UNSET, (type(UNSET),), type(None), lambda _: None, lambda _: UNSET),
    Kind(Code.SECRET, (Secret,), list, lambda v: [SECRET_MARK, v.value], lambda p: Secret(p[1])),
    Kind(Code.WITHHELD, (Withheld,), list, refuse, lambda p: Withheld(*p)),
    Kind(Code.LOCK, (NewLock,), str, lambda v: v.name, lambda p: LOCKS[p]()),
    Kind(Code.AS_WRITTEN, (AsWritten,), list, lambda v: [v.value], lambda p: p[0]),
)

IMMUTABLE: Final = frozenset(
    map(int, (Code.DECIMAL, Code.UUID, Code.DATE, Code.TIME, Code.DATETIME, Code.TIMEDELTA))
)
"""The common kinds that hold no other value, so that copies may share them."""

BY_TYPE: Final = {cls: kind for kind in _KINDS for cls in kind.types}
BY_CODE: Final = {int(kind.code): kind for kind in _KINDS}
