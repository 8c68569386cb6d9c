"""Re-encrypts or decrypts commits for an export or import, which changes their hashes."""

from foldline.kernel.log import Commit, Envelope, chained, is_sealed, origin
from foldline.kernel.model import Batch, Erased


def rewrapped(body: bytes, source: Envelope, target: Envelope) -> bytes:
    """The body under the target's key. One that fits already is kept, so its hash stays valid."""
    return body if not is_sealed(body) or target.fits(body) else target.seal(source.unseal(body))


def relinked(commit: Commit, batch: Batch, body: bytes, previous: bytes | None) -> Commit:
    """The commit with this body, after the hash `previous`, or as its thread's first."""
    if previous is None:
        first = batch.events[0]
        previous = first.last_hash if type(first) is Erased else origin(commit.thread_id)
    return Commit(commit.thread_id, commit.position, chained(previous, body), body)
