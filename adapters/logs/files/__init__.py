"""The log in a folder: one journal, which each process follows with an index in memory.

No id is ever part of a path, so none needs escaping, and file systems that fold case are safe.
"""

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote_to_bytes

from msgspec import msgpack

from foldline.adapters.logs.files.index import Index
from foldline.adapters.logs.files.journal import Journal
from foldline.adapters.logs.files.leases import Leases
from foldline.adapters.logs.migration import Migratable
from foldline.adapters.logs.urls import no_log
from foldline.kernel.errors import InvalidArgument, LogError, LogUnavailable
from foldline.kernel.log import FORMAT, Append, Backend, Commit, Head, Lease, Refusal, Scan, Tail

T = TypeVar("T")


def open_url(url: str, *, create: bool) -> Backend:
    folder = _folder(url)
    try:
        journal = Journal(folder / "foldline.journal", create=create)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not create:
            raise no_log(url) from None
        raise LogError(f"cannot keep a log in the folder {folder}: {error.strerror}") from None
    return FilesBackend(journal)


def _folder(url: str) -> Path:
    rest = url.removeprefix("file:")
    if rest.startswith(("///", "//localhost/")):
        rest = rest[rest.index("/", 2) :]
    elif rest.startswith("//"):
        rest = ""  # a host, or a relative path that a URL takes for one
    path = os.fsdecode(unquote_to_bytes(rest))
    if not path or "?" in rest or "\0" in path:
        raise InvalidArgument(
            "a folder's URL has no host and no options: write file:///absolute/folder or file:relative/folder"
        )
    return Path(os.path.expanduser(path)).absolute()


