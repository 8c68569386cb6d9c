"""Values that stay in the process for one call of a graph. The log holds a random handle in their place.

They are the values of untracked keys, and objects that cannot be stored in a `checkpointer=False` subgraph.
"""

import re
from collections.abc import Mapping
from os import urandom
from typing import Any, NoReturn

from foldline.kernel.errors import UnavailableValue
from foldline.kernel.plan.graph import Codec, Plan

_HANDLE = re.compile(r"not stored \([0-9a-f]{16}\)")


class Lost:
    """Stands for an object that a node made in an earlier call. Only using it is an error."""

    def __init__(self, key: str) -> None:
        self._key = key

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnavailableValue(
            f"the object in {self._key!r} could not be stored, and was lost when its subgraph paused or "
            "stopped. Pass it in the subgraph's input or context, or make it in the node that uses it"
        )

    def __repr__(self) -> str:
        return f"<the lost object in {self._key!r}>"


def is_handle(value: Any) -> bool:
    return type(value) is str and _HANDLE.fullmatch(value) is not None


def new_handle(codec: Codec, value: Any) -> str:
    handle = f"not stored ({urandom(8).hex()})"
    if codec.untracked is not None:
        codec.untracked[handle] = value
    return handle


def handle_of(codec: Codec, value: Any) -> str:
    """An object keeps its latest handle, so that writing it again does not lose what `rebind` restores."""
    kept = reversed(list((codec.untracked or {}).items()))
    return next((handle for handle, known in kept if known is value), None) or new_handle(codec, value)


def objects_in(codec: Codec, values: Mapping[str, Any]) -> dict[str, Any]:
    """The object behind each value that is a handle."""
    kept = codec.untracked or {}
    return {key: kept.get(value, Lost(key)) for key, value in values.items() if is_handle(value)}


def restore(plan: Plan, codec: Codec, state: dict[str, Any]) -> None:
    """Puts the values in the place of their handles. An untracked key whose value is lost is left out."""
    kept = codec.untracked or {}
    for key in plan.untracked:
        if key in state and (handle := state.pop(key)) in kept:
            state[key] = kept[handle]
    if plan.keeps_objects:
        state |= objects_in(codec, state)


def rebind(codec: Codec, logged: Mapping[str, Any], objects: Mapping[str, Any]) -> None:
    """A subgraph that goes on is given its input again: the handles in the log now stand for these."""
    assert codec.untracked is not None
    codec.untracked.update({logged[key]: objects[key] for key in objects if is_handle(logged.get(key))})
