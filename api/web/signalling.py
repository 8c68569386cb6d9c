"""Sending a signal, and waiting for a thread's result."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from foldline._results import Outcome, outcome
from foldline.kernel.concurrency import async_executor
from foldline.web.changing import Changed, changed
from foldline.web.operations import operation
from foldline.web.service import Call


class Sending(Struct, kw_only=True, forbid_unknown_fields=True):
    """With `create`, a thread that is not yet started keeps the signal. Otherwise it is not found."""

    name: str
    value: Any = None
    id: str | None = None
    actor: str | None = None
    create: bool = False


class Signalled(Changed):
    duplicate: bool


@operation("POST", "/api/threads/{thread_id}/signal")
def signal_thread(call: Call, thread_id: str, body: Sending) -> Signalled:
    """Puts a signal in the thread's inbox. One whose `id` the thread has had changes nothing."""
    actor = call.caller.actor(body.actor)
    new = call.log.signal(thread_id, body.name, body.value, id=body.id, actor=actor, create=body.create)
    return Signalled(thread_id, changed(call, thread_id).status, not new)


@operation("GET", "/api/threads/{thread_id}/result")
async def get_result(call: Call, thread_id: str, timeout: Annotated[float, Meta(ge=0, le=60)] = 0) -> Outcome:
    """The thread's final values, or why it has none. It waits up to `timeout` seconds for the end."""
    return await outcome(call.log.event_store, async_executor(), thread_id, timeout)
