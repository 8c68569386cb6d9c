"""Stored values as search terms: bytes that are equal if the values are, and sort as they do.

A term's first byte is its kind. No term of an ordered kind is the beginning of another.
"""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from hashlib import sha256
from typing import Any, Final
from unicodedata import normalize

from msgspec.msgpack import Ext

from foldline.kernel.values.form import TYPE, Code, Stored, encode, unpack
from foldline.kernel.values.layouts import CONVERTED
from foldline.kernel.values.thawing import thaw

NUMBER: Final = b"n"
INSTANT: Final = b"i"
SPAN: Final = b"s"
ORDERED: Final = (NUMBER, INSTANT, SPAN)
TEXT: Final = b"t"
OTHER: Final = b"o"
OPAQUE: Final = OTHER + b"?"
"""Stands for a value that equals nothing that can be asked for, such as a dict or a secret."""

_SEQUENCES: Final = (Code.TUPLE, Code.SET, Code.FROZENSET)
_MAX_DIGITS: Final = 200  # numbers that differ only beyond these are told apart, but not ordered
_COMPLEMENT: Final = bytes(range(255, -1, -1))
_YEAR_1: Final = datetime(1, 1, 1, tzinfo=UTC)


def found_at(stored: Stored, path: list[str]) -> list[Stored]:
    """The values at a path of fields. A list on the way gives one for each of its items."""
    if not path:
        return [] if stored is None else [stored]
    if (items := items_of(stored)) is not None:
        return [found for item in items for found in found_at(item, path)]
    if type(stored) is Ext and stored.code == Code.INSTANCE:
        stored = unpack(stored)
    elif type(stored) is Ext and Code.DICT <= stored.code <= Code.COUNTER:
        flat = unpack(stored)
        stored = {key: value for key, value in zip(flat[::2], flat[1::2], strict=False) if type(key) is str}
    return found_at(stored.get(path[0]), path[1:]) if type(stored) is dict else []


def items_of(stored: Stored) -> list[Stored] | None:
    """None if the value is no list, tuple, set or deque."""
    if type(stored) is Ext and stored.code in _SEQUENCES:
        stored = unpack(stored)
    elif type(stored) is Ext and stored.code == Code.DEQUE:
        stored = unpack(stored)["items"]
    return stored if type(stored) is list else None


def terms_of(stored: Stored) -> list[bytes]:
    """A list is found as a whole, and by each of its items."""
    return [term_of(stored), *map(term_of, items_of(stored) or ())]


def term_of(stored: Stored) -> bytes:
    if (items := items_of(stored)) is not None:
        terms = list(map(term_of, items))
        is_set = type(stored) is Ext and stored.code in (Code.SET, Code.FROZENSET)
        return OTHER + encode(sorted(terms) if is_set else terms)
    value = _scalar(stored)
    if isinstance(value, str):
        return TEXT + normalize("NFC", value).encode(errors="surrogatepass")
    if value is None or isinstance(value, bool | bytes):
        return OTHER + encode(value)
    if isinstance(value, int | float | Decimal):
        return _number(Decimal(repr(value) if isinstance(value, float) else value))
    if isinstance(value, date):
        at = value if isinstance(value, datetime) else datetime.combine(value, time())
        return INSTANT + _micros((at if at.tzinfo else at.replace(tzinfo=UTC)) - _YEAR_1)
    return SPAN + _micros(value) if isinstance(value, timedelta) else OPAQUE


def _scalar(stored: Stored) -> Any:
    """The plain value behind an enum, a subclass of a built-in type, or a scalar of NumPy or pandas."""
    if type(stored) is not Ext:
        return stored
    match stored.code:
        case Code.INT | Code.TEXT | Code.DECIMAL | Code.DATE | Code.TIMEDELTA:
            return thaw(stored)
        case Code.DATETIME:  # with its offset as it was written, whatever this machine knows of the zone
            return datetime.fromisoformat(unpack(stored)[0])
        case Code.UUID:
            return str(thaw(stored))
        case Code.TIME | Code.PATH | Code.ADDRESS | Code.AS_WRITTEN:
            return _scalar(unpack(stored)[0])
        case Code.FRACTION:
            numerator, denominator = thaw(unpack(stored))
            return Decimal(numerator) / denominator
        case Code.INSTANCE:
            return _scalar(_inside(unpack(stored)))
    return stored


def _inside(parts: dict[str, Stored]) -> Stored:
    if CONVERTED in parts:
        inner = parts[CONVERTED]
        if parts[TYPE] == "pandas:Timestamp":
            return Ext(Code.DATETIME.value, encode([inner["text"]]))
        is_scalar = parts[TYPE].startswith("numpy:") and inner.get("shape") == []
        return inner["data"][0] if is_scalar and type(inner["data"]) is list else inner
    if "value" in parts and all(name in ("name", "value") or name[:1] == "$" for name in parts):
        return parts.get("name") if parts["value"] is None else parts["value"]
    return parts


def _number(number: Decimal) -> bytes:
    if number.is_nan():
        return OPAQUE
    if number.is_infinite():
        return NUMBER + (b"\0" if number < 0 else b"\4")
    if not number:
        return NUMBER + b"\2"
    digits = bytes(digit + 1 for digit in number.as_tuple().digits).rstrip(b"\1")
    if len(digits) > _MAX_DIGITS:
        digits = digits[:_MAX_DIGITS] + sha256(digits).hexdigest()[:32].encode()
    size = (number.adjusted() + 2**63).to_bytes(8) + digits + b"\0"
    return NUMBER + (b"\1" + size.translate(_COMPLEMENT) if number < 0 else b"\3" + size)


def _micros(span: timedelta) -> bytes:
    return (span // timedelta.resolution + 2**71).to_bytes(9)
