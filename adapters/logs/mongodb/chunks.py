"""Values too large for a document. They are written first, in pieces, and then referred to."""

from collections.abc import Iterable

from bson import ObjectId

from foldline.adapters.logs.mongodb.server import Document, Server, Session
from foldline.kernel.errors import LogDamaged

CHUNK = 4 * 2**20

Stored = bytes | Document
"""A value itself, or the id and size of its chunks."""


class Chunks:
    def __init__(self, server: Server) -> None:
        self._chunks = server.database.foldline_chunks

    def store(self, value: bytes, thread_id: str | None = None, position: int = 0) -> Stored:
        if len(value) <= CHUNK:
            return value
        value_id = ObjectId()
        self._chunks.insert_many(
            {
                "value": value_id,
                "start": start,
                "thread": thread_id,
                "position": position,
                "data": value[start : start + CHUNK],
            }
            for start in range(0, len(value), CHUNK)
        )
        return {"id": value_id, "size": len(value)}

    def load(self, stored: Stored, session: Session) -> bytes:
        if isinstance(stored, bytes):
            return stored
        found = self._chunks.find({"value": stored["id"]}, session=session).sort("start")
        value = b"".join(chunk["data"] for chunk in found)
        if len(value) != stored["size"]:
            raise LogDamaged(f"chunks of value {stored['id']} are missing from {self._chunks.full_name}")
        return value

    def discard(self, values: Iterable[Stored | None], session: Session | None = None) -> None:
        if ids := _ids(values):
            self._chunks.delete_many({"value": {"$in": ids}}, session=session)

    def erase(self, thread_id: str, until: int, keep: Iterable[Stored | None], session: Session) -> None:
        """Also takes the chunks of writers that died before they referred to them."""
        query = {"thread": thread_id, "position": {"$lte": until}, "value": {"$nin": _ids(keep)}}
        self._chunks.delete_many(query, session=session)


def _ids(values: Iterable[Stored | None]) -> list[ObjectId]:
    return [value["id"] for value in values if isinstance(value, dict)]
