"""`@transaction`: an effect on the log's own database, which commits together with its record."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, cast, overload

from msgspec.structs import replace

from foldline.effects import Options as EffectOptions
from foldline.effects import callers_of, policy_of, require_plain_function
from foldline.graph._actions import is_async
from foldline.kernel.control import RetryPolicy
from foldline.kernel.driver import registry
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.values import signature_of

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class Transaction(Protocol[P, R_co]):
    """What `@transaction` gives: the function without its first parameter."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    async def acall(self, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """For async nodes. The function runs in another thread."""


class _Decorator(Protocol):
    def __call__(self, function: Callable[Concatenate[Any, P], R], /) -> Transaction[P, R]: ...


class Options(TypedDict, total=False):
    session: bool
    retry: RetryPolicy | int | None
    compensate: Callable[..., Any] | None
    name: str


@overload
def transaction(
    function: Callable[Concatenate[Any, P], R], /, **options: Unpack[Options]
) -> Transaction[P, R]: ...
@overload
def transaction(**options: Unpack[Options]) -> _Decorator: ...
def transaction(function: Callable[..., Any] | None = None, /, **options: Unpack[Options]) -> Any:
    """Marks `def reserve(db, sku)`, which nodes call as `reserve(sku)` or `await reserve.acall(sku)`.

    `db` is a connection to the log's SQLite, PostgreSQL or MySQL database, in an open transaction.
    An exception rolls the rows back, and is a sure failure.

    session     `db` is a SQLAlchemy Session
    retry       a RetryPolicy, or a number of attempts
    compensate  undoes it: a function of `db`, the result and the arguments; or any effect or transaction
    name        in the log; the function's own by default
    """
    if unknown := options.keys() - Options.__annotations__.keys():
        raise InvalidArgument(f"@transaction has no option {', '.join(sorted(unknown))}")
    if function is None:
        return lambda function: transaction(function, **options)
    _require_connection_first(function)
    session, undo = options.pop("session", False), options.get("compensate")
    if not isinstance(session, bool):
        raise InvalidArgument(f"session= of @transaction must be True or False, not {session!r}")
    if callable(undo) and not hasattr(undo, registry.ATTRIBUTE):
        options["compensate"] = transaction(undo, session=session)
    outside = _without_connection(function)
    policy = policy_of(outside, cast(EffectOptions, {**options, "fails_on": Exception}))
    policy = replace(policy, function=_in_session(function) if session else function, transactional=True)
    call, acall = callers_of(outside, policy)
    vars(call)["acall"] = acall
    return call


def _require_connection_first(function: Callable[..., Any]) -> None:
    require_plain_function(function, "@transaction")
    name = getattr(function, "__name__", repr(function))
    if is_async(function):
        raise InvalidArgument(
            f"transaction {name} must be a plain function, since its connection blocks. "
            f"An async node calls it with: await {name}.acall(...)"
        )
    first = next(iter(signature_of(function).parameters.values()), None)
    if first is None or first.kind > first.POSITIONAL_OR_KEYWORD or first.name in ("self", "cls"):
        raise InvalidArgument(f"transaction {name} must take the connection as its first parameter")


def _without_connection(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function's name and signature as its callers see them."""
    signature = signature_of(function)
    outside = functools.update_wrapper(functools.partial(function), function)
    vars(outside)["__signature__"] = signature.replace(parameters=list(signature.parameters.values())[1:])
    return outside


def _in_session(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        from foldline.adapters.logs.sqlalchemy_sessions import session_on
    except ModuleNotFoundError as error:
        raise InvalidArgument("session=True needs SQLAlchemy: pip install 'sqlalchemy>=2'") from error

    def call(connection: Any, /, *args: Any, **kwargs: Any) -> Any:
        with session_on(connection) as session:
            return function(session, *args, **kwargs)

    return call
