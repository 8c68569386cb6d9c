"""`connect`, and what can be done with a log without the application's code."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from foldline._async_forms import async_form, async_iterator_form
from foldline._inputs.schema_errors import schema_error
from foldline._inputs.signatures import signed
from foldline._maintenance.keyring import Keys, envelope_for
from foldline._maintenance.log_identity import admit
from foldline.adapters.logs.urls import open_backend
from foldline.kernel.concurrency import BLOCKING, async_executor, finish
from foldline.kernel.control import NOT_DONE, Duration, Failed, micros_at, seconds
from foldline.kernel.decide import effects, runs
from foldline.kernel.decide import queues as queue_rules
from foldline.kernel.errors import InvalidArgument, StateConflict
from foldline.kernel.log import EventStore, edit, public
from foldline.kernel.model import STATUSES, Thread, Tx, checked_id, checked_thread_id, request_label
from foldline.kernel.values import plain, register, thaw
from foldline.projections.etag import etag

if TYPE_CHECKING:
    from eventsourcing.application import NotificationLog

    from foldline._maintenance.exporting import FilePath
    from foldline._maintenance.reports import (
        Erasure,
        Exported,
        Imported,
        Progress,
        Pruned,
        Rebuilt,
        Stats,
        Verification,
    )
    from foldline._versions import LeftRun, VersionInUse
    from foldline.bulk import Selection
    from foldline.projections.audit import AuditEvent
    from foldline.projections.threads import ThreadDetails, ThreadSummary
    from foldline.queues import Queue, QueueStatus
    from foldline.store.log import LogStore
    from foldline.tokens import Tokens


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
    event_store = EventStore(open_backend(url, create=create), lease=span, envelope=envelope)
    try:
        admit(event_store, create=create)
    except BaseException:
        event_store.close()
        raise
    return Log(event_store, url.strip())


aconnect = async_form(connect)


def _require_match(thread: Thread, if_match: str | None) -> None:
    if if_match is not None and thread.scopes and if_match != etag(thread):
        raise StateConflict(f"thread {thread.id} has changed since it was read, and is now {thread.status}")


class Log:
    """All threads in one database, as `connect` gives it. Its methods need none of your graphs."""

    def __init__(self, event_store: EventStore, url: str = "memory:") -> None:
        self.event_store = event_store
        self.url = url  # it may hold a password, so it is never shown

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.event_store.close()

    async def aclose(self) -> None:
        await async_executor().io(self.close)  # a saver has its own

    @cached_property
    def store(self) -> "LogStore":
        """Long-term memory across threads, kept in this log's database."""
        from foldline.store.log import LogStore

        return LogStore(self.event_store)

    @cached_property
    def tokens(self) -> "Tokens":
        """Personal tokens for the HTTP API: `create`, `list`, `revoke` and `find`."""
        from foldline.tokens import Tokens

        return Tokens(self.event_store)

    # Reading

    def audit(self, request_id: str, *, everything: bool = False) -> list["AuditEvent"]:
        """A request's events from all of its threads, in order. `everything` adds the bookkeeping."""
        from foldline._maintenance.auditing import of_request

        request_id = checked_id(request_id, "request id")
        return of_request(self.event_store, request_id, self.threads_of(request_id), everything)

    def threads_of(self, request_id: str) -> list[str]:
        """The ids of the threads in which a request ran. Runs without an id go by their thread's."""
        event_store, request_id = self.event_store, checked_id(request_id, "request id")
        found = set(event_store.with_retry(event_store.backend.labelled, request_label(request_id)))
        head = event_store.head(request_id)
        return sorted(found | {request_id} if head and public(head.status) in STATUSES else found)

    def events(self, thread_id: str, *, everything: bool = False) -> Iterator["AuditEvent"]:
        """The events of one thread, of all its requests."""
        from foldline._maintenance.auditing import of_thread

        return of_thread(self.event_store, checked_thread_id(thread_id), everything)

    def thread(self, thread_id: str, *, json: bool = False) -> "ThreadDetails":
        """With `json`, values come in a readable form that JSON can hold."""
        from foldline.projections.threads import details

        thread = self.event_store.load(checked_thread_id(thread_id)).thread
        if not thread.position:
            raise runs.no_thread(thread.id)
        return details(thread, plain if json else thaw)

    def threads(
        self,
        status: str | None = None,
        graph: str | None = None,
        older_than: Duration | None = None,
        *,
        where: Mapping[str, Any] | None = None,
        error: str | None = None,
        queue: str | None = None,
        newest_first: bool = False,
        after: "ThreadSummary | None" = None,
    ) -> Iterator["ThreadSummary"]:
        """Threads by how long they have had their status, longest first. Pages are read as needed.

        `where` tests the keys of `compile(search=...)`. `error` is a part of a failure's type or message.
        `queue` gives the unfinished runs that were started in it.
        """
        from foldline._search.filters import Filter
        from foldline.projections.threads import summary

        last = (micros_at(after.since), after.thread_id) if after else None
        matching = Filter(self.event_store, status, graph, older_than, where, error, queue)
        return map(summary, matching.heads(last, newest_first=newest_first))

    def result(self, thread_id: str, timeout: Duration | None = None) -> Any:
        """Waits for the thread's run to end, and gives its values. Raises ThreadFailed or TimeoutError."""
        from foldline._results import result

        return finish(result(self.event_store, BLOCKING, thread_id, timeout))

    async def aresult(self, thread_id: str, timeout: Duration | None = None) -> Any:
        from foldline._results import result

        return await result(self.event_store, async_executor(), thread_id, timeout)

    def counts(
        self,
        status: str | None = None,
        graph: str | None = None,
        older_than: Duration | None = None,
        *,
        where: Mapping[str, Any] | None = None,
        error: str | None = None,
        queue: str | None = None,
    ) -> dict[str, int]:
        """How many threads have each status, of those that `threads` gives for the same filter."""
        from foldline._search.filters import Filter

        return Filter(self.event_store, status, graph, older_than, where, error, queue).counts()

    def feed(
        self, after: str | None = None, *, follow: bool = False, everything: bool = False
    ) -> Iterator["AuditEvent"]:
        """All threads' events past a cursor, read as needed. `follow` waits for more until the log closes."""
        from foldline._maintenance import feed

        return feed.events(self.event_store, after, follow=follow, everything=everything)

    def afeed(
        self, after: str | None = None, *, follow: bool = False, everything: bool = False
    ) -> AsyncIterator["AuditEvent"]:
        from foldline._maintenance import feed

        return feed.aevents(self.event_store, after, follow=follow, everything=everything)

    def feed_end(self) -> str:
        """A cursor from which the feed gives what happens from now on."""
        from foldline._maintenance import feed

        return feed.end(self.event_store)

    @cached_property
    def notification_log(self) -> "NotificationLog":
        """The feed for eventsourcing's readers, a commit to a notification."""
        from foldline._maintenance.notifications import Notifications

        return Notifications(self.event_store)

    # Changing. These append; a worker or `graph.invoke(None, config)` carries on.

    def answer(
        self,
        thread_id: str,
        interrupt_id: str,
        value: Any,
        actor: str | None = None,
        comment: str | None = None,
        *,
        roles: Iterable[str] = (),
    ) -> None:
        """Answers the question with this id or name. On an approval, `actor` votes, and has `roles`."""
        from foldline._answering import answer

        answer(self.event_store, thread_id, interrupt_id, value, actor, comment, roles)

    def signal(
        self,
        thread_id: str,
        name: str,
        value: Any = None,
        *,
        id: str | None = None,
        actor: str | None = None,
        tx: object = None,
        create: bool = True,
    ) -> bool:
        """Puts a signal in the thread's inbox, for `receive`. False if it has had one with this `id`.

        A thread that is not yet started keeps it too, unless `create` is false. With `tx`, the signal is
        stored inside that transaction of the application's.
        """
        from foldline._signalling import send

        return send(self.event_store, thread_id, name, value, id, actor, tx, create)

    def resolve(
        self,
        key: str,
        result: Any,
        actor: str | None = None,
        comment: str | None = None,
        *,
        attempt: int | None = None,
        correct: bool = False,
        if_match: str | None = None,
    ) -> str:
        """Ends a doubt with the call's result, NOT_DONE or Failed(error). Gives the id of its thread.

        With `attempt`, the verdict is refused if the doubt is by now about another attempt.
        With `correct`, it replaces a result that a person gave before. `if_match` is as in `cancel`.
        """
        from foldline.kernel.driver import commands, stored_verdict

        if attempt is not None and (type(attempt) is not int or attempt < 1):
            raise InvalidArgument(f"attempts are counted from 1; {attempt!r} is none")
        if not isinstance(key, str) or not key:
            raise InvalidArgument(f"an effect's key is text, not {key!r}")
        if correct and (result is NOT_DONE or isinstance(result, Failed)):
            raise InvalidArgument("only a result can be corrected, not whether the call happened")
        stored = stored_verdict(result)
        who = signed(actor, comment)

        def verdict(tx: Tx) -> None:
            _require_match(tx.thread, if_match)
            if correct:
                effects.correct(tx, key, stored, *who, schema_error)
            else:
                effects.resolve(tx, key, stored, *who, attempt, schema_error)

        return commands.resolve(self.event_store, key, verdict)

    def cancel(
        self,
        thread_id: str,
        actor: str | None = None,
        comment: str | None = None,
        *,
        compensate: bool = True,
        if_match: str | None = None,
    ) -> None:
        """Stops the thread's latest run, finished or not, and has its effects compensated.

        Without `compensate` nothing is undone, and a compensation that is under way goes no further.
        With `if_match`, the `etag` of `log.thread()`, it is refused if the thread has changed since.
        """
        from foldline.kernel.driver import commands, relay

        who = signed(actor, comment)
        if not isinstance(compensate, bool):
            raise InvalidArgument(f"compensate= must be True or False, not {compensate!r}")

        def decide(tx: Tx) -> bool:
            thread, undo = tx.thread, tx.thread.undo
            if undo is None or undo.aborted or undo.compensates != compensate:  # else it is a repeat
                _require_match(thread, if_match)
            commands.evict_if_dead(tx, self.event_store)
            runs.cancel(tx, *who, compensate)
            return bool(thread.parent or thread.to_cancel)

        if edit(self.event_store, id := checked_thread_id(thread_id), decide):
            relay(self.event_store, id)

    def retry(
        self,
        thread_id: str,
        actor: str | None = None,
        comment: str | None = None,
        *,
        if_match: str | None = None,
    ) -> None:
        """Makes a failed thread ready again. `if_match` is as in `cancel`."""
        who = signed(actor, comment)

        def decide(tx: Tx) -> None:
            thread = tx.thread
            _require_match(thread, if_match)
            runs.retry(tx, *who)

        edit(self.event_store, checked_thread_id(thread_id), decide)

    def erase(
        self, thread_id: str, actor: str | None = None, comment: str | None = None, *, force: bool = False
    ) -> "Erasure":
        """Destroys the thread's data. A tombstone keeps its id and business keys from being used again.

        A thread whose unfinished run has made calls is refused, unless `force`.
        """
        from foldline._maintenance.erasing import erase_thread

        return erase_thread(self.event_store, checked_thread_id(thread_id), signed(actor, comment), force)

    def erase_request(
        self,
        request_id: str,
        actor: str | None = None,
        comment: str | None = None,
        *,
        with_others: bool = False,
        force: bool = False,
    ) -> "Erasure":
        """Erases every thread of a request. One that also ran other requests needs `with_others`."""
        from foldline._maintenance.erasing import erase_request

        id, who = checked_id(request_id, "request id"), signed(actor, comment)
        return erase_request(self.event_store, id, self.threads_of(id), who, with_others, force)

    def delete_thread(self, thread_id: str, *, force: bool = False) -> None:
        """Erases the thread, if there is one, and frees its id for a new thread. `force` is as in `erase`."""
        from foldline._maintenance.erasing import delete_thread

        delete_thread(self.event_store, checked_thread_id(thread_id), force)

    def select(
        self,
        status: str | None = None,
        graph: str | None = None,
        older_than: Duration | None = None,
        *,
        where: Mapping[str, Any] | None = None,
        error: str | None = None,
        queue: str | None = None,
        progress: "Progress | None" = None,
    ) -> "Selection":
        """The threads that `threads` gives, to change all at once: `select(...).plan_retry().apply()`."""
        from foldline._search.filters import Filter
        from foldline.bulk import Selection

        return Selection(
            self.event_store,
            Filter(self.event_store, status, graph, older_than, where, error, queue),
            progress,
        )

    # Queues and versions

    def queues(self) -> list["QueueStatus"]:
        """The queues that hold runs, or whose limits an operator has set."""
        from foldline.queues import statuses

        return self.event_store.with_retry(statuses, self.event_store)

    def limit_queue(
        self,
        queue: "Queue | str",
        actor: str | None = None,
        comment: str | None = None,
        *,
        pause: bool = False,
    ) -> None:
        """Replaces a queue's limits, also for the runs that are in it. Given only its name, undoes that.

        With its name and `pause`, no worker takes a run from it until the next call.
        """
        from foldline.queues import override

        override(self.event_store, queue, pause, *signed(actor, comment))

    def audit_queue(self, name: str) -> list["AuditEvent"]:
        """A `QueueLimited` event for each change that `limit_queue` has made to the queue, in order."""
        from foldline.queues import changes

        return changes(self.event_store, name)

    def versions(self, graph: str | None = None) -> list["VersionInUse"]:
        """Which versions of each graph the live threads need. It opens each of them."""
        from foldline._versions import versions

        return versions(self.event_store, None if graph is None else checked_id(graph, "graph name"))

    def left_runs(self, graph: str | None = None) -> Iterator["LeftRun"]:
        """Runs that are due, and that a worker has left to newer code."""
        from foldline._versions import left_runs

        return left_runs(self.event_store, None if graph is None else checked_id(graph, "graph name"))

    def hand_back(self, thread_id: str, actor: str | None = None, comment: str | None = None) -> None:
        """After a rollback: lets code of any version advance the thread's run."""
        edit(self.event_store, checked_thread_id(thread_id), queue_rules.hand_back, *signed(actor, comment))

    # Maintenance. Each reads the whole log in bounded memory, beside live writers.

    def verify(self, seal: str | None = None, *, progress: "Progress | None" = None) -> "Verification":
        """Checks every chain and index; with a seal, also that nothing was cut off or rewritten."""
        from foldline._maintenance.verifying import verify

        return verify(self.event_store, seal, progress)

    def seal(self, *, progress: "Progress | None" = None) -> str:
        """A digest of all commits so far, to keep elsewhere and give to `verify` later."""
        from foldline._maintenance.seals import seal

        return seal(self.event_store, progress)

    def export(
        self,
        path: "FilePath",
        *,
        threads: Iterable[str] | None = None,
        decrypt: bool = False,
        progress: "Progress | None" = None,
    ) -> "Exported":
        """Writes the log, or `threads`, to a new JSON Lines file. It stays encrypted unless `decrypt`."""
        from foldline._maintenance.exporting import export

        return export(self.event_store, path, threads, decrypt=decrypt, progress=progress)

    def import_(
        self,
        path: "FilePath",
        *,
        key: Keys | None = None,
        skip_conflicts: bool = False,
        progress: "Progress | None" = None,
    ) -> "Imported":
        """Adds an export to this log, and can be run again. `key` is the file's, if it has another."""
        from foldline._maintenance.importing import import_

        return import_(self.event_store, path, key, skip_conflicts=skip_conflicts, progress=progress)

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
        from foldline._maintenance.pruning import prune
        from foldline._search.filters import ago

        graph = None if graph is None else checked_id(graph, "graph name")
        return prune(
            self.event_store,
            ago(self.event_store, older_than),
            archive,
            graph,
            signed(actor, comment),
            progress,
        )

    def rebuild(
        self, *, search: Iterable[str] = (), force: bool = False, progress: "Progress | None" = None
    ) -> "Rebuilt":
        """Makes the indexes agree with the commits; with `force`, also where commits were lost.

        It indexes older threads by keys that were declared since, and by those of `search` in every graph.
        """
        from foldline._maintenance.rebuilding import rebuild

        return rebuild(self.event_store, search, force=force, progress=progress)

    def stats(self, *, largest: int = 10, progress: "Progress | None" = None) -> "Stats":
        """What takes the space: by part, graph and status, and the largest threads."""
        from foldline._maintenance.space import stats

        return stats(self.event_store, largest, progress)

    # The same calls for asyncio

    aaudit = async_form(audit)
    athreads_of = async_form(threads_of)
    athread = async_form(thread)
    acounts = async_form(counts)
    afeed_end = async_form(feed_end)
    aanswer = async_form(answer)
    asignal = async_form(signal)
    aresolve = async_form(resolve)
    acancel = async_form(cancel)
    aretry = async_form(retry)
    aerase = async_form(erase)
    aerase_request = async_form(erase_request)
    adelete_thread = async_form(delete_thread)
    aselect = async_form(select)
    aqueues = async_form(queues)
    alimit_queue = async_form(limit_queue)
    aaudit_queue = async_form(audit_queue)
    aversions = async_form(versions)
    ahand_back = async_form(hand_back)
    averify = async_form(verify)
    aseal = async_form(seal)
    aexport = async_form(export)
    aimport_ = async_form(import_)
    aprune = async_form(prune)
    arebuild = async_form(rebuild)
    astats = async_form(stats)
    aevents = async_iterator_form(events)
    athreads = async_iterator_form(threads)
    aleft_runs = async_iterator_form(left_runs)
