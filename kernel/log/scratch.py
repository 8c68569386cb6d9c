"""A graph without a log still folds its events."""

import threading
from collections.abc import Callable
from typing import TypeVar

from foldline.kernel.concurrency.clock import Clock
from foldline.kernel.log.session import Rule, lost
from foldline.kernel.model.events import Event
from foldline.kernel.model.fold import close_commit, fold
from foldline.kernel.model.thread import Thread

T = TypeVar("T")


class Scratch:
    """Stands in for a journal, and stores nothing."""

    blocking = False
    may_hold = False
    clock = Clock()

    def __init__(self, thread_id: str) -> None:
        self.thread = Thread(thread_id)
        self.lock = threading.Lock()

    def commit(self, rule: Rule, fenced: bool = False, then: Callable[[], None] | None = None) -> list[Event]:
        with self.lock:
            thread, now = self.thread, self.clock.now()
            if fenced and thread.owner is None:
                raise lost(thread)
            events = []
            for event in rule(thread, now):
                fold(thread, event, now)
                events.append(event)
            close_commit(thread, thread.position + 1, b"", now)
            if then:
                then()
            return events

    def is_stored(self, thread: Thread) -> bool:
        return True

    def read(self, look: Callable[[Thread], T]) -> T:
        return look(self.thread)

    def forget(self) -> None:
        pass

    def close(self) -> None:
        self.thread.owner = None  # tasks that still run stop at their next commit
