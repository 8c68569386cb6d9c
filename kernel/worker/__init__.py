"""Running threads with no caller present: polling, recovery and quarantine."""

from foldline.kernel.worker.dequeuing import QueueReader
from foldline.kernel.worker.dispatcher import Backlog, Dispatcher, repeat
from foldline.kernel.worker.polling import needs_a_turn, orphans
from foldline.kernel.worker.runner import Backoff, Runner, WorkerGraph
from foldline.kernel.worker.versions import needs_newer_code

__all__ = [
    "Backlog",
    "Backoff",
    "Dispatcher",
    "QueueReader",
    "Runner",
    "WorkerGraph",
    "needs_a_turn",
    "needs_newer_code",
    "orphans",
    "repeat",
]
