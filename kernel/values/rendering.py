"""Stored values as JSON for people to read. It needs no class of the application, and is lossy."""

from base64 import b64encode
from math import isfinite
from typing import Any, Final

from msgspec.msgpack import Ext

from foldline.kernel.values.form import TYPE, Code, Stored, bare_name, damaged, readable, unpack
from foldline.kernel.values.layouts import CONVERTED, EXTRAS
from foldline.kernel.values.placeholders import MASK
from foldline.kernel.values.standard import pairs
from foldline.kernel.values.thawing import thaw

_EXACT_IN_JAVASCRIPT: Final = 2**53
_MAX_DECIMAL_BITS: Final = 14_000  # Python refuses to write longer ints in base ten
_TOO_LONG_FOR_TEXT: Final = 10**4300


def plain(stored: Stored) -> Any:
    """Only None, bools, finite numbers, valid text, lists and dicts with text keys."""
    cls = type(stored)
    if cls is list:
        return list(map(plain, stored))
    if cls is dict:
        return dict(zip(stored, map(plain, stored.values()), strict=True))
    if cls is Ext:
        try:
            return _extension(stored)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise damaged(error) from error
    if cls is int and abs(stored) >= _EXACT_IN_JAVASCRIPT:
        return str(stored) if stored.bit_length() < _MAX_DECIMAL_BITS else hex(stored)
    if cls is float and not isfinite(stored):
        return _json(stored)
    if cls is bytes:
        return "base64:" + b64encode(stored).decode()
    return stored


def _extension(ext: Ext) -> Any:
    payload = unpack(ext)
    match Code(ext.code):
        case Code.INSTANCE:
            fields = {k: v for k, v in payload.items() if not k.startswith("$")}
            if CONVERTED in payload:
                fields["value"] = payload[CONVERTED]
            return plain({TYPE: bare_name(payload[TYPE]), **fields, **_extras(payload)})
        case Code.TUPLE | Code.SET | Code.FROZENSET | Code.BYTEARRAY | Code.UNSET:
            return plain(payload)
        case Code.DEQUE:
            return plain(payload["items"])
        case Code.DICT | Code.ORDERED_DICT | Code.COUNTER:
            return _mapping(plain(payload))
        case Code.DEFAULT_DICT:
            return _mapping(plain(payload[:-1]))
        case Code.INT:
            return plain(thaw(ext))
        case Code.DATETIME | Code.TIME | Code.PATH | Code.PATTERN | Code.AS_WRITTEN:
            return plain(payload[0])
        case Code.SECRET:
            return MASK
        case Code.WITHHELD:
            return f"<{payload[0]}>"
        case Code.LOCK:
            return f"<{payload}>"
        case Code.FRACTION | Code.RANGE if any(map(_is_too_long, numbers := thaw(payload))):
            return list(map(plain, numbers))
        case _:
            return readable(str(thaw(ext)))


def _is_too_long(number: int) -> bool:
    return abs(number) >= _TOO_LONG_FOR_TEXT


def _extras(payload: dict[str, Stored]) -> dict[str, Stored]:
    extras = payload.get(EXTRAS, {})
    return extras if type(extras) is dict and TYPE not in extras else {EXTRAS: extras}


def _json(value: Any) -> str:
    import json

    return json.dumps(value, ensure_ascii=False)


def _mapping(flat: list[Any]) -> Any:
    """An object, or a list of pairs where two keys would read the same."""
    named = {k if type(k) is str else _json(k): v for k, v in pairs(flat)}
    return named if 2 * len(named) == len(flat) else list(map(list, pairs(flat)))
