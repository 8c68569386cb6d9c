"""The log as a read-only application of the eventsourcing library, for its projections and followers."""

import json
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import islice, takewhile
from typing import Any
from uuid import UUID

from eventsourcing.application import Application
from eventsourcing.persistence import (
    ApplicationRecorder,
    Notification,
    ProgrammingError,
    StoredEvent,
    Subscription,
)
from eventsourcing.utils import Environment, EnvType, get_topic

from foldline._maintenance import feed
from foldline._maintenance.notifications import events_json, is_public, selected
from foldline.kernel.log import FIRST_PAGE, EventStore
from foldline.kernel.log import Commit as StoredCommit
from foldline.kernel.model import checked_thread_id
from foldline.log import Log

__all__ = ["Commit", "LogRecorder", "application"]


@dataclass(frozen=True)
class Commit:
    """The domain event that projections get: one commit of one thread."""

    originator_id: str  # the thread's id
    originator_version: int  # the commit's position
    # Text, because eventsourcing would decode any user's dict with the keys _type_ and _data_ as an object.
    events_json: str

    @cached_property
    def events(self) -> list[dict[str, Any]]:
        """Each has the keys type, at, request_id, node, key, actor, comment and data."""
        return list(json.loads(self.events_json))

    @property
    def timestamp(self) -> datetime:
        return datetime.fromisoformat(self.events[0]["at"])


_TOPIC = get_topic(Commit)


class LogRecorder(ApplicationRecorder):
    """A notification's id is its commit's cursor in the feed. Ids rise, with gaps."""

    def __init__(self, log: Log) -> None:
        self._event_store = log.event_store

    def insert_events(self, stored_events: Sequence[StoredEvent], **kwargs: Any) -> Sequence[int] | None:
        raise ProgrammingError("a Foldline log is read-only here: only graphs write to it")

    def select_events(
        self,
        originator_id: UUID | str,
        *,
        gt: int | None = None,
        lte: int | None = None,
        desc: bool = False,
        limit: int | None = None,
    ) -> Sequence[StoredEvent]:
        commits = self._event_store.commits(checked_thread_id(str(originator_id)), gt or 0)
        bounded = takewhile(lambda commit: lte is None or commit.position <= lte, commits)
        return [
            StoredEvent(commit.thread_id, commit.position, _TOPIC, _state(self._event_store, commit))
            for commit in islice(reversed(list(bounded)) if desc else bounded, limit)
        ]

    def select_notifications(
        self,
        start: int | None,
        limit: int,
        stop: int | None = None,
        topics: Sequence[str] = (),
        *,
        inclusive_of_start: bool = True,
    ) -> Sequence[Notification]:
        if topics and _TOPIC not in topics:
            return []
        rows = selected(self._event_store, start, limit, stop, inclusive_of_start)
        return [_notification(self._event_store, *row) for row in rows]

    def max_notification_id(self) -> int | None:
        """The feed may end with commits of schedules or alerts, so this searches back from its end."""
        high, width = self._event_store.with_retry(self._event_store.backend.feed_end), FIRST_PAGE
        while high > 0:
            low = max(high - width, 0)
            if rows := list(selected(self._event_store, low, high - low, high, False)):
                return rows[-1][0]
            high, width = low, min(width * 4, 2048)
        return None

    def subscribe(
        self, gt: int | None = None, topics: Sequence[str] = ()
    ) -> Subscription[ApplicationRecorder]:
        return _Subscription(self, self._event_store, gt, topics)


class _Subscription(Subscription[ApplicationRecorder]):
    """It ends when it is stopped, from any thread, or when the log is closed."""

    def __init__(
        self, recorder: LogRecorder, event_store: EventStore, gt: int | None, topics: Sequence[str]
    ) -> None:
        super().__init__(recorder, gt, topics)
        self._stopped = threading.Event()
        self._notifications: Iterator[Notification] = (
            _notification(event_store, cursor, commit)
            for cursor, commit in feed.commits(event_store, gt or 0, follow=True, stop=self._stopped)
            if is_public(commit) and (not topics or _TOPIC in topics)
        )

    def stop(self) -> None:
        super().stop()
        self._stopped.set()

    def __next__(self) -> Notification:
        if self._stopped.is_set():
            raise StopIteration
        return next(self._notifications)


def application(log: Log, name: str = "foldline") -> type[Application[str]]:
    """An application class over the log, as eventsourcing's runners take one. Views track it by `name`."""

    class LogApplication(Application[str]):
        def construct_env(self, name: str, env: EnvType | None = None) -> Environment:
            """Empty: a runner's database, cipher and compressor are meant for its view."""
            return Environment(name, {})

        def construct_recorder(self) -> ApplicationRecorder:
            return LogRecorder(log)

    LogApplication.name = name
    return LogApplication


def _state(event_store: EventStore, commit: StoredCommit) -> bytes:
    return json.dumps({"events_json": events_json(event_store, commit).decode()}).encode()


def _notification(event_store: EventStore, cursor: int, commit: StoredCommit) -> Notification:
    return Notification(commit.thread_id, commit.position, _TOPIC, _state(event_store, commit), cursor)
