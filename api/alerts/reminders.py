"""Finds the approvals that are due a reminder. Time makes one due, with no commit, so this keeps timers."""

from collections.abc import Callable

from foldline.alerts.receipts import Receipts
from foldline.alerts.scanner import Scanner
from foldline.kernel.log import EventStore, Head, head_of
from foldline.kernel.model import Thread
from foldline.projections.incidents import Alert, reminder_times


class ReminderScanner(Scanner):
    """Its receipts cover the time of a thread's last reminder, where those of others cover a position."""

    def __init__(
        self, event_store: EventStore, receipts: Receipts, rule: str, graph: str | None, age: int
    ) -> None:
        super().__init__(event_store, receipts, rule, graph, age)
        self._timers: dict[str, tuple[Head, int]] = {}

    def scan(self, covered: Callable[[str], int]) -> None:
        super().scan(lambda topic: 0)
        now = self._event_store.clock.now()
        for id, (head, due) in list(self._timers.items()):
            if due <= now:
                self.pending.setdefault(id, head)
                del self._timers[id]
            elif id in self.pending and self.pending[id].position == head.position:
                del self.pending[id]

    def incidents(self, thread: Thread, now: int) -> tuple[list[Alert], int]:
        times = list(reminder_times(thread, now))
        if times:
            self._timers[thread.id] = head_of(thread), min(following for _, _, following in times)
        alerts, _ = super().incidents(thread, now)
        return alerts, max((last for _, last, _ in times), default=0)
