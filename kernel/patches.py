"""What a step did to a value, as data. Folding applies patches, and so needs no reducer.

Patches hold stored values. Their tags are part of the stored format.
"""

import enum
from operator import is_
from typing import Final, TypeAlias

from msgspec import Struct
from msgspec.msgpack import Ext

from foldline.kernel.errors import LogDamaged
from foldline.kernel.values import Stored, same
from foldline.kernel.values.comparing import shared_start
from foldline.kernel.values.form import Code, encode, pack, unpack


class Missing(enum.Enum):
    MISSING = "no earlier value"


MISSING: Final = Missing.MISSING


class Set(Struct, frozen=True, array_like=True, gc=False, tag="="):
    value: Stored


class Overwrite(Struct, frozen=True, array_like=True, gc=False, tag="!"):
    """Applies like `Set`. It marks a write that bypasses the reducer."""

    value: Stored


class Append(Struct, frozen=True, array_like=True, gc=False, tag="+"):
    """Adds items to a list, or a suffix to text or bytes."""

    items: Stored


class Splice(Struct, frozen=True, array_like=True, gc=False, tag="/"):
    """Replaces `old[start:stop]` of a list."""

    start: int
    stop: int
    items: list[Stored]


class Slide(Struct, frozen=True, array_like=True, gc=False, tag="<"):
    """Moves a window: drops the first items of a list and appends others."""

    drop: int
    items: list[Stored]


class Merge(Struct, frozen=True, array_like=True, gc=False, tag="&"):
    """Removes keys of a dict, then patches others. New keys go last. If empty, it keeps any value."""

    changes: "dict[str, Patch]"
    removed: tuple[str, ...] = ()


class Inside(Struct, frozen=True, array_like=True, gc=False, tag="@"):
    """Patches the payload of an extension: the items of a tuple, say, or the fields of a model."""

    patch: "Patch"


Patch: TypeAlias = Set | Overwrite | Append | Splice | Slide | Merge | Inside

_UNCHANGED: Final = Merge({})
_SMALL: Final = 64  # text or a payload shorter than this is stored whole
_MAX_NESTING: Final = 16  # below this, values are compared whole, which keeps `diff` linear
_WINDOW_TRIES: Final = 4


def apply(old: Stored, patch: Patch) -> Stored:
    """The value after the patch. `old`, which may be MISSING, stays as it is."""
    cls = type(old)
    if type(patch) is Append:
        if cls is type(patch.items) and (cls is list or cls is str or cls is bytes):
            return old + patch.items if patch.items else old
    elif type(patch) is Set or type(patch) is Overwrite:
        return patch.value
    elif type(patch) is Merge:
        if not patch.changes and not patch.removed and old is not MISSING:
            return old
        if cls is dict and all(key in old for key in patch.removed):
            new = old.copy()
            for key in patch.removed:
                new.pop(key, None)
            for key, change in patch.changes.items():
                new[key] = apply(new.get(key, MISSING), change)
            return new
    elif type(patch) is Splice:
        if cls is list and 0 <= patch.start <= patch.stop <= len(old):
            return old[: patch.start] + patch.items + old[patch.stop :]
    elif type(patch) is Slide:
        if cls is list and 0 <= patch.drop <= len(old):
            return old[patch.drop :] + patch.items
    elif type(patch) is Inside and cls is Ext:
        return pack(old.code, apply(unpack(old), patch.patch))
    found = "no value" if old is MISSING else f"a stored {cls.__name__}"
    raise LogDamaged(f"a patch ({type(patch).__name__}) does not fit what the log holds before it: {found}")


def diff(old: Stored, new: Stored, _nesting: int = 0) -> Patch:
    """A small patch that turns `old`, which may be MISSING, into exactly `new`."""
    cls = type(new)
    if cls is not type(old) or cls is int:
        return Set(new)
    if cls is list:
        return _diff_lists(old, new)
    if cls is str or cls is bytes:
        return Append(new[len(old) :]) if len(old) >= _SMALL and new.startswith(old) else Set(new)
    if cls is dict:
        if old is new:
            return _UNCHANGED
        if _nesting < _MAX_NESTING:
            return _diff_dicts(old, new, _nesting + 1)
    elif cls is not Ext or len(new.data) < _SMALL:
        return Set(new)
    if same(old, new):
        return _UNCHANGED
    # A patch inside a secret would hold a part of it without its mark.
    if cls is Ext and old.code == new.code != Code.SECRET and _nesting < _MAX_NESTING:
        inner = diff(unpack(old), unpack(new), _nesting + 1)
        if len(encode(inner)) < len(new.data) // 2:
            return Inside(inner)
    return Set(new)


def _diff_dicts(old: dict[str, Stored], new: dict[str, Stored], nesting: int) -> Patch:
    # A merge keeps the order of the keys that stay. One that has moved is removed and set again.
    keys, kept, removed = list(new), 0, []
    if keys[: len(old)] == list(old):
        kept = len(old)
    else:
        for key in old:
            if kept < len(keys) and keys[kept] == key:
                kept += 1
            else:
                removed.append(key)
    if not kept:
        return Set(new)
    changes: dict[str, Patch] = {}
    for key in keys[:kept]:
        before, after = old[key], new[key]
        if before is not after and not same(before, after):
            changes[key] = diff(before, after, nesting)
    for key in keys[kept:]:
        changes[key] = Set(new[key])
    return Merge(changes, tuple(removed))


def _diff_lists(old: list[Stored], new: list[Stored]) -> Patch:
    is_prefix = old is new or (len(old) <= len(new) and all(map(is_, old, new)))
    head = len(old) if is_prefix else _common(old, new)
    if head == len(old):
        return Append(new[head:])
    tail = _common(old[head:][::-1], new[head:][::-1])
    if head + tail <= len(new) // 2:
        slide = _slide(old, new)
        if slide is not None and len(old) - slide.drop > head + tail:
            return slide
    return Splice(head, len(old) - tail, new[head : len(new) - tail]) if head + tail else Set(new)


def _common(a: list[Stored], b: list[Stored]) -> int:
    """How many leading items are the same: by identity, then in windows that double, then by bisection."""
    low, end = shared_start(a, b), min(len(a), len(b))
    if low == end or not same(a[low], b[low]):
        return low
    low, width = low + 1, 8
    while encode(a[low : (high := min(low + width, end))]) == encode(b[low:high]):
        if high == end:
            return end
        low, width = high, 2 * width
    while low < high:
        middle = (low + high + 1) // 2
        if encode(a[low:middle]) == encode(b[low:middle]):
            low = middle
        else:
            high = middle - 1
    return low


def _slide(old: list[Stored], new: list[Stored]) -> Slide | None:
    drop = max(len(old) - len(new) - 1, 0)
    for _ in range(_WINDOW_TRIES if new else 0):
        try:
            drop = old.index(new[0], drop + 1)
        except ValueError:
            break
        if encode(old[drop:]) == encode(new[: len(old) - drop]):
            return Slide(drop, new[len(old) - drop :])
    return None
