"""Adds an export to a log, in two passes: one that checks everything, and one that writes.

A thread arrives commit by commit. Until its last, it has a status that no worker looks for and a
snapshot that refuses to load: run from half its history, it would repeat the calls in the rest.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from foldline._maintenance import scan
from foldline._maintenance.chains import IMPORTING, Chain, with_indexes
from foldline._maintenance.exporting import FilePath
from foldline._maintenance.exports import Links, Reader
from foldline._maintenance.keyring import Keys, envelope_for
from foldline._maintenance.reports import Imported, Problem, Progress
from foldline._maintenance.rewrapping import relinked, rewrapped
from foldline._search import coverage, indexing
from foldline.kernel.errors import ImportConflict, InvalidArgument, LogDamaged, NewerFormat
from foldline.kernel.log import (
    FIRST_PAGE,
    HALF_IMPORTED,
    NO_SNAPSHOT,
    Append,
    Envelope,
    EventStore,
    Head,
    is_sealed,
    key_of,
)
from foldline.kernel.model import Thread, whole_index
from foldline.kernel.plan import Declaration
from foldline.store._records import Records

_THREADS_AT_ONCE = 200
_BYTES_AT_ONCE = 4 * 2**20


def import_(
    event_store: EventStore,
    path: FilePath,
    key: Keys | None,
    *,
    skip_conflicts: bool,
    progress: Progress | None,
) -> Imported:
    source = event_store.envelope if key is None else envelope_for(key)
    require_importable(path, source, encrypts=event_store.envelope.cipher is not None)
    tables = "plan (thread TEXT PRIMARY KEY, position, hash, last)", "claims (claim TEXT PRIMARY KEY, thread)"
    with scan.scratch_database(*tables) as plan:
        job = _Import(event_store, source, plan)
        with scan.scratch_database() as scratch:
            job.check(Reader(path, source, scratch, progress, "Checking"))
        if not (job.report.ok or skip_conflicts):
            raise ImportConflict(
                f"nothing was imported: {job.report.summary()}. To import all other threads, "
                "pass skip_conflicts=True or --skip-conflicts"
            )
        with scan.scratch_database() as scratch:
            job.write(Reader(path, source, scratch, progress, "Importing"))
    return job.report


def require_importable(path: FilePath, source: Envelope, *, encrypts: bool) -> None:
    """What the file's first lines tell, so that it can be asked before a log is made for it."""
    with scan.scratch_database() as scratch:
        reader = Reader(path, source, scratch, None, "")
        values = (value for _, value in reader.records() if is_sealed(value))
        bodies = (commit.body for _, links in reader.threads() for commit, _ in links)
        first = next(values, None) or next(bodies, None)
    if first and key_of(first):
        source.unseal(first)
        if not encrypts:
            raise InvalidArgument(
                f"{path} is encrypted and the log is not. Give the log a key, "
                "or import a file that was exported with decrypt=True or --decrypt"
            )


