"""Work that a node starts beside itself, a `@task` or a tool call, and whose result is recorded.

A call has a context and a visit of its own, so its pause or its timeout leaves its siblings running.
Its start is noted in order with its caller's other records; its result is durable before anyone sees it.
"""

import asyncio
import contextvars
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from foldline.kernel.concurrency.executor import BLOCKING, Executor, async_executor
from foldline.kernel.control import UNSET, CachePolicy, RetryPolicy, TimeoutPolicy
from foldline.kernel.decide.effects import ref
from foldline.kernel.driver.attempts import attempt, pause_before_retry
from foldline.kernel.driver.caching import Entry
from foldline.kernel.driver.context import Context, Halt, Visit, current
from foldline.kernel.driver.crews import enlist
from foldline.kernel.driver.futures import LoopFuture, ThreadFuture
from foldline.kernel.driver.subgraphs import digest_if_storable
from foldline.kernel.driver.tasks import stems_from
from foldline.kernel.errors import Abort, LimitExceeded, UnstorableValue
from foldline.kernel.model import events as e
from foldline.kernel.model.ids import call_id, hashed
from foldline.kernel.model.thread import Thread
from foldline.kernel.plan.graph import Action
from foldline.kernel.values import Stored

_DEEPEST = 200

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Routine:
    """What a call runs. Its action takes the `Arguments` as one value."""

    action: Action
    retry: tuple[RetryPolicy, ...] = ()
    timeout: TimeoutPolicy | None = None
    cache: CachePolicy | None = None
    namespace: tuple[str, ...] = ()  # in the cache
    streamed: bool = True


_STARTED: WeakKeyDictionary[Context, frozenset[str]] = WeakKeyDictionary()
"""For each caller, the calls that the log held when it began."""


def submit(routine: Routine, arguments: Arguments, identity: str | None = None) -> ThreadFuture | LoopFuture:
    """Starts a call, unless the log has its result. It is known by its arguments, or by `identity`."""
    name = routine.action.name
    caller = current(f"task {name}")
    executor = async_executor() if asyncio._get_running_loop() else BLOCKING
    future = ThreadFuture() if executor.blocks else LoopFuture()
    slot = caller.slot(f"@{name}", (_digest(arguments) if identity is None else hashed(identity))[:16])
    id = call_id(caller.id, slot)
    if recorded := caller.read(lambda thread: [thread.results[id]] if id in thread.results else None):
        future.set_result(caller.loop.run.codec.thaw(recorded[0]))
        return future
    call = Call(caller, executor, routine, arguments, slot, future)
    if call.depth > _DEEPEST:
        raise LimitExceeded(f"{call.what} is nested more than {_DEEPEST} tasks deep; use a loop")
    with caller.loop.run.lock:
        if caller not in _STARTED:
            _STARTED[caller] = frozenset(caller.thread.calls.get(caller.id, ()))
        if slot not in _STARTED[caller]:
            call.unknown = identity is None and caller.loop.run.event_store is not None
            caller.visit.notes.append(e.CallStarted(caller.id, slot))
        enlist(call, in_thread=executor.blocks or not routine.action.acall)
    return future


def _digest(arguments: Arguments) -> str:
    """An argument that cannot be logged, such as a client, does not count."""
    args, kwargs = arguments
    named = sorted((name, digest_if_storable(value)) for name, value in kwargs.items())
    return hashed(*map(digest_if_storable, args), *named)


class _Visit(Visit, kw_only=True):
    """It stops when its caller's does, and its signs of life count for the caller too."""

    _outer: Visit
    own_stop: bool = False

    def _is_stopped(self) -> bool:
        return self.own_stop or self._outer.stopped or self._outer.fatal is not None

    stopped = property(_is_stopped, lambda self, value: setattr(self, "own_stop", value))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("progress", "heartbeat") or (name == "failure" and value is None):
            setattr(self._outer, name, value)


class _Context(Context, kw_only=True):
    call: "Call"


def _context_for(call: "Call") -> _Context:
    caller, routine = call.caller, call.routine
    visit = _Visit(caller.visit.notes, _outer=caller.visit)
    name = routine.action.name if routine.streamed else caller.routine
    return _Context(caller.loop, caller.task, call.id, visit, routine=name, call=call)


