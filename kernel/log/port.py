"""What the kernel needs of a database. A backend brings statements; every rule lives above it.

A backend stores opaque bytes and is safe to call from many threads. It raises `LogUnavailable`
when the server is out of reach or a reply was lost (the kernel tries again), and `LogError` for
what a retry cannot fix. No driver's exception and no password escapes it.

Thread ids and graph names are at most 255 characters, hold no control character or lone
surrogate, and are compared exactly. Labels, claims and owners are ASCII, at most 64 characters.
"""

import enum
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from msgspec import Struct

from foldline.kernel.errors import InvalidArgument, LogError

FORMAT = 2
"""The version of the stored format. A backend records it, migrates older logs and refuses newer ones."""

MAX_BODY = 256 * 2**20
"""The largest commit or snapshot that the kernel hands to a backend."""

MAX_RECORD_KEY = 1024

ENDS = ("done", "failed", "cancelled", "erased")
"""The statuses that end a wait for a thread's result."""

REGISTER = "register"
"""The status of a head that has no commits. It stays at position 1, and each append gives it a new hash,
which makes it a compare-and-swap for the append's records."""

NO_RECORDS: Mapping[bytes, bytes | None] = MappingProxyType({})

Scan = tuple[bytes, bytes, int, bytes | None]
"""The arguments of `scan_records`."""

Page = Sequence[tuple[bytes, bytes]]
"""Records, in the order of their keys."""

Update = Callable[[Page], Mapping[bytes, bytes | None]]
"""From the records under a prefix to what to write, under it or not. It only adds new keys and deletes."""

NO_LIMIT = 2**31 - 1


class Commit(Struct, frozen=True, gc=False):
    thread_id: str
    position: int  # from 1, and on across an erasure
    hash: bytes  # 32 bytes
    body: bytes


class Head(Struct, frozen=True, gc=False):
    """A thread's row in the index, and the fence against stale writers. It is never deleted."""

    thread_id: str
    position: int
    hash: bytes
    status: str
    graph: str  # may be empty
    since: int  # when the thread entered this status, in microseconds since the epoch
    owner: str | None = None
    wake_at: int | None = None  # when a worker should look at the thread, in microseconds


class Append(Struct, frozen=True, gc=False):
    """All that changes with one commit: either all of it is stored or none."""

    expected: int  # the position that the head must have now; 0 if there must be no head
    head: Head
    body: bytes | None  # the commit at `head.position`; None only rewrites the indexes
    reindex: bool = True  # False promises that only the head's position and hash change
    labels: Sequence[str] = ()  # names to find this thread by; adding one again changes nothing
    claims: Sequence[str] = ()  # names that no other thread may hold
    releases: Sequence[str] = ()  # claims to give up, if this thread holds them
    snapshot: bytes | None = None  # the fold at `head.position`; it replaces the one before
    erase: bool = False  # first destroy the thread's commits, snapshot and labels; claims stay
    expected_hash: bytes | None = None  # the hash that the head must have now; None accepts any
    records: Mapping[bytes, bytes | None] = NO_RECORDS  # to write as `put_records` does


class Refusal(enum.Enum):
    MOVED = "the head has another position or hash than the writer expected"
    CLAIMED = "another thread holds one of the claims"


class Tail(Struct, frozen=True, gc=False):
    """What opens a thread: its snapshot, if any, and every commit after that, as of one moment."""

    snapshot: bytes | None
    commits: Sequence[Commit]


class Lease(Struct, frozen=True, gc=False):
    """Both in microseconds, on the database's clock."""

    expires_at: int
    now: int


