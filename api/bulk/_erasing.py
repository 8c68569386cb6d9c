"""Erasing by a filter. Values alone also reach schedules, and signals for threads that have not begun."""

from collections.abc import Iterator
from typing import Any

from foldline._inputs.signatures import signed
from foldline._maintenance.erasing import erase_thread, open_calls_check
from foldline._maintenance.families import family_of
from foldline._search.filters import Filter
from foldline.adapters.schedules import ticker
from foldline.bulk._plans import Action, BulkReport, Moved, Target
from foldline.kernel.log import EventStore, edit
from foldline.kernel.model import Thread, Tx, hashed
from foldline.kernel.values import digest


class Erase(Action):
    def __init__(
        self, event_store: EventStore, matching: Filter, actor: Any, comment: Any, force: bool
    ) -> None:
        super().__init__(event_store, matching)
        self._who, self._force = signed(actor, comment), force

    def etag(self, thread: Thread) -> str:
        return hashed(thread.seed, thread.run)[:16]

    def matches(self, thread: Thread) -> bool:
        if thread.scopes:
            return self.matching.matches(thread)
        return any(self.matching.describes("", signal.value) for signal in thread.inbox.values())

    def preview(self, thread: Thread) -> Target | None:
        if thread.erased:
            return None
        check = open_calls_check(self.event_store, self._force)
        _, *children = family_of(self.event_store, thread.id, check, damaged_too=True)
        change = f"erase, with its children {', '.join(children):.200}" if children else "erase"
        return self.target(thread, change, tuple(children))

    def others(self) -> Iterator[Target]:
        if not self.matching.conditions:
            return
        event_store = self.event_store
        for head in event_store.heads("system"):
            if head.thread_id.startswith(ticker.PREFIX):
                for entry, *_ in ticker.entries(event_store.load(head.thread_id).thread):
                    if self.matching.describes(entry.graph, entry.input):
                        change = "remove the schedule, and erase its input"
                        yield Target(
                            entry.name, entry.graph, "scheduled", change, digest(entry.input), "schedule"
                        )
        for head in event_store.heads("waiting", graph=""):
            if self.matches(thread := event_store.load(head.thread_id).thread):
                yield self.target(thread, "erase the signals that came before its start")

    def apply(self, target: Target, report: BulkReport) -> None:
        if target.kind == "schedule":
            edit(self.event_store, ticker.thread_of(target.graph), self._unschedule, target)
            report.changed.append(target.id)
            return

        def require(thread: Thread) -> None:
            if thread.id == target.id:
                self.require_unmoved(thread, target)

        erasure = erase_thread(self.event_store, target.id, self._who, self._force, require)
        report.changed += erasure.threads
        report.copies += erasure.copies

    def _unschedule(self, tx: Tx, target: Target) -> None:
        entry = ticker.entry_of(tx.thread, target.id)
        if not (
            entry and digest(entry.input) == target.etag and self.matching.describes(entry.graph, entry.input)
        ):
            raise Moved("the schedule is gone, or has another input")
        ticker.withdraw(tx, target.id)
