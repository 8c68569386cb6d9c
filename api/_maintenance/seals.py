"""A seal is the digest of a list of every thread's position and hash at one time.

The list is stored in the log, since later appends and erasures make it impossible to recompute. It
is split into content-addressed pages at content-defined boundaries, so successive seals share the
pages of threads that have not changed.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256

import msgspec

from foldline._maintenance import scan
from foldline._maintenance.chains import Chain
from foldline._maintenance.reports import Problem, Progress, Verification, counted
from foldline.kernel.errors import InvalidArgument, LogDamaged
from foldline.kernel.log import Commit, EventStore, Head

PAGES = b"z"
_DIGEST_BYTES = 16
_LONGEST_PAGE = 2048
_Entry = tuple[str, int, bytes]


def _digest(page: bytes) -> bytes:
    return sha256(page).digest()[:_DIGEST_BYTES]


def seal(event_store: EventStore, progress: Progress | None) -> str:
    def stored(content: object) -> bytes:
        page = msgspec.msgpack.encode(content)
        digest = _digest(page)
        if _page(event_store, digest) != page:
            event_store.with_retry(
                event_store.backend.put_records, {PAGES + digest: event_store.envelope.seal(page)}
            )
        return digest

    def latest() -> Iterator[Head | Commit]:
        start = event_store.with_retry(event_store.backend.feed_end)
        yield from scan.heads(event_store)
        yield from scan.commits_so_far(event_store, start)  # threads whose status changed during the listing

    return stored([stored(page) for page in _cut(counted(latest(), progress, "Sealing"))]).hex()


def _cut(rows: Iterable[Head | Commit]) -> Iterator[list[_Entry]]:
    page: list[_Entry] = []
    for row in rows:
        page.append((row.thread_id, row.position, row.hash))
        if row.hash[:1] == b"\0" or len(page) == _LONGEST_PAGE:
            yield page
            page = []
    if page:
        yield page


def _page(event_store: EventStore, digest: bytes) -> bytes | None:
    record = event_store.with_retry(event_store.backend.get_records, [PAGES + digest]).get(PAGES + digest)
    try:
        return record and event_store.envelope.unseal(record)
    except LogDamaged:
        return None


def parsed(seal: object) -> bytes:
    if not isinstance(seal, str) or not re.fullmatch(f"[0-9a-fA-F]{{{2 * _DIGEST_BYTES}}}", seal.strip()):
        raise InvalidArgument(f"{seal!r:.80} is not a seal: one has {2 * _DIGEST_BYTES} hexadecimal digits")
    return bytes.fromhex(seal.strip())


class Sealed:
    """Each thread's position and hash in a seal. It is empty until a seal is loaded."""

    def __init__(self, scratch: scan.Scratch, report: Verification) -> None:
        self._scratch, self._report = scratch, report
        scratch.execute("CREATE TABLE sealed (thread TEXT PRIMARY KEY, position, hash) WITHOUT ROWID")

    def load_from(self, event_store: EventStore, seal: bytes) -> None:
        self.load(seal, lambda digest: _page(event_store, digest))

    def load(self, seal: bytes, fetch: Callable[[bytes], bytes | None]) -> None:
        def page(digest: bytes) -> bytes:
            found = fetch(digest)
            if found is None or _digest(found) != digest:
                raise LookupError
            return found

        try:
            for digest in msgspec.msgpack.decode(page(seal), type=list[bytes]):
                self._scratch.executemany(
                    "INSERT INTO sealed VALUES (?, ?, ?) ON CONFLICT (thread) DO UPDATE"
                    " SET position = excluded.position, hash = excluded.hash"
                    " WHERE excluded.position > position",
                    msgspec.msgpack.decode(page(digest), type=list[_Entry]),
                )
        except (LookupError, msgspec.DecodeError):
            message = (
                "the list that this seal stands for is missing or changed: the log was rewritten, "
                "or restored from before the seal, or the seal is mistyped or another log's"
            )
            self._report.add(Problem("seal", message))

    def take(self, thread_id: str) -> tuple[int, bytes] | None:
        """The position and hash that the thread had."""
        found = self._scratch.execute(
            "SELECT position, hash FROM sealed WHERE thread = ?", [thread_id]
        ).fetchone()
        self._scratch.execute("DELETE FROM sealed WHERE thread = ?", [thread_id])
        return found and (found[0], found[1])

    def judge(self, chain: Chain) -> None:
        if chain.problem or not chain.sealed:
            return
        thread, (position, hash) = chain.thread, chain.sealed
        if chain.hash_when_sealed not in (None, hash):
            message = "has another hash than when it was sealed: it or an earlier commit was rewritten"
            self._report.add(Problem("seal", message, thread.id, position))
        elif thread.position < position:
            message = f"is missing: the thread had {position} commits when it was sealed"
            self._report.add(Problem("seal", message, thread.id, thread.position + 1))
        elif position < chain.first:
            self._report.erased.append(thread.id)

    def report_the_rest(self) -> None:
        for (thread_id,) in self._scratch.execute("SELECT thread FROM sealed"):
            self._report.add(Problem("seal", "was sealed, and is gone without a tombstone", thread_id))
