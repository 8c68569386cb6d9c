"""The handle on a `@task`: a standard future, of asyncio if the caller runs on an event loop.

Both kinds tell their call when its failure is looked at, since a pause holds for the caller from then on.
"""

import asyncio
import concurrent.futures
import logging
from collections.abc import Callable, Sequence
from typing import Any

_logger = logging.getLogger("foldline.tasks")


class _Failure:
    """A failure that nobody ever looks at is reported, since it does not fail the node."""

    def __init__(self, error: BaseException, what: str, noticed: Callable[[], None]) -> None:
        self._error, self._what = error, what
        self._noticed: Callable[[], None] | None = noticed

    def notice(self) -> None:
        noticed, self._noticed = self._noticed, None
        if noticed:
            noticed()

    def __del__(self) -> None:
        if self._noticed and isinstance(self._error, Exception):
            _logger.error("%s failed, and nothing asked for its result", self._what, exc_info=self._error)


class _Watched:
    _failure: _Failure | None = None

    def fail(self: Any, error: BaseException, what: str, noticed: Callable[[], None]) -> None:
        self._failure = _Failure(error, what, noticed)
        self.set_exception(error)

    def result(self, *timeout: Any, **options: Any) -> Any:
        self.exception(*timeout, **options)
        return super().result()  # type: ignore[misc]

    def exception(self, *timeout: Any, **options: Any) -> BaseException | None:
        error: BaseException | None = super().exception(*timeout, **options)  # type: ignore[misc]
        if self._failure:
            self._failure.notice()
        return error


class ThreadFuture(_Watched, concurrent.futures.Future[Any]):
    def begin(self) -> bool:
        return self.set_running_or_notify_cancel()


class LoopFuture(_Watched, asyncio.Future[Any]):
    def begin(self) -> bool:
        return not self.cancelled()

    def fail(self, error: BaseException, what: str, noticed: Callable[[], None]) -> None:
        super().fail(error, what, noticed)
        asyncio.Future.exception(self)  # or asyncio would report it too, and a pause as well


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
