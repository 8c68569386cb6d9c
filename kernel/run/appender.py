"""Group commit: appends that arrive while one is under way share the next round trip and fsync."""

import threading
from collections.abc import Callable
from contextlib import suppress

from foldline.kernel.errors import LogError, LogUnavailable
from foldline.kernel.port import Append, Backend, Refusal
from foldline.kernel.run.threads import in_thread

_MAX_APPENDS = 256
_MAX_BYTES = 4 * 2**20

Outcome = Refusal | BaseException | None
Told = Callable[[Outcome], object]
"""Is called in the thread that writes for everyone, so it must neither wait nor raise."""


class Appender:
    """A caller who is alone writes for itself. Otherwise one thread writes for all, in batches."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._writing = threading.Lock()
        self._lock = threading.Lock()  # on the two below
        self._queue: dict[Told, Append] = {}
        self._serving = False

    def append(self, append: Append) -> Refusal | None:
        if self._serving or self._writing.locked():
            return self._wait_for(append)
        with self._writing:
            return self._backend.append((append,))[0]

    def submit(self, append: Append, told: Told) -> None:
        with self._lock:
            self._queue[told] = append
            if not self._serving:
                in_thread(self._serve)
                self._serving = True

    def _wait_for(self, append: Append) -> Refusal | None:
        outcome: Outcome = None
        pending = threading.Lock()
        pending.acquire()

        def told(ending: Outcome) -> None:
            nonlocal outcome
            outcome = ending
            pending.release()

        try:
            self.submit(append, told)
            pending.acquire()
        except BaseException:  # the caller was interrupted, and what it has given up must not land later
            with self._lock, suppress(KeyError):
                del self._queue[told]
            raise
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _serve(self) -> None:
        while True:
            with self._writing:
                if not (batch := self._take()):
                    return
                outcomes = self._write([*batch.values()])
            for told, outcome in zip(batch, outcomes, strict=True):
                told(outcome)

    def _take(self) -> dict[Told, Append]:
        batch: dict[Told, Append] = {}
        threads: set[str] = set()
        size = 0
        with self._lock:
            for told, append in self._queue.items():
                size += len(append.body or b"")
                if batch and (append.head.thread_id in threads or size > _MAX_BYTES):
                    break
                batch[told] = append
                threads.add(append.head.thread_id)
                if len(batch) == _MAX_APPENDS:
                    break
            for told in batch:
                del self._queue[told]
            self._serving = bool(batch)
        return batch

    def _write(self, appends: list[Append]) -> list[Outcome]:
        try:
            return [*self._backend.append(appends)]
        except BaseException as error:
            if len(appends) == 1 or isinstance(error, LogUnavailable) or not isinstance(error, LogError):
                return [error] * len(appends)
        # One append's fault must not fail the others. They may be stored already, so a conflict is a doubt.
        unsure = LogUnavailable("a shared write failed part of the way")
        outcomes = (outcome for append in appends for outcome in self._write([append]))
        return [unsure if outcome is Refusal.MOVED else outcome for outcome in outcomes]
