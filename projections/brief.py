"""Large values cut to what a person can look at. Every cut leaves a mark that says how much is missing."""

from dataclasses import replace
from typing import Any

import msgspec

from foldline.kernel.control import Interrupt
from foldline.projections.failures import ErrorReport, Failure
from foldline.projections.ledger import EffectRecord
from foldline.projections.questions import AskedAgain

ROOM = 16_000
"""A value whose JSON has at most this many bytes is left whole."""

_MOST_CHANGES = 50
_LEAST_ROOM = 320
_LEAST_PER_ITEM = 40


def _size(value: Any) -> int:
    return len(msgspec.json.encode(value))


def brief(value: Any, room: int = ROOM) -> Any:
    """Takes a value that is fit for JSON."""
    if isinstance(value, str):
        return value if len(value) <= room else f"{value[:room]}… ({len(value) - room:,} more characters)"
    if not isinstance(value, list | dict) or (size := _size(value)) <= room:
        return value
    if room < _LEAST_ROOM:
        return f"… ({len(value):,} items)"
    room = room * 3 // 4  # the rest is for marks and punctuation
    # Some items that can be read are worth more than many that are each cut to a stub.
    per_item = max(min(size // len(value), room // 8), _LEAST_PER_ITEM)
    half = room // per_item // 2 if isinstance(value, list) else room // _LEAST_PER_ITEM // 2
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


def brief_failure(failure: Failure) -> Failure:
    return replace(failure, argument=brief(failure.argument), error=brief_error(failure.error))


def brief_error(error: ErrorReport) -> ErrorReport:
    cause, members = error.cause and brief_error(error.cause), list(map(brief_error, error.members))
    return replace(error, message=brief(error.message, 4000), cause=cause, members=members)


def brief_asked_again(
    found: dict[str, AskedAgain], interrupts: list[Interrupt[Any]]
) -> dict[str, AskedAgain]:
    """Only for these interrupts."""
    return {each.id: _brief_changes(found[each.id]) for each in interrupts if each.id in found}


def _brief_changes(again: AskedAgain) -> AskedAgain:
    listed, rest = again.changes[:_MOST_CHANGES], again.changes[_MOST_CHANGES:]
    changes = [replace(each, before=brief(each.before), after=brief(each.after)) for each in listed]
    return replace(again, changes=changes, answer=brief(again.answer), more=len(rest))


def brief_interrupt(interrupt: Interrupt[Any], room: int = ROOM) -> Interrupt[Any]:
    """Its choices and schema stay whole, since an answer is made from them. `asked_again` has changes."""
    return replace(interrupt, value=brief(interrupt.value, room), previous=None)