class _Import:
    def __init__(self, event_store: EventStore, source: Envelope, plan: scan.Scratch) -> None:
        self.report = Imported()
        self._event_store, self._source, self._plan = event_store, source, plan
        self._waiting: dict[str, deque[Append]] = {}
        self._declared: set[Declaration] = set()
        self._bytes = 0

    def check(self, reader: Reader) -> None:
        for _, value in reader.records():
            if is_sealed(value):
                self._source.unseal(value)
        for chain, links in reader.threads():
            if conflict := self._plan_thread(chain, links):
                self.report.add(Problem("conflict", conflict, chain.thread.id))
        if {problem.kind for problem in reader.report.problems} == {"format"}:
            raise NewerFormat(f"nothing was imported: {reader.report.summary()}")
        if not reader.report.ok:
            raise LogDamaged(f"nothing was imported, since the file is damaged: {reader.report.summary()}")

    def _plan_thread(self, chain: Chain, links: Links) -> str | None:
        """One history must be the beginning of the other, whatever their envelopes."""
        event_store, thread = self._event_store, chain.thread
        stored, position, hash = event_store.commits(thread.id), 0, None
        for commit, _ in links:
            if (mine := next(stored, None)) is None:
                continue
            if mine.position > commit.position:
                return "was erased in this log, and is not brought back"
            if mine.position < commit.position:
                return "was erased in the file, but not in this log"
            if event_store.envelope.unseal(mine.body) != self._source.unseal(commit.body):
                return f"this log has another history for it, from commit {mine.position}"
            position, hash = mine.position, mine.hash
        if position == thread.position:
            self.report.present += 1
            return None
        for claim in whole_index(thread)[1]:
            self._plan.execute("INSERT OR IGNORE INTO claims VALUES (?, ?)", (claim, thread.id))
            (first,) = self._plan.execute("SELECT thread FROM claims WHERE claim = ?", [claim]).fetchone()
            if (holder := event_store.with_retry(event_store.backend.claimant, claim) or first) != thread.id:
                return f"used a business key that thread {holder} holds"
        self._plan.execute("REPLACE INTO plan VALUES (?, ?, ?, ?)", (thread.id, position, hash, thread.hash))
        return None

    def write(self, reader: Reader) -> None:
        self._write_records(reader.records())
        for chain, links in reader.threads():
            query = "SELECT position, hash, last FROM plan WHERE thread = ?"
            if planned := self._plan.execute(query, [chain.thread.id]).fetchone():
                self._write_thread(chain, links, *planned)
        self._flush()
        if not reader.report.ok:
            raise LogDamaged(f"the file changed while it was imported: {reader.report.summary()}")

    def _write_records(self, records: Iterator[tuple[bytes, bytes]]) -> None:
        event_store, store = self._event_store, Records(self._event_store)
        while page := dict(islice(records, FIRST_PAGE)):
            had = event_store.with_retry(event_store.backend.get_records, list(page))
            if new := {
                k: rewrapped(v, self._source, event_store.envelope) for k, v in page.items() if k not in had
            }:
                self.report.records += store.restore(new)

    def _write_thread(
        self, chain: Chain, links: Links, expected: int, previous: bytes | None, last: bytes
    ) -> None:
        envelope, thread = self._event_store.envelope, chain.thread
        fenced, had = False, bool(expected)
        for original, batch in links:
            if original.position <= expected:
                continue
            commit = relinked(original, batch, rewrapped(original.body, self._source, envelope), previous)
            if original.hash == last:
                self.report.threads += 1
                self.report.rehashed |= commit.hash != last
                thread.hash = commit.hash
                snapshot = chain.snapshot(envelope)
                if snapshot is None and expected:
                    snapshot = NO_SNAPSHOT
                append = with_indexes(chain, expected, commit.body, snapshot, envelope)
                self._queue(
                    replace(append, records={**append.records, **self._indexed(thread, had)}), previous
                )
                thread.hash = last
                return
            head = Head(thread.id, commit.position, commit.hash, IMPORTING, thread.graph, thread.since)
            snapshot = None if fenced else HALF_IMPORTED
            self._queue(Append(expected, head, commit.body, not fenced, snapshot=snapshot), previous)
            expected, previous, fenced = commit.position, commit.hash, True

    def _indexed(self, thread: Thread, had: bool) -> indexing.Records:
        """The thread's search index. `had` says that the log has an earlier part of it."""
        event_store = self._event_store
        records = indexing.stored_records(event_store, thread.id) if had else {}
        if thread.scopes and (declaration := coverage.declaration_of(thread)) not in self._declared:
            event_store.with_retry(
                event_store.backend.put_records, coverage.as_records(event_store, [declaration])
            )
            self._declared.add(declaration)
        return records | indexing.right_records(event_store, thread)

    def _queue(self, append: Append, previous: bytes | None) -> None:
        append = replace(append, expected_hash=previous)
        self._waiting.setdefault(append.head.thread_id, deque()).append(append)
        self._bytes += len(append.body or b"") + len(append.snapshot or b"")
        if len(self._waiting) > _THREADS_AT_ONCE or self._bytes > _BYTES_AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        """A batch takes one commit of each thread, so threads share its round trip and fsync."""
        event_store = self._event_store
        while self._waiting:
            batch = [appends.popleft() for appends in self._waiting.values()]
            self._waiting = {thread_id: rest for thread_id, rest in self._waiting.items() if rest}
            for append, refusal in zip(
                batch, event_store.with_retry(event_store.backend.append, batch), strict=True
            ):
                thread_id = append.head.thread_id
                if refusal:  # perhaps by this very commit, whose reply was lost
                    found = event_store.with_retry(event_store.backend.read, thread_id, append.expected, 1)
                    if not found or found[0].hash != append.head.hash:
                        raise ImportConflict(
                            f"thread {thread_id} or one of its business keys was written by someone else "
                            "during the import. Stop other writers, and run it again"
                        )
                if append.snapshot == NO_SNAPSHOT:  # even so small a row can take a page
                    event_store.with_retry(event_store.backend.drop_snapshot, thread_id)
            self.report.commits += len(batch)
        self._bytes = 0
