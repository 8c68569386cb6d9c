"""`connect`, and what can be done with a log without the application's code."""

import heapq
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from foldline.adapters.logs.urls import open_backend
from foldline.answers import misfit
from foldline.kernel import events as e
from foldline.kernel.control import NOT_DONE, Duration, micros, seconds
from foldline.kernel.errors import InvalidArgument, NotFound
from foldline.kernel.names import checked_id, checked_thread_id, request_label
from foldline.kernel.port import Head
from foldline.kernel.rules import interrupts, runs
from foldline.kernel.run import editing, history
from foldline.kernel.run.journal import edit
from foldline.kernel.run.logbook import Logbook
from foldline.kernel.thread import STATUSES, Thread
from foldline.kernel.values import freeze, plain, register, thaw
from foldline.projections.audit import AuditEvent, trail
from foldline.projections.threads import ThreadDetails, ThreadSummary, details, summary
from foldline.signatures import signed
from foldline.upkeep.charter import admit
from foldline.upkeep.keyring import Keys, envelope_for

if TYPE_CHECKING:
    from foldline.store.log import LogStore


def connect(
    url: str,
    *,
    lease: Duration = 10,
    types: Iterable[type] = (),
    key: Keys | None = None,
    create: bool = True,
) -> "Log":
    """Opens a log, and creates it unless `create` is false.

    `lease` is how long a crashed process keeps its threads. `types` are data classes that stored
    values may name although their modules are not loaded, or have moved. `key` encrypts the log: one
    key from `generate_key()`, or a list of which the first encrypts and all decrypt.
    """
    span = seconds(lease, "lease")
    register(types)
    envelope = envelope_for(key)
    book = Logbook(open_backend(url, create=create), lease=span, envelope=envelope)
    try:
        admit(book, create=create)
    except BaseException:
        book.close()
        raise
    return Log(book)


