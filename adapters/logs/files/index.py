"""What a journal's frames say, folded into a log in memory that holds references in place of data."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct, msgpack

from foldline.adapters.logs.files.journal import Frame, Journal, size_of
from foldline.adapters.logs.memory import MemoryBackend
from foldline.adapters.logs.urls import require_known_format
from foldline.kernel.errors import LogDamaged
from foldline.kernel.log import Append, Head, Refusal


class _Entry(Struct, array_like=True, gc=False):
    """An append as it is stored. What an erasure must destroy is a reference to a payload."""

    expected: int
    thread_id: str
    position: int
    hash: bytes
    row: tuple[str, str, int, str | None, int | None]
    reindex: bool
    erase: bool
    claims: Sequence[str]
    releases: Sequence[str]
    body: bytes | None
    snapshot: bytes | None
    labels: bytes | None

    def head(self) -> Head:
        """A long journal names each thread many times, and memory holds one copy of the id."""
        return Head(sys.intern(self.thread_id), self.position, self.hash, *self.row)


class _Metadata(Struct, array_like=True, gc=False):
    entries: Sequence[_Entry] = ()
    records: Sequence[tuple[bytes, bytes | None]] = ()
    dropped_snapshot: str | None = None


# A number is the format of the frames after it. Readers of format 1 cannot decode it, and so stop there.
_decode: Callable[[bytes], _Metadata | int] = msgpack.Decoder(_Metadata | int).decode


class Index:
    """A write changes the index before the journal, so an index whose write failed must be thrown away."""

    def __init__(self, journal: Journal) -> None:
        journal.rewind()
        self._journal = journal
        self.log = MemoryBackend()
        self.sizes = {"commits": 0, "snapshots": 0, "records": 0}
        self._attachments: defaultdict[str, list[bytes]] = defaultdict(list)  # all snapshots and labels
        self._to_wipe: list[bytes] = []

    def catch_up(self) -> None:
        unreadable: set[str] = set()
        for stored in self._journal.unread():
            self._to_wipe.clear()  # whoever wrote this frame had finished the one before
            metadata = _decode(stored)
            if isinstance(metadata, int):
                require_known_format(metadata, self._journal.path.parent.as_uri())
                continue
            for entry in metadata.entries:
                labels = self._journal.read(entry.labels) if entry.labels else b"\x90"
                if entry.erase:
                    unreadable.discard(entry.thread_id)
                if labels is None:
                    unreadable.add(entry.thread_id)
                if self._apply(entry, entry.head(), msgpack.decode(labels) if labels else ()):
                    raise self.damaged(f"commit {entry.position} of thread {entry.thread_id}")
            if metadata.records:
                self._put_records(metadata.records)
            if metadata.dropped_snapshot is not None:
                self.log.drop_snapshot(metadata.dropped_snapshot)
        if unreadable:
            raise self.damaged(f"a label of thread {min(unreadable)}")
        self._wipe()

    def damaged(self, what: str) -> LogDamaged:
        return LogDamaged(f"{what} in {self._journal.path} is not what was written: restore a backup")

    def append(self, batch: Sequence[Append]) -> list[Refusal | None]:
        frame = self._journal.begin()
        entries, outcomes, records = [], [], []
        for append in batch:
            payloads = len(frame.payloads)
            entry = _entry(append, frame)
            outcomes.append(refusal := self._apply(entry, append.head, append.labels, append.expected_hash))
            if refusal:
                frame.keep(payloads)
            else:
                entries.append(entry)
                records += _references(append.records, frame)
        if entries:
            self._put_records(records)
            self._commit(frame, _Metadata(entries, records))
        return outcomes

    def put_records(self, records: Mapping[bytes, bytes | None]) -> None:
        frame = self._journal.begin()
        references = _references(records, frame)
        self._put_records(references)
        self._commit(frame, _Metadata(records=references))

    def drop_snapshot(self, thread_id: str) -> None:
        self.log.drop_snapshot(thread_id)
        self._commit(self._journal.begin(), _Metadata(dropped_snapshot=thread_id))

    def _commit(self, frame: Frame, metadata: _Metadata) -> None:
        self._journal.commit(frame, msgpack.encode(metadata))
        self._wipe()

    def _apply(
        self, entry: _Entry, head: Head, labels: Sequence[str], expected_hash: bytes | None = None
    ) -> Refusal | None:
        thread_id = head.thread_id
        erased = self.log.read(thread_id, 0, entry.expected) if entry.erase else ()
        body, snapshot = entry.body, entry.snapshot
        append = Append(
            entry.expected,
            head,
            body,
            entry.reindex,
            labels,
            entry.claims,
            entry.releases,
            snapshot,
            entry.erase,
            expected_hash,
        )
        if refusal := self.log.append([append])[0]:
            return refusal
        if entry.erase:
            self._to_wipe += [commit.body for commit in erased] + self._attachments.pop(thread_id, [])
        if body:
            self.sizes["commits"] += size_of(body)
        if snapshot:
            self.sizes["snapshots"] += size_of(snapshot)
            self._attachments[thread_id].append(snapshot)
        if entry.labels:
            self._attachments[thread_id].append(entry.labels)
        return None

    def _put_records(self, references: Sequence[tuple[bytes, bytes | None]]) -> None:
        for key, reference in references:  # one by one, since a batch may write a key twice
            self._to_wipe += self.log.get_records([key]).values()
            self.log.put_records({key: reference})
            self.sizes["records"] += size_of(reference) if reference else 0

    def _wipe(self) -> None:
        """Zero erased payloads, once the frame that erases them is on disk. After a crash, a reader does."""
        if self._to_wipe:
            self._journal.wipe(self._to_wipe)
            self._to_wipe.clear()


def _references(records: Mapping[bytes, bytes | None], frame: Frame) -> list[tuple[bytes, bytes | None]]:
    return [(key, None if value is None else frame.add(value)) for key, value in records.items()]


def _entry(append: Append, frame: Frame) -> _Entry:
    head = append.head
    return _Entry(
        append.expected,
        head.thread_id,
        head.position,
        head.hash,
        (head.status, head.graph, head.since, head.owner, head.wake_at),
        append.reindex,
        append.erase,
        append.claims,
        append.releases,
        None if append.body is None else frame.add(append.body),
        None if append.snapshot is None else frame.add(append.snapshot),
        frame.add(msgpack.encode(list(append.labels))) if append.labels else None,
    )
