"""How the driver's coroutines wait and call user code: the interface, and the blocking executor."""

import contextvars
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from foldline.kernel.concurrency.clock import Clock
from foldline.kernel.concurrency.future import Future
from foldline.kernel.concurrency.pool import in_thread
from foldline.kernel.structs import often_changed

T = TypeVar("T")
Sync = Callable[..., Any] | None
Async = Callable[..., Awaitable[Any]] | None


@often_changed
class Job(Future, kw_only=True, eq=False):
    """A coroutine that runs beside its starter."""

    cancel: Callable[[], object] = lambda: None  # a thread cannot be cancelled

    async def run(self, work: Awaitable[Any]) -> None:
        try:
            self.value = await work
        except BaseException as error:
            self.error = error
        self.resolve()


class Executor(ABC):
    blocks: bool

    @abstractmethod
    async def wait(self, future: Future, timeout: float | None = None) -> None:
        """Until the future is done or the timeout has passed."""

    @abstractmethod
    async def result(self, future: Future) -> Any:
        """Waits for the outcome. A cancellation of the caller takes effect only afterwards."""

    @abstractmethod
    async def io(self, function: Callable[..., T], *args: Any) -> T:
        """Runs a call that may block, to its end even if the caller is cancelled meanwhile."""

    @abstractmethod
    async def call(self, function: Sync, coroutine: Async, *args: Any) -> Any:
        """Runs user code that has a sync form, an async form or both."""

    @abstractmethod
    async def sleep(self, clock: Clock, seconds: float) -> None: ...

    @abstractmethod
    def spawn(self, work: Coroutine[Any, Any, Any]) -> Job:
        """Starts the work in a copy of the caller's context variables."""


def finish(step: Awaitable[T]) -> T:
    """Runs a coroutine of the blocking executor, which never suspends."""
    try:
        step.__await__().send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("a coroutine of the blocking executor tried to suspend")


def running_loop() -> Any:
    """The caller's event loop, if any. It does not import asyncio.

    Under gevent, threads are greenlets, and asyncio shows each of them the loop that another one runs.
    """
    asyncio = sys.modules.get("asyncio")
    loop = asyncio and asyncio._get_running_loop()
    return loop if loop and getattr(loop, "_thread_id", None) in (None, threading.get_ident()) else None


def flow() -> object:
    """Identifies the current line of execution: a task of an event loop, or else a thread."""
    return (running_loop() and sys.modules["asyncio"].current_task()) or threading.get_ident()


def in_background(function: Callable[..., Any], *args: Any) -> Future:
    """Calls the function in another thread, with a copy of the caller's context variables."""
    future = Future()
    in_thread(partial(future.fulfil, contextvars.copy_context().run, function, *args))
    return future


def block_on(future: Future, timeout: float | None = None) -> None:
    if not future.done:
        pending = threading.Lock()
        pending.acquire()
        future.on_done(pending.release)
        pending.acquire(timeout=-1 if timeout is None else max(timeout, 0))


class Blocking(Executor):
    def __init__(self, run_coroutine: Callable[..., Any]) -> None:
        self.blocks, self._run_coroutine = True, run_coroutine

    async def wait(self, future: Future, timeout: float | None = None) -> None:
        block_on(future, timeout)

    async def result(self, future: Future) -> Any:
        block_on(future)
        return future.result()

    async def io(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    async def call(self, function: Sync, coroutine: Async, *args: Any) -> Any:
        return self._run_coroutine(coroutine, *args) if function is None else function(*args)

    async def sleep(self, clock: Clock, seconds: float) -> None:
        clock.sleep(seconds)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> Job:
        job = Job()
        in_thread(partial(contextvars.copy_context().run, finish, job.run(work)))
        return job
