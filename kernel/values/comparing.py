"""Whether two stored values are the same, and a name for a value that holds in every process."""

import re
from hashlib import blake2b
from itertools import compress, count
from math import nan
from operator import is_not
from typing import Any, Final

import msgspec
from msgspec.msgpack import Ext

from foldline.kernel.values.form import TYPE, Code, Stored, bare_name, damaged, encode, unpack
from foldline.kernel.values.layouts import AS_WRITTEN, FIELDS_SET
from foldline.kernel.values.standard import pairs

_MAYBE_NAN: Final = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")
_INVENTED_ID: Final = re.compile(r"lc_[0-9a-f-]{36}")
_CANONICAL: Final = frozenset({type(None), bool, int, str, bytes})
_GAP: Final = object()
_encode_sorted: Final = msgspec.msgpack.Encoder(order="deterministic").encode


def same(a: Stored, b: Stored) -> bool:
    """Exact equality: 1, True and 1.0 differ, as do 0.0 and -0.0. NaN equals NaN. Dict order counts."""
    if a is b:
        return True
    cls = type(a)
    if cls is not type(b):
        return False
    if cls in _CANONICAL:
        return bool(a == b)
    if (cls is list or cls is dict) and len(a) != len(b):
        return False
    left, right = encode(a), encode(b)
    if left == right:
        return True
    # Equal values have equal bytes, except that NaN has many.
    if len(left) != len(right) or not _MAYBE_NAN.search(left):
        return False
    if cls is float:
        return bool(a != a and b != b)
    if cls is Ext:
        return bool(a.code == b.code) and same(unpack(a), unpack(b))
    if cls is dict:
        return list(a) == list(b) and all(map(same, a.values(), b.values()))
    return all(map(same, a, b))


def shared_start(a: list[Stored], b: list[Stored]) -> int:
    """How many leading items are the very same objects, as a patch leaves those that it does not touch."""
    return next(compress(count(), map(is_not, a, b)), min(len(a), len(b)))


def carried_over(new: list[Stored], old: list[Stored], data: list[Any]) -> tuple[list[int], list[Any]]:
    """Moves data about each item of `old` to its place in `new`, as far as one insertion or removal does.

    Gives the places whose data must be made anew, and the moved data.
    """
    if growth := len(new) - len(old):
        start = shared_start(new, old)
        gap, stop = [_GAP] * growth, start + max(-growth, 0)
        old, data = old[:start] + gap + old[stop:], data[:start] + gap + data[stop:]
    return [*compress(count(), map(is_not, new, old))], data.copy()


def digest(stored: Stored) -> str:
    """32 hex digits that ignore the order of dicts and sets, and the module that a class lives in."""
    try:
        return blake2b(_encode_sorted(_canonical(stored)), digest_size=16).hexdigest()
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(error) from error


def _canonical(stored: Stored) -> Stored:
    cls = type(stored)
    if cls is list:
        return stored if _CANONICAL.issuperset(map(type, stored)) else list(map(_canonical, stored))
    if cls is dict:
        is_flat = _CANONICAL.issuperset(map(type, stored.values()))
        return stored if is_flat else {key: _canonical(item) for key, item in stored.items()}
    if cls is not Ext:
        return stored if stored == stored else nan
    code, payload = stored.code, _canonical(unpack(stored))
    if code == Code.AS_WRITTEN:
        return payload[0]
    if code == Code.INSTANCE:
        payload[TYPE] = bare_name(payload[TYPE])
        payload.pop(FIELDS_SET, None)  # a default that is spelled out makes an equal model
        payload.pop(AS_WRITTEN, None)
        if _has_invented_id(payload):
            payload["id"] = None
    elif code in (Code.SET, Code.FROZENSET):
        payload = sorted(payload, key=_encode_sorted)
    elif code in (Code.DICT, Code.COUNTER):
        payload = sorted(pairs(payload), key=_encode_sorted)
    elif code == Code.DEFAULT_DICT:
        payload = [sorted(pairs(payload[:-1]), key=_encode_sorted), payload[-1]]
    return Ext(code, _encode_sorted(payload))


def _has_invented_id(fields: dict[str, Stored]) -> bool:
    """LangChain gives each message it constructs a random id, and leaves that out of `==`.

    Counting it would make a prompt that a node builds again, on replay, look like other arguments.
    """
    given = fields.get("id")
    is_message = "additional_kwargs" in fields and fields.get("type") != "remove"
    return is_message and type(given) is str and _INVENTED_ID.fullmatch(given) is not None
