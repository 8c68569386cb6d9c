"""Ready-made reducers. The rules know them, and apply them without copying the state."""

import operator
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, Literal, TypeVar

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


def _comparable(reducer: Callable[..., Any]) -> object:
    """A key to compare reducers by: the bytecode, for a function that uses only its two parameters."""
    code = reducer.__code__ if type(reducer) is FunctionType else None
    return code.co_code if code and code.co_argcount == 2 and not code.co_names else reducer


_APPENDS = [
    *map(
        _comparable,
        (append, operator.add, operator.iadd, operator.concat, lambda a, b: a + b, lambda a, b: [*a, *b]),
    )
]
_MERGES = [
    *map(_comparable, (merge, operator.or_, operator.ior, lambda a, b: a | b, lambda a, b: {**a, **b}))
]


def reducer_kind(reducer: Callable[..., Any]) -> Literal["append", "merge"] | None:
    """What the reducer is known to do with two plain lists, or with two plain dicts."""
    gist = _comparable(reducer)
    return "append" if gist in _APPENDS else "merge" if gist in _MERGES else None


def is_known(reducer: Callable[..., Any]) -> bool:
    """Whether the reducer is a known pure function, which cannot block or have side effects."""
    return reducer is replace or reducer_kind(reducer) is not None or hasattr(reducer, "stored_reducer")
