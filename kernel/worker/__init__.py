"""Running threads with no caller present: polling, recovery and quarantine."""

from foldline.kernel.worker.dispatcher import Dispatcher, Queue, repeat
from foldline.kernel.worker.polling import needs_a_turn, orphans
from foldline.kernel.worker.runner import Backoff, Runner, Served

__all__ = ["Backoff", "Dispatcher", "Queue", "Runner", "Served", "needs_a_turn", "orphans", "repeat"]
