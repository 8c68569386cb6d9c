"""Group commit: appends that arrive while one is under way share the next round trip and fsync."""

import threading
from collections import deque
from collections.abc import Sequence
from functools import partial
from time import perf_counter, sleep

from foldline.kernel.concurrency.executor import block_on
from foldline.kernel.concurrency.future import Future
from foldline.kernel.concurrency.pool import in_thread
from foldline.kernel.errors import LogError, LogUnavailable
from foldline.kernel.log.port import Append, Backend, Refusal
from foldline.kernel.structs import often_changed

_MAX_APPENDS, _MAX_BYTES = 256, 4 * 2**20
_SMALL_BATCH = 3
_FAR = 0.001
"""Seconds that even the quickest write to a far server takes. A busy machine alone can make it 0.7 ms."""
_SPACING = 0.0004
"""Seconds for which appends should gather before the next write begins."""


@often_changed
class _Write(Future, eq=False):
    """Its value is the backend's answer: None, or a Refusal."""

    append: Append
    withdrawn: bool = False


class Writer:
    """One for each log in a process.

    A near server gets one write at a time, or two if the first is too small to be worth waiting for.
    A far one gets more, so that no append waits for another's round trip.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self.closed = backend, False
        self._queue: deque[_Write] = deque()
        self._in_flight: dict[object, int] = {}  # by a token for each writing thread, its appends
        self._durations = deque([0.0], maxlen=64)  # of the last writes; the least is a bare round trip
        self._waiting_since = 0.0
        self._lock = threading.Lock()

    def write(self, append: Append) -> Refusal | None:
        """Blocks. If there is room for another write, the caller makes it in its own thread."""
        if self.closed:
            raise LogError("this log has been closed")
        if not self._backend.blocking:
            return self._backend.append((append,))[0]
        token = object()
        try:
            if self._admit(token):
                return self._append((append,))[0]
        finally:
            if self._in_flight.pop(token, None) and self._queue:
                self._serve_soon()
        queued = self._submit(append)
        try:
            block_on(queued)
        finally:
            queued.withdrawn = True  # what an interrupted caller gave up must not be stored later
        refusal: Refusal | None = queued.result()
        return refusal

    def queue(self, append: Append) -> Future:
        """For a caller that must not block. The future's value is what `write` returns."""
        write, now = self._submit(append), perf_counter()
        if len(self._queue) <= 1:
            self._waiting_since = now
        elif now > self._waiting_since + _SPACING:
            self._waiting_since = now
            sleep(0)  # a busy event loop would keep the interpreter from the writing thread for 5 ms
        return write

    def _submit(self, append: Append) -> _Write:
        if self.closed:
            raise LogError("this log has been closed")
        write = _Write(append)
        self._queue.append(write)
        self._serve_soon()
        return write

    def _admit(self, token: object) -> bool:
        with self._lock:
            if admitted := not self._in_flight or self._has_room([*self._in_flight.values()]):
                self._in_flight[token] = 1
        return admitted

    def _has_room(self, sizes: list[int]) -> bool:
        if len(sizes) >= self._backend.parallel_writes:
            return False
        is_small = len(sizes) <= 1 and sum(sizes) <= _SMALL_BATCH
        return is_small or max(_FAR, len(sizes) * _SPACING) <= min(self._durations.copy())

    def _serve_soon(self) -> None:
        if self._admit(token := object()):
            in_thread(partial(self._serve, token))

    def _serve(self, token: object) -> None:
        while True:
            with self._lock:
                if not (batch := self._next_batch()):
                    del self._in_flight[token]
                    return
                self._in_flight[token] = len(batch)
            self._store(batch)
            for write in batch:
                write.resolve()

    def _append(self, batch: Sequence[Append]) -> list[Refusal | None]:
        began = perf_counter()
        refusals = self._backend.append(batch)
        self._durations.append(perf_counter() - began)
        return refusals

    def _next_batch(self) -> list[_Write]:
        """The first writes, as far as they are of different threads and not too large together."""
        batch: dict[str, _Write] = {}
        size = 0
        while self._queue and len(batch) < _MAX_APPENDS:
            append = self._queue[0].append
            size += len(append.body or b"")
            if batch and (append.head.thread_id in batch or size > _MAX_BYTES):
                break
            if not (write := self._queue.popleft()).withdrawn:
                batch[append.head.thread_id] = write
        return [*batch.values()]

    def _store(self, batch: list[_Write]) -> None:
        try:
            for write, refusal in zip(batch, self._append([w.append for w in batch]), strict=True):
                write.value = refusal
            return
        except BaseException as error:
            if len(batch) == 1 or isinstance(error, LogUnavailable) or not isinstance(error, LogError):
                for write in batch:
                    write.error = error
                return
        # One append's fault must not fail the others. They may be stored already, so a conflict is a doubt.
        for write in batch:
            self._store([write])
            if write.value is Refusal.MOVED:
                write.error = LogUnavailable("a shared write failed part of the way")
