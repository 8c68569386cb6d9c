"""Which function folds which event."""

from collections.abc import Callable
from typing import Any, TypeVar

from foldline.kernel.model.events import Event
from foldline.kernel.model.thread import Thread

E = TypeVar("E", bound=Event)
FOLDS: dict[type[Event], Callable[[Thread, Any, int], None]] = {}


def folds(function: Callable[[Thread, E, int], None]) -> Callable[[Thread, E, int], None]:
    """Registers a function for the event that its `event` parameter is annotated with."""
    FOLDS[function.__annotations__["event"]] = function
    return function
