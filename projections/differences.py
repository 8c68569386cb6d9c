"""Where two values that are fit for JSON differ."""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any, Literal

import msgspec

Path = tuple[str | int, ...]

_MOST_ALIGNED = 1000  # items of a list; aligning takes quadratic time


@dataclass(frozen=True, slots=True)
class Difference:
    path: Path  # empty for the value as a whole; an index is the new list's, unless the item was removed
    kind: Literal["added", "changed", "removed"]
    before: Any = None
    after: Any = None


def differences(old: Any, new: Any, path: Path = ()) -> Iterator[Difference]:
    if isinstance(old, dict) and isinstance(new, dict):
        yield from (Difference((*path, key), "removed", before=old[key]) for key in old if key not in new)
        for key in new:
            if key in old:
                yield from differences(old[key], new[key], (*path, key))
            else:
                yield Difference((*path, key), "added", after=new[key])
    elif isinstance(old, list) and isinstance(new, list):
        yield from _in_lists(old, new, path)
    elif type(old) is not type(new) or old != new:
        yield Difference(path, "changed", old, new)


def _in_lists(old: list[Any], new: list[Any], path: Path) -> Iterator[Difference]:
    """Equal items are aligned first, so that one inserted item does not change all that follow it."""
    ranges = [(range(len(old)), range(len(new)))]
    if max(len(old), len(new)) <= _MOST_ALIGNED:
        encode = msgspec.json.encode
        edits = SequenceMatcher(None, list(map(encode, old)), list(map(encode, new))).get_opcodes()
        ranges = [(range(a, b), range(c, d)) for tag, a, b, c, d in edits if tag != "equal"]
    for old_range, new_range in ranges:
        for before, after in zip_longest(old_range, new_range, fillvalue=-1):
            if before < 0:
                yield Difference((*path, after), "added", after=new[after])
            elif after < 0:
                yield Difference((*path, before), "removed", before=old[before])
            else:
                yield from differences(old[before], new[after], (*path, after))
