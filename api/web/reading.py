"""The operations that only read."""

from dataclasses import replace
from datetime import datetime
from itertools import islice
from operator import attrgetter
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import asdict
from starlette.responses import Response

from foldline._inputs.json_text import where_from_json
from foldline._search.filters import Filter
from foldline.kernel.control import micros_at, moment
from foldline.kernel.decide import no_thread
from foldline.kernel.errors import NotFound
from foldline.kernel.log import public
from foldline.kernel.model import STATUSES, Status, checked_id, checked_thread_id
from foldline.projections.audit import AuditEvent
from foldline.projections.brief import (
    ROOM,
    brief,
    brief_asked_again,
    brief_effect,
    brief_failure,
    brief_interrupt,
)
from foldline.projections.inbox import Need, Voter
from foldline.projections.spreadsheet import audit_csv
from foldline.projections.statistics import Statistics
from foldline.projections.threads import ThreadDetails, ThreadSummary
from foldline.projections.undo import Undo, undo_of
from foldline.tokens import Role
from foldline.web.access import prefix_of
from foldline.web.audits import page_of
from foldline.web.cases import Inbox
from foldline.web.examples import Example, example_result
from foldline.web.histories import Checkpoint, Run
from foldline.web.operations import describe, operation
from foldline.web.paging import decode_cursor, encode_cursor
from foldline.web.search import Matches, search
from foldline.web.service import Call

Limit = Annotated[int, Meta(ge=1, le=1000)]
Offset = Annotated[int, Meta(ge=0, lt=2**53)]
After = Annotated[str | None, Meta(description="The `next` of the page before.")]
Brief = Annotated[bool, Meta(description="Cut large values short, with a mark at each cut.")]
Most = Annotated[int, Meta(ge=1, lt=2**31)]
OlderThan = Annotated[float, Meta(ge=0, le=1e9, description="Seconds in this status.")] | None
Where = Annotated[str | None, Meta(description='A JSON object of indexed keys: {"amount": {"$gte": 100}}')]
ErrorText = Annotated[str | None, Meta(description="A part of the error's type or message.")]
QueueName = Annotated[str | None, Meta(description="Only the unfinished runs of this queue.")]
Room = Annotated[int, Meta(ge=1000, lt=2**40, description="With `brief`, the bytes per value.")]


