"""The chunks that wait for one reader, and the form in which it gets them."""

import functools
import gc
import re
import threading
import types
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator, Sequence
from contextlib import suppress
from typing import Any, get_args

from msgspec import Struct

from foldline.graph import _langchain as langchain
from foldline.graph._parts import StreamMode
from foldline.kernel.concurrency import BLOCKING, Executor, Future, finish, in_thread, running_loop
from foldline.kernel.control import Interrupt
from foldline.kernel.driver import CURRENT, EFFECT_KEY, StreamClosed
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.model import path_of

MODES = get_args(StreamMode)
Modes = StreamMode | Sequence[StreamMode]

_TASK = "langgraph_checkpoint_ns"
_ROOM = 256
"""How many chunks may wait before those who make more are held back."""


class Chunk(Struct, frozen=True):
    path: str
    mode: str
    data: Any
    interrupts: tuple[Interrupt[Any], ...] = ()  # of a chunk of values, in version 2


def _modes(given: Any, what: str) -> frozenset[str]:
    modes = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
    for mode in modes:
        if mode not in MODES:
            raise InvalidArgument(f"{what} cannot be {mode!r}; the modes are {', '.join(MODES)}")
    return frozenset(modes)


def namespace(path: str) -> tuple[str, ...]:
    """One part for each graph around. A node's second call of a subgraph adds its number, as in LangGraph."""
    if not path:
        return ()
    return tuple(part.lstrip("#") for part in re.sub(r"\|(?=#[^#])", "", path).split("|"))


class Stream:
    wake: Callable[[], None] | None = None  # wakes the loop that hands chunks to the reader
    listener: Any = None  # for the mode "messages"
    path = ""  # of the graph that the reader called

    def __init__(
        self, given: Modes | tuple[()], printed: Modes | tuple[()], subgraphs: bool, v2: bool
    ) -> None:
        self._given, self._printed = _modes(given, "stream_mode"), _modes(printed, "print_mode")
        self.modes = self._given | self._printed
        self.subgraphs, self.v2 = subgraphs, v2
        self.live = subgraphs or not self.modes.isdisjoint(("custom", "messages"))
        self.chunks: deque[Chunk] = deque()
        self._names_modes = not isinstance(given, str)
        self._closed = False
        self._drained = Future()

    def put(self, chunk: Chunk) -> None:
        if not self._closed:
            self.chunks.append(chunk)
            if self.wake:
                self.wake()

    def say(self, chunk: Chunk) -> None:
        """From user code, which waits here for a slow reader, and stops here if its task was stopped."""
        if len(self.chunks) >= _ROOM:
            finish(self.room(BLOCKING))
        if (context := CURRENT.get()) is not None and context.cancelled and EFFECT_KEY.get() is None:
            context.check()
        self.put(chunk)

    def hears(self, metadata: dict[str, Any]) -> bool:
        """Whether a chat model with this metadata is called by a node that the reader follows."""
        return _TASK in metadata and (self.subgraphs or path_of(metadata[_TASK]) == self.path)

    def tell(self, message: Any, metadata: dict[str, Any]) -> None:
        self.say(Chunk(path_of(metadata[_TASK]), "messages", (message, metadata)))

    async def room(self, executor: Executor) -> None:
        """Blocking code on an event loop is let by: the reader may need that loop."""
        while not (executor.blocks and running_loop()):
            drained = self._drained  # before the look, so that no drain can pass between the two
            if self._closed or len(self.chunks) < _ROOM:
                return
            await executor.wait(drained)

    def _release(self) -> None:
        drained, self._drained = self._drained, Future()
        drained.resolve()

    def __await__(self) -> Generator["Stream", None, None]:
        """Suspends the run, so that `chunks_of` can give the reader what has come."""
        yield self

    def close(self) -> None:
        self._closed = True
        self.chunks.clear()
        self._release()

    def drain(self) -> Iterator[Any]:
        """Only those that wait now: a node that never falls silent must not keep others from being logged."""
        for _ in range(len(self.chunks)):
            chunk = self.chunks.popleft()
            if chunk.mode in self._printed:
                print(
                    f"[{chunk.mode}]", *([f"[graph={namespace(chunk.path)}]"] * bool(chunk.path)), chunk.data
                )
            if chunk.mode in self._given:
                yield self._formed(chunk)
        self._release()

    def _formed(self, chunk: Chunk) -> Any:
        if self.v2:
            part = {"type": chunk.mode, "ns": namespace(chunk.path), "data": chunk.data}
            return part | {"interrupts": chunk.interrupts} if chunk.mode == "values" else part
        if self.subgraphs:
            return namespace(chunk.path), *[chunk.mode] * self._names_modes, chunk.data
        return (chunk.mode, chunk.data) if self._names_modes else chunk.data


_SUSPENDED: set[object] = set()
"""Keeps a run alive while its reader has control, so that the garbage collector closes only the reader."""


async def chunks_of(work: Coroutine[Any, Any, None], stream: Stream) -> AsyncGenerator[Any, None]:
    """Runs the work, which awaits the stream whenever it has chunks for the reader."""
    collectors, suspended = _collecting_threads(), True
    while suspended:
        try:
            with langchain.config_in_reach():  # not across a yield, where the reader's own code runs
                suspended = await _resume(work, stream)
        except BaseException:
            stream.close()
            raise
        _SUSPENDED.add(work)
        try:
            for chunk in stream.drain():
                yield chunk
        except BaseException:
            if suspended and threading.get_ident() in collectors:  # this may be in the middle of a commit
                in_thread(lambda: finish(_close(work, stream)))
            elif suspended:
                await _close(work, stream)
            raise
        finally:
            _SUSPENDED.discard(work)
    stream.close()


async def _close(work: Coroutine[Any, Any, None], stream: Stream) -> None:
    stream.close()
    with suppress(StreamClosed):
        await _resume(work, stream, StreamClosed())


@types.coroutine
def _resume(
    work: Coroutine[Any, Any, None], stream: Stream, error: BaseException | None = None
) -> Generator[Any, Any, bool]:
    """Awaits the work until it awaits the stream, which gives True, or ends."""
    while True:
        try:
            awaited = work.send(None) if error is None else work.throw(error)
        except StopIteration:
            return False
        if awaited is stream:
            return True
        try:
            error = None
            yield awaited
        except BaseException as thrown:
            error = thrown


@functools.cache
def _collecting_threads() -> set[int]:
    """A set that holds the thread in which the garbage collector is running, if it is."""
    threads: set[int] = set()
    gc.callbacks.append(
        lambda phase, _: threads.add(threading.get_ident()) if phase == "start" else threads.clear()
    )
    return threads
