"""`@effect`: a call to the outside that is never repeated on a guess."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from types import MethodType
from typing import Any, TypedDict, TypeVar, Unpack, cast, overload

from msgspec.structs import replace

from foldline._inputs.result_types import ResultType
from foldline.graph._actions import is_async
from foldline.kernel.concurrency import BLOCKING, Executor, async_executor, finish
from foldline.kernel.control import Duration, RetryPolicy, seconds
from foldline.kernel.decide import Policy
from foldline.kernel.driver import EFFECT_KEY, call_effect, digest_if_storable, registry
from foldline.kernel.driver import keep_effects as _keep_effects
from foldline.kernel.errors import InvalidArgument, OutsideRun, UnstorableValue
from foldline.kernel.model import UNLIMITED, checked_id, quota_of
from foldline.kernel.values import signature_of

F = TypeVar("F", bound=Callable[..., Any])


class Options(TypedDict, total=False):
    key: Callable[..., Any] | None
    timeout: Duration | None
    fails_on: type[Exception] | Iterable[type[Exception]]
    idempotent: bool
    retry: RetryPolicy | int | None
    reconcile: Callable[..., Any] | None
    settle: Duration
    compensate: Callable[..., Any] | None
    rate: str | None
    concurrency: int | None
    name: str


@overload
def effect(function: F, /, **options: Unpack[Options]) -> F: ...
@overload
def effect(**options: Unpack[Options]) -> Callable[[F], F]: ...
def effect(function: F | None = None, /, **options: Unpack[Options]) -> F | Callable[[F], F]:
    """Marks a sync or async function that nodes call like any other.

    key         from the arguments, a business key that only one call in the whole log may use
    timeout     after which the call is in doubt
    fails_on    exceptions that mean "surely did not happen"; any other leaves a doubt
    idempotent  the provider drops repeats of `effect_key()`, so a doubt is met by calling again
    retry       a RetryPolicy, or a number of attempts
    reconcile   from the arguments, the provider's result, NOT_DONE or Failed(error); None leaves the doubt
    settle      how long after the timeout NOT_DONE is believed
    compensate  undoes the call, given its result and its arguments
    rate        at most so many calls start in any such span, across all processes: "5/s", "100/m"
    concurrency at most so many calls are under way at once, across all processes
    name        in the log; the function's own by default
    """
    if unknown := options.keys() - Options.__annotations__.keys():
        raise InvalidArgument(f"@effect has no option {', '.join(sorted(unknown))}")
    if function is None:
        return lambda function: effect(function, **options)
    call, acall = callers_of(function, policy_of(function, options))
    return cast(F, acall if is_async(function) else call)


def callers_of(function: Callable[..., Any], policy: Policy) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The sync and the async function through which a node calls the effect."""
    registry.define(policy)
    signature = signature_of(function)
    positional = all(p.kind <= p.POSITIONAL_OR_KEYWORD for p in signature.parameters.values())

    def normal(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A call that does not fit fails before its intent, and keywords do not make it another call."""
        if positional and not kwargs and len(args) == len(signature.parameters):
            return args, kwargs
        bound = signature.bind(*args, **kwargs)
        return bound.args, bound.kwargs

    is_method = _is_method(function)

    def invoke(executor: Executor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Awaitable[Any]:
        args, kwargs = normal(args, kwargs)
        if is_method and not digest_if_storable(args[0]):
            return call_effect(executor, _bound(policy, args[0]), args[1:], kwargs, args[0])
        return call_effect(executor, policy, args, kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        return finish(invoke(BLOCKING, args, kwargs))

    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await invoke(async_executor(), args, kwargs)

    for wrapper in (call, acall):
        setattr(functools.update_wrapper(wrapper, function), registry.ATTRIBUTE, policy)
    return call, acall


def _is_method(function: Any) -> bool:
    return _positional_names(function)[:1] in (("self",), ("cls",))


def _positional_names(function: Any) -> tuple[str, ...]:
    with suppress(ValueError):  # some built-in functions do not tell
        parameters = signature_of(function).parameters.values()
        return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)
    return ()


def _bound(policy: Policy, client: object) -> Policy:
    """For a method whose `self` cannot be logged. A hook that is a method too is given the same object."""

    def bind(hook: Any) -> Any:
        return MethodType(hook, client) if hook and _is_method(hook) else hook

    if policy.compensate and _is_method(policy.compensate.function):
        raise UnstorableValue(
            f"effect {policy.name} is a method of a {type(client).__name__}, which cannot be logged, so "
            "another process could not call its compensate=. Make that a function that does not take self"
        )
    return replace(
        policy,
        function=bind(policy.function),
        key=bind(policy.key),
        reconcile=bind(policy.reconcile),
        parameters=policy.parameters[1:],
    )


def require_plain_function(function: Any, decorator: str) -> None:
    if (
        not callable(function)
        or inspect.isgeneratorfunction(function)
        or inspect.isasyncgenfunction(function)
    ):
        raise InvalidArgument(
            f"{decorator} wraps a function that returns its result, not {function!r}. "
            "To stream, use get_stream_writer()"
        )


def policy_of(function: Callable[..., Any], options: Options) -> Policy:
    require_plain_function(function, "@effect")
    name = checked_id(
        options.get("name") or getattr(function, "__name__", type(function).__name__), "name of an effect"
    )
    if "|" in name:
        raise InvalidArgument(f"the name of an effect cannot hold '|': {name!r}")
    for option in ("key", "reconcile", "compensate"):
        if (hook := options.get(option)) is not None:
            _require_fit(function, hook, f"{option}= of effect {name}", result_first=option == "compensate")
    if inspect.iscoroutinefunction(options.get("key")):
        raise InvalidArgument(f"key= of effect {name} must be a plain function, not an async one")
    if not isinstance(idempotent := options.get("idempotent", False), bool):
        raise InvalidArgument(f"idempotent= of effect {name} must be True or False, not {idempotent!r}")
    timeout, retry, listed = options.get("timeout"), options.get("retry"), options.get("fails_on", ())
    if options.get("reconcile") and timeout is None:
        raise InvalidArgument(
            f"reconcile= of effect {name} needs timeout=: only then can 'not found' be final"
        )
    fails_on = tuple(listed) if isinstance(listed, Iterable) else (listed,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in fails_on):
        raise InvalidArgument(f"fails_on= of effect {name} must be exception classes, not {listed!r}")
    retry = RetryPolicy(max_attempts=retry) if type(retry) is int else retry
    if not (retry is None or (isinstance(retry, RetryPolicy) and retry.max_attempts >= 1)):
        raise InvalidArgument(
            f"retry= of effect {name} must be a RetryPolicy or a number of attempts, from 1"
        )
    span = None if timeout is None else seconds(timeout, f"timeout= of effect {name}")
    undo, reconcile = options.get("compensate"), options.get("reconcile")
    quota = quota_of(options.get("concurrency"), rate=options.get("rate"))
    return Policy(
        name=name,
        origin=f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', name)}",
        function=function,
        key=options.get("key"),
        timeout=span,
        fails_on=fails_on,
        idempotent=idempotent,
        retry=retry,
        reconcile=reconcile.__wrapped__ if hasattr(reconcile, registry.ATTRIBUTE) else reconcile,  # type: ignore[union-attr]
        settle=seconds(options.get("settle", 60), f"settle= of effect {name}", zero=True),
        compensate=None if undo is None else _compensation(undo, span, fails_on),
        returns=ResultType(function),
        quota=None if quota == UNLIMITED else quota,
        parameters=_positional_names(function),
    )


def _require_fit(function: Callable[..., Any], hook: object, what: str, *, result_first: bool) -> None:
    """Else the mistake would show only at the first doubt or refund."""
    takes = "the result and the arguments" if result_first else "the arguments"
    if not callable(hook):
        raise InvalidArgument(f"{what} must be a function of {takes}")
    try:
        parameters, signature = signature_of(function).parameters.values(), signature_of(hook)
    except ValueError:  # some built-in functions do not tell
        return
    required = [p for p in parameters if p.default is p.empty]
    if (
        _is_method(function)
        and not _is_method(hook)
        and len(signature.parameters) < len(required) + result_first
    ):
        del required[0]
    positional = [p for p in required if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    keywords = {p.name: None for p in required if p.kind is p.KEYWORD_ONLY}
    variadic = len(positional) + len(keywords) < len(required)
    bind = signature.bind_partial if variadic else signature.bind
    try:
        bind(*[None] * (result_first + len(positional)), **keywords)
    except TypeError as error:
        raise InvalidArgument(
            f"{what} must take {takes} of the call, with the same defaults: {error}"
        ) from None


def _compensation(
    undo: Callable[..., Any], timeout: float | None, fails_on: tuple[type[Exception], ...]
) -> Policy:
    """A plain function talks to the same provider, so it shares the effect's timeout and sure failures."""
    own: Policy | None = getattr(undo, registry.ATTRIBUTE, None)
    if own is None:
        return policy_of(undo, {"timeout": timeout, "fails_on": fails_on})
    return replace(own, key=None, compensate=None)


def keep_effects() -> None:
    """Makes the effects that this run has completed final: no later cancel or abort compensates them."""
    finish(_keep_effects(BLOCKING))


async def akeep_effects() -> None:
    await _keep_effects(async_executor())


def effect_key() -> str:
    """The key of the effect being called. It is the same on each attempt: send it to the provider."""
    key = EFFECT_KEY.get()
    if key is None:
        raise OutsideRun("effect_key() can only be used in an effect, its reconcile= or its compensate=")
    return key
