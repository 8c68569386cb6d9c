"""Quarantine. A thread suspected of crashing its worker runs alone, so that the next crash is its own."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from foldline.kernel.control import RunControl


class Quarantine:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside = 0
        self._lone: object = None  # who is alone inside, or waits for the others to leave

    @contextmanager
    def entered(self, control: RunControl, *, alone: bool) -> Iterator[Callable[[], None]]:
        """Gives the function that admits others again. A drain ends the wait, and the caller must leave."""
        me = object()

        def wait_until(condition: Callable[[], bool]) -> None:
            while not (condition() or control.drain_requested):
                self._changed.wait(0.1)

        def admit_others() -> None:
            with self._changed:
                if self._lone is me:
                    self._lone = None
                self._changed.notify_all()

        with self._changed:
            wait_until(lambda: self._lone is None)
            if alone:
                self._lone = me
                wait_until(lambda: self._inside == 0)
            self._inside += 1
        try:
            yield admit_others
        finally:
            with self._changed:
                self._inside -= 1
                admit_others()
