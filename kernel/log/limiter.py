"""Concurrency and rate limits that hold across processes.

A limiter's `Usage` is one record. It is replaced by compare-and-swap on a head that has no commits,
so it leaves no history. Holders are owners under their process's lease, and lapse with it.
"""

import threading
from collections import deque
from collections.abc import Sequence

from msgspec import Struct, msgpack

from foldline.kernel.concurrency.pool import in_thread
from foldline.kernel.errors import LogError
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.port import REGISTER, Append, Head
from foldline.kernel.model.ids import SYSTEM, hashed
from foldline.kernel.model.quotas import Demand, Quota, Usage

LIMITS = b"l"
_POLL = 0.05
"""Seconds after which to ask again, when that depends on other holders."""


class Permit(Struct, eq=False):
    """Admission for one piece of work. Neither method blocks or raises, and both may be repeated."""

    limiter: "Limiter"
    owner: str
    demand: Demand
    admitted: bool = False
    begun: bool = False
    released: bool = False

    def begin(self) -> None:
        """Call it right before the work. A permit that is released without it uses none of the rate."""
        if not (self.begun or self.released):
            self.begun = True
            if self.demand.quota.starts:
                self.limiter.report(self)

    def release(self, *, write: bool = True) -> None:
        """Without `write`, it goes with the limiter's next write, which the caller must see to."""
        if not self.released:
            self.released = True
            self.limiter.report(self, write=write)


class Limiter:
    """One for each name, log and process; see `limiter_of`."""

    def __init__(self, store: EventStore, name: str) -> None:
        self._store = store
        self._key, self._head_id = LIMITS + hashed(name).encode(), f"{SYSTEM}limits/{hashed(name)}"
        self._changed: deque[Permit] = deque()  # whoever writes next takes all of them along
        self._writing = threading.Lock()
        self._last: tuple[bytes | None, bytes] | None = None  # a fence and the encoded usage behind it
        self._checked_at = 0  # when the other holders' leases were last read
        self._pause = _POLL

    def take(self, quota: Quota) -> Permit | float:
        """A permit, or else the seconds after which to ask again. It blocks for the log, not for a slot."""
        (permit,) = self.take_each([Demand(quota)])
        return permit or self._pause

    def take_each(self, demands: Sequence[Demand]) -> list[Permit | None]:
        leases = self._store.leases
        permits = [Permit(self, leases.new_owner(), demand) for demand in demands]
        try:
            beating = [leases.enter(permit.owner) for permit in permits]
            if not all(beating):
                self._store.with_retry(leases.start)
            self._changed.extend(permits)
            self._store.with_retry(self._write)
        except BaseException:
            for permit in permits:  # they may have been stored
                permit.release()
            raise
        for permit in permits:
            if not permit.admitted:
                leases.leave(permit.owner)
        return [permit if permit.admitted else None for permit in permits]

    def usage(self, *, guess: bool = False) -> Usage:
        """As the next `take` would find it; with `guess`, if no other process has written. It is a copy."""
        unwritten = [permit for permit in self._changed.copy() if permit.admitted]
        usage = msgpack.decode(((guess and self._last) or self._read())[1], type=Usage)
        if self._dead(usage):  # their starts count from when this is stored, so it must be
            with self._writing:
                self._try([], None)
        self._update(usage, unwritten)
        return usage

    def report(self, permit: Permit, *, write: bool = True) -> None:
        self._changed.append(permit)
        if permit.released:
            self._store.leases.leave(permit.owner)
        if write:
            self.flush_soon()

    def flush_soon(self) -> None:
        if self._changed and self._store.backend.blocking:
            in_thread(self.flush)
        elif self._changed:
            self.flush()

    def flush(self) -> None:
        """Waits until all that was reported is stored, or has been left to the heartbeat."""
        try:
            if not self._store.closed:  # closing ends the lease, and so all permits
                self._write()
        except LogError:
            if self._write not in (pending_writes := self._store.leases.pending_writes):
                pending_writes.append(self._write)

    def _write(self) -> None:
        """Stores all changes so far. It can be repeated after a lost reply."""
        with self._writing:
            permits, guess = list(self._changed.copy()), self._last
            while permits and not self._try(permits, guess):
                guess = None
            for _ in permits:
                self._changed.popleft()

    def _try(self, permits: list[Permit], guess: tuple[bytes | None, bytes] | None) -> bool:
        store, self._last = self._store, None
        fence, before = guess or self._read()
        usage = msgpack.decode(before, type=Usage)
        now = self._update(usage, permits)
        asking = [permit for permit in permits if not (permit.admitted or permit.released)]
        admitted = [permit for permit in asking if usage.admit(permit.owner, permit.demand)]
        if guess and len(admitted) < len(asking):
            return False
        after = msgpack.encode(usage)
        if after != before or guess:
            head = Head(self._head_id, 1, store.clock.entropy(32), REGISTER, "", 0)
            record = {self._key: store.envelope.seal(after)}
            append = Append(int(fence is not None), head, None, expected_hash=fence, records=record)
            if store.writer.write(append) is not None:
                return False
            fence = head.hash
        self._last = fence, after
        for permit in admitted:
            permit.admitted = True
        if asking:
            start = usage.next_start(asking[-1].demand.quota)
            self._pause = _POLL if start is None else (start - now) / 1e6
        return True

    def _read(self) -> tuple[bytes | None, bytes]:
        """The head is read first, so a record that is newer than it fails the next swap."""
        head = self._store.backend.head(self._head_id)
        record = self._store.backend.get_records([self._key]).get(self._key)
        return head.hash if head else None, self._store.envelope.unseal(record) if record else _UNUSED

    def _update(self, usage: Usage, permits: list[Permit]) -> int:
        """Applies beginnings, releases and deaths. Gives the database's time, if a rate needs it."""
        store = self._store
        moves = [(permit.owner, permit.begun, permit.released) for permit in permits]
        reported = {owner for owner, _, _ in moves}
        moves += [(owner, True, True) for owner in self._dead(usage) if owner not in reported]
        timed = usage.starts or any(holder.demand.quota.starts for holder in usage.holders.values())
        now = store.leases.database_time(store.clock) if timed else 0  # after all those beginnings
        usage.expire(now)
        for owner, begun, released in moves:
            if begun:
                usage.begin(owner, now)
            if released:
                usage.release(owner)
        return now

    def _dead(self, usage: Usage) -> list[str]:
        """Holders in processes whose leases have ended. Their work may have begun."""
        leases, now = self._store.leases, self._store.clock.now()
        if 0 <= now - self._checked_at < leases.interval * 1e6:
            return []
        others = {owner.partition(".")[0] for owner in usage.holders if not leases.is_local(owner)}
        dead = {process for process in sorted(others) if not leases.is_alive(process)}
        if not dead:
            self._checked_at = now
        return [owner for owner in usage.holders if owner.partition(".")[0] in dead]


_UNUSED = msgpack.encode(Usage())


def limiter_of(store: EventStore, name: str) -> Limiter:
    limiter: Limiter = store.limiters.get(name) or store.limiters.setdefault(name, Limiter(store, name))
    return limiter
