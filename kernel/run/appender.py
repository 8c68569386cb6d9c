"""Group commit: appends that arrive while one is under way share the next round trip and fsync."""

import threading

from foldline.kernel.errors import LogError, LogUnavailable
from foldline.kernel.port import Append, Backend, Refusal

_MAX_APPENDS = 256
_MAX_BYTES = 4 * 2**20


class _Ticket:
    __slots__ = ("append", "outcome", "served", "turn")

    def __init__(self, append: Append) -> None:
        self.append = append
        self.served = False
        self.outcome: Refusal | Exception | None = None
        self.turn = threading.Lock()  # released when it is served, or is to lead
        self.turn.acquire()


class Appender:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._queue: list[_Ticket] = []
        self._leader: _Ticket | None = None

    def append(self, append: Append) -> Refusal | None:
        ticket = _Ticket(append)
        try:
            with self._lock:
                self._queue.append(ticket)
                if leads := self._leader is None:
                    self._leader = ticket
            if not leads:
                ticket.turn.acquire()
            if not ticket.served:
                self._serve(self._take())
        finally:
            self._leave(ticket)
        if isinstance(ticket.outcome, Exception):
            raise ticket.outcome
        return ticket.outcome

    def _take(self) -> list[_Ticket]:
        with self._lock:
            if len(self._queue) == 1:
                return [self._queue.pop()]
            batch: dict[str, _Ticket] = {}
            rest: list[_Ticket] = []
            size = 0
            for ticket in self._queue:
                thread_id = ticket.append.head.thread_id
                size += len(ticket.append.body or b"")
                if batch and (thread_id in batch or len(batch) >= _MAX_APPENDS or size > _MAX_BYTES):
                    rest.append(ticket)
                else:
                    batch[thread_id] = ticket
            self._queue = rest
            return list(batch.values())

    def _serve(self, batch: list[_Ticket]) -> None:
        outcomes: list[Refusal | Exception | None] = []
        try:
            outcomes += self._backend.append([ticket.append for ticket in batch])
        except LogError as error:
            if len(batch) == 1 or isinstance(error, LogUnavailable):
                outcomes += [error] * len(batch)
            else:  # one append's fault must not fail the others
                for ticket in batch:
                    try:
                        outcomes += self._backend.append([ticket.append])
                    except LogError as own:
                        outcomes.append(own)
        finally:
            for index, ticket in enumerate(batch):
                known = index < len(outcomes)
                ticket.outcome = (
                    outcomes[index] if known else LogUnavailable("a shared write was interrupted")
                )
                ticket.served = True
                if ticket is not self._leader:
                    ticket.turn.release()

    def _leave(self, ticket: _Ticket) -> None:
        """Also when the caller was interrupted while it waited, so that nobody waits for it."""
        with self._lock:
            if not ticket.served and ticket in self._queue:
                self._queue.remove(ticket)
            if self._leader is ticket:
                self._leader = self._queue[0] if self._queue else None
                if self._leader:
                    self._leader.turn.release()
