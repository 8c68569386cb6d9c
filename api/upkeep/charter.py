"""What is fixed when a log is made: its identity, and whether and under which key it is encrypted.

Records have no compare-and-swap. So whoever finds no charter writes one under a random name, and
then looks again: of two founders with different keys, at least one sees the other and withdraws,
before it has written any data.
"""

import os

from foldline.kernel.commits import Envelope, key_of
from foldline.kernel.errors import LogError
from foldline.kernel.run.logbook import Logbook

CHARTER = b"k"


def admit(book: Logbook, *, create: bool) -> None:
    """Refuses keys that do not fit the log, or their absence."""
    charters = _charters(book)
    samples = [*charters.values()] or [commit.body for _, commit in book.patiently(book.backend.feed, 0, 1)]
    for sample in samples:
        _require_fit(book.envelope, sample)
    if create and not charters:
        _found(book)


def identities(book: Logbook) -> list[str]:
    """Several, if several processes made the log at once. Each of them stands for this log alone."""
    return [name.removeprefix(CHARTER).hex() for name in _charters(book)] or ["0" * 8]


def _charters(book: Logbook) -> dict[bytes, bytes]:
    return dict(book.records(CHARTER))


def _found(book: Logbook) -> None:
    name, charter = CHARTER + os.urandom(4), book.envelope.seal(b"foldline")
    book.patiently(book.backend.put_records, {name: charter})
    if any(key_of(other) != key_of(charter) for other in _charters(book).values()):
        book.patiently(book.backend.put_records, {name: None})
        raise LogError("another process is creating this log with another key=; give all the same key")


def _require_fit(envelope: Envelope, sample: bytes) -> None:
    if envelope.cipher is not None and not key_of(sample):
        raise LogError(
            "this log was made without encryption, so it takes no key. To encrypt its data, "
            "export it, and import the file into a new log that has the key. If it is empty, remove it"
        )
    envelope.unseal(sample)