class Log:
    def __init__(self, book: Logbook) -> None:
        self.book = book

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.book.close()

    @cached_property
    def store(self) -> "LogStore":
        """Long-term memory across threads, kept in this log's database."""
        from foldline.store.log import LogStore

        return LogStore(self.book.backend, seal=self.book.envelope.seal, unseal=self.book.envelope.unseal)

    # Reading

    def audit(self, request_id: str, *, everything: bool = False) -> list[AuditEvent]:
        """A request's events from all of its threads, in order. `everything` adds the bookkeeping."""
        request_id = checked_id(request_id, "request id")
        trails = [
            [
                entry
                for entry in self.events(thread_id, everything=everything)
                if entry.request_id == request_id
            ]
            for thread_id in self.threads_of(request_id)
        ]
        return list(heapq.merge(*trails, key=lambda entry: entry.at))

    def threads_of(self, request_id: str) -> list[str]:
        """The ids of the threads in which a request ran. Runs without an id go by their thread's."""
        book, request_id = self.book, checked_id(request_id, "request id")
        found = set(book.patiently(book.backend.labelled, request_label(request_id)))
        head = book.patiently(book.backend.head, request_id)
        return sorted(found | {request_id} if head and head.status in STATUSES else found)

    def events(self, thread_id: str, *, everything: bool = False) -> Iterator[AuditEvent]:
        """The events of one thread, of all its requests."""
        return trail(history.moments(self.book, checked_thread_id(thread_id)), everything=everything)

    def thread(self, thread_id: str, *, json: bool = False) -> ThreadDetails:
        """With `json`, values come in a readable form that JSON can hold."""
        thread = self.book.load(checked_thread_id(thread_id)).thread
        if not thread.position:
            raise NotFound(f"the log has no thread {thread.id}")
        return details(thread, plain if json else thaw)

    def threads(
        self,
        status: str | None = None,
        graph: str | None = None,
        older_than: Duration | None = None,
        *,
        newest_first: bool = False,
        after: ThreadSummary | None = None,
    ) -> Iterator[ThreadSummary]:
        """Threads by how long they have had their status, longest first. Pages are read as needed."""
        if status is not None and status not in STATUSES:
            raise InvalidArgument(f"there is no status {status!r}; the statuses are {', '.join(STATUSES)}")
        graph = None if graph is None else checked_id(graph, "graph name")
        before = None
        if older_than is not None:
            before = self.book.clock.now() - micros(seconds(older_than, "older_than", zero=True))
        last = Head(after.thread_id, 0, b"", "", "", round(after.since.timestamp() * 1e6)) if after else None
        pages = [
            self.book.heads(each, graph=graph, before=before, after=last, newest_first=newest_first)
            for each in ([status] if status else STATUSES)
        ]
        heads = heapq.merge(*pages, key=lambda head: (head.since, head.thread_id), reverse=newest_first)
        return map(summary, heads)

    def counts(self) -> dict[str, int]:
        """How many threads have each status."""
        counts = self.book.patiently(self.book.backend.counts)
        return {status: counts.get(status, 0) for status in STATUSES}

    def feed(
        self, after: str | None = None, *, follow: bool = False, everything: bool = False
    ) -> Iterator[AuditEvent]:
        """All threads' events past a cursor, read as needed. `follow` waits for more until the log closes."""
        from foldline.upkeep import feed

        return feed.events(self.book, after, follow=follow, everything=everything)

    def feed_end(self) -> str:
        """A cursor from which the feed gives what happens from now on."""
        from foldline.upkeep import feed

        return feed.end(self.book)

    # Changing. These append; a worker or `graph.invoke(None, config)` carries on.

    def answer(
        self,
        thread_id: str,
        interrupt_id: str,
        value: Any,
        actor: str | None = None,
        comment: str | None = None,
    ) -> None:
        stored, who = freeze(value), signed(actor, comment)
        id = checked_id(interrupt_id, "interrupt id")

        def decide(thread: Thread, now: int) -> Iterator[e.Event]:
            runs.require_existing(thread)
            yield from interrupts.answer(thread, now, id, stored, *who, misfit)

        edit(self.book, checked_thread_id(thread_id), decide)

    def resolve(self, key: str, result: Any, actor: str | None = None, comment: str | None = None) -> str:
        """Ends a doubt with the call's result, or with NOT_DONE. Gives the id of the effect's thread."""
        if not isinstance(key, str) or not key:
            raise InvalidArgument(f"an effect's key is text, not {key!r}")
        stored = result if result is NOT_DONE else freeze(result)
        return editing.resolve(self.book, key, stored, *signed(actor, comment))

    def cancel(self, thread_id: str, actor: str | None = None, comment: str | None = None) -> None:
        """Stops the thread's latest run, finished or not, and has its effects compensated."""
        editing.cancel(self.book, checked_thread_id(thread_id), *signed(actor, comment))

    def retry(self, thread_id: str, actor: str | None = None, comment: str | None = None) -> None:
        """Makes a failed thread ready again."""
        who = signed(actor, comment)
        edit(self.book, checked_thread_id(thread_id), lambda thread, now: runs.retry(thread, *who))

    def erase(self, thread_id: str, actor: str | None = None, comment: str | None = None) -> None:
        """Destroys the thread's data. A tombstone keeps its id and business keys from being used again."""
        who = signed(actor, comment)

        def decide(thread: Thread, now: int) -> Iterator[e.Event]:
            if not thread.position:
                raise NotFound(f"the log has no thread {thread.id}")
            yield from runs.erase(thread, False, *who)

        edit(self.book, checked_thread_id(thread_id), decide)

    def delete_thread(self, thread_id: str) -> None:
        """Erases the thread, if there is one, and frees its id for a new thread."""
        edit(
            self.book, checked_thread_id(thread_id), lambda thread, now: runs.erase(thread, True, None, None)
        )

    async def adelete_thread(self, thread_id: str) -> None:
        from foldline.kernel.run.event_loop import ASYNC

        await ASYNC.io(self.delete_thread, thread_id)
