"""Finding the threads that one rule has yet to look at, by the index."""

from collections.abc import Callable

from foldline.alerts.receipts import Receipts
from foldline.kernel.log import EventStore, Head, place
from foldline.projections.incidents import RULES

_OVERLAP = 15_000_000
"""Each look goes back this far before the last: commits land late, and clocks differ."""

_SWEEP = 300_000_000
"""This often it goes back to the beginning, for what landed later still."""

_DOUBT_SWEEP = 30_000_000
"""A doubt is listed by its own time, but only once its slowest sibling has ended; and it is urgent."""


class Watch:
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
        self.fresh: dict[str, Head] = {}
        self.again: dict[str, Head] = {}  # the sink refused them, or another sender has them
        self._recent: dict[str, int] = {}  # the positions of threads that the next look will see again
        self._looked = self._swept = 0

    def topic(self, thread_id: str) -> str:
        return self._receipts.topic(self.rule, self._age, thread_id)

    def look(self, covered: Callable[[str], int]) -> None:
        now = self._event_store.clock.now()
        period = _DOUBT_SWEEP if self.rule == "in_doubt" else _SWEEP
        sweeps = not self._looked or not 0 <= now - self._swept < period
        after = None if sweeps else place(self._looked - self._age - _OVERLAP, "0")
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
                (self.again if self.again.get(id) == head else self.fresh)[id] = head
        self._recent, self._looked = recent, now
        if sweeps:
            self._swept = now
