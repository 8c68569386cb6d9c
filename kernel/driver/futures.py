"""What the caller of a `@task` holds: a standard future, of asyncio if the caller runs on an event loop.

Both kinds tell their subtask when they are waited for and when their outcome is looked at.
"""

import asyncio
import concurrent.futures
import logging
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

_logger = logging.getLogger("foldline.tasks")


class Source(Protocol):
    @property
    def what(self) -> str: ...

    def awaited(self) -> AbstractContextManager[object]: ...

    def noticed(self) -> None: ...


class _Unread:
    """A failure that nobody ever looks at is reported, since it does not fail the node."""

    def __init__(self, error: BaseException, what: str) -> None:
        self.error: BaseException | None = error
        self._what = what

    def __del__(self) -> None:
        if isinstance(self.error, Exception):
            _logger.error("%s failed, and nothing asked for its result", self._what, exc_info=self.error)


class _Watched:
    source: Source | None = None  # until the outcome has been looked at
    _unread: _Unread | None = None

    def fail(self: Any, error: BaseException) -> None:
        self._unread = _Unread(error, self.source.what)
        self.set_exception(error)

    def result(self, *timeout: Any, **options: Any) -> Any:
        self.exception(*timeout, **options)
        return super().result()  # type: ignore[misc]

    def exception(self: Any, *timeout: Any, **options: Any) -> BaseException | None:
        source = None if self.done() else self.source
        with source.awaited() if source else nullcontext():
            error: BaseException | None = super().exception(*timeout, **options)  # type: ignore[misc]
        self._notice()
        return error

    def _notice(self) -> None:
        source, self.source = self.source, None
        if self._unread:
            self._unread.error = None
        if source:
            source.noticed()


class ThreadFuture(_Watched, concurrent.futures.Future[Any]):
    def begin(self) -> bool:
        return self.set_running_or_notify_cancel()


class LoopFuture(_Watched, asyncio.Future[Any]):
    def begin(self) -> bool:
        return not self.cancelled()

    def fail(self, error: BaseException) -> None:
        super().fail(error)
        asyncio.Future.exception(self)  # or asyncio would report it too, and a pause as well

    def __await__(self) -> Generator[Any, None, Any]:
        if not self.done() and (source := self.source):
            with source.awaited():
                if not self.done():
                    self._asyncio_future_blocking = True
                    yield self
        return self.result()


async def results(futures: Sequence[ThreadFuture | LoopFuture]) -> list[Any]:
    """Waits for all of them, and then raises the first failure, if any."""
    try:
        if on_loop := [future for future in futures if isinstance(future, LoopFuture)]:
            await asyncio.wait(on_loop)
        for future in reversed(futures):
            future.exception()
    except BaseException:
        for future in futures:
            future.cancel()
        raise
    return [future.result() for future in futures]
