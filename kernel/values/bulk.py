"""Making many objects at once."""

import gc
import os
from collections.abc import Callable
from typing import Any, Final

_MANY: Final = 256
_pauses: Final[list[None]] = []


def in_bulk(make: Callable[[Any], Any], items: Any) -> Any:
    """`make(items)`, with the garbage collector paused if they are many.

    None of the new objects is garbage. Yet every 700 of them would start a collection, and every hundredth
    of those may walk the whole heap, which takes longer than the copy.
    """
    if len(items) < _MANY or not gc.isenabled():
        return make(items)
    _pauses.append(None)
    try:
        gc.disable()
        return make(items)
    finally:
        gc.enable()
        del _pauses[-1:]


def _resume() -> None:
    """A forked child does not have the thread that would end the pause."""
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume)
