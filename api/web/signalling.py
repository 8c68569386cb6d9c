"""Sending a signal, and waiting for a thread's result."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from foldline._results import Outcome, outcome
from foldline._signalling import signal_rule
from foldline.kernel.concurrency import async_executor
from foldline.kernel.log import edit_shared
from foldline.kernel.model import checked_thread_id
from foldline.web.changing import Changed, changed
from foldline.web.operations import operation
from foldline.web.service import Call


class Sending(Struct, kw_only=True, forbid_unknown_fields=True):
    """With `create`, a thread that is not yet started keeps the signal. Otherwise it is not found.

    With `wait`, an id from the thread's `awaits`, it is refused if that wait has had its signal or has ended.
    """

    name: str
    value: Any = None
    id: str | None = None
    actor: str | None = None
    create: bool = False
    wait: str | None = None


class Signalled(Changed):
    duplicate: bool


@operation("POST", "/api/threads/{thread_id}/signal")
def signal_thread(call: Call, thread_id: str, body: Sending) -> Signalled:
    """Puts a signal in the thread's inbox. One whose `id` the thread has had changes nothing."""
    store, actor = call.log.event_store, call.caller.actor(body.actor)
    rule = signal_rule(store, body.name, body.value, body.id, actor, body.create, body.wait)
    new = edit_shared(store, checked_thread_id(thread_id), rule)
    return Signalled(thread_id, changed(call, thread_id).status, not new)


@operation("GET", "/api/threads/{thread_id}/result")
async def get_result(call: Call, thread_id: str, timeout: Annotated[float, Meta(ge=0, le=60)] = 0) -> Outcome:
    """The thread's final values, or why it has none. It waits up to `timeout` seconds for the end."""
    return await outcome(call.log.event_store, async_executor(), thread_id, timeout)
