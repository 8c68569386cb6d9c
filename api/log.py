"""`connect`, and what can be done with a log without the application's code."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from foldline.adapters.logs.urls import open_backend
from foldline.answers import misfit
from foldline.kernel import events as e
from foldline.kernel.control import NOT_DONE, Duration, micros, micros_at, seconds
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.listing import count_of, place, public
from foldline.kernel.names import checked_id, checked_thread_id, request_label
from foldline.kernel.rules import interrupts, runs
from foldline.kernel.run import editing
from foldline.kernel.run.hosts import async_host
from foldline.kernel.run.journal import edit
from foldline.kernel.run.logbook import Logbook
from foldline.kernel.thread import STATUSES, Thread
from foldline.kernel.values import freeze, plain, register, thaw
from foldline.projections.audit import AuditEvent
from foldline.projections.threads import ThreadDetails, ThreadSummary, details, summary
from foldline.signatures import signed
from foldline.upkeep.charter import admit
from foldline.upkeep.keyring import Keys, envelope_for

if TYPE_CHECKING:
    from eventsourcing.application import NotificationLog

    from foldline.store.log import LogStore
    from foldline.upkeep.exporting import FilePath
    from foldline.upkeep.reports import (
        Erasure,
        Exported,
        Imported,
        Progress,
        Pruned,
        Rebuilt,
        Stats,
        Verification,
    )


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
    return Log(book, url.strip())


class Log:
    def __init__(self, book: Logbook, url: str = "memory:") -> None:
        self.book = book
        self.url = url  # it may hold a password, so it is never shown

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

        return LogStore(self.book)

    # Reading

    def audit(self, request_id: str, *, everything: bool = False) -> list[AuditEvent]:
        """A request's events from all of its threads, in order. `everything` adds the bookkeeping."""
        from foldline.upkeep.auditing import of_request

        request_id = checked_id(request_id, "request id")
        return of_request(self.book, request_id, self.threads_of(request_id), everything)

    def threads_of(self, request_id: str) -> list[str]:
        """The ids of the threads in which a request ran. Runs without an id go by their thread's."""
        book, request_id = self.book, checked_id(request_id, "request id")
        found = set(book.patiently(book.backend.labelled, request_label(request_id)))
        head = book.head(request_id)
        return sorted(found | {request_id} if head and public(head.status) in STATUSES else found)

    def events(self, thread_id: str, *, everything: bool = False) -> Iterator[AuditEvent]:
        """The events of one thread, of all its requests."""
        from foldline.upkeep.auditing import of_thread

        return of_thread(self.book, checked_thread_id(thread_id), everything)

    def thread(self, thread_id: str, *, json: bool = False) -> ThreadDetails:
        """With `json`, values come in a readable form that JSON can hold."""
        thread = self.book.load(checked_thread_id(thread_id)).thread
        if not thread.position:
            raise runs.no_thread(thread.id)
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
        before = None if older_than is None else self._ago(older_than)
        last = place(micros_at(after.since), after.thread_id) if after else None
        statuses = [status] if status else STATUSES
        heads = self.book.heads(*statuses, graph=graph, before=before, after=last, newest_first=newest_first)
        return map(summary, heads)

    def counts(self) -> dict[str, int]:
        """How many threads have each status."""
        counts = self.book.patiently(self.book.backend.counts)
        return {status: count_of(status, counts) for status in STATUSES}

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

    @cached_property
    def notification_log(self) -> "NotificationLog":
        """The feed for eventsourcing's readers, a commit to a notification."""
        from foldline.upkeep.notifications import Notifications

        return Notifications(self.book)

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

    def resolve(
        self,
        key: str,
        result: Any,
        actor: str | None = None,
        comment: str | None = None,
        *,
        attempt: int | None = None,
    ) -> str:
        """Ends a doubt with the call's result, or with NOT_DONE. Gives the id of the effect's thread.

        With `attempt`, the verdict is refused if the doubt is by now about another attempt.
        """
        if attempt is not None and (type(attempt) is not int or attempt < 1):
            raise InvalidArgument(f"attempts are counted from 1; {attempt!r} is none")
        if not isinstance(key, str) or not key:
            raise InvalidArgument(f"an effect's key is text, not {key!r}")
        stored = result if result is NOT_DONE else freeze(result)
        return editing.resolve(self.book, key, stored, *signed(actor, comment), attempt)

    def cancel(self, thread_id: str, actor: str | None = None, comment: str | None = None) -> None:
        """Stops the thread's latest run, finished or not, and has its effects compensated."""
        editing.cancel(self.book, checked_thread_id(thread_id), *signed(actor, comment))

    def retry(self, thread_id: str, actor: str | None = None, comment: str | None = None) -> None:
        """Makes a failed thread ready again."""
        who = signed(actor, comment)
        edit(self.book, checked_thread_id(thread_id), lambda thread, now: runs.retry(thread, *who))

    def erase(self, thread_id: str, actor: str | None = None, comment: str | None = None) -> "Erasure":
        """Destroys the thread's data. A tombstone keeps its id and business keys from being used again."""
        from foldline.upkeep.erasing import erase_thread

        return erase_thread(self.book, checked_thread_id(thread_id), signed(actor, comment))

    def erase_request(
        self,
        request_id: str,
        actor: str | None = None,
        comment: str | None = None,
        *,
        with_others: bool = False,
    ) -> "Erasure":
        """Erases every thread of a request. One that also ran other requests needs `with_others`."""
        from foldline.upkeep.erasing import erase_request

        id = checked_id(request_id, "request id")
        return erase_request(self.book, id, self.threads_of(id), signed(actor, comment), with_others)

    def delete_thread(self, thread_id: str) -> None:
        """Erases the thread, if there is one, and frees its id for a new thread."""
        edit(
            self.book, checked_thread_id(thread_id), lambda thread, now: runs.erase(thread, True, None, None)
        )

    async def adelete_thread(self, thread_id: str) -> None:
        await async_host().io(self.delete_thread, thread_id)

    # Upkeep. Each reads the whole log in bounded memory, beside live writers.

    def verify(self, seal: str | None = None, *, progress: "Progress | None" = None) -> "Verification":
        """Checks every chain and index; with a seal, also that nothing was cut off or rewritten."""
        from foldline.upkeep.verifying import verify

        return verify(self.book, seal, progress)

    def seal(self, *, progress: "Progress | None" = None) -> str:
        """A digest of all commits so far, to keep elsewhere and give to `verify` later."""
        from foldline.upkeep.seals import seal

        return seal(self.book, progress)

    def export(
        self,
        path: "FilePath",
        *,
        threads: Iterable[str] | None = None,
        decrypt: bool = False,
        progress: "Progress | None" = None,
    ) -> "Exported":
        """Writes the log, or `threads`, to a new JSON Lines file. It stays encrypted unless `decrypt`."""
        from foldline.upkeep.exporting import export

        return export(self.book, path, threads, decrypt=decrypt, progress=progress)

    def import_(
        self,
        path: "FilePath",
        *,
        key: Keys | None = None,
        skip_conflicts: bool = False,
        progress: "Progress | None" = None,
    ) -> "Imported":
        """Adds an export to this log, and can be run again. `key` is the file's, if it has another."""
        from foldline.upkeep.importing import import_

        return import_(self.book, path, key, skip_conflicts=skip_conflicts, progress=progress)

    def prune(
        self,
        older_than: Duration,
        archive: "FilePath",
        *,
        graph: str | None = None,
        actor: str | None = None,
        comment: str | None = "pruned",
        progress: "Progress | None" = None,
    ) -> "Pruned":
        """Writes old threads that are done or cancelled to a new file, then erases them."""
        from foldline.upkeep.pruning import prune

        graph = None if graph is None else checked_id(graph, "graph name")
        return prune(self.book, self._ago(older_than), archive, graph, signed(actor, comment), progress)

    def rebuild(self, *, force: bool = False, progress: "Progress | None" = None) -> "Rebuilt":
        """Makes the indexes agree with the commits; with `force`, also where commits were lost."""
        from foldline.upkeep.rebuilding import rebuild

        return rebuild(self.book, force=force, progress=progress)

    def stats(self, *, largest: int = 10, progress: "Progress | None" = None) -> "Stats":
        """What takes the space: by part, graph and status, and the largest threads."""
        from foldline.upkeep.space import stats

        return stats(self.book, largest, progress)

    def _ago(self, older_than: Duration) -> int:
        return max(self.book.clock.now() - micros(seconds(older_than, "older_than", zero=True)), 0)