class FilesBackend(Migratable):
    def __init__(self, journal: Journal) -> None:
        self.format = journal.format
        self._journal = journal
        self._index: Index | None = None  # read at the first call, and again after a failure
        self._leases = Leases(journal.path.with_name("foldline.leases"))
        self._lock = threading.Lock()
        self._closed = False
        weakref.finalize(self, journal.close).atexit = False
        _OPEN.add(self)

    def _leave_parent(self) -> None:
        """A child that kept its parent's descriptor would share the parent's lock, and outlive it."""
        self._journal.close()
        if self._lock.locked():
            self._lock, self._index = threading.Lock(), None

    def _locked(self, action: Callable[[Index], T], *, writes: bool = False) -> T:
        journal = self._journal
        with self._lock:
            if self._closed:
                raise LogError(f"the log in {journal.path.parent} is closed")
            try:
                try:
                    journal.lock()
                    index, self._index = self._index, None
                    if index is None or journal.size != journal.end:
                        index = index or Index(journal)
                        index.catch_up()
                    if not writes:
                        self._index = index
                    result = action(index)
                    self._index = index
                    return result
                finally:
                    journal.unlock()
            except OSError as error:
                raise self._unavailable(error) from None

    def _unavailable(self, error: OSError) -> LogUnavailable:
        return LogUnavailable(f"the log in {self._journal.path.parent} failed: {error}")

    def _load(self, index: Index, reference: bytes, what: str) -> bytes:
        if (payload := self._journal.read(reference)) is None:
            raise index.damaged(what)
        return payload

    def _commit(self, index: Index, commit: Commit) -> Commit:
        body = self._load(index, commit.body, f"commit {commit.position} of thread {commit.thread_id}")
        return Commit(commit.thread_id, commit.position, commit.hash, body)

    def migrate(self) -> float:
        def mark(index: Index) -> float:
            journal = self._journal
            journal.check_preamble(create=False)
            if journal.format == FORMAT:
                return 0
            frame = journal.begin()
            if left := self._leases.longest():
                return left
            journal.commit(frame, msgpack.encode(FORMAT))
            journal.write_preamble()
            return 0

        return self._locked(mark, writes=True)

    def append(self, batch: Sequence[Append]) -> list[Refusal | None]:
        return self._locked(lambda index: index.append(batch), writes=True)

    def tail(self, thread_id: str) -> Tail:
        def load(index: Index) -> Tail:
            tail = index.log.tail(thread_id)
            snapshot = tail.snapshot and self._load(
                index, tail.snapshot, f"the snapshot of thread {thread_id}"
            )
            return Tail(snapshot, [self._commit(index, commit) for commit in tail.commits])

        return self._locked(load)

    def read(self, thread_id: str, after: int, limit: int) -> Sequence[Commit]:
        return self._locked(
            lambda index: [self._commit(index, c) for c in index.log.read(thread_id, after, limit)]
        )

    def feed(self, after: int, limit: int) -> Sequence[tuple[int, Commit]]:
        return self._locked(
            lambda index: [(n, self._commit(index, c)) for n, c in index.log.feed(after, limit)]
        )

    def feed_end(self) -> int:
        return self._locked(lambda index: index.log.feed_end())

    def head(self, thread_id: str) -> Head | None:
        return self._locked(lambda index: index.log.head(thread_id))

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
        return self._locked(
            lambda index: index.log.heads(
                status, graph=graph, before=before, after=after, newest_first=newest_first, limit=limit
            )
        )

    def due(self, graph: str, until: int, limit: int) -> Sequence[Head]:
        return self._locked(lambda index: index.log.due(graph, until, limit))

    def counts(self) -> Mapping[str, int]:
        return self._locked(lambda index: index.log.counts())

    def labelled(self, label: str) -> Sequence[str]:
        return self._locked(lambda index: index.log.labelled(label))

    def claimant(self, claim: str) -> str | None:
        return self._locked(lambda index: index.log.claimant(claim))

    def drop_snapshot(self, thread_id: str) -> None:
        self._locked(lambda index: index.drop_snapshot(thread_id), writes=True)

    def beat(self, owner: str, seconds: float) -> None:
        try:
            self._leases.beat(owner, seconds)
        except OSError as error:
            raise self._unavailable(error) from None

    def lease(self, owner: str) -> Lease | None:
        try:
            return self._leases.lease(owner)
        except OSError as error:
            raise self._unavailable(error) from None

    def put_records(self, records: Mapping[bytes, bytes | None]) -> None:
        self._locked(lambda index: index.put_records(records), writes=True)

    def get_records(self, keys: Sequence[bytes]) -> Mapping[bytes, bytes]:
        return dict(self._records(lambda log: list(log.get_records(keys).items())))

    def scan_records(
        self, prefix: bytes, after: bytes, limit: int, before: bytes | None = None
    ) -> Sequence[tuple[bytes, bytes]]:
        return self._records(lambda log: log.scan_records(prefix, after, limit, before))

    def scan_keys(self, scans: Sequence[Scan]) -> Sequence[Sequence[bytes]]:
        return self._locked(lambda index: index.log.scan_keys(scans))

    def count_records(self, prefix: bytes, after: bytes = b"", before: bytes | None = None) -> int:
        return self._locked(lambda index: index.log.count_records(prefix, after, before))

    def _records(self, find: Callable[[Backend], Sequence[tuple[bytes, bytes]]]) -> list[tuple[bytes, bytes]]:
        return self._locked(
            lambda index: [
                (key, self._load(index, value, f"record {key!r}")) for key, value in find(index.log)
            ]
        )

    def sizes(self) -> Mapping[str, int]:
        return self._locked(
            lambda index: {**index.sizes, "indexes": self._journal.end - sum(index.sizes.values())}
        )

    def close(self) -> None:
        with self._lock:
            self._closed, self._index = True, None
            self._journal.close()


_OPEN: weakref.WeakSet[FilesBackend] = weakref.WeakSet()


def _after_fork() -> None:
    for backend in _OPEN:
        backend._leave_parent()


os.register_at_fork(after_in_child=_after_fork)
