"""`audit` and `tail`: events, each on one line."""

import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from foldline.cli.opening import open_log
from foldline.cli.options import AsJson, LogUrl
from foldline.cli.output import (
    Styled,
    Table,
    as_json,
    brief,
    limits_of,
    note,
    print_json_array,
    table,
    write,
    write_utf8,
)
from foldline.kernel.errors import InvalidArgument, NotFound
from foldline.kernel.model import events as e
from foldline.projections.audit import AuditEvent, QueueLimited
from foldline.projections.ledger import described
from foldline.projections.spreadsheet import audit_csv

Everything = Annotated[bool, typer.Option("--all", help="Add the bookkeeping events.")]

_HEADERS = ("time", "node", "event", "effect key", "checkpoint", "actor", "compensation", "detail")
_FIELDS = (
    *("at", "request_id", "thread_id", "position", "path", "node", "type", "key"),
    *("checkpoint", "actor", "comment", "compensation", "data"),
)
_COLOURS = {
    **dict.fromkeys(("NodeFailed", "RunFailed", "EffectFailed", "EffectInDoubt", "EffectDisputed"), "red"),
    **dict.fromkeys(("Interrupted", "Claimed", "CancelRequested", "RunAborted", "RunCancelled"), "yellow"),
    **dict.fromkeys(("Resumed", "EffectCompleted", "RunCompleted"), "green"),
}


def audit(
    request_id: Annotated[
        str | None, typer.Argument(metavar="REQUEST_ID", help="For a run without one, its thread's id.")
    ] = None,
    queue: Annotated[
        str | None, typer.Option(metavar="NAME", help="In place of a request: the changes by limit-queue.")
    ] = None,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV that is safe in a spreadsheet.")] = False,
    everything: Everything = False,
    url: LogUrl = None,
    json: AsJson = False,
) -> None:
    """Print what happened to a request, one line per event."""
    if csv and json:
        raise InvalidArgument("give either --csv or --json")
    if (request_id is None) == (queue is None):
        raise InvalidArgument("give either REQUEST_ID or --queue. See: foldline audit --help")
    with open_log(url) as log:
        if request_id is None:
            if not (events := log.audit_queue(queue or "")):
                raise NotFound(f"no operator has changed the limits of a queue {queue}")
        elif not (events := log.audit(request_id, everything=everything)):
            hint = ""
            if request_id in log.threads_of(request_id):
                requests = dict.fromkeys(event.request_id for event in log.events(request_id))
                hint = f". The thread of that id holds the requests {', '.join(list(requests)[-10:])}"
            raise NotFound(f"the log has no request {request_id}{hint}")
    if csv:
        write_utf8(audit_csv(events))
    elif json:
        print_json_array(map(_record, events))
    else:
        print_events(events, headed=sys.stdout.isatty())


def print_events(events: Sequence[AuditEvent], *, headed: bool, indent: str = "") -> None:
    headers: Sequence[str] = _HEADERS
    rows: Iterable[Sequence[object]] = map(_row, events)
    if len({event.thread_id for event in events}) > 1:
        headers = (*_HEADERS[:-1], "thread", "detail")
        rows = ((*row[:-1], event.thread_id, row[-1]) for event, row in zip(events, rows, strict=True))
    table(headers if headed else (), rows, indent=indent)


def tail(
    thread_id: Annotated[
        str | None, typer.Argument(metavar="THREAD", help="Only the events of this thread, or request.")
    ] = None,
    from_start: Annotated[bool, typer.Option("--from-start", help="Begin at the log's first event.")] = False,
    after: Annotated[
        str | None, typer.Option("--after", metavar="CURSOR", help="Go on from a cursor that --json gave.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow/--no-follow", help="Wait for more events.")] = True,
    everything: Everything = False,
    url: LogUrl = None,
    json: AsJson = False,
) -> None:
    """Print events as they are logged, until Ctrl-C. With --json, one object per line."""
    if from_start and after is not None:
        raise InvalidArgument("give either --from-start or --after")
    with open_log(url, long_running=follow) as log:
        if after is None and follow and not from_start:
            after = log.feed_end()
            note("Waiting for events. Ctrl-C stops.")
        lines = Table(widths=(0, 10, 14, 15, 14, 6))
        for event in log.feed(after, follow=follow, everything=everything):
            if thread_id not in (None, event.thread_id, event.request_id):
                continue
            if json:
                write(as_json(_record(event) | {"cursor": event.cursor}) + "\n")
            else:
                lines.add(
                    [
                        (
                            event.at,
                            event.thread_id,
                            event.node,
                            _type(event),
                            event.key,
                            event.actor,
                            _detail(event),
                        )
                    ]
                )


def _record(event: AuditEvent) -> dict[str, Any]:
    return {name: getattr(event, name) for name in _FIELDS}


def _row(event: AuditEvent) -> Sequence[object]:
    columns = event.key, event.checkpoint, event.actor, event.compensation
    return event.at, event.node, _type(event), *columns, _detail(event)


def _type(event: AuditEvent) -> Styled:
    return Styled(event.type, _COLOURS.get(event.type, ""))


def _detail(entry: AuditEvent) -> str:
    """The event's most informative fields, and its comment."""
    match event := entry.event:
        case e.Interrupted(kind="signal" | "child"):
            gist = f"for {event.value.get('child') or ' or '.join(event.value['signals'])}"
        case e.Signalled():
            gist = f"{event.name} {brief(entry.data['value'], 80)}"
        case e.SignalReceived() | e.SignalReturned():
            gist = event.name
        case e.ChildSpawned() | e.ParentLinked():
            gist = f"thread {event.thread}"
        case e.ChildEnded():
            gist = f"thread {event.thread} is {event.end.status}"
        case e.Interrupted():
            gist = event.name or event.id
        case e.QueueAssigned():
            parts = {"queue": event.queue, "key": event.key, "priority": event.priority}
            gist = ", ".join(f"{name} {part}" for name, part in parts.items() if part)
        case QueueLimited():
            gist = "paused" if event.paused else "the limits in the code" if event.reset else limits_of(event)
        case e.Voted():
            gist = "approved" if event.approved else "rejected"
        case e.Resumed():
            gist = brief(entry.data["value"], 80)
        case e.EffectIntended():
            gist = entry.data["effect"] + (f", attempt {event.attempt}" if event.attempt > 1 else "")
            gist += ", as a transaction" if event.transaction else ""
        case e.CancelRequested(compensate=False):
            gist = "without compensation"
        case e.EffectCompleted(by="reconcile"):
            gist = "found by reconcile"
        case e.NodeFailed() | e.RunFailed() | e.EffectFailed() | e.AttemptFailed():
            gist = described(event.error) or ""
        case e.EffectInDoubt() | e.EffectDisputed() | e.RunAborted():
            gist = event.reason
        case e.EffectReused():
            gist = f"from thread {event.source}"
        case e.Claimed():
            gist = f"by process {event.owner.partition('.')[0]}"
        case _:
            gist = ""
    return ": ".join(filter(None, (gist[:300], entry.comment)))
