"""Writes a log, or some of its threads, to a new JSON Lines file."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from foldline._maintenance import jsonl, scan
from foldline._maintenance.chains import IMPORTING, Chain
from foldline._maintenance.families import family_of
from foldline._maintenance.log_identity import IDENTITY
from foldline._maintenance.reports import Exported, Progress, counted
from foldline._maintenance.rewrapping import relinked, rewrapped
from foldline.kernel.control import moment
from foldline.kernel.decide import no_thread
from foldline.kernel.errors import InvalidArgument, LogDamaged, LogError, NewerFormat
from foldline.kernel.log import FORMAT, LIMITS, SHAPES, Envelope, EventStore, queues, search
from foldline.kernel.model import checked_thread_id
from foldline.store._versions import UNINDEXED

FilePath = str | os.PathLike[str]


def export(
    event_store: EventStore,
    path: FilePath,
    threads: Iterable[str] | None,
    *,
    decrypt: bool,
    progress: Progress | None,
) -> Exported:
    if isinstance(threads, str):
        raise InvalidArgument(f"threads= takes a list of ids: write [{threads!r}]")
    chosen = None if threads is None else _with_children(event_store, map(checked_thread_id, threads))
    with scan.scratch_database() as scratch, writing(event_store, path, decrypt=decrypt) as writer:
        if chosen is None:
            writer.records(b"", progress)
            ids = scan.thread_ids(event_store, scratch, progress, "Exporting")
        else:
            writer.records(SHAPES, progress)
            ids = counted(chosen, progress, "Exporting", len(chosen))
        for thread_id in ids:
            writer.thread(thread_id)
    tally = writer.tally
    return Exported(
        tally.threads, tally.commits, tally.records, bool(event_store.envelope.cipher) and not decrypt
    )


def _with_children(event_store: EventStore, thread_ids: Iterable[str]) -> list[str]:
    """A parent that is imported without its children would wait for ever, and could not undo their calls."""
    found = dict.fromkeys(thread_ids)
    for thread_id in [*found]:
        _, *children = family_of(event_store, thread_id, lambda thread: None, damaged_too=True)
        found |= dict.fromkeys(filter(event_store.head, children))  # one may not have started yet
    return [*found]


@contextmanager
def writing(event_store: EventStore, path: FilePath, *, decrypt: bool = False) -> Iterator["Writer"]:
    """When this ends, the file is complete and on disk, or gone. Only its owner can read it."""
    path = Path(path).expanduser()
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o600)
    except FileExistsError:
        raise InvalidArgument(f"{path} exists, and is left as it is: name a new file") from None
    except OSError as error:
        raise InvalidArgument(f"cannot create {path}: {error.strerror}") from None
    try:
        with open(descriptor, "wb") as file:
            writer = Writer(event_store, file, decrypt)
            yield writer
            file.write(jsonl.encode(writer.tally.end()))
            file.flush()
            os.fsync(descriptor)
        if os.name == "posix":
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
    except BaseException:
        path.unlink()
        raise


class Writer:
    def __init__(self, event_store: EventStore, file: BinaryIO, decrypt: bool) -> None:
        self._event_store, self._file, self._decrypt = event_store, file, decrypt
        header = jsonl.Header(format=FORMAT, at=moment(event_store.clock.now()).isoformat())
        self.tally = jsonl.Tally(header)
        file.write(jsonl.encode(header))

    def records(self, prefix: bytes, progress: Progress | None) -> None:
        for key, stored in counted(self._event_store.records(prefix), progress, "Exporting records"):
            if not key.startswith((IDENTITY, search.INDEX, queues.QUEUED, LIMITS, UNINDEXED)):
                value = self._wrapped(stored)
                self._file.write(jsonl.encode(jsonl.record_line(key, value)))
                self.tally.record(key, value)

    def thread(self, thread_id: str, wanted: Callable[[Chain], bool] = lambda chain: True) -> int | None:
        """Writes the thread as it stands, and gives its position. A damaged one stops the export."""
        event_store, start = self._event_store, self._file.tell()
        while True:
            head = event_store.head(thread_id)
            if head and head.status == IMPORTING:
                raise LogError(f"thread {thread_id} is half imported: let the import end, or run it again")
            chain, last_hash = self._commits(thread_id)
            if head and head.position > chain.thread.position:
                chain.refuse("is missing", chain.thread.position + 1)
            if not chain.problem:
                break
            if chain.problem.kind == "format":
                raise NewerFormat(f"{chain.problem}. Nothing was written")
            first = event_store.with_retry(event_store.backend.read, thread_id, 0, 1)
            if not (first and 0 < chain.first < first[0].position):
                raise LogDamaged(f"{chain.problem}. Nothing was written. Run: foldline verify")
            self._take_back(start)  # it was erased while it was read
        if last_hash is None:
            raise no_thread(thread_id)
        if not wanted(chain):
            self._take_back(start)
            return None
        self.tally.thread(thread_id, chain.commits, last_hash)
        return chain.thread.position

    def _take_back(self, start: int) -> None:
        self._file.seek(start)
        self._file.truncate()

    def _commits(self, thread_id: str) -> tuple[Chain, bytes | None]:
        chain, previous = Chain(self._event_store.envelope, thread_id), None
        for stored in self._event_store.commits(thread_id):
            if (batch := chain.add(stored)) is None:
                break
            commit = relinked(stored, batch, self._wrapped(stored.body), previous)
            self._file.write(jsonl.encode(jsonl.commit_line(commit, batch)))
            previous = commit.hash
        return chain, previous

    def _wrapped(self, body: bytes) -> bytes:
        envelope = self._event_store.envelope
        body = rewrapped(body, envelope, Envelope()) if self._decrypt else body
        return Envelope.without_secret(body) if envelope.in_memory else body
