"""Queues: limits on the runs that workers take, and their order."""

from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import datetime
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from msgspec import msgpack
from msgspec.structs import astuple

from foldline._inputs.queue_names import queue_name
from foldline.kernel.control import moment
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.log import EventStore, edit, limiter_of, queues
from foldline.kernel.model import Quota, Tx, checked_id, hashed, quota_of
from foldline.kernel.model import events as e

if TYPE_CHECKING:
    from foldline.projections.audit import AuditEvent

_HIGHEST = 2**31 - 1
_PAUSED = Quota(concurrency=-1)

_DECLARED = b"d"
"""The prefix of the records that hold each queue's last declared limits."""

_DECLARING_LIFE, _NAMING_LIFE = 60_000_000, 1_000_000
"""Microseconds for which a start relies on the last read of such a record: with a Queue, and with a name."""

_MOST_REMEMBERED = 10_000
_last_read: WeakKeyDictionary[EventStore, dict[str, tuple[Quota, int]]] = WeakKeyDictionary()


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
        object.__setattr__(self, "name", queue_name(self.name))
        object.__setattr__(self, "quota", quota_of(self.concurrency, self.per_key, self.rate))


def queue_or_name(name: str, concurrency: int | None, per_key: int | None, rate: str | None) -> Queue | str:
    """Without limits, only its name, which stands for the limits that were last declared."""
    if (concurrency, per_key, rate) == (None, None, None):
        return name
    return Queue(name, concurrency=concurrency, per_key=per_key, rate=rate)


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
    paused: bool = False


def assignment(store: EventStore, queue: object, key: object, priority: object) -> e.QueueAssigned | None:
    """From the arguments of `start`."""
    if type(priority) is not int or abs(priority) > _HIGHEST:
        raise InvalidArgument(f"priority is a whole number within ±{_HIGHEST:,}, not {priority!r:.80}")
    if queue is None:
        if key is not None or priority:
            raise InvalidArgument(
                "a key and a priority order the runs of a queue, so give the run a queue too"
            )
        return None
    name = _name_of(queue)
    quota = queue.quota if isinstance(queue, Queue) else _declared(store, name, _NAMING_LIFE) or Quota()
    if key is None and quota.per_key:
        raise InvalidArgument(f"queue {name} has a limit per key, so each of its runs needs a key")
    return e.QueueAssigned(name, quota, None if key is None else checked_id(key, "key"), priority)


def _name_of(queue: object) -> str:
    if isinstance(queue, str):
        return queue_name(queue)
    if not isinstance(queue, Queue):
        raise InvalidArgument(f"expected a Queue, such as Queue('jobs', concurrency=5), not {queue!r:.80}")
    return queue.name


def declare(store: EventStore, queue: object, *, defer: bool) -> dict[bytes, bytes]:
    """Stores a Queue's limits for starts that only name it. With `defer`, gives the record to the caller."""
    if not isinstance(queue, Queue) or _declared(store, queue.name, _DECLARING_LIFE) == queue.quota:
        return {}
    record = {_record_key(queue.name): store.envelope.seal(msgpack.encode(queue.quota))}
    if defer:
        _last_read.get(store, {}).pop(queue.name, None)  # the caller's transaction may be rolled back
        return record
    store.with_retry(store.backend.put_records, record)
    _remember(store, queue.name, queue.quota)
    return {}


def _declared(store: EventStore, name: str, life: int) -> Quota | None:
    known = _last_read.get(store, {}).get(name)
    if known and 0 <= store.clock.now() - known[1] < life:
        return known[0]
    for record in store.with_retry(store.backend.get_records, [_record_key(name)]).values():
        return _remember(store, name, msgpack.decode(store.envelope.unseal(record), type=Quota))
    return None


def _remember(store: EventStore, name: str, quota: Quota) -> Quota:
    known = _last_read.setdefault(store, {})
    if len(known) >= _MOST_REMEMBERED:
        known.clear()
    known[name] = quota, store.clock.now()
    return quota


def _record_key(name: str) -> bytes:
    return _DECLARED + hashed(name).encode()


def override(store: EventStore, queue: object, pause: bool, actor: str | None, comment: str | None) -> None:
    """A Queue sets the limits, and its name alone gives them back to the runs."""
    name = _name_of(queue)
    if type(pause) is not bool or (pause and isinstance(queue, Queue)):
        raise InvalidArgument(f"to pause a queue, give only its name: limit_queue({name!r}, pause=True)")
    quota = queue.quota if isinstance(queue, Queue) else _PAUSED if pause else None
    limits = None if quota is None else list(astuple(quota))

    def decide(tx: Tx) -> None:
        if tx.thread.notes.get(name) != limits:
            tx.emit(e.Noted(name, limits, actor, comment))

    edit(store, queues.OVERRIDES, decide)


def changes(store: EventStore, name: str) -> list["AuditEvent"]:
    from foldline._maintenance.auditing import of_thread
    from foldline.projections.audit import QueueLimited

    name, found = queue_name(name), []
    for entry in of_thread(store, queues.OVERRIDES, everything=True):
        if type(note := entry.event) is e.Noted and note.topic == name:
            quota = Quota(*note.data or ())
            event = QueueLimited(name, *_limits(quota), paused=quota == _PAUSED, reset=note.data is None)
            found.append(replace(entry, type="QueueLimited", event=event))
    return found


def _limits(quota: Quota) -> tuple[int | None, int | None, str | None]:
    return max(quota.concurrency, 0) or None, quota.per_key or None, quota.rate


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
        found.append(
            QueueStatus(
                name, queued[name], running, since, *_limits(quota), name in overrides, quota == _PAUSED
            )
        )
    return found
