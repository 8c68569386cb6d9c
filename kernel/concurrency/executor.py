"""Where the driver's coroutines run. This has the interface and the blocking host."""

import contextvars
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any, Generic, TypeVar

from foldline.kernel.concurrency.clock import Clock
from foldline.kernel.concurrency.pool import in_thread

T = TypeVar("T")


class Bell(ABC):
    """Any thread rings; one waiter wakes. A ring that nobody waits for is kept."""

    @abstractmethod
    def ring(self) -> None: ...

    @abstractmethod
    async def wait(self, timeout: float | None = None) -> None: ...


class Job(Generic[T]):
    """A coroutine that runs beside its starter, and rings a bell when it ends."""

    done = False
    error: BaseException | None = None
    value: T

    def __init__(self, bell: Bell, then: "Then[T]" = None) -> None:
        self.bell, self._then = bell, then
        self.cancel: Callable[[], object] = lambda: None  # a thread cannot be cancelled

    async def run(self, work: Awaitable[T]) -> None:
        try:
            self.value = await work
        except BaseException as error:
            self.error = error
        self.done = True
        if self._then:
            self._then(self)
        self.bell.ring()

    def result(self) -> T:
        if self.error is not None:
            raise self.error
        return self.value


Then = Callable[[Job[T]], object] | None
"""Is told of a job that has ended, before its bell rings."""


End = Callable[..., None]
"""Takes a function and its arguments, and calls it. What it returns or raises goes to whoever waits."""


class Executor(ABC):
    blocks: bool

    @abstractmethod
    async def io(self, function: Callable[..., T], *args: Any) -> T:
        """Runs a call that may block, to its end even if the caller is cancelled meanwhile."""

    async def io_from(self, start: Callable[[End], object]) -> Any:
        """The same, for work that starts without blocking, and of which some other thread calls the end."""
        raise NotImplementedError("a blocking host just waits")

    @abstractmethod
    async def call(
        self, function: Callable[..., Any] | None, coroutine: Callable[..., Awaitable[Any]] | None, *args: Any
    ) -> Any:
        """Runs user code that has a sync form, an async form or both."""

    @abstractmethod
    async def sleep(self, clock: Clock, seconds: float) -> None: ...

    @abstractmethod
    def bell(self) -> Bell: ...

    @abstractmethod
    def spawn(
        self, work: Coroutine[Any, Any, T], bell: Bell | None = None, then: Then[T] = None
    ) -> Job[T]: ...


def finish(step: Awaitable[T]) -> T:
    """Runs a coroutine of the blocking host, which never suspends."""
    try:
        step.__await__().send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("a coroutine of the blocking host tried to suspend")


async def exhaust(steps: AsyncGenerator[None, None]) -> None:
    async for _ in steps:
        pass


def on_event_loop() -> bool:
    asyncio = sys.modules.get("asyncio")
    return bool(asyncio and asyncio._get_running_loop())


def flow() -> object:
    """Stands for the current line of execution: a thread, or a task of an event loop."""
    asyncio = sys.modules.get("asyncio")
    return (asyncio and asyncio._get_running_loop() and asyncio.current_task()) or threading.get_ident()


class _ThreadBell(Bell):
    def __init__(self) -> None:
        self._quiet = threading.Lock()
        self._quiet.acquire()

    def ring(self) -> None:
        try:  # noqa: SIM105 - a hot path
            self._quiet.release()
        except RuntimeError:  # it has been rung already
            pass

    async def wait(self, timeout: float | None = None) -> None:
        self._quiet.acquire(timeout=-1 if timeout is None else max(timeout, 0))


class _Blocking(Executor):
    blocks = True

    async def io(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    async def call(
        self, function: Callable[..., Any] | None, coroutine: Callable[..., Awaitable[Any]] | None, *args: Any
    ) -> Any:
        if function is not None:
            return function(*args)
        from foldline.kernel.concurrency.asyncio_executor import on_shared_loop

        assert coroutine is not None
        return on_shared_loop(coroutine, *args)

    async def sleep(self, clock: Clock, seconds: float) -> None:
        clock.sleep(seconds)

    def bell(self) -> Bell:
        return _ThreadBell()

    def spawn(self, work: Coroutine[Any, Any, T], bell: Bell | None = None, then: Then[T] = None) -> Job[T]:
        job: Job[T] = Job(bell or _ThreadBell(), then)
        context = contextvars.copy_context()
        in_thread(lambda: context.run(finish, job.run(work)))
        return job


BLOCKING: Executor = _Blocking()


def async_executor() -> Executor:
    """Loaded on first use: importing asyncio takes longer than a whole blocking run."""
    from foldline.kernel.concurrency.asyncio_executor import ASYNC

    return ASYNC
