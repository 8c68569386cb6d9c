"""Checks a log: each thread's chain, then its head, snapshot and indexes against that chain."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import msgspec

from foldline._maintenance import earlier_snapshots, scan, seals
from foldline._maintenance.chains import Chain, given_up
from foldline._maintenance.reports import Problem, Progress, Verification
from foldline._search import indexing
from foldline.kernel.log import (
    HALF_IMPORTED,
    EventStore,
    Head,
    Tail,
    head_of,
    is_readable,
    is_whole,
    key_of,
    queues,
)
from foldline.kernel.model import whole_index

_TRIES = 5
_LARGE_LABEL = 64  # threads under one label
_CACHED_LABELS = 64
_REBUILD = "Run: foldline rebuild"


def verify(event_store: EventStore, seal: str | None, progress: Progress | None) -> Verification:
    digest = None if seal is None else seals.parsed(seal)
    report, examiner = Verification(), Examiner(event_store)
    with scan.scratch_database() as scratch:
        sealed = seals.Sealed(scratch, report)
        if digest:
            sealed.load_from(event_store, digest)
        for thread_id in scan.thread_ids(event_store, scratch, progress, "Verifying"):
            found = examiner.examine(thread_id, sealed.take(thread_id))
            report.threads += 1
            report.commits += found.chain.commits
            report.add(*found.problems)
            sealed.judge(found.chain)
        sealed.report_the_rest()
    if event_store.with_retry(partial(event_store.backend.recount, repair=False)):
        report.add(Problem("index", f"the counts by status disagree with the threads. {_REBUILD}"))
    for thread_id, _ in indexing.stray_entries(event_store):
        report.add(Problem("index", f"has a search entry for a value that it lacks. {_REBUILD}", thread_id))
    return report


@dataclass(frozen=True, slots=True)
class Examined:
    chain: Chain
    head: Head | None
    problems: list[Problem]
    has_snapshot: bool = False
    can_restore: bool = False


class Examiner:
    """Checks one thread. It takes no lock, so it repeats a failed check if the thread changed meanwhile."""

    def __init__(self, event_store: EventStore) -> None:
        self._event_store = event_store
        self._label_cache: dict[str, set[str]] = {}

    def examine(self, thread_id: str, sealed: tuple[int, bytes] | None = None) -> Examined:
        for _ in range(_TRIES):
            found = self._once(thread_id, sealed)
            if not found.problems or self._event_store.head(thread_id) == found.head:
                break
        return found

    def _once(self, thread_id: str, sealed: tuple[int, bytes] | None) -> Examined:
        event_store, head = self._event_store, self._event_store.head(thread_id)
        tail = event_store.with_retry(event_store.backend.tail, thread_id)
        chain = Chain(event_store.envelope, thread_id, sealed=sealed)
        if tail.snapshot == HALF_IMPORTED:
            chain.problem = Problem("commit", "is half imported: run the import again", thread_id)
            return Examined(chain, head, [chain.problem])
        restored = event_store.envelope.restore(thread_id, tail.snapshot) if tail.snapshot else None
        thread, right_head, right_snapshot = chain.thread, None, False
        earlier = earlier_snapshots.digests(event_store, thread_id) if tail.snapshot else {}
        for commit in event_store.commits(thread_id) if tail.snapshot else tail.commits:
            if event_store.envelope.cipher and not key_of(commit.body):
                chain.refuse("is not encrypted, though the log is", commit.position)
            chain.add(commit)
            if head and head.position == thread.position:
                right_head = head_of(thread)
            if restored and restored.position == thread.position:
                right_snapshot = msgspec.msgpack.encode(restored) == msgspec.msgpack.encode(thread)
            if thread.position in earlier and earlier[thread.position] == earlier_snapshots.digest_of(thread):
                del earlier[thread.position]
        if chain.problem:
            return Examined(chain, head, [chain.problem])

        problems = [*self._head_problems(chain, head, right_head), *self._index_problems(chain)]
        if any(problem.kind == "commit" for problem in problems):
            pass  # the snapshot is right to disagree with what is left
        elif earlier or (restored and not (right_snapshot and _goes_on(tail, restored.position, head))):
            problems.append(
                Problem("snapshot", f"its snapshot disagrees with its commits. {_REBUILD}", thread_id)
            )
        elif tail.snapshot and not restored and (is_readable(tail.snapshot) or not is_whole(tail.snapshot)):
            problems.append(Problem("snapshot", f"its snapshot is damaged. {_REBUILD}", thread_id))
        return Examined(chain, head, problems, bool(tail.snapshot), restored is not None)

    def _head_problems(self, chain: Chain, head: Head | None, right: Head | None) -> Iterator[Problem]:
        thread = chain.thread
        if head is None:
            yield Problem("head", f"has no head. {_REBUILD}", thread.id)
        elif head.position > thread.position:
            message = f"is missing: the thread's head is at commit {head.position}"
            yield Problem("commit", message, thread.id, thread.position + 1)
        elif (
            head.position < thread.position
            and (self._event_store.head(thread.id) or head).position < thread.position
        ):
            message = f"its head is at commit {head.position} of {thread.position}. {_REBUILD}"
            yield Problem("head", message, thread.id)
        elif right and right.hash != head.hash:
            message = "has another hash than the thread's head: one of them was rewritten"
            yield Problem("commit", message, thread.id, head.position)
        elif right and right != head:
            wrong = ", ".join(f for f in Head.__struct_fields__ if getattr(head, f) != getattr(right, f))
            yield Problem("head", f"its head disagrees with its commits on {wrong}. {_REBUILD}", thread.id)

    def _index_problems(self, chain: Chain) -> Iterator[Problem]:
        event_store, thread = self._event_store, chain.thread
        labels, claims = whole_index(thread)

        def holds(claim: str) -> bool:
            return event_store.with_retry(event_store.backend.claimant, claim) == thread.id

        if not all(self._is_labelled(thread.id, label) for label in labels):
            yield Problem("index", f"cannot be found by all its requests and keys. {_REBUILD}", thread.id)
        if not indexing.is_indexed(event_store, thread):
            yield Problem("index", f"its search index disagrees with its commits. {_REBUILD}", thread.id)
        if (key := queues.key_in_queue(thread)) and not event_store.with_retry(
            event_store.backend.get_records, [key]
        ):
            yield Problem(
                "index", f"is missing from its queue, so no worker would run it. {_REBUILD}", thread.id
            )
        if not all(self._is_labelled(thread.id, label) for label in chain.signal_labels):
            yield Problem(
                "index", f"has lost the id of a signal, and could take it again. {_REBUILD}", thread.id
            )
        if not all(map(holds, claims)):
            message = f"has lost the claim on a business key, which could be called again. {_REBUILD}"
            yield Problem("index", message, thread.id)
        if any(map(holds, given_up(thread))):
            yield Problem("index", f"holds a claim on a business key that it gave up. {_REBUILD}", thread.id)

    def _is_labelled(self, thread_id: str, label: str) -> bool:
        """Large labels are cached, or checking n threads under one would read n * n rows."""
        if thread_id in self._label_cache.get(label, ()):
            return True
        threads = set(self._event_store.with_retry(self._event_store.backend.labelled, label))
        if len(threads) > _LARGE_LABEL:
            self._label_cache[label] = threads
            if len(self._label_cache) > _CACHED_LABELS:
                del self._label_cache[next(iter(self._label_cache))]
        return thread_id in threads


def _goes_on(tail: Tail, position: int, head: Head | None) -> bool:
    """Whether the backend, too, takes the snapshot to be at this position."""
    return tail.commits[0].position == position + 1 if tail.commits else not head or head.position <= position
