"""Group commit: appends that arrive while one is under way share the next round trip and fsync."""

import threading
from collections import deque
from collections.abc import Generator

from foldline.kernel.concurrency.executor import block_on
from foldline.kernel.concurrency.future import Future
from foldline.kernel.concurrency.pool import in_thread
from foldline.kernel.errors import LogError, LogUnavailable
from foldline.kernel.log.port import Append, Backend, Refusal

_MAX_APPENDS, _MAX_BYTES = 256, 4 * 2**20


class _Write(Future, eq=False):
    """Its value is the backend's answer: None, or a Refusal."""

    append: Append
    withdrawn: bool = False


class Writer:
    """One for each log in a process. At most one write is in flight."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.closed = backend, False
        self._queue: deque[_Write] = deque()
        self._in_flight: object = None  # a lone caller's append, or the queue while a thread serves it
        self._lock = threading.Lock()

    def write(self, append: Append) -> Refusal | None:
        """Blocks. A caller who is alone writes in its own thread."""
        if self.closed:
            raise LogError("this log has been closed")
        if not self._backend.blocking:
            return self._backend.append((append,))[0]
        try:
            with self._lock:
                if self._in_flight is None:
                    self._in_flight = append
            if self._in_flight is append:
                return self._backend.append((append,))[0]
        finally:
            if self._in_flight is append:
                self._in_flight = None
                if self._queue:
                    self._serve_soon()
        queued = self._submit(append)
        try:
            block_on(queued)
        finally:
            queued.withdrawn = True  # what an interrupted caller gave up must not be stored later
        refusal: Refusal | None = queued.result()
        return refusal

    def queued(self, append: Append) -> Generator[Future, None, Refusal | None]:
        """For a caller that must not block."""
        yield (write := self._submit(append))
        refusal: Refusal | None = write.result()
        return refusal

    def _submit(self, append: Append) -> _Write:
        if self.closed:
            raise LogError("this log has been closed")
        write = _Write(append)
        self._queue.append(write)
        self._serve_soon()
        return write

    def _serve_soon(self) -> None:
        with self._lock:
            if self._in_flight is not None:
                return
            self._in_flight = self._queue
        in_thread(self._serve)

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._in_flight = None
                    return
            if batch := self._next_batch():
                self._store(batch)
                for write in batch:
                    write.resolve()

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
            for write, refusal in zip(batch, self._backend.append([w.append for w in batch]), strict=True):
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