class ThreadQuery(Struct):
    """The parameters that choose threads."""

    status: Status | None = None
    graph: str | None = None
    older_than: OlderThan = None
    where: Where = None
    error: ErrorText = None
    queue: QueueName = None

    def given(self) -> dict[str, Any]:
        """As keyword arguments of `Log.threads`."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return given if self.where is None else given | {"where": where_from_json(self.where)}


class Session(Struct):
    name: str | None
    role: Role
    by: str
    graphs: list[str]
    roles: list[str]  # for approvals; without a name, one cannot vote


class Threads(Struct):
    threads: list[ThreadSummary]
    next: str | None


class Event(Struct):
    type: str
    thread_id: str
    at: datetime
    request_id: str
    position: int
    node: str | None
    path: tuple[str, ...]
    key: str | None
    actor: str | None
    comment: str | None
    checkpoint: str | None
    compensation: str | None
    data: dict[str, Any]


class Events(Struct):
    events: list[Event]
    offset: int
    total: int


class Audit(Events):
    threads: list[str]
    runs: list[Run]  # how far the request got in each of them


_event_fields = attrgetter(*Event.__struct_fields__)


def event_of(entry: AuditEvent, short: bool) -> Event:
    event = Event(*_event_fields(entry))
    if short:
        event.data = {name: brief(value, 4000) for name, value in event.data.items()}
    return event


def _graph(name: str | None) -> str | None:
    return None if name is None else checked_id(name, "graph name")


@operation("GET", "/api/session")
def get_session(call: Call) -> Session:
    """Who you are, and which graphs can be started."""
    caller = call.caller
    return Session(caller.name, caller.role, caller.by, list(call.service.graphs), list(caller.roles))


@operation("GET", "/api/counts")
def count_threads(call: Call, query: ThreadQuery, most: Most | None = None) -> dict[str, int]:
    """How many threads have each status.

    With a filter, they are counted by reading their list; `most` ends each count at that number.
    """
    chosen = query.given()
    matching = Filter(call.log.event_store, **chosen)
    if most is None or matching.is_empty:
        return matching.counts()
    if chosen.keys() <= {"graph", "older_than"}:
        lists = {each: call.log.threads(each, **chosen) for each in STATUSES}
        return {each: sum(1 for _ in islice(threads, most)) for each, threads in lists.items()}
    return {each: min(count, most) for each, count in matching.counts().items()}


@operation("GET", "/api/search")
def search_ids(call: Call, text: str, after: After = None, limit: Limit = 100) -> Matches:
    """The request and the thread with this id, and the threads whose ids begin with it.

    In a large log a page may be short or empty and still have a `next`.
    """
    return search(call, text, after, limit)


@operation("GET", "/api/threads")
def list_threads(
    call: Call, query: ThreadQuery, newest_first: bool = False, after: After = None, limit: Limit = 100
) -> Threads:
    """Threads by how long they have had their status, longest first."""
    last = None
    if after:
        since, thread_id = decode_cursor(after)
        last = ThreadSummary(thread_id, "", "", moment(since), None)
    threads = call.log.threads(**query.given(), newest_first=newest_first, after=last)
    page = list(islice(threads, limit))
    more = next(threads, None) is not None
    return Threads(page, encode_cursor(micros_at(page[-1].since), page[-1].thread_id) if more else None)


@operation("GET", "/api/threads/{thread_id}")
def get_thread(
    call: Call, thread_id: str, brief: Brief = False, most: Most = 200, room: Room = ROOM
) -> ThreadDetails:
    """A thread's status, values, open interrupts, effects and failures.

    With `brief`, each list has at most `most` items: the first interrupts and failures, the last effects,
    and as many older effects that are in doubt.
    """
    thread = call.log.thread(thread_id, json=True)
    return _brief_thread(thread, most, room) if brief else thread


def _brief_thread(thread: ThreadDetails, most: int, room: int) -> ThreadDetails:
    older, newest = thread.effects[:-most], thread.effects[-most:]
    doubts = [effect for effect in older if effect.status == "in_doubt"]
    return replace(
        thread,
        values=_brief_values(thread.values, ROOM),
        interrupts=[brief_interrupt(interrupt, room) for interrupt in thread.interrupts[:most]],
        effects=list(map(brief_effect, doubts[:most] + newest)),
        asked_again=brief_asked_again(thread.asked_again, thread.interrupts[:most]),
        signals=[replace(signal, value=brief(signal.value)) for signal in thread.signals[:most]],
        error=brief(thread.error),
        failures=list(map(brief_failure, thread.failures[:most])),
    )


def _brief_values(values: dict[str, Any], room: int) -> dict[str, Any]:
    return {key: brief(value, room) for key, value in values.items()}


@operation("GET", "/api/threads/{thread_id}/decisions")
def list_decisions(call: Call, thread_id: str, after: Offset = 0, limit: Limit = 20) -> list[Event]:
    """The answers, verdicts, retries, cancels and edits past the thread's `position` given as `after`."""
    with call.service.histories.of(thread_id) as history:
        return [event_of(entry, True) for entry in history.decisions(after, limit)]


@operation("GET", "/api/threads/{thread_id}/children")
def get_child_statuses(call: Call, thread_id: str, limit: Limit = 200) -> dict[str, str]:
    """The status of each child that has neither finished nor been cancelled, by its id."""
    live = (
        child for child in call.log.thread(thread_id, json=True).children if child.end in (None, "failed")
    )
    heads = (call.log.event_store.head(child.thread_id) for child in islice(live, limit))
    return {head.thread_id: public(head.status) for head in heads if head}


@operation("GET", "/api/threads/{thread_id}/undo")
def preview_cancel(call: Call, thread_id: str) -> Undo:
    """What a cancel would undo, and what would stay, with the `etag` to send along with it."""
    thread = call.log.event_store.load(checked_thread_id(thread_id)).thread
    if not thread.position:
        raise no_thread(thread_id)
    return undo_of(thread)


@operation("GET", "/api/threads/{thread_id}/example")
def get_example(call: Call, thread_id: str, effect: str) -> Example:
    """What calls of this name returned before, in this thread or in its graph's latest finished ones."""
    return example_result(call.log.event_store, checked_thread_id(thread_id), effect)


