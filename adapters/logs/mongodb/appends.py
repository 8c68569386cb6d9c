"""Appending on MongoDB, with no transaction where only a commit is added.

The fence is the unique index on a commit's thread and position. An erasure empties commits but
leaves them in place, so a thread's positions run unbroken up to its head for good. A head's position and
hash are those of the last commit. So a command that checks the commit at the expected position, and
then inserts the next one, is a compare-and-swap on the head.
"""

import secrets
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from bson import ObjectId, Timestamp
from pymongo import DeleteMany, DeleteOne, InsertOne, ReplaceOne, UpdateMany, UpdateOne

from foldline.adapters.logs.mongodb.chunks import CHUNK, Chunks, Stored
from foldline.adapters.logs.mongodb.records import prepare_records, write_records
from foldline.adapters.logs.mongodb.server import Document, Server, Session
from foldline.kernel.errors import LogError
from foldline.kernel.log import FORMAT, Append, Refusal

LAST_COMMIT: Document = {
    "$lookup": {
        "from": "foldline_commits",
        "localField": "_id",
        "foreignField": "thread",
        "pipeline": [{"$sort": {"position": -1}}, {"$limit": 1}, {"$project": {"position": 1, "hash": 1}}],
        "as": "last",
    }
}

_COUNTERS = 1024  # for each status, so that transactions seldom meet on one


