"""Commits and snapshots as bytes, and the hash chain.

A body is one byte that names its envelope, then MessagePack. A commit's hash is the SHA-256 of the
hash before it and its body as stored; the chain starts from the thread's id.
"""

from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from typing import Protocol

import msgspec

from foldline.kernel.errors import LimitExceeded, LogDamaged, LogError, NewerFormat, UnstorableValue
from foldline.kernel.log.port import MAX_BODY, Commit
from foldline.kernel.model import thread as folded
from foldline.kernel.model.events import Batch, Erased, Event
from foldline.kernel.model.fold import close_commit, fold
from foldline.kernel.model.thread import Thread
from foldline.kernel.values import holds_secret

_PLAIN, _ENCRYPTED = b"\x01", b"\x02"
FINGERPRINT_BYTES = 4

_FOLDED = [kind for kind in vars(folded).values() if isinstance(kind, type(Thread))]
_LAYOUT = sha256(repr(["fold 1", *(kind.__struct_fields__ for kind in _FOLDED)]).encode()).digest()[:4]
"""Snapshots of another layout are passed over. Change the text when a field changes its meaning."""


def _checksummed(data: bytes) -> bytes:
    return sha256(data).digest() + data


NO_SNAPSHOT = _checksummed(b"none")
HALF_IMPORTED = _checksummed(b"half imported")
"""Stands in a snapshot's place, so that nothing runs a thread whose later commits are still to come."""

_encode = msgspec.msgpack.Encoder().encode
_decode_batch = msgspec.msgpack.Decoder(Batch).decode
_decode_thread = msgspec.msgpack.Decoder(Thread).decode


class BrokenChain(LogDamaged):
    def __init__(self, message: str, position: int = 0, what: str = "") -> None:
        super().__init__(message)
        self.position, self.what = position, what


class Cipher(Protocol):
    """Its ciphertexts begin with the fingerprint of their key."""

    fingerprint: bytes  # of the key that encrypts

    def encrypt(self, plaintext: bytes, /) -> bytes: ...
    def decrypt(self, ciphertext: bytes, /) -> bytes: ...


def origin(thread_id: str) -> bytes:
    return sha256(thread_id.encode()).digest()


def chained(previous: bytes, body: bytes) -> bytes:
    return sha256(previous + body).digest()


def key_of(body: bytes) -> bytes:
    """The fingerprint of the key that the body is encrypted under; empty if it is not encrypted."""
    return body[1 : 1 + FINGERPRINT_BYTES] if body[:1] == _ENCRYPTED else b""


def is_sealed(record: bytes) -> bool:
    """A record that holds users' data is in an envelope, and no other begins as an envelope does."""
    return record[:1] in (_PLAIN, _ENCRYPTED)


def is_whole(snapshot: bytes) -> bool:
    return sha256(snapshot[32:]).digest() == snapshot[:32]


def is_readable(snapshot: bytes) -> bool:
    """Whether this version of the fold could have written it."""
    return snapshot[32:36] == _LAYOUT


