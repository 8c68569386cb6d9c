"""One attempt of a user's function: run it, watch its timeouts, and wait for the calls that it left."""

import sys
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any

from foldline.kernel.concurrency.clock import Clock
from foldline.kernel.concurrency.executor import Bell, Executor, async_executor
from foldline.kernel.control import GraphBubbleUp, RetryPolicy, TimeoutPolicy
from foldline.kernel.driver.context import Context, Halt, Visit, call_within, perform
from foldline.kernel.driver.watching import Watcher, paced
from foldline.kernel.errors import NodeCancelledError, NodeTimeoutError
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
    bell: Bell | None = None,
) -> Any:
    """Whatever the function catches or returns, a pause or a stop within it holds.

    With a bell, whoever stops the visit and rings has the function given up, once its calls have ended.
    """
    visit, watcher = context.visit, context.loop.watcher
    if watcher is not None and watcher.paces and action.acall:
        action = _paced(action, action.acall, watcher)
    try:
        if timeout is None and bell is None:
            if executor.blocks and action.call is not None:
                result = call_within(context, kind, action, action.call, input)
            else:
                result = await perform(executor, context, kind, action, input)
        else:
            name = action.name if kind == "task" else context.task.node
            work = perform(executor, context, kind, action, input)
            result = await _supervised(executor, visit, name, work, timeout, bell)
    except _Overdue as overdue:
        # Neither a retry nor a handler may act while a call is unknown. No intent follows this look.
        run = context.loop.run
        if doubts := await run.io(executor, run.session.read, context.doubts):
            visit.waits += doubts
            raise Halt from overdue.error
        raise overdue.error from None
    except (Exception, GraphBubbleUp, BaseExceptionGroup):
        await _join(executor, visit)
        raise
    except BaseException as error:
        if _cancelled_itself(error) and not (visit.stopped or context.thread.unsettled):
            raise NodeCancelledError(context.task.node) from error
        visit.stopped = True  # the caller was interrupted or cancelled
        raise
    if visit.busy or visit.waits or visit.stopped or visit.fatal:
        await _join(executor, visit)
    return result


def _paced(action: Action, acall: Callable[..., Any], watcher: Watcher) -> Action:
    async def held(*args: Any, **kwargs: Any) -> Any:
        return await paced(acall(*args, **kwargs), lambda: watcher.room(async_executor()))

    return replace(action, acall=held)


def _cancelled_itself(error: BaseException) -> bool:
    asyncio = sys.modules.get("asyncio")
    if asyncio is None or not isinstance(error, asyncio.CancelledError):
        return False
    return asyncio._get_running_loop() is None or not asyncio.current_task().cancelling()


async def _calls_ended(executor: Executor, visit: Visit) -> None:
    bell, pause = executor.bell(), 0.0002
    while visit.busy:
        await bell.wait(pause)
        pause = min(pause * 2, 0.02)


async def _join(executor: Executor, visit: Visit) -> None:
    """Calls that the node left running get to log their outcomes."""
    if visit.busy:
        await _calls_ended(executor, visit)
    if visit.waits or visit.stopped or visit.fatal:
        raise Halt


async def _supervised(
    executor: Executor,
    visit: Visit,
    name: str,
    work: Coroutine[Any, Any, Any],
    policy: TimeoutPolicy | None,
    bell: Bell | None,
) -> Any:
    """A coroutine that is given up is cancelled. A thread runs on, but can start no more effects."""
    began = visit.progress = visit.heartbeat = time.monotonic()
    job = executor.spawn(work, bell)
    try:
        while not job.done:
            if bell is not None and visit.stopped:
                await _join(executor, visit)
            await job.bell.wait(None if policy is None else _time_left(policy, visit, name, began))
    finally:
        job.cancel()
    return job.result()


def _time_left(policy: TimeoutPolicy, visit: Visit, name: str, began: float) -> float:
    alive = visit.heartbeat if policy.refresh_on == "heartbeat" else max(visit.progress, visit.heartbeat)
    run, idle = (cap if isinstance(cap, float) else None for cap in (policy.run_timeout, policy.idle_timeout))
    due, kind = min((t + cap, kind) for kind, t, cap in (("run", began, run), ("idle", alive, idle)) if cap)
    now = time.monotonic()
    if due <= now:
        visit.stopped = True
        raise _Overdue(NodeTimeoutError(name, now - began, kind, run_timeout=run, idle_timeout=idle))
    return due - now


class _Overdue(BaseException):
    """Passes by the wait for the node's calls: a timeout does not wait."""

    def __init__(self, error: NodeTimeoutError) -> None:
        self.error = error
