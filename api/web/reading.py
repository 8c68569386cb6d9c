"""The operations that only read."""

from dataclasses import replace
from datetime import datetime
from itertools import islice
from operator import attrgetter
from typing import Annotated, Any

from msgspec import Meta, Struct
from starlette.responses import Response

from foldline.kernel.control import micros_at, moment
from foldline.kernel.errors import NotFound
from foldline.kernel.model import Status, checked_id, checked_thread_id
from foldline.projections.audit import AuditEvent
from foldline.projections.brief import brief, brief_effect, brief_interrupt
from foldline.projections.inbox import Need
from foldline.projections.spreadsheet import audit_csv
from foldline.projections.statistics import Statistics
from foldline.projections.threads import ThreadDetails, ThreadSummary
from foldline.web.access import Role, prefix_of
from foldline.web.audits import page_of
from foldline.web.cases import Inbox
from foldline.web.histories import Checkpoint
from foldline.web.operations import describe, operation
from foldline.web.paging import bookmark, place_of
from foldline.web.service import Call

Limit = Annotated[int, Meta(ge=1, le=1000)]
Offset = Annotated[int, Meta(ge=0, lt=2**53)]
After = Annotated[str | None, Meta(description="The `next` of the page before.")]
Brief = Annotated[bool, Meta(description="Cut large values short, with a mark at each cut.")]

_BRIEF_ITEMS = 200


class Session(Struct):
    name: str | None
    role: Role
    by: str
    graphs: list[str]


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
    return Session(call.caller.name, call.caller.role, call.caller.by, list(call.service.graphs))


@operation("GET", "/api/counts")
def count_threads(call: Call) -> dict[str, int]:
    """How many threads have each status."""
    return call.log.counts()


@operation("GET", "/api/threads")
def list_threads(
    call: Call,
    status: Status | None = None,
    graph: str | None = None,
    older_than: Annotated[float, Meta(ge=0, le=1e9, description="Seconds in this status.")] | None = None,
    newest_first: bool = False,
    after: After = None,
    limit: Limit = 100,
) -> Threads:
    """Threads by how long they have had their status, longest first."""
    last = None
    if after:
        since, thread_id = place_of(after)
        last = ThreadSummary(thread_id, "", "", moment(since), None)
    threads = call.log.threads(status, graph, older_than, newest_first=newest_first, after=last)
    page = list(islice(threads, limit))
    more = next(threads, None) is not None
    return Threads(page, bookmark(micros_at(page[-1].since), page[-1].thread_id) if more else None)


@operation("GET", "/api/threads/{thread_id}")
def get_thread(call: Call, thread_id: str, brief: Brief = False) -> ThreadDetails:
    """A thread's status, values, open interrupts and effects.

    With `brief`, only the first 200 interrupts, and the last 200 effects with those in doubt.
    """
    thread = call.log.thread(thread_id, json=True)
    return _brief_thread(thread) if brief else thread


def _brief_thread(thread: ThreadDetails) -> ThreadDetails:
    older, newest = thread.effects[:-_BRIEF_ITEMS], thread.effects[-_BRIEF_ITEMS:]
    doubts = [effect for effect in older if effect.status == "in_doubt"][:_BRIEF_ITEMS]
    return replace(
        thread,
        values=_brief_values(thread.values),
        interrupts=list(map(brief_interrupt, thread.interrupts[:_BRIEF_ITEMS])),
        effects=list(map(brief_effect, doubts + newest)),
        error=brief(thread.error),
    )


def _brief_values(values: dict[str, Any]) -> dict[str, Any]:
    return {key: brief(value) for key, value in values.items()}


@operation("GET", "/api/threads/{thread_id}/events")
def list_events(
    call: Call, thread_id: str, offset: Offset | None = None, limit: Limit = 100, brief: Brief = False
) -> Events:
    """A stretch of a thread's events, oldest first. Without `offset`, the last ones."""
    with call.service.histories.of(thread_id) as history:
        total = history.events
        offset = max(total - limit, 0) if offset is None else offset
        entries = history.trail(offset, limit)
    return Events([event_of(entry, brief) for entry in entries], offset, total)


@operation("GET", "/api/threads/{thread_id}/checkpoint")
def get_checkpoint(
    call: Call, thread_id: str, number: Offset | None = None, brief: Brief = False
) -> Checkpoint:
    """The state at a checkpoint, what its step changed, and the graph with the way taken to there.

    Checkpoints are numbered from 0. Without `number`, the one at which the thread stands.
    """
    with call.service.histories.of(thread_id) as history:
        checkpoint = history.checkpoint(number)
    return _brief_checkpoint(checkpoint) if brief else checkpoint


def _brief_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    checkpoint.values = _brief_values(checkpoint.values)
    for change in checkpoint.changes:
        change.before, change.after = brief(change.before), brief(change.after)
    return checkpoint


@operation("GET", "/api/audit/{request_id}")
def get_audit(
    call: Call, request_id: str, offset: Offset = 0, limit: Limit = 1000, brief: Brief = False
) -> Audit:
    """A request's events from all of its threads, in order."""
    threads = _threads_of(call, request_id)
    entries, total = page_of(
        call.service.histories, checked_id(request_id, "request id"), threads, offset, limit
    )
    return Audit([event_of(entry, brief) for entry in entries], offset, total, threads)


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
    call: Call, need: Need = "answer", graph: str | None = None, after: After = None, limit: Limit = 25
) -> Inbox:
    """Threads that need a person to answer, resolve or retry, longest first. Large values are cut short.

    Where many threads are stuck, a page may be short or empty and still have a `next`.
    """
    return call.service.cases.page(need, _graph(graph), after, limit)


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
    """A cheap mark that changes whenever the log does, or one thread."""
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