class Backend(ABC):
    blocking = True
    """Whether calls wait on a disk or a network, and so must stay off an event loop."""

    parallel_writes = 1
    """How many calls of `append` from one process the database can work on side by side."""

    record_padding = 0
    """How many bytes at the start of a deleted record may linger where an erased commit's would not."""

    # Commits

    @abstractmethod
    def append(self, batch: Sequence[Append]) -> list[Refusal | None]:
        """Store each append durably, or refuse it; MOVED goes before CLAIMED.

        Appends succeed or are refused one by one, as if in order, but should share a round trip
        and an fsync. A batch never names a thread twice.
        """

    def append_within(self, transaction: object, append: Append) -> Refusal | None:
        """Append inside the application's own open transaction, without ending it."""
        raise LogError("tx= needs a log on MySQL, SQLite or PostgreSQL")

    def transact(
        self, work: Callable[[Any], Append], again: Callable[[], Append | None] = lambda: None
    ) -> Refusal | None:
        """Call `work` once, with a driver's connection to this database in an open transaction.

        Its rows and the append that it returns commit together. If the append is refused or `work`
        raises, all is rolled back; its exception passes unchanged. After `LogUnavailable`, the rows
        are stored if and only if the commit is: read the thread, and never send that append by itself.

        If the head has moved, `again` may give another append for the same rows. The head is locked last,
        as by an application that passes `tx=` after its own statements.
        """
        raise InvalidArgument("@transaction needs a log on MySQL, SQLite or PostgreSQL; use @effect instead")

    @abstractmethod
    def tail(self, thread_id: str) -> Tail: ...

    @abstractmethod
    def read(self, thread_id: str, after: int, limit: int) -> Sequence[Commit]:
        """The thread's first `limit` commits past position `after`, in order."""

    @abstractmethod
    def feed(self, after: int, limit: int) -> Sequence[tuple[int, Commit]]:
        """Commits of all threads with their cursors, which are positive and rise, perhaps with gaps.

        No commit ever appears at or below a cursor that was handed out, and a thread's commits
        come in their order.
        """

    @abstractmethod
    def feed_end(self) -> int:
        """A cursor from which `feed` gives every commit that begins after this call."""

    # Indexes

    @abstractmethod
    def head(self, thread_id: str) -> Head | None: ...

    def heads_of(self, thread_ids: Sequence[str]) -> Sequence[Head]:
        """Those that exist, in any order. A backend with a server asks for many in one round trip."""
        return [head for thread_id in thread_ids if (head := self.head(thread_id))]

    @abstractmethod
    def heads(
        self,
        status: str,
        *,
        graph: str | None = None,
        before: int | None = None,
        after: Head | None = None,
        newest_first: bool = False,
        limit: int,
    ) -> Sequence[Head]:
        """A page of threads with `since < before`, by `since` and then id, that follows `after`."""

    @abstractmethod
    def due(self, graph: str, until: int, limit: int) -> Sequence[Head]:
        """The graph's threads with `wake_at <= until`, earliest first."""

    @abstractmethod
    def counts(self) -> Mapping[str, int]:
        """How many threads have each status that occurs."""

    def recount(self, *, repair: bool) -> bool:
        """Whether `counts` disagreed with the heads, as after a restore of only some tables."""
        return False

    @abstractmethod
    def labelled(self, label: str) -> Sequence[str]:
        """The ids of the threads with this label."""

    @abstractmethod
    def claimant(self, claim: str) -> str | None: ...

    @abstractmethod
    def drop_snapshot(self, thread_id: str) -> None: ...

    # Liveness

    @abstractmethod
    def beat(self, owner: str, seconds: float) -> None:
        """Let the owner's lease end `seconds` from now; 0 removes it. Never queues behind a pool."""

    @abstractmethod
    def lease(self, owner: str) -> Lease | None:
        """The owner's lease. One that has expired may be gone."""

    def listen(self, seconds: float) -> None:
        """Wait at most this long; less, if the database can tell that a head got a `wake_at`."""
        time.sleep(seconds)

    def listen_for_ends(self, hear: Callable[[str], None], is_over: Callable[[], bool]) -> None:
        """Until it `is_over`, pass on the ids of threads that get one of ENDS, if the database can tell.

        It may miss some, and raises nothing: its caller also reads the heads.
        """
        return

    # Records: plain keys and values beside the log, for the long-term store and for indexes

    @abstractmethod
    def put_records(self, records: Mapping[bytes, bytes | None]) -> None:
        """Write durably, all or none. None deletes. Keys have 1 to MAX_RECORD_KEY bytes."""

    def update_records(self, prefix: bytes, update: Update, likely: Page) -> Page:
        """Write what `update` makes of the records under a prefix, and give those under it afterwards.

        Another writer may get in between, and then at least one of the two is given the other's records.
        To spare a round trip, a backend may try `likely` first. So `update` may be called again,
        and under a lock: it must not call the backend.
        """
        if changes := update(self.scan_records(prefix, b"", NO_LIMIT)):
            self.put_records(changes)
        return self.scan_records(prefix, b"", NO_LIMIT)

    @abstractmethod
    def get_records(self, keys: Sequence[bytes]) -> Mapping[bytes, bytes]: ...

    @abstractmethod
    def scan_records(self, prefix: bytes, after: bytes, limit: int, before: bytes | None = None) -> Page:
        """Records whose key begins with `prefix` and lies strictly between the bounds, in byte order."""

    def scan_keys(self, scans: Sequence[Scan]) -> Sequence[Sequence[bytes]]:
        """The keys that each of 1 to 200 scans finds: in one round trip and as of one moment, if possible."""
        return [[key for key, _ in self.scan_records(*scan)] for scan in scans]

    @abstractmethod
    def count_records(self, prefix: bytes, after: bytes = b"", before: bytes | None = None) -> int:
        """How many records such a scan would find. It may take time in proportion to that number."""

    # Maintenance

    @abstractmethod
    def sizes(self) -> Mapping[str, int]:
        """Bytes taken, as far as the database tells, by: commits, snapshots, indexes, records."""

    @abstractmethod
    def close(self) -> None: ...
