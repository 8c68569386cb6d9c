"""Verifies one thread's hash chain while folding its commits, from a log or from an export."""

from foldline._maintenance.reports import Problem
from foldline.kernel.errors import NewerFormat
from foldline.kernel.log import Append, BrokenChain, Commit, Envelope, chained, head_of, queues
from foldline.kernel.model import Batch, Erased, Thread, key_label, signal_label, whole_index
from foldline.kernel.model.events import Signalled

_SNAPSHOT_THRESHOLD = 4096  # bytes of commits

IMPORTING = "importing"
"""The status of a thread whose later commits are still to be imported."""


class Chain:
    def __init__(
        self, envelope: Envelope, thread_id: str, *, sealed: tuple[int, bytes] | None = None
    ) -> None:
        self.thread = Thread(thread_id)
        self.sealed = sealed
        self.hash_when_sealed: bytes | None = None
        self.first = 0  # the position of its first commit; above 1 if the thread was erased
        self.commits = 0
        self.size = 0
        self.at = 0
        self.signal_labels: list[str] = []  # the fold does not keep their ids
        self.problem: Problem | None = None  # the first found; later commits cannot be verified
        self._envelope = envelope
        self._unread_hash: bytes | None = None  # of the last commit, once one was too new to fold

    def add(self, commit: Commit, line: int | None = None) -> Batch | None:
        """Gives the decoded commit, or None if it or an earlier one is invalid."""
        self.commits += 1
        self.size += len(commit.body)
        if self.problem:
            self._check_hash(commit, line)
            return None
        batch = None
        try:
            for _, batch, _ in self._envelope.replay(self.thread, [commit]):  # noqa: B007
                pass
        except BrokenChain as error:
            return self.refuse(error.what, commit.position, line)
        except NewerFormat:
            message = "was written by a newer Foldline, and matches its hash. Upgrade Foldline to read it"
            self.problem = Problem("format", message, self.thread.id, commit.position, line)
            self._unread_hash = commit.hash
            return None
        if batch is None:
            return self.refuse("holds no event", commit.position, line)
        self._note(commit.position, commit.hash)
        if type(tombstone := batch.events[0]) is Erased:
            if self.first:
                return self.refuse("erases the thread, yet commits before it remain", commit.position, line)
            self._note(commit.position - 1, tombstone.last_hash)
        ids = (event.id for event in batch.events if type(event) is Signalled and event.id is not None)
        self.signal_labels += [signal_label(self.thread.id, id) for id in ids]
        self.first, self.at = self.first or commit.position, batch.at
        return batch

    def _check_hash(self, commit: Commit, line: int | None) -> None:
        """Commits that cannot be folded still form a chain, and damage to it is the graver problem."""
        if self._unread_hash is None:
            return
        if chained(self._unread_hash, commit.body) == commit.hash:
            self._unread_hash = commit.hash
        else:
            self.problem = self._unread_hash = None
            self.refuse("does not match its hash", commit.position, line)

    @property
    def is_long(self) -> bool:
        """Whether the thread needs a snapshot."""
        return self.size > _SNAPSHOT_THRESHOLD

    def snapshot(self, envelope: Envelope) -> bytes | None:
        return envelope.snapshot(self.thread) if self.is_long else None

    def refuse(self, message: str, position: int, line: int | None = None) -> Batch | None:
        self.problem = self.problem or Problem("commit", message, self.thread.id, position, line)
        return None

    def _note(self, position: int, hash: bytes) -> None:
        if self.sealed and self.sealed[0] == position:
            self.hash_when_sealed = hash


def given_up(thread: Thread) -> list[str]:
    """Business keys that the thread claimed and has since released."""
    used = {key_label(effect.key) for effect in thread.effects.values() if effect.business}
    return sorted(used.difference(whole_index(thread)[1])) if used else []


def with_indexes(
    chain: Chain, expected: int, body: bytes | None, snapshot: bytes | None, envelope: Envelope
) -> Append:
    """An append that rewrites all of the thread's index entries from its folded state."""
    labels, claims = whole_index(thread := chain.thread)
    labels += chain.signal_labels
    return Append(
        expected,
        head_of(thread),
        body,
        True,
        labels,
        claims,
        given_up(thread),
        snapshot,
        records=queues.queue_records(thread, envelope, None),
    )
