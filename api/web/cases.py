"""Pages of the inbox."""

import time
from functools import lru_cache

from msgspec import Struct

from foldline.kernel.control import moment
from foldline.kernel.errors import LogDamaged
from foldline.kernel.log import EventStore, Head, place
from foldline.projections.inbox import FOUND_IN, Case, Need, Voter, case_of
from foldline.web.paging import decode_cursor, encode_cursor

_SECONDS = 0.3
"""The time limit of a page. Failed and doubtful threads must be loaded to see if they also ask a question."""


class Inbox(Struct):
    cases: list[Case]
    next: str | None


class Cases:
    def __init__(self, event_store: EventStore) -> None:
        self._event_store = event_store
        self._case = lru_cache(2000)(self._load)  # a head changes with every commit

    def _load(self, head: Head, need: Need, most: int, voter: Voter | None) -> Case:
        try:
            return case_of(self._event_store.load(head.thread_id).thread, need, most, voter)
        except LogDamaged as error:  # one such thread must not hide the others
            return Case(head.thread_id, head.status, head.graph, moment(head.since), error=str(error))

    def page(
        self,
        need: Need,
        graph: str | None,
        after: str | None,
        limit: int,
        per_thread: int,
        voter: Voter | None,
    ) -> Inbox:
        deadline, last = time.monotonic() + _SECONDS, None
        if after:
            last = place(*decode_cursor(after))
        cases: list[Case] = []
        read: Head | None = None
        for head in self._event_store.heads(*FOUND_IN[need], graph=graph, after=last, asleep=False):
            if read and (len(cases) == limit or time.monotonic() > deadline):
                return Inbox(cases, encode_cursor(read.since, read.thread_id))
            read = head
            if (case := self._case(head, need, per_thread, voter)).needs(need):
                cases.append(case)
        return Inbox(cases, None)
