"""The values with which a program steers a run."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar, Final, Generic, Literal, NamedTuple, TypeVar

from foldline.kernel.errors import FoldlineError, InvalidArgument

T = TypeVar("T")
Duration = float | timedelta
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LONGEST = 200 * 365 * 86400


def seconds(duration: Duration, what: str, *, zero: bool = False) -> float:
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= _LONGEST:
        raise InvalidArgument(f"{what} must be seconds or a timedelta, from 0 to 200 years, not {duration!r}")
    if value == 0 and not zero:
        raise InvalidArgument(f"{what} must be more than zero")
    return float(value)


def micros(span: float) -> int:
    return math.ceil(span * 1_000_000)


def moment(micros: int) -> datetime:
    return _EPOCH + micros * timedelta.resolution


def micros_at(time: datetime) -> int:
    return (time - _EPOCH) // timedelta(microseconds=1)


class NotDone(enum.Enum):
    NOT_DONE = "NOT_DONE"

    def __repr__(self) -> str:
        return "NOT_DONE"


NOT_DONE: Final = NotDone.NOT_DONE
"""The verdict that a call in doubt did not happen."""


@dataclass(frozen=True, slots=True)
class Failed:
    """The verdict that a call in doubt surely failed. Its node gets the error, as one of `fails_on`.

    Text such as "CardDeclined: it has expired" stands for the class of that name among `fails_on`.
    """

    error: Exception | str

    def __post_init__(self) -> None:
        if not (isinstance(self.error, Exception) or (isinstance(self.error, str) and self.error.strip())):
            raise InvalidArgument(
                f"Failed takes an exception, or text that describes one, not {self.error!r}"
            )


class Unset(enum.Enum):
    UNSET = "UNSET"

    def __repr__(self) -> str:
        return "UNSET"

    def __bool__(self) -> bool:
        return False


UNSET: Final = Unset.UNSET
"""An argument that was not given, where None is a value."""


@dataclass(frozen=True, kw_only=True)
class TimeoutPolicy:
    """Limits on one attempt of a node: its total time, and its time without progress."""

    run_timeout: Duration | None = None
    idle_timeout: Duration | None = None
    refresh_on: Literal["auto", "heartbeat"] = "auto"

    @classmethod
    def coerce(cls, value: "Duration | TimeoutPolicy | None") -> "TimeoutPolicy | None":
        if value is None:
            return None
        policy = value if isinstance(value, TimeoutPolicy) else cls(run_timeout=value)
        if policy.refresh_on not in ("auto", "heartbeat"):
            raise InvalidArgument(f"refresh_on is 'auto' or 'heartbeat', not {policy.refresh_on!r}")
        run, idle = (
            None if cap is None else seconds(cap, "a node's timeout")
            for cap in (policy.run_timeout, policy.idle_timeout)
        )
        return cls(run_timeout=run, idle_timeout=idle, refresh_on=policy.refresh_on) if run or idle else None


@dataclass(slots=True, unsafe_hash=True)
class Send:
    """Run `node` in the next step with `arg` in place of the state."""

    node: str
    arg: Any
    _: KW_ONLY
    timeout: Duration | TimeoutPolicy | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Command(Generic[T]):
    """Returned by a node: writes and the next nodes. Given as input: also an answer, and its actor."""

    PARENT: ClassVar[Literal["__parent__"]] = "__parent__"

    graph: str | None = None
    update: Any = None
    resume: Any = UNSET
    goto: Send | Sequence[Send | T] | T = ()
    actor: str | None = None
    comment: str | None = None
    roles: Sequence[str] = ()  # the actor's, for a vote

    def __repr__(self) -> str:
        given = ((name, getattr(self, name)) for name in self.__dataclass_fields__ if name != "PARENT")
        shown = (
            f"{name}={value!r}"
            for name, value in given
            if value is not UNSET and (name == "resume" or not (value is None or value == ()))
        )
        return f"Command({', '.join(shown)})"


class GraphBubbleUp(BaseException):
    """Passes through a node on its way to the graph, and past any `except Exception`."""


class ParentCommand(GraphBubbleUp):
    """Carries a `Command(graph=Command.PARENT)` out of a subgraph."""

    def __init__(self, command: Command[Any]) -> None:
        super().__init__(command)
        self.command = command


@dataclass(slots=True)
class Overwrite:
    """A write that replaces the value, bypassing the key's reducer."""

    value: Any


@dataclass(frozen=True, slots=True)
class Vote:
    """One person's vote on an approval."""

    actor: str
    approved: bool
    comment: str | None
    at: datetime


