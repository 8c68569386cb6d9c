"""Commands that wait for a thread's next commit. Whoever finds none in flight makes it, for all of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from foldline.kernel.concurrency.future import Future, drive
from foldline.kernel.structs import often_changed

Rule = Callable[..., Any]
"""Takes a Tx and a command's arguments, emits events and returns a result. It may be run more than once."""


@often_changed
class Request(Future, eq=False):
    """A command in the mailbox. It resolves to the rule's result once the rule's events are durable."""

    rule: Rule
    args: tuple[Any, ...]
    fenced: bool  # only the thread's owner may commit it
    alone: bool = False  # a commit that it shared has failed, so each of them gets one of its own


class Mailbox(ABC):
    def __init__(self, blocking: bool) -> None:
        self.blocking = blocking  # whether a commit waits for I/O
        self._mailbox: list[Request] = []
        self._in_flight: dict[None, list[Request]] = {}  # `setdefault` lets one batch in, as a lock would

    def send(self, rule: Rule, args: tuple[Any, ...], fenced: bool, may_block: bool) -> Request:
        """Queues a command. With `may_block` the caller does the I/O itself, if no commit is in flight."""
        request = Request(rule, args, fenced)
        self._mailbox.append(request)
        drive(self._serve(request if may_block else None))
        return request

    @property
    def idle(self) -> bool:
        return not (self._in_flight or self._mailbox)

    def _serve(self, own: Request | None) -> Iterator[Future]:
        """Commits until the mailbox is empty. Only for `own` does it wait in the caller's thread."""
        mailbox, in_flight = self._mailbox, self._in_flight
        while mailbox:
            batch: list[Request] = []
            try:
                if in_flight.setdefault(None, batch) is not batch:
                    return
                batch += mailbox
                del mailbox[: len(batch)]
                inline = (own is not None and not own.done) or not self.blocking
                if batch and (rest := self._commit(batch, inline)):
                    yield from rest
            except BaseException as error:
                for request in batch:
                    request.error = error
                if own is not None and not isinstance(error, Exception) and own not in batch:
                    own.error = error  # the caller's thread was interrupted, whoever's commit it was making
                    batch.append(own)
            finally:  # with no call, since Python may raise KeyboardInterrupt after any
                if None in in_flight and in_flight[None] is batch:
                    del in_flight[None]
            for request in batch:
                request.resolve()

    @abstractmethod
    def _commit(self, batch: list[Request], inline: bool) -> Iterator[Future] | None:
        """One try. Requests that need another go back to the mailbox, and the others stay in `batch`.

        Unless `inline`, it must not block: it gives what is left to do as a generator for `drive`.
        """

    def _cut_after(self, batch: list[Request], last: Request) -> None:
        """Leaves the requests that follow this one to the next commit."""
        rest = batch.index(last) + 1
        self._mailbox[:0] = batch[rest:]
        del batch[rest:]

    def _retry(self, batch: list[Request], *, keep_failed: bool = False) -> None:
        """Puts requests back, to be decided on a fresh fold."""
        again = [request for request in batch if not (keep_failed and request.error)]
        batch[:] = [request for request in batch if keep_failed and request.error]
        for request in again:
            request.value = request.error = None
        self._mailbox[:0] = again

    def _isolate_failure(self, batch: list[Request], error: Exception) -> None:
        """One command caused this error. If the commit had several, each is tried alone."""
        if len(batch) == 1:
            raise error
        for request in batch:
            request.alone = True
        self._retry(batch)
