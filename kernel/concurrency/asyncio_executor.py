"""The executor for asyncio. Nothing that may block runs on the event loop."""

import asyncio
import contextlib
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from foldline.kernel.concurrency.clock import Clock
from foldline.kernel.concurrency.executor import Async, Executor, Job, Sync, in_background, running_loop
from foldline.kernel.concurrency.future import Future
from foldline.kernel.concurrency.green_loop import GreenLoop

T = TypeVar("T")
_running: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """From any thread."""
    with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody is left to tell
        loop.call_soon_threadsafe(callback)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class _Uncancellable(asyncio.Future[None]):
    """A task that is cancelled while it awaits this gets its CancelledError when the wait is over."""

    def cancel(self, msg: Any = None) -> bool:
        return False


class _Waker:
    """Wakes a loop's waiters from any thread. Those that come together interrupt the loop once."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._due = False

    def wake(self, waiter: asyncio.Future[None]) -> None:
        if running_loop() is self._loop:
            _wake(waiter)
        elif not self._loop.is_closed():
            self._waiters.append(waiter)
            if not self._due:
                self._due = True
                call_soon(self._loop, self._wake_all)

    def _wake_all(self) -> None:
        self._due = False
        while self._waiters:
            _wake(self._waiters.popleft())


_waker_of = functools.lru_cache(maxsize=16)(_Waker)


def _following(future: Future, waiter: asyncio.Future[None]) -> asyncio.Future[None]:
    future.on_done(functools.partial(_waker_of(waiter.get_loop()).wake, waiter))
    return waiter


class _Async(Executor):
    blocks = False

    async def wait(self, future: Future, timeout: float | None = None) -> None:
        waiter = _following(future, asyncio.Future())
        timer = None if timeout is None else waiter.get_loop().call_later(timeout, _wake, waiter)
        try:
            await waiter
        finally:
            if timer:
                timer.cancel()

    async def result(self, future: Future) -> Any:
        await _following(future, _Uncancellable())
        return future.result()

    async def io(self, function: Callable[..., T], *args: Any) -> T:
        result: T = await self.result(in_background(function, *args))
        return result

    async def call(self, function: Sync, coroutine: Async, *args: Any) -> Any:
        if coroutine is not None:
            return await coroutine(*args)
        assert function is not None
        future = in_background(function, *args)
        await _following(future, asyncio.Future())
        return future.result()

    async def sleep(self, clock: Clock, seconds: float) -> None:
        await clock.asleep(seconds)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> Job:
        job, loop = Job(), asyncio.get_running_loop()
        task = loop.create_task(job.run(work))
        _running.add(task)
        job.on_done(functools.partial(_running.discard, task))
        job.cancel = lambda: call_soon(loop, task.cancel)  # queued behind the task's first step
        return job


ASYNC: Executor = _Async()


_shared_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _shared_loop(process: int) -> asyncio.AbstractEventLoop:
    if process not in _shared_loops:
        loop = GreenLoop() if "gevent.monkey" in sys.modules else asyncio.new_event_loop()
        if _shared_loops.setdefault(process, loop) is loop:
            threading.Thread(target=loop.run_forever, name="foldline-loop", daemon=True).start()
        else:  # another thread was first
            loop.close()
    return _shared_loops[process]


def on_shared_loop(coroutine: Callable[..., Awaitable[Any]], *args: Any) -> Any:
    """Runs async user code for a blocking caller. One lasting loop keeps async clients usable."""
    loop, job = _shared_loop(os.getpid()), Job()
    if running_loop() is loop:
        raise RuntimeError("an async node cannot wait for async work with a blocking call; use ainvoke")

    async def work() -> Any:
        return await coroutine(*args)

    running = asyncio.run_coroutine_threadsafe(job.run(work()), loop)
    try:
        running.result()
    finally:
        running.cancel()
    return job.result()
