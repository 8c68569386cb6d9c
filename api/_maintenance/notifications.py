"""The feed as eventsourcing's `NotificationLog`. Its ids are numbers, so a notification is a whole commit."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

import msgspec
from eventsourcing.application import NotificationLog, Section
from eventsourcing.persistence import Notification

from foldline._maintenance import feed
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.log import Commit, EventStore
from foldline.kernel.model import SYSTEM
from foldline.projections.audit import entry

TOPIC = "foldline:Commit"
_COLUMNS = ("type", "at", "request_id", "node", "key", "actor", "comment", "data")


class Notifications(NotificationLog):
    """`originator_id` is the thread, `originator_version` the position, and `state` the events in JSON."""

    def __init__(self, event_store: EventStore) -> None:
        self._event_store = event_store

    def __getitem__(self, section_id: str) -> Section:
        match = re.fullmatch("([0-9]{1,19}),([0-9]{1,19})", section_id)
        if match is None or int(match[2]) < int(match[1]):
            raise InvalidArgument(
                f"a section is named by its first and last id, such as '1,10', not {section_id!r}"
            )
        limit = int(match[2]) - int(match[1]) + 1
        items = self.select(int(match[1]), limit)
        if not items:
            return Section(id=None, items=[], next_id=None)
        last = items[-1].id
        following = f"{last + 1},{last + limit}" if len(items) == limit else None
        return Section(id=f"{items[0].id},{last}", items=items, next_id=following)

    def select(
        self,
        start: int | None,
        limit: int,
        stop: int | None = None,
        topics: Sequence[str] = (),
        *,
        inclusive_of_start: bool = True,
    ) -> Sequence[Notification]:
        if topics and TOPIC not in topics:
            return []
        return [
            Notification(
                commit.thread_id, commit.position, TOPIC, events_json(self._event_store, commit), cursor
            )
            for cursor, commit in selected(self._event_store, start, limit, stop, inclusive_of_start)
        ]


def selected(
    event_store: EventStore, start: int | None, limit: int, stop: int | None, inclusive_of_start: bool
) -> Iterator[tuple[int, Commit]]:
    rows = feed.commits(event_store, max((start or 0) - inclusive_of_start, 0))
    bounded = takewhile(lambda row: stop is None or row[0] <= stop, rows)
    return islice((row for row in bounded if is_public(row[1])), limit)


def is_public(commit: Commit) -> bool:
    return not commit.thread_id.startswith(SYSTEM)


def events_json(event_store: EventStore, commit: Commit) -> bytes:
    batch = event_store.envelope.decode(commit)
    entries = (entry(commit.thread_id, commit.position, batch, event) for event in batch.events)
    return msgspec.json.encode([{name: getattr(each, name) for name in _COLUMNS} for each in entries])
