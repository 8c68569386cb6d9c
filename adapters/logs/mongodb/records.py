"""Records on MongoDB. It orders binary values by length first, so keys are stored in hexadecimal."""

from collections.abc import Mapping

from pymongo import DeleteOne, ReplaceOne

from foldline.adapters.logs.mongodb.chunks import Chunks, Stored
from foldline.adapters.logs.mongodb.server import Document, Server, Session
from foldline.adapters.logs.records import key_range

Prepared = dict[str, Stored | None]
"""Records by document id, with large values already written as chunks."""


def prepare_records(chunks: Chunks, records: Mapping[bytes, bytes | None]) -> Prepared:
    return {key.hex(): None if value is None else chunks.store(value) for key, value in records.items()}


def write_records(server: Server, chunks: Chunks, records: Prepared, session: Session) -> None:
    collection = server.database.foldline_records
    replaced = collection.find(
        {"_id": {"$in": list(records)}, "value.id": {"$exists": True}}, session=session
    )
    chunks.discard([record["value"] for record in replaced], session)
    writes: list[DeleteOne | ReplaceOne[Document]] = [
        DeleteOne({"_id": id}) if value is None else ReplaceOne({"_id": id}, {"value": value}, upsert=True)
        for id, value in records.items()
    ]
    collection.bulk_write(writes, session=session)


def id_range(prefix: bytes, after: bytes, before: bytes | None) -> Document:
    low, high = key_range(prefix, after, before)
    return {"$gte": low.hex(), "$lt": high.hex()}
