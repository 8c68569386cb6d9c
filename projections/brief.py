"""Large values cut to what a person can look at. Every cut leaves a mark that says how much is missing."""

from dataclasses import replace
from typing import Any

import msgspec

from foldline.kernel.control import Interrupt
from foldline.projections.ledger import EffectRecord

ROOM = 16_000
"""A value whose JSON has at most this many bytes is left whole."""

_LEAST = 120
_ITEMS = 60


def _size(value: Any) -> int:
    return len(msgspec.json.encode(value))


def brief(value: Any, room: int = ROOM) -> Any:
    """Takes a value that is fit for JSON."""
    if isinstance(value, str):
        return value if len(value) <= room else f"{value[:room]}… ({len(value) - room:,} more characters)"
    if not isinstance(value, list | dict) or _size(value) <= room:
        return value
    room = room * 3 // 4  # the rest is for marks and punctuation
    half = min(_ITEMS, room // _LEAST) // 2
    if not half:
        return f"… ({len(value):,} items)"
    left_out = len(value) - 2 * half
    mark = f"… ({left_out:,} more items)"
    if isinstance(value, list):
        return _shared([*value[:half], mark, *value[-half:]] if left_out > 0 else value, room)
    keys = list(value)[: 2 * half]
    kept = dict(zip(map(brief, keys), _shared([value[key] for key in keys], room), strict=True))
    return kept | {"…": mark} if left_out > 0 else kept


def _shared(items: list[Any], room: int) -> list[Any]:
    """Small items stay whole, and the large ones share the room that is left."""
    small = [size for size in map(_size, items) if size <= room // len(items)]
    share = (room - sum(small)) // max(len(items) - len(small), 1)
    return [brief(item, max(share, room // len(items))) for item in items]


def brief_effect(effect: EffectRecord) -> EffectRecord:
    args, kwargs, result, error = map(brief, (effect.args, effect.kwargs, effect.result, effect.error))
    return replace(effect, args=args, kwargs=kwargs, result=result, error=error)


def brief_interrupt(interrupt: Interrupt[Any]) -> Interrupt[Any]:
    """Its choices and its schema stay whole, since an answer is made from them."""
    return replace(interrupt, value=brief(interrupt.value))
