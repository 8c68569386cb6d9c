"""Threads for work that blocks.

The standard pool does not fit: work here waits on other work, so a bound could deadlock, and a
call that never returns must not keep the process from exiting.
"""

import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

_IDLE_SECONDS = 30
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