@dataclass(frozen=True, slots=True)
class Approval:
    """The policy of an open approval, and its votes so far."""

    quorum: int
    role: str | None
    exclude: tuple[str, ...]
    votes: tuple[Vote, ...]


@dataclass(slots=True)
class Interrupt(Generic[T]):
    """An open question. Answer it with `Command(resume={interrupt.id: answer})`."""

    value: Any
    id: str = ""
    _: KW_ONLY
    response_schema: Any = None
    name: str | None = None
    choices: list[Any] | None = None
    node: str | None = field(default=None, compare=False, repr=False)
    asked_at: datetime | None = field(default=None, compare=False, repr=False)
    deadline: datetime | None = field(default=None, compare=False, repr=False)
    # If it is asked again: its form before it changed, and why, where the change does not show that.
    previous: "Interrupt[T] | None" = field(default=None, compare=False, repr=False)
    note: str | None = field(default=None, compare=False, repr=False)
    approval: Approval | None = field(default=None, compare=False, repr=False)  # if votes decide it


_MISTAKES = (
    *(ArithmeticError, FoldlineError, ImportError, LookupError, NameError, OSError, ReferenceError),
    *(RuntimeError, StopAsyncIteration, StopIteration, SyntaxError, TypeError, ValueError),
)


def retry_policies(
    given: "RetryPolicy | Sequence[RetryPolicy] | None", who: str
) -> "tuple[RetryPolicy, ...]":
    """Validates the policies at once: a mistake in one would otherwise show only at the first failure."""
    several = isinstance(given, Sequence) and not isinstance(given, RetryPolicy)
    policies: tuple[Any, ...] = () if given is None else tuple(given) if several else (given,)
    for policy in policies:
        if not isinstance(policy, RetryPolicy):
            raise InvalidArgument(f"retry_policy of {who} is a RetryPolicy or a list of them, not {given!r}")
        numbers = policy[:4]
        if not all(isinstance(number, int | float) and number >= 0 for number in numbers):
            raise InvalidArgument(
                f"the intervals, factor and attempts of {who}'s retries cannot be {numbers}"
            )
        if not (callable(policy.retry_on) or isinstance(policy.retry_on, list | tuple)):
            raise InvalidArgument(f"retry_on of {who} is an exception class, a list of them or a function")
    return policies


def default_retry_on(error: Exception) -> bool:
    """Retries lost connections, timeouts of nodes, HTTP 429 and 5xx, and errors of unknown kinds."""
    if isinstance(error, ConnectionError) or getattr(error, "passing", False) is True:
        return True
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(status, int):
        return status == 429 or 500 <= status < 600
    return not isinstance(error, _MISTAKES)


class RetryPolicy(NamedTuple):
    """Which errors are tried again, how often, and after what pauses in seconds."""

    initial_interval: float = 0.5
    backoff_factor: float = 2.0
    max_interval: float = 128.0
    max_attempts: int = 3
    jitter: bool = True
    retry_on: type[Exception] | Sequence[type[Exception]] | Callable[[Exception], bool] = default_retry_on

    def covers(self, error: Exception) -> bool:
        """Whether `retry_on` takes this error."""
        if isinstance(self.retry_on, type):
            return isinstance(error, self.retry_on)
        if isinstance(self.retry_on, Sequence):
            return isinstance(error, tuple(self.retry_on))
        return bool(self.retry_on(error))

    def pause(self, attempts: int, chance: float) -> float:
        """Seconds to wait after this many attempts; `chance` is random, from 0 to 1."""
        span = min(self.max_interval, self.initial_interval * self.backoff_factor ** min(attempts - 1, 64))
        return span + chance * min(span, 1.0) if self.jitter else span


@dataclass(frozen=True, kw_only=True)
class CachePolicy:
    """Reuse a result for `ttl` seconds while the input, or what `key_func` makes of it, is equal."""

    key_func: Callable[..., str | bytes] | None = None
    ttl: float | None = None

    def __post_init__(self) -> None:
        if self.ttl is not None:
            object.__setattr__(self, "ttl", seconds(self.ttl, "the ttl of a CachePolicy", zero=True))


@dataclass(frozen=True, slots=True)
class NodeError:
    """What an error handler is told, through a parameter of this type."""

    node: str
    error: BaseException


class RunControl:
    """Lets any thread ask a run to stop after its current step."""

    def __init__(self) -> None:
        self.drain_reason: str | None = None

    def request_drain(self, reason: str = "shutdown") -> None:
        """The run ends its open step and raises GraphDrained. It can be continued."""
        self.drain_reason = reason or "shutdown"

    @property
    def drain_requested(self) -> bool:
        return self.drain_reason is not None
