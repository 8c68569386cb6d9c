"""How a loop tells a stream what it does, and is held back by the stream's reader."""

import types
from collections.abc import Awaitable, Callable, Generator
from typing import TYPE_CHECKING, Any, Protocol

from foldline.kernel.concurrency.executor import Bell, Executor
from foldline.kernel.driver.context import Context
from foldline.kernel.model import events as e
from foldline.kernel.model.thread import Thread

if TYPE_CHECKING:
    from foldline.kernel.driver.loop import Loop


class Watcher(Protocol):
    """Makes a stream of what one loop does. Its methods are called from any thread."""

    live: bool  # whether this loop's own reader is given chunks while a node runs
    paces: bool  # whether any reader is

    def child(self, loop: "Loop") -> "Watcher | None":
        """The watcher for a subgraph."""

    # From the loop

    def entered(self) -> None:
        """The loop is about to run, or has nothing to run."""

    def stepping(self) -> None:
        """Tasks of the open step are about to run."""

    def foresees(self, thread: Thread, event: e.Event) -> None:
        """An event is about to be folded, after which the thread may have forgotten what it closes."""

    def saw(self, thread: Thread, event: e.Event) -> None:
        """An event has been folded, and is not yet stored. The watcher takes what it will need."""

    def decided(self, loop: "Loop", stored: bool) -> None:
        """The events seen since the last such call are durable now, or are void."""

    def left(self) -> None:
        """The loop has its verdict."""

    # From its tasks

    def began(self, context: Context, input: Any) -> None: ...

    def produced(self, context: Context, result: Any) -> None:
        """A node has returned. Its writes are not yet logged."""

    def called(self, context: Context, name: str, input: Any) -> None:
        """A `@task` starts."""

    def returned(self, context: Context, name: str, result: Any, error: BaseException | None) -> None: ...

    def custom(self, context: Context, chunk: Any) -> None: ...

    # The reader

    def pending(self) -> bool:
        """Whether chunks wait for this loop's own reader."""

    def listen(self, bell: Bell) -> None:
        """Has the bell rung when one comes."""

    def abandon(self) -> None:
        """That reader has left."""

    async def room(self, executor: Executor) -> None:
        """Waits while a reader is too far behind."""


@types.coroutine
def paced(work: Awaitable[Any], wait: Callable[[], Awaitable[None]]) -> Generator[Any, Any, Any]:
    """Awaits the work, and `wait()` each time that the work wakes up.

    A coroutine's stream writer is a plain function, which cannot wait without stopping the event
    loop, and the reader with it. So the coroutine is held where it has suspended itself.
    """
    steps = work.__await__()
    error: BaseException | None = None
    while True:
        try:
            awaited = steps.send(None) if error is None else steps.throw(error)
        except StopIteration as stop:
            return stop.value
        try:
            error = None
            yield awaited
            yield from wait().__await__()
        except BaseException as thrown:
            error = thrown
