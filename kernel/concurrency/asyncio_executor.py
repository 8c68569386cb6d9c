"""The host for asyncio. Nothing that may block runs on the event loop."""

import asyncio
import contextlib
import contextvars
import functools
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from foldline.kernel.concurrency.clock import Clock
from foldline.kernel.concurrency.executor import Bell, End, Executor, Job, Then
from foldline.kernel.concurrency.pool import in_thread

T = TypeVar("T")
Ending = tuple[Any, BaseException | None]
_running: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly


def _tell(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody is left to tell
        loop.call_soon_threadsafe(callback, *args)


def _settle(future: asyncio.Future[T], value: T) -> None:
    if not future.done():
        future.set_result(value)


class _Steadfast(asyncio.Future[Ending]):
    """A task that is cancelled while it waits for this is told so only when the wait is over."""

    def cancel(self, msg: Any = None) -> bool:
        return False


class _Inbox:
    """Endings that other threads leave for a loop. Those that come together wake it once."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._endings: deque[tuple[asyncio.Future[Ending], Ending]] = deque()
        self._due = False

    def put(self, future: asyncio.Future[Ending], ending: Ending) -> None:
        if not self._loop.is_closed():
            self._endings.append((future, ending))
            if not self._due:
                self._due = True
                _tell(self._loop, self._deliver)

    def _deliver(self) -> None:
        self._due = False
        while self._endings:
            _settle(*self._endings.popleft())


_inbox_of = functools.lru_cache(maxsize=16)(_Inbox)


def _end_of(future: asyncio.Future[Ending]) -> End:
    context = contextvars.copy_context()

    def end(function: Callable[..., Any], *args: Any) -> None:
        try:
            ending: Ending = context.run(function, *args), None
        except BaseException as error:
            ending = None, error
        _inbox_of(future.get_loop()).put(future, ending)

    return end


def _unwrap(ending: Ending) -> Any:
    value, error = ending
    if error is not None:
        raise error
    return value


class _LoopBell(Bell):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._rung = False
        self._waiter: asyncio.Future[None] | None = None

    def ring(self) -> None:
        self._rung = True
        if (waiter := self._waiter) is not None:
            self._waiter = None
            if asyncio._get_running_loop() is self._loop:
                _settle(waiter, None)
            else:
                _tell(self._loop, _settle, waiter, None)

    async def wait(self, timeout: float | None = None) -> None:
        waiter = self._waiter = self._loop.create_future()
        timer = None if timeout is None else self._loop.call_later(timeout, _settle, waiter, None)
        try:
            if not self._rung:
                await waiter
        finally:
            self._rung, self._waiter = False, None
            if timer:
                timer.cancel()


class _Async(Executor):
    blocks = False

    async def io(self, function: Callable[..., T], *args: Any) -> T:
        result: T = await self.io_from(lambda end: in_thread(functools.partial(end, function, *args)))
        return result

    async def io_from(self, start: Callable[[End], object]) -> Any:
        future = _Steadfast()
        start(_end_of(future))
        return _unwrap(await future)

    async def call(
        self, function: Callable[..., Any] | None, coroutine: Callable[..., Awaitable[Any]] | None, *args: Any
    ) -> Any:
        if coroutine is not None:
            return await coroutine(*args)
        assert function is not None
        future: asyncio.Future[Ending] = asyncio.Future()
        in_thread(functools.partial(_end_of(future), function, *args))
        return _unwrap(await future)

    async def sleep(self, clock: Clock, seconds: float) -> None:
        await clock.asleep(seconds)

    def bell(self) -> Bell:
        return _LoopBell()

    def spawn(self, work: Coroutine[Any, Any, T], bell: Bell | None = None, then: Then[T] = None) -> Job[T]:
        job: Job[T] = Job(bell or _LoopBell(), then)
        loop = asyncio.get_running_loop()
        task = loop.create_task(job.run(work))
        _running.add(task)
        task.add_done_callback(_running.discard)
        job.cancel = lambda: _tell(loop, task.cancel)  # queued behind the task's first step
        return job


ASYNC: Executor = _Async()


@functools.cache
def _shared_loop(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="foldline-loop", daemon=True).start()
    return loop


def on_shared_loop(coroutine: Callable[..., Awaitable[Any]], *args: Any) -> Any:
    """Runs async user code for a blocking caller. One lasting loop keeps async clients usable."""

    async def work() -> Ending:
        try:
            return await coroutine(*args), None
        except BaseException as error:
            return None, error

    loop = _shared_loop(os.getpid())
    if asyncio._get_running_loop() is loop:
        raise RuntimeError("an async node cannot wait for async work with a blocking call; use ainvoke")
    future = asyncio.run_coroutine_threadsafe(work(), loop)
    try:
        return _unwrap(future.result())
    finally:
        future.cancel()
