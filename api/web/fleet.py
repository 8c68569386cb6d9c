"""The operations on queues and versions."""

from itertools import islice
from typing import Annotated

from msgspec import UNSET, Meta, UnsetType

from foldline import deploys
from foldline._versions import LeftRun, VersionInUse
from foldline.kernel.errors import InvalidArgument
from foldline.queues import Queue, QueueStatus
from foldline.web.changing import Changed, Signed, changed, served_graph
from foldline.web.operations import operation
from foldline.web.reading import Event, event_of
from foldline.web.service import Call


class NewLimits(Signed, kw_only=True):
    """A limit that is null or left out is lifted. `reset` goes back to the limits in the code.

    `pause` lets workers take no run until the next change.
    """

    name: str
    concurrency: int | UnsetType | None = UNSET
    per_key: int | UnsetType | None = UNSET
    rate: str | UnsetType | None = UNSET
    reset: bool = False
    pause: bool = False


class GraphChange(Signed, kw_only=True):
    """`graph` may be left out if only one is served. With `dry_run`, nothing is changed."""

    graph: str | None = None
    dry_run: bool = False


@operation("GET", "/api/queues")
def list_queues(call: Call) -> list[QueueStatus]:
    """The queues that hold runs, or whose limits an operator has set."""
    return call.log.queues()


@operation("POST", "/api/queues")
def limit_queue(call: Call, body: NewLimits) -> list[QueueStatus]:
    """Replaces all of a queue's limits, also for the runs that are in it."""
    given = {name: getattr(body, name) for name in ("concurrency", "per_key", "rate")}
    limits = {name: limit for name, limit in given.items() if limit is not UNSET}
    if body.reset + body.pause + bool(limits) != 1:
        raise InvalidArgument(
            'send either "reset": true, "pause": true, or one or more of concurrency, per_key and rate'
        )
    call.log.limit_queue(
        Queue(body.name, **limits) if limits else body.name, *body.by(call), pause=body.pause
    )
    return call.log.queues()


@operation("GET", "/api/queue-audit")
def audit_queue(call: Call, name: str) -> list[Event]:
    """Who changed a queue's limits, in order."""
    return [event_of(entry, short=False) for entry in call.log.audit_queue(name)]


@operation("GET", "/api/versions")
def list_versions(call: Call, graph: str | None = None) -> list[VersionInUse]:
    """Which versions of each graph the live threads need. It opens each of them."""
    return call.log.versions(graph)


@operation("GET", "/api/left-runs")
def list_left_runs(
    call: Call, graph: str | None = None, limit: Annotated[int, Meta(ge=1, le=1000)] = 100
) -> list[LeftRun]:
    """Runs that are due, and that a worker has left to newer code."""
    return list(islice(call.log.left_runs(graph), limit))


@operation("POST", "/api/threads/{thread_id}/hand-back")
def hand_back_thread(call: Call, thread_id: str, body: Signed) -> Changed:
    """After a rollback: lets code of any version advance the thread's run."""
    call.log.hand_back(thread_id, *body.by(call))
    return changed(call, thread_id)


@operation("POST", "/api/hand-back")
def hand_back_all(call: Call, body: GraphChange) -> deploys.Changes:
    """After a rollback: lets this server's version of the graph advance the runs of newer code."""
    return deploys.hand_back(served_graph(call, body.graph), *body.by(call), dry_run=body.dry_run)


@operation("POST", "/api/migrate-state")
def migrate_state(call: Call, body: GraphChange) -> deploys.Changes:
    """Applies the migrations of this server's version of the graph to its live threads."""
    return deploys.migrate_state(served_graph(call, body.graph), *body.by(call), dry_run=body.dry_run)