class Call:
    unknown = False  # the log has no such call, so it may hold this one with other arguments
    holds_place = False  # itself or through a caller, in a pool that has a limit
    stored: Stored = None
    _recorded: Stored = None
    error: BaseException | None = None
    context: _Context

    def __init__(
        self,
        caller: Context,
        executor: Executor,
        routine: Routine,
        arguments: Arguments,
        slot: str,
        future: ThreadFuture | LoopFuture,
    ) -> None:
        self.caller, self.executor, self.routine, self.arguments = caller, executor, routine, arguments
        self.slot, self.future = slot, future
        self.above: Call | None = caller.call if isinstance(caller, _Context) else None
        self.node: Context = self.above.node if self.above else caller
        self.depth: int = self.above.depth + 1 if self.above else 1
        self.id: str = call_id(caller.id, slot)
        self.what = f"task {routine.action.name} in {caller.where}"
        self.variables = contextvars.copy_context()
        self._watcher = caller.loop.watcher if routine.streamed else None

    async def run(self) -> None:
        self.context = _context_for(self)
        try:
            if not self.future.begin():
                raise asyncio.CancelledError
            if self.unknown:
                await self.caller.require_no_other_record(self.executor, self.slot)
            if self._watcher:
                self._watcher.called(self.context, self.routine.action.name, self.arguments)
            result = await self._cached()
            try:
                self.stored = self.caller.loop.run.codec.freeze(result)
            except (UnstorableValue, LimitExceeded) as error:
                raise type(error)(f"the result of {self.what} cannot be logged: {error}") from None
        except BaseException as error:
            self.error = error
            if isinstance(error, Halt):
                inner, outer = self.context.visit, self.caller.visit
                outer.waits += inner.waits
                outer.fatal = outer.fatal or inner.fatal
                if isinstance(inner, _Visit) and inner.own_stop:
                    outer.stopped = True

    async def _cached(self) -> Any:
        cache, routine = self.caller.loop.settings.cache, self.routine
        if cache is None or routine.cache is None:
            return await self._retried()
        entry = Entry(cache, routine.namespace, routine.cache, *self.arguments[0], **self.arguments[1])
        result = await entry.get(self.executor)
        if result is UNSET:
            result = await self._retried()
            await entry.put(self.executor, result)
        return result

    async def _retried(self) -> Any:
        routine, clock = self.routine, self.caller.loop.run.session.clock
        attempts = 0
        while True:
            context, began = self.context, clock.now()
            context.check()
            if context.thread.stopping:
                context.halt()
            try:
                return await attempt(
                    self.executor, context, "task", routine.action, self.arguments, routine.timeout
                )
            except Exception as error:
                attempts += 1
                pause = pause_before_retry(routine.retry, error, attempts, clock)
                if pause is None or isinstance(error, Abort) or not await self._reopen_effect(error, began):
                    raise
            await self.executor.sleep(clock, pause)
            self.context = _context_for(self)

    async def _reopen_effect(self, error: Exception, began: int) -> bool:
        """Lets a retry call anew the effect whose sure failure this is.

        False if that failure was only replayed: the caller may have acted on it since.
        """
        context = self.context
        failure = context.visit.failure
        if failure is None or not stems_from(error, failure[0]):
            return True

        def reopen(thread: Thread, now: int) -> Iterator[e.Event]:
            effect = thread.effects[failure[1]]
            if effect.state == "failed" and effect.at >= began:
                yield e.EffectNotDone(*ref(effect), "retry")

        return any(type(event) is e.EffectNotDone for event in await context.commit(self.executor, reopen))

    def record(self, thread: Thread) -> Iterator[e.Event]:
        """An attempt that timed out may end after its successor, or after its step. The first counts."""
        scope = thread.scopes.get(self.caller.loop.path)
        if self.id in thread.results:
            self._recorded = thread.results[self.id]
        else:
            self._recorded = self.stored
            if scope is not None and self.caller.task.id in scope.tasks:
                yield e.CallCompleted(self.caller.id, self.slot, self.stored)

    def publish(self) -> None:
        error, thaw = self.error, self.caller.loop.run.codec.thaw
        self.caller.visit.progress = time.monotonic()
        try:
            result = None if error else thaw(self._recorded)
            if self._watcher and (error is None or isinstance(error, Exception)):
                shown = None if error else thaw(self._recorded)
                self._watcher.returned(self.context, self.routine.action.name, shown, error)
        except Exception as unreadable:
            error = unreadable
        if self.future.cancelled():
            return
        if error is None:
            self.future.set_result(result)
        else:
            self.future.fail(error, self.what, self._noticed)

    def _noticed(self) -> None:
        if isinstance(self.error, Halt):
            self.caller.halted = True
        elif self.context.visit.failure is not None:
            self.caller.visit.failure = self.context.visit.failure
