"""The one thing that the kernel waits on."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from msgspec import Struct

from foldline.kernel.structs import often_changed


@often_changed
class Future(Struct, kw_only=True, eq=False):
    """An outcome that any thread may supply, once. `Executor.wait` waits for it."""

    done: bool = False
    value: Any = None
    error: BaseException | None = None
    callbacks: list[Callable[[], object]] = []

    def resolve(self) -> None:
        """Publishes `value` or `error`. Callbacks run in this thread, and must neither wait nor raise."""
        self.done = True
        while self.callbacks:
            try:
                callback = self.callbacks.pop()
            except IndexError:  # `on_done` in another thread took the last one
                return
            callback()

    def on_done(self, callback: Callable[[], object]) -> None:
        self.callbacks.append(callback)
        if self.done:
            self.resolve()

    def fulfil(self, function: Callable[..., Any], *args: Any) -> None:
        """Resolves with what the function returns or raises."""
        try:
            self.value = function(*args)
        except BaseException as error:
            self.error = error
        self.resolve()

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


def drive(steps: Iterator[Future]) -> None:
    """Runs a generator that yields what it waits for. It goes on in whichever thread resolves that."""
    for future in steps:
        if not future.done:
            future.on_done(partial(drive, steps))
            return
