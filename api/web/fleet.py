"""The operations on queues and versions."""

from itertools import islice
from typing import Annotated

from msgspec import Meta

from foldline._versions import LeftRun, VersionInUse
from foldline.queues import QueueStatus
from foldline.web.changing import Changed, QueueSpec, Signed, changed
from foldline.web.operations import operation
from foldline.web.service import Call


class NewLimits(QueueSpec, kw_only=True):
    """With `reset`, the queue goes back to the limits that its runs were started with."""

    reset: bool = False
    actor: str | None = None


@operation("GET", "/api/queues")
def list_queues(call: Call) -> list[QueueStatus]:
    """The queues that hold runs, or whose limits an operator has set."""
    return call.log.queues()


@operation("POST", "/api/queues")
def limit_queue(call: Call, body: NewLimits) -> list[QueueStatus]:
    """Replaces all of a queue's limits, also for the runs that are in it."""
    call.log.limit_queue(body.name if body.reset else body.queue(), call.caller.actor(body.actor))
    return call.log.queues()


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
