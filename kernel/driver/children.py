"""Spawning threads from a node, and waiting for their ends.

A child is named in its parent's log before it is started, so that a cancel or an erasure finds it.
Both commits are made beside the node, which waits for them only when it ends or pauses.
"""

from collections.abc import Callable
from typing import Any

from foldline.kernel.concurrency.executor import finish
from foldline.kernel.concurrency.executors import BLOCKING
from foldline.kernel.decide import children
from foldline.kernel.driver import identity, signals
from foldline.kernel.driver.context import Context, wrappers_around
from foldline.kernel.errors import FoldlineError, NotFound, StateConflict
from foldline.kernel.log.batching import edit_each
from foldline.kernel.log.readonly import REPLAYING
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.fold.steps import resolved
from foldline.kernel.model.ids import MAX_ID, TRACE, call_id, hashed
from foldline.kernel.plan.evolving import output_of
from foldline.kernel.plan.graph import EXACT, Plan
from foldline.kernel.plan.updates import input_of, reduced_input
from foldline.kernel.values import Stored, digest

Start = tuple[Plan, e.ChildSpawned, e.RunStarted]


def spawn(context: Context, plan: Plan, input: Any, thread_id: str | None, on_cancel: e.OnCancel) -> str:
    """Gives the child's id."""
    run, thread = context.loop.run, context.thread
    writes, defaults = input_of(plan, EXACT, {}, input)
    content = hashed(plan.name, thread_id, digest({key: value for key, value, _ in resolved({}, writes)}))
    slot = identity.take_slot(context, f"=spawn#{content[:16]}")
    token = hashed(thread.id, thread.seed, context.id, slot)
    id = thread_id or f"{thread.id[: MAX_ID - 21]}~{token[:20]}"
    known = context.thread.children.get(id)
    signals.share_session(context)
    if known and known.spawned.token != token:
        raise StateConflict(f"{context.where} cannot spawn {id}: its thread has a child of that id already")
    event = e.RunStarted(writes, thread.request or thread.id, None, defaults, thread.config)
    if not (known and known.started):
        event = reduced_input(plan, {}, event)
    if known is None and thread.spawned:
        finish(identity.require_no_other_child(context, BLOCKING, plan.name))
    identity.keep_caught_failures(context)
    context.forget_failures()
    if not (known and known.started):
        spawned = e.ChildSpawned(context.id, slot, id, plan.name, token, on_cancel)
        with wrappers_around(context, "spawn", plan.name):
            run.session.note(children.spawn, spawned)
        with run.lock:
            idle, context.starts = context.starts is None, context.starts or []
            context.starts.append((plan, spawned, event))
        if idle:
            context.busy.append(BLOCKING.spawn(_start_all(context)))
    return id


async def _start_all(context: Context) -> None:
    """Children that are spawned while others are being started share the next commits."""
    run = context.loop.run
    try:
        while True:
            with run.lock:
                starts = context.starts
                context.starts = [] if starts else None
            if not starts:
                return
            await _start(context, starts)
    except BaseException as error:
        context.fatal = context.fatal or error


async def _start(context: Context, starts: list[Start]) -> None:
    run, store = context.loop.run, context.loop.run.event_store

    def named(tx: Tx) -> list[Start]:
        logged = tx.thread.children
        return [start for start in starts if start[1].thread in logged and not tx.thread.undo]

    starts = await run.submit(BLOCKING, named)
    if store is None or REPLAYING.get():
        return
    arguments: dict[str, tuple[Plan, e.ParentLinked, e.RunStarted, Stored]] = {}
    trace = context.thread.notes.get(TRACE)
    for plan, spawned, event in starts:
        store.save_plan(plan)
        link = e.ParentLinked(context.thread.id, spawned.token, output_of(plan), spawned.on_cancel)
        if arguments.setdefault(spawned.thread, (plan, link, event, trace))[1].token != link.token:
            raise StateConflict(f"{context.where} spawns two threads with the id {spawned.thread}")
    for id, request in edit_each(store, children.start, arguments, likely_new=True).items():
        if request.error is None:
            run.session.note(children.confirm_start, id)
        else:
            context.fatal = context.fatal or request.error


def result(context: Context, thread_id: str, error_of: Callable[[e.End], FoldlineError]) -> e.End:
    """The child's end, if it is done; otherwise its error is raised, or the task pauses.

    A failure that the node catches holds on replay. One that escapes does not, so the child can be retried.
    """
    slot = identity.take_slot(context, f"=result#{hashed(thread_id)[:16]}")
    signals.share_session(context)
    thread, call = context.thread, call_id(context.id, slot)
    child, seen = thread.children.get(thread_id), thread.recorded.get(call)
    end = e.End(*seen) if seen else child.end if child else None
    wait, _ = signals.wait_of(context, slot, kind="child", value={"child": thread_id})
    if end is None:
        noted = (event.thread for (event,) in context.loop.run.session.noted(children.spawn))
        if child is None and thread_id not in noted and thread_id not in context.thread.children:
            raise NotFound(f"{context.where} waits for {thread_id}, which its thread has not spawned")
        signals.pause(context, wait)
    if end.status == "done":
        return end
    if not seen:
        context.note(e.ValueRecorded(context.id, slot, [end.status, end.value]))
    error = error_of(end)
    context.failure = context.failure or (error, call, seen is not None)
    raise error