class Writer:
    def __init__(self, server: Server, chunks: Chunks) -> None:
        self._server = server
        self._database = server.database
        self._chunks = chunks

    def append(self, batch: Sequence[Append]) -> list[Refusal | None]:
        for append in batch:
            if not _follows(append):
                raise LogError(f"an append to thread {append.head.thread_id} skips or repeats a position")
        if not batch:
            return []
        plain = all(map(_is_plain, batch)) and sum(len(append.body or b"") for append in batch) <= CHUNK
        return self._insert(batch) if plain else self._transact(batch)

    def _insert(self, batch: Sequence[Append]) -> list[Refusal | None]:
        """One command, unless an append is refused: that stops it, and the rest are sent again."""
        outcomes: list[Refusal | None] = []
        while rest := batch[len(outcomes) :]:
            updates = [update for append in rest for update in _checked_insert(append)]
            failed = self._server.write({"update": "foldline_commits", "updates": updates, "ordered": True})
            outcomes += [None] * (min(failed) // 2) + [Refusal.MOVED] if failed else [None] * len(rest)
        return outcomes

    def _transact(self, batch: Sequence[Append]) -> list[Refusal | None]:
        def store(value: bytes | None, append: Append) -> Stored | None:
            head = append.head
            return None if value is None else self._chunks.store(value, head.thread_id, head.position)

        values = [(store(append.body, append), store(append.snapshot, append)) for append in batch]
        records = [prepare_records(self._chunks, append.records) for append in batch]

        def work(session: Session) -> list[Refusal | None]:
            transaction = _Transaction(self._server, self._chunks, session, batch)
            outcomes = [transaction.add(append, *pair) for append, pair in zip(batch, values, strict=True)]
            transaction.write()
            for prepared, refusal in zip(records, outcomes, strict=True):
                if prepared and not refusal:
                    write_records(self._server, self._chunks, prepared, session)
            return outcomes

        outcomes = self._server.transact(work)
        for pair, prepared, refusal in zip(values, records, outcomes, strict=True):
            if refusal:
                self._chunks.discard([*pair, *prepared.values()])
        return outcomes


class _Transaction:
    """Reads what a batch depends on, then writes it with one command for each collection."""

    def __init__(self, server: Server, chunks: Chunks, session: Session, batch: Sequence[Append]) -> None:
        self._database = server.database
        self._chunks = chunks
        self._session = session
        self._writes: defaultdict[str, list[Any]] = defaultdict(list)
        self._counts: Counter[str] = Counter()
        threads = {"_id": {"$in": [append.head.thread_id for append in batch]}}
        found = self._database.foldline_heads.aggregate([{"$match": threads}, LAST_COMMIT], session=session)
        self._heads = {head["_id"]: head for head in found}
        self._holders: dict[str, str] = {}
        if claims := [claim for append in batch for claim in (*append.claims, *append.releases)]:
            held = self._database.foldline_claims.find({"_id": {"$in": claims}}, session=session)
            self._holders = {claim["_id"]: claim["thread"] for claim in held}

    def add(self, append: Append, body: Stored | None, snapshot: Stored | None) -> Refusal | None:
        head, writes = append.head, self._writes
        thread_id = head.thread_id
        old = self._heads.get(thread_id)
        if (old["last"][0]["position"] if old else 0) != append.expected:
            return Refusal.MOVED
        if old and append.expected_hash not in (old["last"][0]["hash"], None):
            return Refusal.MOVED
        if any(self._holders.get(claim, thread_id) != thread_id for claim in append.claims):
            return Refusal.CLAIMED

        if append.erase:
            self._erase(append, keep=(body, snapshot))
        if body is not None:
            writes["foldline_commits"].append(InsertOne(_commit(append, body)))
        if snapshot is not None:
            replaced = self._database.foldline_snapshots.find_one_and_replace(
                {"_id": thread_id},
                {"position": head.position, "body": snapshot},
                {"body.id": 1},
                upsert=True,
                session=self._session,
            )
            self._chunks.discard([replaced and replaced.get("body")], self._session)
        if append.reindex or body is None or not old:
            row = {name: getattr(head, name) for name in ("status", "graph", "since", "owner", "wake_at")}
            # A write that changes nothing would not conflict with another transaction on this thread.
            row |= {"write": ObjectId(), "format": FORMAT}
            writes["foldline_heads"].append(ReplaceOne({"_id": thread_id}, row, True))
            self._counts[head.status] += 1
            if old:
                self._counts[old["status"]] -= 1
        for label in append.labels:
            pair = {"label": label, "thread": thread_id}
            writes["foldline_labels"].append(ReplaceOne({"_id": f"{thread_id}\n{label}"}, pair, True))
        for claim in append.claims:
            if claim not in self._holders:
                self._holders[claim] = thread_id
                writes["foldline_claims"].append(InsertOne({"_id": claim, "thread": thread_id}))
        for claim in append.releases:
            if self._holders.get(claim) == thread_id:
                del self._holders[claim]
                writes["foldline_claims"].append(DeleteOne({"_id": claim}))
        return None

    def _erase(self, append: Append, keep: Sequence[Stored | None]) -> None:
        thread_id, position = append.head.thread_id, append.head.position
        stored = {"thread": thread_id, "hash": {"$exists": True}}
        self._writes["foldline_commits"] += [
            UpdateMany(stored | {"position": {"$lt": position}}, {"$unset": {"body": 1, "hash": 1}}),
            UpdateOne(stored | {"position": position}, {"$unset": {"body": 1}}),
        ]
        self._writes["foldline_labels"].append(
            DeleteMany({"_id": {"$gte": f"{thread_id}\n", "$lt": f"{thread_id}\v"}})
        )
        self._database.foldline_snapshots.delete_one({"_id": thread_id}, session=self._session)
        self._chunks.erase(thread_id, position, keep, self._session)

    def write(self) -> None:
        counter = secrets.randbelow(_COUNTERS)
        for status, change in self._counts.items():
            if change:
                self._writes["foldline_counts"].append(
                    UpdateOne({"_id": counter}, {"$inc": {status: change}}, True)
                )
        for collection, operations in self._writes.items():
            self._database[collection].bulk_write(operations, session=self._session)


def _is_plain(append: Append) -> bool:
    """Whether it only adds a commit to a thread that exists."""
    more = (
        append.reindex or append.erase or append.labels or append.claims or append.releases or append.records
    )
    return append.expected > 0 and append.body is not None and append.snapshot is None and not more


def _checked_insert(append: Append) -> tuple[Document, Document]:
    """Two upserts. The first changes nothing, or fails if the expected commit is absent, because an
    array is no valid id. The second matches nothing, so it inserts, or fails if the position is taken.
    """
    expected = {"thread": append.head.thread_id, "position": append.expected}
    if append.expected_hash is not None:
        expected["hash"] = append.expected_hash
    return (
        {"q": expected, "u": {"$setOnInsert": {"_id": []}}, "upsert": True},
        {"q": {"cursor": 0}, "u": _commit(append, append.body), "upsert": True},
    )


def _follows(append: Append) -> bool:
    """The fence needs an unbroken run of commits. It may begin anywhere, since a first head is unique."""
    if not append.expected:
        return append.body is not None
    return append.head.position == append.expected + (append.body is not None)


def _commit(append: Append, body: Stored | None) -> Document:
    head = append.head
    return {
        "thread": head.thread_id,
        "position": head.position,
        "hash": head.hash,
        "cursor": Timestamp(0, 0),  # the server puts its own in the place of an empty timestamp
        "body": body,
        "format": FORMAT,
    }
