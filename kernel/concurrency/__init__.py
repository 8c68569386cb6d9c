"""What the log and the driver wait with: executors, the future, the task group and the clock."""

from foldline.kernel.concurrency.clock import Clock
from foldline.kernel.concurrency.executor import (
    BLOCKING,
    Bell,
    Executor,
    async_executor,
    exhaust,
    finish,
    on_event_loop,
)
from foldline.kernel.concurrency.pool import in_thread

__all__ = [
    "BLOCKING",
    "Bell",
    "Clock",
    "Executor",
    "async_executor",
    "exhaust",
    "finish",
    "in_thread",
    "on_event_loop",
]
