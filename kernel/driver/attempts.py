"""One attempt of a user's function: run it, watch its timeouts, and wait for the calls that it left."""

import contextvars
import sys
import time
import types
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any

from foldline.kernel.concurrency.clock import Clock
from foldline.kernel.concurrency.executor import Executor, flow, running_loop
from foldline.kernel.concurrency.executors import async_executor
from foldline.kernel.concurrency.task_group import Limit, TaskGroup, Work
from foldline.kernel.control import GraphBubbleUp, ParentCommand, RetryPolicy, TimeoutPolicy
from foldline.kernel.driver import signals
from foldline.kernel.driver.context import CURRENT, Context, Halt, wrappers_around
from foldline.kernel.errors import NodeCancelledError, NodeTimeoutError
from foldline.kernel.model.fold import Tx
from foldline.kernel.plan.graph import Action


def pause_before_retry(
    policies: Sequence[RetryPolicy], error: Exception, attempts: int, clock: Clock
) -> float | None:
    """Seconds until the next attempt, or None if there is to be none. The first policy that fits decides."""
    policy = next((policy for policy in policies if policy.covers(error)), None)
    return policy.pause(attempts, clock.chance()) if policy and attempts < policy.max_attempts else None


async def attempt(
    executor: Executor,
    context: Context,
    kind: str,
    action: Action,
    input: Any,
    timeout: TimeoutPolicy | None = None,
    supervisor: TaskGroup | None = None,
) -> Any:
    """Calls the function once. If it was paused or stopped, Halt is raised even if it caught that.

    With a supervisor, whoever stops the context and wakes that group has the function given up.
    """
    try:
        if timeout is not None or supervisor is not None:
            group = supervisor or TaskGroup(executor, Limit(1))
            work = partial(_perform, executor, context, kind, action, input)
            name = action.name if kind == "task" else context.task.node
            result = await _supervised(group, context, name, work, timeout, supervisor is not None)
        elif executor.blocks and action.call is not None:
            result = contextvars.copy_context().run(_call, context, kind, action, input)
        else:
            result = await _perform(executor, context, kind, action, input)
    except _TimedOut as timed_out:
        # Neither a retry nor a handler may act while a call is unknown. No intent follows this look.
        if doubts := await context.loop.run.submit(executor, _doubts_under, context.task.id):
            context.pause_for(doubts)
            raise Halt from timed_out.error
        raise timed_out.error from None
    except (Exception, GraphBubbleUp, BaseExceptionGroup) as error:
        await _join(executor, context, returned=isinstance(error, ParentCommand))
        raise
    except BaseException as error:
        if _cancelled_itself(error) and not (context.cancelled or context.thread.unsettled):
            raise NodeCancelledError(context.task.node) from error
        context.stopped = True  # the caller was interrupted or cancelled
        raise
    if (
        context.unmet
        or context.stopped
        or context.fatal
        or context.depth
        or context.loop.run.session.thread.received
    ):
        await _join(executor, context, returned=True)
    context.returned = True
    return result


def _call(context: Context, kind: str, action: Action, input: Any) -> Any:
    """Runs in a copy of the caller's context variables, so what the function sets stays with it."""
    context.flow = flow()
    CURRENT.set(context)
    function: Any = action.call
    if action.inject is None and not context.loop.settings.wrappers:
        return function(input)
    with wrappers_around(context, kind, action.name):
        return function(input, **(action.inject(context) if action.inject else {}))


async def _acall(context: Context, kind: str, action: Action, input: Any) -> Any:
    context.flow, context.is_async = flow(), True
    CURRENT.set(context)
    function: Any = action.acall
    if action.inject is None and not context.loop.settings.wrappers:
        return await function(input)
    with wrappers_around(context, kind, action.name):
        return await function(input, **(action.inject(context) if action.inject else {}))


def _perform(executor: Executor, context: Context, kind: str, action: Action, input: Any) -> Any:
    return executor.call(action.call and _call, action.acall and _isolated, context, kind, action, input)


