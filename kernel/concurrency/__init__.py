"""What the log and the driver wait with: the future, two executors, the task group and the clock."""

from foldline.kernel.concurrency.clock import Clock
from foldline.kernel.concurrency.executor import Executor, block_on, finish, flow, running_loop
from foldline.kernel.concurrency.executors import BLOCKING, async_executor
from foldline.kernel.concurrency.future import Future
from foldline.kernel.concurrency.pool import in_thread
from foldline.kernel.concurrency.task_group import MAX_THREADS, Limit, TaskGroup

__all__ = [
    "BLOCKING",
    "MAX_THREADS",
    "Clock",
    "Executor",
    "Future",
    "Limit",
    "TaskGroup",
    "async_executor",
    "block_on",
    "finish",
    "flow",
    "in_thread",
    "running_loop",
]
