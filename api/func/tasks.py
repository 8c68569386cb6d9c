"""`@task`: a function whose call gives a future, and whose result holds on replay."""

import dataclasses
import functools
from collections.abc import Awaitable, Callable, Generator, Sequence
from types import MethodType
from typing import Any, Generic, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, cast, overload

from foldline._task_config import TRACED
from foldline.effects import require_plain_function
from foldline.graph._actions import is_async, name_of
from foldline.kernel.control import CachePolicy, Duration, RetryPolicy, TimeoutPolicy
from foldline.kernel.driver import subtasks
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.model import checked_id
from foldline.kernel.plan import Action, View

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class TaskFuture(Protocol[T_co]):
    """A `concurrent.futures.Future`, or in a coroutine an `asyncio.Future`."""

    def result(self, timeout: float | None = None) -> T_co: ...
    def done(self) -> bool: ...
    def cancel(self) -> bool: ...
    def __await__(self) -> Generator[Any, None, T_co]: ...


class Options(TypedDict, total=False):
    name: str | None
    retry_policy: RetryPolicy | Sequence[RetryPolicy] | None
    retry: RetryPolicy | Sequence[RetryPolicy] | None  # LangGraph's former name
    cache_policy: CachePolicy | None
    timeout: Duration | TimeoutPolicy | None


class TaskFunction(Generic[P, T]):
    def __init__(self, function: Callable[P, Any], options: Options) -> None:
        require_plain_function(function, "@task")
        name = checked_id(options.get("name") or name_of(function), "name of a task")
        if "|" in name:
            raise InvalidArgument(f"the name of a task cannot hold '|': {name!r}")
        given, cache = options.get("retry_policy", options.get("retry")), options.get("cache_policy")
        retry = tuple(given) if type(given) in (list, tuple) else () if given is None else (given,)  # type: ignore[arg-type]
        if not all(isinstance(policy, RetryPolicy) for policy in retry):
            raise InvalidArgument(f"retry_policy of task {name} must be a RetryPolicy or a list of them")
        if not isinstance(cache, CachePolicy | None):
            raise InvalidArgument(f"cache_policy of task {name} must be a CachePolicy")

        def call(arguments: subtasks.Arguments) -> Any:
            return function(*arguments[0], **arguments[1])

        action = (
            Action(name, None, call, View(())) if is_async(function) else Action(name, call, None, View(()))
        )
        origin = ".".join(str(getattr(function, part, "")) for part in ("__module__", "__qualname__"))
        timeout = TimeoutPolicy.coerce(options.get("timeout"))
        functools.update_wrapper(self, function, updated=())
        self.func = function
        self._routine = subtasks.Routine(action, cast(Any, retry), timeout, cache, ("tasks", origin, name))

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> TaskFuture[T]:
        routine = self._routine if TRACED.get() is None else self._traced_routine
        return cast("TaskFuture[T]", subtasks.submit(routine, (args, kwargs)))

    @functools.cached_property
    def _traced_routine(self) -> subtasks.Routine:
        from foldline.graph._tracing import traced_task

        return dataclasses.replace(self._routine, action=traced_task(self._routine.action, self.func))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def clear_cache(self, cache: Any) -> None:
        cache.clear([self._routine.namespace])

    async def aclear_cache(self, cache: Any) -> None:
        await cache.aclear([self._routine.namespace])


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Awaitable[T]], /) -> TaskFunction[P, T]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> TaskFunction[P, T]: ...


@overload
def task(function: Callable[P, Awaitable[T]], /, **options: Unpack[Options]) -> TaskFunction[P, T]: ...
@overload
def task(function: Callable[P, T], /, **options: Unpack[Options]) -> TaskFunction[P, T]: ...
@overload
def task(**options: Unpack[Options]) -> _Decorator: ...
def task(function: Any = None, /, **options: Unpack[Options]) -> Any:
    """Marks a sync or async function that an entrypoint, a node or another task starts beside itself.

    Once it has returned it is not run again in that step. If it is cut off it is, so a call that
    must not repeat belongs in an `@effect`.
    """
    if unknown := options.keys() - Options.__annotations__.keys():
        raise InvalidArgument(f"@task has no option {', '.join(sorted(unknown))}")
    if function is None:
        return lambda function: TaskFunction(function, options)
    return TaskFunction(function, options)
