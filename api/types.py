"""LangGraph's module name for what steers and describes a run."""

from foldline.graph.snapshots import PregelTask, StateSnapshot, StateUpdate
from foldline.kernel.control import (
    CachePolicy,
    Command,
    Interrupt,
    Overwrite,
    RetryPolicy,
    Send,
    TimeoutPolicy,
)
from foldline.pauses import interrupt
from foldline.runtime import StreamWriter

__all__ = [
    "CachePolicy",
    "Command",
    "Interrupt",
    "Overwrite",
    "PregelTask",
    "RetryPolicy",
    "Send",
    "StateSnapshot",
    "StateUpdate",
    "StreamWriter",
    "TimeoutPolicy",
    "interrupt",
]
