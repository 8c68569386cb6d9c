"""Ready-made reducers. The rules know them, and apply them without copying the state."""

from collections.abc import Mapping
from typing import Any, TypeVar

from foldline.kernel.errors import InvalidUpdateError

T = TypeVar("T")


def replace(old: Any, new: T) -> T:
    """The last write wins. Unlike a plain key, it takes several writes in one step."""
    return new


def append(old: list[T] | None, new: list[T] | T) -> list[T]:
    """Adds the items of a list, or any other value as one item."""
    return [*(old or ()), *new] if isinstance(new, list) else [*(old or ()), new]


def merge(old: Mapping[Any, T] | None, new: Mapping[Any, T]) -> dict[Any, T]:
    """Sets the written keys of a dict and keeps the others. It does not look into their values."""
    if not isinstance(new, Mapping):
        raise InvalidUpdateError(f"a key with the reducer merge takes a dict, not {new!r:.80}")
    return {**(old or {}), **new}
