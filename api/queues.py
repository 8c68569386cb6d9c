"""Queues: limits on the runs that workers take, and their order."""

from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime

from msgspec.structs import astuple

from foldline.kernel.control import moment
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.log import EventStore, edit, limiter_of, queues
from foldline.kernel.model import Quota, Tx, checked_id, quota_of
from foldline.kernel.model import events as e

_HIGHEST = 2**31 - 1


@dataclass(frozen=True)
class Queue:
    """Give it to `graph.start`. Its limits hold across all workers, and are logged with each run.

    concurrency  how many of its runs workers may run at once
    per_key      how many of those may have the same key
    rate         how often a worker may take one, such as "5/s" or "100/m"
    """

    name: str
    _: KW_ONLY
    concurrency: int | None = None
    per_key: int | None = None
    rate: str | None = None
    quota: Quota = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", checked_id(self.name, "queue name"))
        object.__setattr__(self, "quota", quota_of(self.concurrency, self.per_key, self.rate))


@dataclass(frozen=True, slots=True)
class QueueStatus:
    name: str
    queued: int
    running: int | None  # None for a queue without limits, whose runs nobody counts
    next_since: datetime | None  # since when a run at its front has been queued
    concurrency: int | None
    per_key: int | None
    rate: str | None
    overridden: bool  # whether `limit_queue` has set the limits


def assignment(queue: object, key: object, priority: object) -> e.QueueAssigned | None:
    """From the arguments of `start`."""
    if type(priority) is not int or abs(priority) > _HIGHEST:
        raise InvalidArgument(f"priority is a whole number within ±{_HIGHEST:,}, not {priority!r:.80}")
    if queue is None:
        if key is not None or priority:
            raise InvalidArgument(
                "a key and a priority order the runs of a queue, so give the run a queue too"
            )
        return None
    queue = _checked(queue)
    if key is None and queue.per_key:
        raise InvalidArgument(f"queue {queue.name} has a limit per key, so each of its runs needs a key")
    return e.QueueAssigned(queue.name, queue.quota, None if key is None else checked_id(key, "key"), priority)


def _checked(queue: object) -> Queue:
    if not isinstance(queue, Queue):  # a bare name would pass by the limits that the queue has elsewhere
        raise InvalidArgument(f"expected a Queue, such as Queue('jobs', concurrency=5), not {queue!r:.80}")
    return queue


def override(store: EventStore, queue: object, actor: str | None) -> None:
    """A Queue sets the limits, and its name alone gives them back to the runs."""
    if isinstance(queue, str):
        name, limits = checked_id(queue, "queue name"), None
    else:
        name, limits = _checked(queue).name, list(astuple(_checked(queue).quota))

    def decide(tx: Tx) -> None:
        if tx.thread.notes.get(name) != limits:
            tx.emit(e.Noted(name, limits, actor))

    edit(store, queues.OVERRIDES, decide)


def statuses(store: EventStore) -> list[QueueStatus]:
    overrides = store.look(queues.OVERRIDES, lambda thread: thread.notes.copy())
    fronts = sorted(
        (entry for _, entry in queues.groups(store.backend, store.envelope) if entry.queue),
        key=lambda entry: -entry.queued_at,
    )
    first, queued, found = (
        {entry.queue: entry for entry in fronts},
        queues.depths(store.backend, store.envelope),
        [],
    )
    for name in sorted({*first, *overrides}):
        quota = Quota(*overrides[name]) if name in overrides else first[name].quota
        running = len(limiter_of(store, f"queue {name}").usage().holders) if any(astuple(quota)) else None
        since = moment(first[name].queued_at) if name in first else None
        limits = quota.concurrency or None, quota.per_key or None, quota.rate
        found.append(QueueStatus(name, queued[name], running, since, *limits, name in overrides))
    return found