class Envelope:
    """Wraps all that is stored, encrypted if there is a cipher."""

    def __init__(self, cipher: Cipher | None = None) -> None:
        self.cipher = cipher
        self.in_memory = False  # whether what it seals never leaves this process
        self.padding = 0  # the backend's `record_padding`
        self.index_secret = b""  # under which an encrypted log hashes what it indexes

    def seal(self, data: bytes) -> bytes:
        if self.cipher is not None:
            return _ENCRYPTED + self.cipher.encrypt(data)
        return _PLAIN + (data if self.in_memory else self.without_secret(data))

    @staticmethod
    def without_secret(data: bytes) -> bytes:
        """The same bytes, if they may be written to a disk in clear."""
        if holds_secret(data):
            raise UnstorableValue(
                "a SecretStr cannot be written to a log or an export that is not encrypted: "
                "pass key= to connect, or keep it out of the state and of effects' arguments, and read "
                "it inside the effect"
            )
        return data

    def unseal(self, body: bytes) -> bytes:
        kind = body[:1]
        if kind == _PLAIN:
            return body[1:]
        if kind != _ENCRYPTED:
            raise LogDamaged(f"stored data has the unknown envelope {kind!r}: damaged, or a newer format")
        if self.cipher is None:
            raise LogError(
                "this log is encrypted: pass its key= to connect, or set FOLDLINE_KEY for commands"
            )
        return self.cipher.decrypt(body[1:])

    def encode(self, batch: Batch) -> bytes:
        body = self.seal(_encode(batch))
        if len(body) > MAX_BODY:
            raise LimitExceeded(f"one step would store {len(body):,} bytes; the limit is {MAX_BODY:,}")
        return body

    def decode(self, commit: Commit, *, hash_checked: bool = False) -> Batch:
        """Under a correct hash, an unknown envelope or event is the work of a later version."""
        try:
            return _decode_batch(self.unseal(commit.body))
        except (msgspec.DecodeError, UnicodeError, RecursionError, LogDamaged) as error:
            unknown_name = isinstance(error, msgspec.ValidationError) and str(error).startswith("Invalid ")
            if not (unknown_name or (commit.body and not is_sealed(commit.body))):
                raise _damaged(commit, f"cannot be read ({error})") from None
            if not hash_checked:
                raise _damaged(
                    commit, f"cannot be read ({error}); it is damaged or in a newer format"
                ) from None
            raise NewerFormat(
                f"commit {commit.position} of thread {commit.thread_id} was written by a newer Foldline"
                f" ({error if unknown_name else 'its envelope is unknown'}). Upgrade Foldline to read it"
            ) from None

    def fits(self, body: bytes) -> bool:
        """Whether it is wrapped as this envelope would wrap it."""
        return key_of(body) == (b"" if self.cipher is None else self.cipher.fingerprint)

    def snapshot(self, thread: Thread) -> bytes | None:
        data = self.seal(_encode(thread))
        return _checksummed(_LAYOUT + data) if len(data) < MAX_BODY - 64 else None

    def restore(self, thread_id: str, snapshot: bytes) -> Thread | None:
        """None if the snapshot is of no use; the commits can always stand in for it."""
        if snapshot == HALF_IMPORTED:
            raise LogError(f"thread {thread_id} is half imported: let the import end, or run it again")
        if not (is_readable(snapshot) and is_whole(snapshot)):
            return None
        try:
            thread = _decode_thread(self.unseal(snapshot[36:]))
        except (msgspec.DecodeError, LogDamaged):
            return None
        return thread if thread.id == thread_id else None

    def checked(self, thread: Thread, commit: Commit) -> Batch:
        """The commit's content, if it is the thread's next link."""
        previous = thread.hash or origin(thread.id)
        if commit.position == thread.position + 1 and chained(previous, commit.body) == commit.hash:
            return self.decode(commit, hash_checked=True)
        if commit.position > thread.position + 1:
            batch = self.decode(commit)
            first = batch.events[0] if batch.events else None
            if type(first) is Erased and chained(first.last_hash, commit.body) == commit.hash:
                return batch
            raise _damaged(commit, f"follows commit {thread.position}: commits are missing")
        raise _damaged(commit, "does not match its hash")

    def replay(
        self,
        thread: Thread,
        commits: Iterable[Commit],
        seen_as: Callable[[Event], Event] | None = None,
        since: int = 0,
    ) -> Iterator[tuple[Commit, Batch, int]]:
        """Folds the commits into the thread, pausing after each event with its index in the batch.

        It does not pause until the thread has reached the checkpoint `since`.
        """
        for commit in commits:
            batch = self.checked(thread, commit)
            for index, event in enumerate(batch.events):
                try:
                    fold(thread, seen_as(event) if seen_as else event, batch.at)
                except (AttributeError, LookupError, TypeError, ValueError, LogDamaged) as error:
                    raise _damaged(commit, f"does not fit the commits before it ({error!r})") from error
                if thread.checkpoints >= since:
                    yield commit, batch, index
            close_commit(thread, commit.position, commit.hash, batch.at)


def _damaged(commit: Commit, what: str) -> LogDamaged:
    return BrokenChain(
        f"commit {commit.position} of thread {commit.thread_id} {what}. Run: foldline verify",
        commit.position,
        what,
    )
