"""Makes heads, labels, claims, snapshots and the search index again from the commits, and the store's index.

Each repair is an append without a body, fenced by the head like any other, so writers may go on.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from foldline._maintenance import earlier_snapshots, scan
from foldline._maintenance.chains import with_indexes
from foldline._maintenance.reports import Problem, Progress, Rebuilt
from foldline._maintenance.verifying import Examined, Examiner
from foldline._search import indexing
from foldline.kernel.errors import LogDamaged, LogError, LogUnavailable, NewerFormat
from foldline.kernel.log import Append, EventStore, Head, Refusal
from foldline.kernel.model import Thread, whole_index
from foldline.store._records import Records

_TRIES = 20


def rebuild(
    event_store: EventStore, keys: Iterable[str], *, force: bool, progress: Progress | None
) -> Rebuilt:
    report, examiner, reindexing = Rebuilt(), Examiner(event_store), indexing.Reindexing(event_store, keys)
    with scan.scratch_database() as scratch:
        for thread_id in scan.thread_ids(event_store, scratch, progress, "Rebuilding"):
            report.threads += 1
            for _ in range(_TRIES):
                found = examiner.examine(thread_id)
                if _settled(event_store, examiner, found, report, force):
                    break
            else:
                report.add(Problem("head", "moved too often to be repaired; run rebuild again", thread_id))
            with suppress(LogDamaged, NewerFormat):  # it is among the problems
                if not found.chain.problem:
                    report.indexed += reindexing.extend(found.chain.thread)
                    _remake_earlier_snapshots(event_store, found)
    for thread_id, key in indexing.stray_entries(event_store):
        report.repaired += _drop_entry(event_store, thread_id, key)
    event_store.with_retry(partial(event_store.backend.recount, repair=True))
    reindexing.finish(complete=report.ok)
    Records(event_store).reindex()
    return report


def _remake_earlier_snapshots(event_store: EventStore, found: Examined) -> None:
    """A thread that moves meanwhile keeps those that it has: `_settled` has deleted any wrong ones."""
    thread_id = found.chain.thread.id
    if not found.chain.is_long or (head := event_store.head(thread_id)) is None:
        return
    for records in earlier_snapshots.remade(event_store, thread_id):
        if _append(event_store, Append(head.position, head, None, records=records), head):
            return


def _drop_entry(event_store: EventStore, thread_id: str, key: bytes) -> bool:
    if (head := event_store.head(thread_id)) is None:
        event_store.with_retry(event_store.backend.put_records, {key: None})
        return True
    is_stray = key not in indexing.stored_records(event_store, thread_id)
    return is_stray and not _append(event_store, Append(head.position, head, None, records={key: None}), head)


def _settled(
    event_store: EventStore, examiner: Examiner, found: Examined, report: Rebuilt, force: bool
) -> bool:
    """False if the thread has to be looked at again."""
    thread = found.chain.thread
    # A head that knows of other commits is the only trace of them, and they may have made calls.
    lost = [problem for problem in found.problems if problem.kind in ("commit", "format")]
    if found.chain.problem or not thread.position or (lost and not force):
        report.add(*lost)
        return True
    if not found.problems and found.can_restore:
        return True
    snapshot = found.chain.snapshot(event_store.envelope)
    if found.has_snapshot and snapshot is None:
        event_store.with_retry(event_store.backend.drop_snapshot, thread.id)
    if not found.problems and snapshot is None:
        return True
    expected = found.head.position if found.head else 0
    if expected < thread.position and event_store.head(thread.id) != found.head:
        return not found.problems
    append = with_indexes(found.chain, expected, None, snapshot, event_store.envelope)
    records = indexing.stored_records(event_store, thread.id) | indexing.right_records(event_store, thread)
    if found.has_snapshot:
        records |= earlier_snapshots.deletions(event_store, thread.id)
    try:
        refusal = _append(event_store, replace(append, records={**append.records, **records}), found.head)
    except LogError as error:
        if found.head or isinstance(error, LogUnavailable):
            raise
        message = f"its head cannot be made again ({error}); export the log, and import it into a new one"
        report.add(Problem("head", message, thread.id))
        return True
    if refusal is Refusal.CLAIMED:
        problem = _take_claims(event_store, examiner, thread)
        if problem:
            report.add(problem)
        return problem is not None
    report.repaired += refusal is None and bool(found.problems)
    return refusal is None or not found.problems


def _take_claims(event_store: EventStore, examiner: Examiner, thread: Thread) -> Problem | None:
    """Frees the thread's claims from holders whose own commits give them no right to them."""
    for claim in whole_index(thread)[1]:
        holder = event_store.with_retry(event_store.backend.claimant, claim)
        if holder is not None and holder != thread.id:
            other = examiner.examine(holder)
            if other.head is None or other.chain.problem or claim in whole_index(other.chain.thread)[1]:
                message = f"used a business key that thread {holder} holds; it may have been called twice"
                return Problem("index", message, thread.id)
            if other.head.position >= other.chain.thread.position:
                _append(
                    event_store, Append(other.head.position, other.head, None, releases=[claim]), other.head
                )
    return None


def _append(event_store: EventStore, append: Append, seen: Head | None) -> Refusal | None:
    fenced = replace(append, expected_hash=seen.hash if seen else None)
    return event_store.with_retry(event_store.writer.write, fenced)
