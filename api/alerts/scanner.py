"""Scans the status index for the threads that one alert rule has not checked yet."""

from collections.abc import Callable

from foldline.alerts.receipts import Receipts
from foldline.kernel.log import EventStore, Head, place
from foldline.kernel.model import Thread
from foldline.projections.incidents import RULES, Alert

_OVERLAP = 15_000_000
"""Microseconds by which a scan overlaps the last one, to allow for slow commits and clock skew."""

_FULL_SCAN = 300_000_000
"""Microseconds between full scans, which find commits that were delayed beyond the overlap."""

_DOUBT_FULL_SCAN = 30_000_000
"""Shorter for doubts: one is indexed under the time it arose, but only after its whole step ends."""


class Scanner:
    def __init__(
        self, event_store: EventStore, receipts: Receipts, rule: str, graph: str | None, age: int
    ) -> None:
        """`age` is for how many microseconds a thread must have had the rule's status."""
        self.rule, self._event_store, self._receipts, self._graph, self._age = (
            rule,
            event_store,
            receipts,
            graph,
            age,
        )
        self.pending: dict[str, Head] = {}
        self.retries: dict[str, Head] = {}  # delivery failed, or another sender holds them
        self._recent: dict[str, int] = {}  # the positions of threads that the next scan will see again
        self._scanned_at = self._full_scan_at = 0

    def topic(self, thread_id: str) -> str:
        return self._receipts.topic(self.rule, self._age, thread_id)

    def incidents(self, thread: Thread, now: int) -> tuple[list[Alert], int]:
        """Its alerts, and what a receipt covers once they have been sent."""
        return list(RULES[self.rule].incidents(thread, now)), thread.position

    def scan(self, covered: Callable[[str], int]) -> None:
        now = self._event_store.clock.now()
        period = _DOUBT_FULL_SCAN if self.rule == "in_doubt" else _FULL_SCAN
        is_full = not self._scanned_at or not 0 <= now - self._full_scan_at < period
        after = None if is_full else place(self._scanned_at - self._age - _OVERLAP, "0")
        before = now - self._age if self._age else None
        recent = {}
        status = RULES[self.rule].status
        for head in self._event_store.heads(
            status, graph=self._graph, before=before, after=after, asleep=False
        ):
            id = head.thread_id
            if head.since >= now - self._age - _OVERLAP:
                recent[id] = head.position
            if self._recent.get(id) != head.position and covered(self.topic(id)) < head.position:
                (self.retries if self.retries.get(id) == head else self.pending)[id] = head
        self._recent, self._scanned_at = recent, now
        if is_full:
            self._full_scan_at = now
