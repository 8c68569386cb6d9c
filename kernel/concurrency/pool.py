"""Threads for work that blocks.

The standard pool does not fit: work here waits on other work, so a bound could deadlock, and a
call that never returns must not keep the process from exiting.
"""

import os
import sys
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from traceback import walk_stack

_IDLE_SECONDS = 30
_LOG_MODULES = ("writer", "batching", "session", "event_store", "leases")
_LOCKING = {f"foldline.kernel.log.{name}" for name in _LOG_MODULES}
Work = Callable[[], object]
_idle: list[SimpleQueue[Work]] = []
os.register_at_fork(after_in_child=_idle.clear)


def in_thread(work: Work) -> None:
    """Starts the work at once. It must not raise."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="foldline", daemon=True).start()
    inbox.put(work)


def may_hold_the_logs_locks() -> bool:
    """The garbage collector closes a forgotten stream wherever it runs, even in the middle of a commit."""
    return any(frame.f_globals.get("__name__") in _LOCKING for frame, _ in walk_stack(sys._getframe()))


def _serve(inbox: SimpleQueue[Work]) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)()
        except Empty:
            try:
                _idle.remove(inbox)
            except ValueError:  # someone has just taken this thread
                continue
            return
        _idle.append(inbox)