@operation("GET", "/api/threads/{thread_id}/events")
def list_events(
    call: Call, thread_id: str, offset: Offset | None = None, limit: Limit = 100, brief: Brief = False
) -> Events:
    """A page of a thread's events, oldest first. Without `offset`, the last ones."""
    with call.service.histories.of(thread_id) as history:
        total = history.events
        offset = max(total - limit, 0) if offset is None else offset
        entries = history.trail(offset, limit)
    return Events([event_of(entry, brief) for entry in entries], offset, total)


@operation("GET", "/api/threads/{thread_id}/checkpoint")
def get_checkpoint(
    call: Call, thread_id: str, number: Offset | None = None, brief: Brief = False, room: Room = ROOM
) -> Checkpoint:
    """The state at a checkpoint, what its step changed, and the graph with the path taken to there.

    Checkpoints are numbered from 0. Without `number`, the one at which the thread stands.
    """
    with call.service.histories.of(thread_id) as history:
        checkpoint = history.checkpoint(number)
    return _brief_checkpoint(checkpoint, room) if brief else checkpoint


def _brief_checkpoint(checkpoint: Checkpoint, room: int) -> Checkpoint:
    checkpoint.values = _brief_values(checkpoint.values, room)
    for change in (*checkpoint.changes, *checkpoint.pending):
        change.before, change.after = brief(change.before), brief(change.after)
    return checkpoint


@operation("GET", "/api/audit/{request_id}")
def get_audit(
    call: Call, request_id: str, offset: Offset = 0, limit: Limit = 1000, brief: Brief = False
) -> Audit:
    """A request's events from all of its threads, in order."""
    threads = _threads_of(call, request_id)
    entries, total, runs = page_of(
        call.service.histories, checked_id(request_id, "request id"), threads, offset, limit
    )
    return Audit([event_of(entry, brief) for entry in entries], offset, total, threads, runs)


@operation("GET", "/api/audit/{request_id}/csv", media_type="text/csv")
def export_audit(call: Call, request_id: str) -> Response:
    """A request's events as CSV that is safe to open in a spreadsheet."""
    _threads_of(call, request_id)
    headers = {"Content-Disposition": 'attachment; filename="audit.csv"'}
    return Response("".join(audit_csv(call.log.audit(request_id))), headers=headers, media_type="text/csv")


def _threads_of(call: Call, request_id: str) -> list[str]:
    if threads := call.log.threads_of(request_id):
        return threads
    raise NotFound(f"the log has no request {request_id}")


@operation("GET", "/api/inbox")
def get_inbox(
    call: Call,
    need: Need = "answer",
    graph: str | None = None,
    after: After = None,
    limit: Limit = 25,
    per_thread: Most = 20,
    mine: Annotated[bool, Meta(description="Leave out the approvals on which you cannot vote.")] = False,
) -> Inbox:
    """Threads that need a person to answer, resolve or retry, longest first. Large values are cut short.

    A thread has its first `per_thread` questions and doubts, and `more` counts the rest.
    Where many threads are stuck, a page may be short or empty and still have a `next`.
    """
    voter = Voter(call.caller.name, call.caller.roles) if mine else None
    return call.service.cases.page(need, _graph(graph), after, limit, per_thread, voter)


@operation("GET", "/api/statistics")
def get_statistics(
    call: Call, seconds: Annotated[int, Meta(ge=60, le=366 * 86400)] = 86400, graph: str | None = None
) -> Statistics:
    """Throughput, failures and waiting time over the last `seconds`, in all and per node.

    If `whole` is false, only the newest part has been read; asking again reaches further back.
    """
    return call.service.activity.report(seconds, _graph(graph))


@operation("GET", "/api/version")
def get_version(call: Call, thread_id: str | None = None) -> dict[str, str]:
    """A value that is cheap to read and changes whenever the log does, or one thread."""
    if thread_id is None:
        return {"version": call.log.feed_end()}
    head = call.log.event_store.head(checked_thread_id(thread_id))
    return {"version": str(head.position if head else 0)}


@operation("GET", "/api/openapi.json")
def get_description(call: Call) -> dict[str, Any]:
    """This description."""
    return describe(prefix_of(call.request))


@operation("GET", "/metrics", media_type="text/plain")
def get_metrics(call: Call) -> Response:
    """Metrics for Prometheus."""
    from foldline.metrics import CONTENT_TYPE, prometheus

    return Response(prometheus(call.log), media_type=CONTENT_TYPE)
