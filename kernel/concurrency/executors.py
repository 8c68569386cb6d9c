"""The two executors. That for asyncio loads on first use: importing asyncio takes longer than a run."""

from functools import cache
from typing import Any

from foldline.kernel.concurrency.executor import Blocking, Executor


@cache
def async_executor() -> Executor:
    from foldline.kernel.concurrency.asyncio_executor import ASYNC

    return ASYNC


def _on_shared_loop(*call: Any) -> Any:
    from foldline.kernel.concurrency.asyncio_executor import on_shared_loop

    return on_shared_loop(*call)


BLOCKING: Executor = Blocking(_on_shared_loop)
