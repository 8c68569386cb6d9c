"""Kinds of state keys beside plain and reduced ones, as in `Annotated[str, EphemeralValue]`."""

import sys
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from importlib import import_module
from typing import Any

from foldline.kernel.plan import Key, replace

__all__ = ["DeltaChannel", "EphemeralValue", "UntrackedValue"]

Initial = Callable[[], Any] | None


@dataclass(frozen=True)
class EphemeralValue:
    """A value that only the next step sees. With `guard=False`, several nodes of a step may write it."""

    typ: Any = None
    guard: bool = True

    def as_key(self, initial: Initial) -> Key:
        return Key(None if self.guard else replace, ephemeral=True)


@dataclass(frozen=True)
class UntrackedValue:
    """Any object, such as a connection. It is not stored, and is gone when the call of the graph ends."""

    typ: Any = None
    guard: bool = True

    def as_key(self, initial: Initial) -> Key:
        return Key(None if self.guard else replace, untracked=True)


@dataclass(frozen=True)
class DeltaChannel:
    """A key whose reducer takes the old value and a list of writes.

    A log stores every key as changes, so `snapshot_frequency` has nothing to tune.
    """

    reducer: Callable[[Any, list[Any]], Any]
    typ: Any = None
    _: KW_ONLY
    snapshot_frequency: int = 100

    def as_key(self, initial: Initial) -> Key:
        return Key(_OneByOne(self.reducer), initial or self.typ or list, _with_message_ids)


@dataclass(frozen=True)
class _OneByOne:
    """A delta reducer must give the same value however its writes are grouped."""

    reducer: Callable[[Any, list[Any]], Any]

    def __call__(self, old: Any, write: Any) -> Any:
        return self.reducer(old, [write])


def _with_message_ids(write: Any) -> Any:
    if "langchain_core" not in sys.modules:
        return write
    return import_module("foldline.adapters.langchain.messages").with_ids(write)
