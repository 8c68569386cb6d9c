"""The async form of a blocking call, so that no operation is written twice."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import partial, wraps
from itertools import islice
from typing import Any, ParamSpec, TypeVar

from foldline.kernel.concurrency import async_executor

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
_PAGE = 100


def async_form(blocking: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """`acancel = async_form(cancel)`, for a function or in a class body. The call runs off the event loop.

    A caller that is cancelled learns so when the call has ended, so no change is left half made. That
    suits calls that end soon; one that waits for long should be written over an Executor.
    """

    @wraps(blocking)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return await async_executor().io(partial(blocking, *args, **kwargs))

    return _renamed(call)


def async_iterator_form(blocking: Callable[P, Iterator[T]]) -> Callable[P, AsyncIterator[T]]:
    """The same for a call that gives an iterator, to use with `async for`. It reads a page at a time."""

    @wraps(blocking)
    async def call(*args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        io, page = async_executor().io, list[T]()
        items = await io(partial(blocking, *args, **kwargs))
        while True:
            try:
                await io(page.extend, islice(items, _PAGE))
            except Exception:
                for item in page:  # those before the error, as the blocking form gives them
                    yield item
                raise
            for item in page:
                yield item
            if len(page) < _PAGE:
                return
            page.clear()

    return _renamed(call)


def _renamed(call: F) -> F:
    call.__qualname__ = f"{call.__qualname__.removesuffix(call.__name__)}a{call.__name__}"
    call.__name__ = f"a{call.__name__}"
    return call
