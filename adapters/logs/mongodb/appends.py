"""Appending on MongoDB, with no transaction where only a commit is added.

The fence is the unique index on a commit's thread and position. An erasure empties commits but
leaves them in place, so a thread's positions run unbroken up to its head for good. A head's position and
hash are those of the last commit. So once a commit is known to exist, inserting the next one is a
compare-and-swap on the head.

Only a restore can replace a commit that this process knows of. One of the server's files breaks the
connections, and `mongorestore --drop` gives the collection another UUID, which each insert names.
After either, what was known is forgotten, and a transaction compares the hash.
"""

import secrets
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from bson import ObjectId, Timestamp
from msgspec import Struct, field
from pymongo import DeleteMany, DeleteOne, InsertOne, ReplaceOne, UpdateMany, UpdateOne

from foldline.adapters.logs.mongodb.chunks import CHUNK, Chunks, Stored
from foldline.adapters.logs.mongodb.records import prepare_records, write_records
from foldline.adapters.logs.mongodb.server import Document, Server, Session
from foldline.kernel.errors import LogError
from foldline.kernel.log import FORMAT, REGISTER, Append, Refusal

LAST_COMMIT: Document = {
    "$lookup": {
        "from": "foldline_commits",
        "localField": "_id",
        "foreignField": "thread",
        "pipeline": [{"$sort": {"position": -1}}, {"$limit": 1}, {"$project": {"position": 1, "hash": 1}}],
        "as": "last",
    }
}

_REMEMBERED_THREADS = 50_000
_COUNTERS = 1024  # for each status, so that transactions seldom meet on one


class _Known(Struct):
    """The heads that this process has written in one generation of its connections."""

    generation: int
    pin: Document
    heads: dict[str, tuple[int, bytes]] = field(default_factory=dict)

    def has_head_of(self, append: Append) -> bool:
        return self.heads.get(append.head.thread_id) == (append.expected, append.expected_hash)


class Writer:
    def __init__(self, server: Server, chunks: Chunks) -> None:
        self._server = server
        self._database = server.database
        self._chunks = chunks
        self._known = _Known(-1, {})

    def append(self, batch: Sequence[Append]) -> list[Refusal | None]:
        for append in batch:
            if not _follows(append):
                raise LogError(f"an append to thread {append.head.thread_id} skips or repeats a position")
        if not batch:
            return []
        known = self._known
        if known.generation != self._server.generation or len(known.heads) > _REMEMBERED_THREADS:
            known = self._known = _Known(self._server.generation, self._server.pin("foldline_commits"))
        small = sum(len(append.body or b"") for append in batch) <= CHUNK
        plain = small and all(_is_plain(append) and known.has_head_of(append) for append in batch)
        outcomes = self._insert(batch, known.pin) if plain else self._transact(batch)
        for append, refusal in zip(batch, outcomes, strict=True):
            if refusal is None:
                known.heads[append.head.thread_id] = (append.head.position, append.head.hash)
        return outcomes

    def _insert(self, batch: Sequence[Append], pin: Document) -> list[Refusal | None]:
        commits = [_commit(append, append.body) for append in batch]
        taken = self._server.write(
            {"insert": "foldline_commits", "documents": commits, "ordered": False, **pin}
        )
        return [Refusal.MOVED if index in taken else None for index in range(len(batch))]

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
        if (last_of(old)["position"] if old else 0) != append.expected:
            return Refusal.MOVED
        if old and append.expected_hash not in (last_of(old)["hash"], None):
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
            if head.status == REGISTER:
                row["register"] = {"position": head.position, "hash": head.hash}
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


def last_of(head: Document) -> Document:
    """The position and hash of a head that was read with LAST_COMMIT."""
    last: Document = head.get("register") or head["last"][0]
    return last


def _is_plain(append: Append) -> bool:
    """Whether it only adds a commit."""
    more = (
        append.reindex or append.erase or append.labels or append.claims or append.releases or append.records
    )
    return append.body is not None and append.snapshot is None and not more


def _follows(append: Append) -> bool:
    """The fence needs an unbroken run of commits. It may begin anywhere, since a first head is unique."""
    if not append.expected:
        return append.body is not None or append.head.status == REGISTER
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