@types.coroutine
def _isolated(context: Context, kind: str, action: Action, input: Any) -> Generator[Any, Any, Any]:
    """Awaits an async function in a copy of the context variables, without the cost of an asyncio task.

    A coroutine's stream writer is a plain function, which cannot wait without stopping the event loop
    and the reader with it. So a coroutine that is too far ahead is held where it has suspended itself.
    """
    run, watcher = contextvars.copy_context().run, context.loop.watcher
    steps = _acall(context, kind, action, input)
    error: BaseException | None = None
    while True:
        try:
            awaited = run(steps.send, None) if error is None else run(steps.throw, error)
        except StopIteration as stop:
            return stop.value
        try:
            error = None
            yield awaited
            if watcher is not None and watcher.paces:
                yield from watcher.room(async_executor()).__await__()
        except BaseException as thrown:
            error = thrown


def _cancelled_itself(error: BaseException) -> bool:
    asyncio = sys.modules.get("asyncio")
    if asyncio is None or not isinstance(error, asyncio.CancelledError):
        return False
    return not running_loop() or not asyncio.current_task().cancelling()


def _doubts_under(tx: Tx, task: str) -> tuple[str, ...]:
    return tuple([call for call in tx.thread.under.get(task, ()) if tx.thread.effects[call].unknown])


async def _join(executor: Executor, context: Context, returned: bool = False) -> None:
    """Calls that the function left running get to log their outcomes, unless it cancelled them."""
    for cancel in context.abandoned:
        cancel()
    if context.subtasks:
        context.subtasks.delivery.release()
    while context.busy and (running := [call for call in context.busy if not call.done]):
        for call in running:
            await executor.wait(call)
    if context.thread.received and (returned or context.waits) and not context.cancelled:
        signals.give_back_unmet(context)
    if context.waits or context.stopped or context.fatal or (context.depth and context.cancelled):
        raise Halt


async def _supervised(
    group: TaskGroup,
    context: Context,
    name: str,
    work: Work,
    policy: TimeoutPolicy | None,
    stoppable: bool,
) -> Any:
    """A coroutine that is given up is cancelled. A thread runs on, but can start no more effects."""
    began = context.progress = context.heartbeat = time.monotonic()
    job = group.spawn(work)
    try:
        while not job.done:
            if stoppable and context.stopped:
                await _join(group.executor, context)
            await group.collect(None if policy is None else _time_left(policy, context, name, began))
    finally:
        group.cancel()
    return job.result()


def _time_left(policy: TimeoutPolicy, context: Context, name: str, began: float) -> float:
    alive = (
        context.heartbeat if policy.refresh_on == "heartbeat" else max(context.progress, context.heartbeat)
    )
    run, idle = (cap if isinstance(cap, float) else None for cap in (policy.run_timeout, policy.idle_timeout))
    due, kind = min((t + cap, kind) for kind, t, cap in (("run", began, run), ("idle", alive, idle)) if cap)
    now = time.monotonic()
    if due <= now:
        context.stopped = True
        raise _TimedOut(NodeTimeoutError(name, now - began, kind, run_timeout=run, idle_timeout=idle))
    return due - now


def note_progress(context: Context, sign: str = "progress") -> None:
    """Puts off idle timeouts. A subtask's progress counts for its callers too."""
    setattr(context, sign, time.monotonic())
    if context.depth and context.parent:
        note_progress(context.parent, sign)


class _TimedOut(BaseException):
    """No Exception, so that `attempt` does not wait for the node's running calls before it reports this."""

    def __init__(self, error: NodeTimeoutError) -> None:
        self.error = error


def is_caused_by(error: BaseException | None, origin: BaseException) -> bool:
    """Whether the error is the origin, or holds it through `raise ... from` or an exception group."""
    if error is None or error is origin:
        return error is origin
    inner = error.exceptions if isinstance(error, BaseExceptionGroup) else (error.__cause__,)
    return any(cause is not error and is_caused_by(cause, origin) for cause in inner)
