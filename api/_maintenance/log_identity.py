"""What is fixed when a log is made: its identity, and whether and under which key it is encrypted.

Records have no compare-and-swap. So a process that finds no identity record writes one under a random
name, and then reads again. Of two processes with different keys, at least one sees the other's record
and deletes its own, before it has written any data.
"""

import os

from foldline._maintenance.keyring import Keyring
from foldline.kernel.errors import LogError
from foldline.kernel.log import Envelope, EventStore, key_of, search

IDENTITY = b"k"


def admit(event_store: EventStore, *, create: bool) -> None:
    """Refuses a key that does not match the log, and a missing one."""
    event_store.envelope.in_memory = not event_store.backend.blocking  # only the memory log does no I/O
    records = _identity_records(event_store)
    samples = [*records.values()] or [
        commit.body for _, commit in event_store.with_retry(event_store.backend.feed, 0, 1)
    ]
    for sample in samples:
        _require_fit(event_store.envelope, sample)
    if isinstance(keyring := event_store.envelope.cipher, Keyring):
        # Every process has the key that the log was made with, also in the middle of a rotation.
        first = key_of(samples[0]) if samples else keyring.fingerprint
        event_store.envelope.index_secret = keyring.index_secrets[first]
    if create and not records:
        _create_identity(event_store, is_empty=not samples)


def identities(event_store: EventStore) -> list[str]:
    """Several, if several processes made the log at once. Each of them stands for this log alone."""
    return [name.removeprefix(IDENTITY).hex() for name in _identity_records(event_store)] or ["0" * 8]


def same_log(one: EventStore, other: EventStore) -> bool:
    return one is other or not _identity_records(one).keys().isdisjoint(_identity_records(other))


def _identity_records(event_store: EventStore) -> dict[bytes, bytes]:
    return dict(event_store.records(IDENTITY))


def _create_identity(event_store: EventStore, *, is_empty: bool) -> None:
    name, record = IDENTITY + os.urandom(4), event_store.envelope.seal(b"foldline")
    complete = {search.COMPLETE: b"yes"} if is_empty else {}
    event_store.with_retry(event_store.backend.put_records, {name: record} | complete)
    if any(key_of(other) != key_of(record) for other in _identity_records(event_store).values()):
        event_store.with_retry(event_store.backend.put_records, {name: None})
        raise LogError("another process is creating this log with another key=; give all the same key")


def _require_fit(envelope: Envelope, sample: bytes) -> None:
    if envelope.cipher is not None and not key_of(sample):
        raise LogError(
            "this log was made without encryption, so it takes no key. To encrypt its data, "
            "export it, and import the file into a new log that has the key. If it is empty, remove it"
        )
    envelope.unseal(sample)
