"""The log on MongoDB. Writes are majority and journaled; reads see only what cannot be rolled back."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from pymongo import IndexModel, WriteConcern
from pymongo.read_concern import ReadConcern

from foldline.adapters.logs.migration import Migratable
from foldline.adapters.logs.mongodb.appends import LAST_COMMIT, Writer, last_of
from foldline.adapters.logs.mongodb.chunks import Chunks
from foldline.adapters.logs.mongodb.cursors import last_cursor, number_commits
from foldline.adapters.logs.mongodb.records import id_range, prepare_records, write_records
from foldline.adapters.logs.mongodb.server import Document, Server, Session
from foldline.adapters.logs.urls import no_log, require_known_format
from foldline.kernel.log import FORMAT, Append, Backend, Commit, Head, Lease, Refusal, Scan, Tail

# Each collection, with the part of `sizes` that its documents count towards, and its indexes.
_COLLECTIONS: dict[str, tuple[str, list[IndexModel]]] = {
    "foldline_commits": (
        "commits",
        [IndexModel(["thread", "position"], unique=True), IndexModel("cursor", unique=True)],
    ),
    "foldline_chunks": ("commits", [IndexModel(["value", "start"]), IndexModel("thread")]),
    "foldline_heads": (
        "indexes",
        [
            IndexModel(["status", "since", "_id"]),
            IndexModel(["status", "graph", "since", "_id"]),
            IndexModel(["graph", "wake_at", "_id"]),
        ],
    ),
    "foldline_labels": ("indexes", [IndexModel(["label", "thread"])]),
    "foldline_claims": ("indexes", []),
    "foldline_counts": ("indexes", []),
    "foldline_snapshots": ("snapshots", []),
    "foldline_records": ("records", []),
    "foldline_leases": ("indexes", [IndexModel("expires_at", expireAfterSeconds=3600)]),
}
_UNERASED = {"body": {"$exists": True}}


def open_url(url: str, *, create: bool) -> Backend:
    server = Server(url)
    try:
        with server.translated():
            server.admit()
            if (found := server.database.foldline_counts.find_one("format")) is None:
                if not create:
                    raise no_log(url)
                _create(server)
            else:
                require_known_format(found["format"], url)
    except BaseException:
        server.close()
        raise
    return MongoBackend(server, found["format"] if found else FORMAT)


def _create(server: Server) -> None:
    """Every step may be repeated, and the format, which says that a log is there, comes last."""
    database = server.database.with_options(write_concern=WriteConcern(w=1))
    for name, (_, indexes) in _COLLECTIONS.items():
        database[name].create_indexes(indexes or [IndexModel("_id")])
    server.write({"insert": "foldline_counts", "documents": [{"_id": "format", "format": FORMAT}]})


class MongoBackend(Migratable):
    def __init__(self, server: Server, format: int) -> None:
        self.format = format
        self._server = server
        self._database = server.database
        self._chunks = Chunks(server)
        self._appender = Writer(server, self._chunks)
        # Safety never rests on a lease, so a heartbeat need not wait for a disk or for other nodes.
        self._leases = server.database.get_collection(
            "foldline_leases", write_concern=WriteConcern(w=1), read_concern=ReadConcern("local")
        )

    @contextlib.contextmanager
    def _moment(self) -> Iterator[Session]:
        with self._server.translated(), self._server.moment() as session:
            yield session

    def migrate(self) -> float:
        """New commits and heads must name their format, which those of format 1 do not."""
        database = self._database
        with self._server.translated():
            old = {"_id": "format", "format": {"$lt": FORMAT}}
            if not database.foldline_counts.update_one(old, {"$set": {"_id": "format"}}).matched_count:
                return 0  # it is a write, so that a user who may only read is told at once
            left = {"left": {"$subtract": ["$expires_at", "$$NOW"]}}
            longest = self._leases.find_one({}, left, sort=[("expires_at", -1)])
            if longest and longest["left"] > 0:
                return float(longest["left"]) / 1000
            rule = {"validator": {"format": {"$gte": FORMAT}}, "writeConcern": {"w": "majority"}}
            database.command({"collMod": "foldline_heads", **rule})
            # Moderate, since old commits are still updated by the feed and by erasure.
            database.command({"collMod": "foldline_commits", "validationLevel": "moderate", **rule})
            database.foldline_counts.update_one(old, {"$set": {"format": FORMAT}})
        return 0

    def append(self, batch: Sequence[Append]) -> list[Refusal | None]:
        with self._server.translated():
            return self._appender.append(batch)

    def tail(self, thread_id: str) -> Tail:
        with self._moment() as session:
            if found := self._database.foldline_snapshots.find_one({"_id": thread_id}, session=session):
                snapshot = self._chunks.load(found["body"], session)
                return Tail(snapshot, self._read(thread_id, found["position"], 0, session))
            return Tail(None, self._read(thread_id, 0, 0, session))

    def read(self, thread_id: str, after: int, limit: int) -> Sequence[Commit]:
        with self._moment() as session:
            return self._read(thread_id, after, limit, session) if limit else []

    def _read(self, thread_id: str, after: int, limit: int, session: Session) -> list[Commit]:
        query = {"thread": thread_id, "position": {"$gt": after}} | _UNERASED
        found = self._database.foldline_commits.find(query, session=session).sort("position").limit(limit)
        return [self._commit(document, session) for document in found]

    def _commit(self, found: Document, session: Session) -> Commit:
        body = self._chunks.load(found["body"], session)
        return Commit(found["thread"], int(found["position"]), found["hash"], body)

    def feed(self, after: int, limit: int) -> Sequence[tuple[int, Commit]]:
        page: list[tuple[int, Commit]] = []
        more = True
        while more and len(page) < limit:
            with self._moment() as session:
                more = number_commits(self._server)  # the session's moment begins with its first read
                query = {"cursor": {"$gt": page[-1][0] if page else after}} | _UNERASED
                found = self._database.foldline_commits.find(query, session=session)
                for document in found.sort("cursor").limit(limit - len(page)):
                    page.append((int(document["cursor"]), self._commit(document, session)))
        return page

    def feed_end(self) -> int:
        with self._server.translated():
            while number_commits(self._server):
                pass
            return last_cursor(self._server)

    def head(self, thread_id: str) -> Head | None:
        return next(iter(self._heads({"_id": thread_id}, {"_id": 1}, 1)), None)

    def heads_of(self, thread_ids: Sequence[str]) -> Sequence[Head]:
        return self._heads({"_id": {"$in": [*thread_ids]}}, {"_id": 1}, len(thread_ids))

    def heads(
        self,
        status: str,
        *,
        graph: str | None = None,
        before: int | None = None,
        after: Head | None = None,
        newest_first: bool = False,
        limit: int,
    ) -> Sequence[Head]:
        direction, past = (-1, "$lt") if newest_first else (1, "$gt")
        common: list[Document] = [{"status": status}]
        if graph is not None:
            common.append({"graph": graph})
        if before is not None:
            common.append({"since": {"$lt": before}})
        # One query for each range: joined by $or, they are not sure to be read from the index.
        ranges: list[Document] = [{}]
        if after is not None:
            ranges = [{"since": after.since, "_id": {past: after.thread_id}}, {"since": {past: after.since}}]
        index = ["status", *(["graph"] if graph is not None else []), "since", "_id"]
        page: list[Head] = []
        for bounds in ranges:
            order = dict.fromkeys(index, direction)
            page += self._heads({"$and": [*common, bounds]}, order, limit - len(page))
        return page

    def due(self, graph: str, until: int, limit: int) -> Sequence[Head]:
        order = {"graph": 1, "wake_at": 1, "_id": 1}
        return self._heads({"graph": graph, "wake_at": {"$lte": until}}, order, limit)

    def _heads(self, query: Document, order: dict[str, int], limit: int) -> list[Head]:
        """`order` names the fields of the index to read."""
        if limit <= 0:
            return []
        pipeline: list[Document] = [{"$match": query}, {"$sort": order}, {"$limit": limit}, LAST_COMMIT]
        with self._moment() as session:
            found = self._database.foldline_heads.aggregate(pipeline, session, hint=dict.fromkeys(order, 1))
            return [_head(row) for row in found]

    def counts(self) -> Mapping[str, int]:
        totals: Counter[str] = Counter()
        with self._moment() as session:
            for counter in self._database.foldline_counts.find(
                {"_id": {"$gte": 0}}, {"_id": 0}, session=session
            ):
                totals.update(counter)
        return dict(+totals)

    def labelled(self, label: str) -> Sequence[str]:
        with self._server.translated():
            return [found["thread"] for found in self._database.foldline_labels.find({"label": label})]

    def claimant(self, claim: str) -> str | None:
        with self._server.translated():
            found = self._database.foldline_claims.find_one({"_id": claim})
        return str(found["thread"]) if found else None

    def drop_snapshot(self, thread_id: str) -> None:
        def drop(session: Session) -> None:
            snapshots = self._database.foldline_snapshots
            found = snapshots.find_one_and_delete({"_id": thread_id}, {"body.id": 1}, session=session)
            self._chunks.discard([found and found.get("body")], session)

        with self._server.translated():
            self._server.transact(drop)

    def beat(self, owner: str, seconds: float) -> None:
        with self._server.translated():
            if seconds:
                renewal = [{"$set": {"expires_at": {"$add": ["$$NOW", round(seconds * 1000)]}}}]
                self._leases.update_one({"_id": owner}, renewal, upsert=True)
            else:
                self._leases.delete_one({"_id": owner})

    def lease(self, owner: str) -> Lease | None:
        times = {"expires_at": {"$toLong": "$expires_at"}, "now": {"$toLong": "$$NOW"}}
        with self._server.translated():
            found = self._leases.find_one({"_id": owner}, times)
        return Lease(found["expires_at"] * 1000, found["now"] * 1000) if found else None

    def put_records(self, records: Mapping[bytes, bytes | None]) -> None:
        if records:
            with self._server.translated():
                stored = prepare_records(self._chunks, records)
                self._server.transact(
                    lambda session: write_records(self._server, self._chunks, stored, session)
                )

    def get_records(self, keys: Sequence[bytes]) -> Mapping[bytes, bytes]:
        return dict(self._records({"$in": [key.hex() for key in keys]}, len(keys)))

    def scan_records(
        self, prefix: bytes, after: bytes, limit: int, before: bytes | None = None
    ) -> Sequence[tuple[bytes, bytes]]:
        return self._records(id_range(prefix, after, before), limit)

    def scan_keys(self, scans: Sequence[Scan]) -> Sequence[Sequence[bytes]]:
        pipelines: list[list[Document]] = [
            [
                {"$match": {"_id": id_range(prefix, after, before)}},
                {"$sort": {"_id": 1}},
                {"$limit": limit},
                {"$project": {"scan": {"$literal": number}}},
            ]
            for number, (prefix, after, limit, before) in enumerate(scans)
        ]
        unions = [{"$unionWith": {"coll": "foldline_records", "pipeline": other}} for other in pipelines[1:]]
        pages: list[list[bytes]] = [[] for _ in scans]
        with self._moment() as session:
            for row in self._database.foldline_records.aggregate([*pipelines[0], *unions], session=session):
                pages[row["scan"]].append(bytes.fromhex(row["_id"]))
        return [*map(sorted, pages)]

    def count_records(self, prefix: bytes, after: bytes = b"", before: bytes | None = None) -> int:
        query = {"_id": id_range(prefix, after, before)}
        with self._server.translated():
            return self._database.foldline_records.count_documents(query)

    def _records(self, keys: Document, limit: int) -> list[tuple[bytes, bytes]]:
        if limit <= 0:
            return []
        with self._moment() as session:
            found = (
                self._database.foldline_records.find({"_id": keys}, session=session).sort("_id").limit(limit)
            )
            return [(bytes.fromhex(row["_id"]), self._chunks.load(row["value"], session)) for row in found]

    def sizes(self) -> Mapping[str, int]:
        sizes: Counter[str] = Counter()
        database = self._database.with_options(read_concern=ReadConcern("local"))
        with self._server.translated():
            for name, (part, _) in _COLLECTIONS.items():
                for found in database[name].aggregate([{"$collStats": {"storageStats": {}}}]):
                    sizes[part] += int(found["storageStats"]["size"])
                    sizes["indexes"] += int(found["storageStats"]["totalIndexSize"])
        return dict(sizes)

    def close(self) -> None:
        self._server.close()


def _head(row: Document) -> Head:
    last = last_of(row)
    wake_at = None if row["wake_at"] is None else int(row["wake_at"])
    position, since = int(last["position"]), int(row["since"])
    return Head(row["_id"], position, last["hash"], row["status"], row["graph"], since, row["owner"], wake_at)
