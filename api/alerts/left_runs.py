"""Scans the index of queues for runs that workers leave to newer code."""

from collections.abc import Callable

from foldline._versions import left_groups
from foldline.alerts.scanner import Scanner

_PATIENCE = 60_000_000
"""Microseconds for which a run may be left. During a rolling deploy, a newer worker takes it sooner."""


class LeftRunScanner(Scanner):
    def scan(self, covered: Callable[[str], int]) -> None:
        """One run stands for all that need the same code in the same queue."""
        store = self._event_store
        for _, first in left_groups(store, self._graph):
            id = first.thread_id
            overdue = first.queued_at <= store.clock.now() - _PATIENCE
            if overdue and covered(self.topic(id)) < first.position and (head := store.head(id)):
                (self.retries if self.retries.get(id) == head else self.pending)[id] = head
