"""The stream modes, what `invoke(version="v2")` gives, and a node's trace policy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal

from typing_extensions import TypeVar

from foldline.kernel.control import Interrupt

T = TypeVar("T", default=Any)
StreamMode = Literal["values", "updates", "custom", "messages", "tasks", "checkpoints", "debug"]


@dataclass(frozen=True)
class GraphOutput(Generic[T]):
    """What `invoke(version="v2")` gives: the output, and the open questions."""

    value: T
    interrupts: tuple[Interrupt[Any], ...] = ()


@dataclass(frozen=True, kw_only=True)
class TracePolicy:
    """Functions that change what a node's LangChain run shows as its input and output."""

    process_inputs: Callable[[Any], Any] | None = None
    process_outputs: Callable[[Any], Any] | None = None


def omit_payload(value: Any) -> dict[str, Any]:
    """For a TracePolicy that shows nothing."""
    return {}
