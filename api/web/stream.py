"""The feed as Server-Sent Events. The log is read only as fast as the client takes it, so nothing queues."""

import time
from collections.abc import AsyncIterator, Iterator
from itertools import islice
from typing import Annotated

import anyio
from msgspec import Meta, json
from starlette.responses import Response, StreamingResponse

from foldline.kernel.model import checked_thread_id
from foldline.log import Log
from foldline.projections.audit import AuditEvent
from foldline.web.operations import operation
from foldline.web.problems import problem_of
from foldline.web.reading import Brief, event_of
from foldline.web.service import Call

HEARTBEAT = 15.0
_PAUSE = 0.2
_CHUNK_EVENTS, _CHUNK_BYTES = 500, 64 * 2**10


class _Reader:
    def __init__(self, log: Log, after: str | None, thread_id: str | None, brief: bool) -> None:
        self._log, self._brief = log, brief
        self._thread_id = None if thread_id is None else checked_thread_id(thread_id)
        self.cursor = None if after == "start" else (after or log.feed_end()).strip()
        self._rest: Iterator[AuditEvent] = log.feed(self.cursor)

    def chunk(self) -> bytes | None:
        """None once it has caught up."""
        chunk, began = bytearray(), self.cursor
        for entry in islice(self._rest, _CHUNK_EVENTS):
            self.cursor = entry.cursor
            if self._thread_id in (None, entry.thread_id):
                chunk += self.id_line() + b"data: %s\n\n" % json.encode(event_of(entry, self._brief))
                if len(chunk) > _CHUNK_BYTES:
                    break
        if self.cursor != began:
            return bytes(chunk)
        self._rest = self._log.feed(self.cursor)
        return None

    def id_line(self) -> bytes:
        return f"id: {self.cursor or 'start'}\n".encode()


@operation("GET", "/api/events", media_type="text/event-stream")
async def stream_events(
    call: Call,
    after: Annotated[str | None, Meta(description="An event's id, or `start`. By default, now.")] = None,
    thread_id: str | None = None,
    follow: Annotated[bool, Meta(description="If false, the stream ends when it has caught up.")] = True,
    brief: Brief = False,
) -> Response:
    """Events as they are logged, of all threads or one. The header Last-Event-ID goes before `after`."""
    service, after = call.service, call.request.headers.get("last-event-id") or after
    reader = await service.off_loop(lambda: _Reader(call.log, after, thread_id, brief))

    async def messages() -> AsyncIterator[bytes]:
        # An id alone is no event, but lets a client that is cut off before its first one miss nothing.
        yield reader.id_line() + b"\n"
        beat = time.monotonic()
        try:
            while not service.stopping():
                if time.monotonic() - beat > HEARTBEAT:
                    await service.access.identify(call.request)  # a login that has ended ends its streams
                    yield reader.id_line() + b"\n"
                    beat = time.monotonic()
                if chunk := await service.off_loop(reader.chunk):
                    yield chunk
                elif chunk is None:
                    if not follow:
                        return
                    await anyio.sleep(_PAUSE)
        except Exception as error:
            yield b"event: problem\ndata: %s\n\n" % json.encode(problem_of(error)[1])

    return StreamingResponse(messages(), media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})
