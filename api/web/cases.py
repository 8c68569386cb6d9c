"""Pages of the inbox, each in bounded time however many threads only sleep."""

import heapq
import time
from functools import lru_cache

from msgspec import Struct

from foldline.kernel.control import moment
from foldline.kernel.errors import LogDamaged
from foldline.kernel.port import Head
from foldline.kernel.run.logbook import Logbook
from foldline.projections.inbox import FOUND_IN, Case, Need, case_of
from foldline.web.paging import bookmark, place_of

_SECONDS = 0.3
_MOST_SLEEPERS = 250_000


class Inbox(Struct):
    cases: list[Case]
    next: str | None


class Cases:
    def __init__(self, book: Logbook) -> None:
        self._book = book
        self._case = lru_cache(2000)(self._load)  # a head changes with every commit
        self._asleep: set[int] = set()

    def _load(self, head: Head) -> Case:
        try:
            return case_of(self._book.load(head.thread_id).thread)
        except LogDamaged as error:  # one such thread must not hide the others
            return Case(head.thread_id, head.status, head.graph, moment(head.since), error=str(error))

    def page(self, need: Need, graph: str | None, after: str | None, limit: int) -> Inbox:
        deadline, last = time.monotonic() + _SECONDS, None
        if after:
            since, thread_id = place_of(after)
            last = Head(thread_id, 0, b"", "", "", since)
        lists = [self._book.heads(status, graph=graph, after=last) for status in FOUND_IN[need]]
        cases: list[Case] = []
        read: Head | None = None
        for head in heapq.merge(*lists, key=lambda head: (head.since, head.thread_id)):
            if read and (len(cases) == limit or time.monotonic() > deadline):
                return Inbox(cases, bookmark(read.since, read.thread_id))
            read = head
            if hash(head) in self._asleep:
                continue
            if (case := self._case(head)).needs(need):
                cases.append(case)
            elif case.status == "waiting" and not case.error:
                if len(self._asleep) > _MOST_SLEEPERS:
                    self._asleep.clear()
                self._asleep.add(hash(head))
        return Inbox(cases, None)
