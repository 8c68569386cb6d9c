"""The async form of a blocking call, so that no operation is written twice."""

from collections.abc import Callable, Coroutine
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from foldline.kernel.concurrency import async_executor

P = ParamSpec("P")
T = TypeVar("T")


def async_form(blocking: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """`acancel = async_form(cancel)`, for a function or in a class body. The call runs off the event loop.

    A caller that is cancelled learns so when the call has ended, so no change is left half made. That
    suits calls that end soon; one that waits for long should be written over an Executor.
    """

    @wraps(blocking)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return await async_executor().io(partial(blocking, *args, **kwargs))

    call.__name__ = f"a{blocking.__name__}"
    call.__qualname__ = blocking.__qualname__.removesuffix(blocking.__name__) + call.__name__
    return call
