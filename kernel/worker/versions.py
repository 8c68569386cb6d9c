"""Which runs a worker must leave to newer code."""

from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.queues import Entry
from foldline.kernel.model.thread import Thread
from foldline.kernel.plan.graph import Plan


def needs_newer_code(store: EventStore, plan: Plan, run: Thread | Entry) -> bool:
    """Declared versions decide. Where they are equal, the shape that the log saw first is the older."""
    if run.version is None or run.graph != plan.name:
        return False
    if run.version != plan.declared_version or run.shape == plan.version:
        return run.version > plan.declared_version
    own, other = (
        store.with_retry(store.shape_order.first_use, plan.name, shape) for shape in (plan.version, run.shape)
    )
    # Format 1 did not record when a shape was first used.
    return own is not None and own < (run.shape_at if other is None else other)
