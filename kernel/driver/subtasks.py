"""Subtasks: `@task` and tool calls that a node runs concurrently, and whose results are recorded.

Each has a context of its own, so its pause or its timeout leaves its siblings running. Its start is
logged in order with its caller's other records, and its result is durable before anyone sees it.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

from foldline.kernel.concurrency.asyncio_executor import call_soon
from foldline.kernel.concurrency.executor import Executor, Job, finish, flow, running_loop
from foldline.kernel.concurrency.executors import BLOCKING, async_executor
from foldline.kernel.concurrency.future import Future
from foldline.kernel.concurrency.task_group import MAX_THREADS, Limit, TaskGroup
from foldline.kernel.control import UNSET, CachePolicy, RetryPolicy, TimeoutPolicy, micros
from foldline.kernel.decide import effects, records
from foldline.kernel.driver import arguments, delays, identity
from foldline.kernel.driver.attempts import attempt, is_caused_by, note_progress, pause_before_retry
from foldline.kernel.driver.caching import Entry
from foldline.kernel.driver.context import Context, Halt, Subtasks, current
from foldline.kernel.driver.delivery import Delivery
from foldline.kernel.driver.futures import LoopFuture, ThreadFuture
from foldline.kernel.errors import Abort, FoldlineError, LimitExceeded, UnstorableValue
from foldline.kernel.log.mailbox import Request
from foldline.kernel.model import events as e
from foldline.kernel.model.ids import call_id, hashed, name_of
from foldline.kernel.plan.graph import Action
from foldline.kernel.values import Stored, digest, freeze, freeze_error, thaw, thaw_error

_DEEPEST = 200

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Routine:
    """What a subtask runs. Its action takes the `Arguments` as one value."""

    action: Action
    retry: tuple[RetryPolicy, ...] = ()
    timeout: TimeoutPolicy | None = None
    cache: CachePolicy | None = None
    namespace: tuple[str, ...] = ()  # in the cache
    streamed: bool = True
    sole: bool = False  # it is all that its node does, which then only returns its result


def submit(routine: Routine, given: Arguments, key: str | None = None) -> ThreadFuture | LoopFuture:
    """Starts a subtask, unless the log has its outcome. It is known by its arguments, or by `key`."""
    name = routine.action.name
    caller = current(f"task {name}")
    if caller.depth >= _DEEPEST:
        raise LimitExceeded(
            f"task {name} in {caller.where} is nested more than {_DEEPEST} tasks deep; use a loop"
        )
    if caller.subtasks is None:
        outer = caller.parent.subtasks if caller.depth and caller.parent else None
        with caller.loop.run.lock:
            caller.subtasks = caller.subtasks or Subtasks(Delivery(), outer.limits if outer else {})
    return Subtask(caller, caller.subtasks, routine, given, key).future


def _pass_on_cancel(job: Job, future: Any) -> None:
    if future.cancelled():
        job.cancel()


class Subtask:
    error: BaseException | None = None
    context: Context | None = None  # of its latest attempt; None if its outcome is replayed
    _result: Stored = None
    _after = 0  # the caller's progress, as logged with the outcome
    _published = _replayed = False

    def __init__(
        self, caller: Context, siblings: Subtasks, routine: Routine, given: Arguments, key: str | None
    ) -> None:
        self.caller, self.routine, self._delivery = caller, routine, siblings.delivery
        # A sync function that was called on an event loop blocks that loop, so it cannot wait for it.
        self._event_loop = running_loop() if caller.is_async or flow() != caller.flow else None
        self.executor: Executor = async_executor() if self._event_loop else BLOCKING
        self.future = LoopFuture() if self._event_loop else ThreadFuture()
        self.future.source = self
        self._watcher = caller.loop.watcher if routine.streamed else None
        self._identify(given, key)
        thread = caller.thread
        if (ended := thread.results.get(self.id)) is not None:
            self._replay(ended)
            return
        self._is_new = self.slot not in thread.calls.get(caller.id, ())
        unmet = caller.unmet.calls if caller.unmet else None
        has_namesakes = bool(unmet and unmet.get(name_of(self.slot)))
        self._may_conflict = self._is_new and has_namesakes and key is None and caller.loop.run.codec.exact
        self._caught = identity.handed_down(caller)
        if self._is_new and not self._may_conflict:
            caller.note(e.CallStarted(caller.id, self.slot))
        self._ended = Future()
        caller.busy.append(self._ended)
        if routine.sole and not running_loop():  # a tool may start an event loop of its own
            self._holds_place = False
            with self.awaited():
                finish(self._run())
            return
        job = self._group(siblings).spawn(self._run)
        if self._event_loop:
            self.future.add_done_callback(partial(_pass_on_cancel, job))

    @property
    def what(self) -> str:
        return f"task {self.routine.action.name} in {self.caller.where}"

    def _identify(self, given: Arguments, key: str | None) -> None:
        """A logged subtask gets copies: what it changed in its arguments would be missing on a replay."""
        args, kwargs = given
        self._opaque: dict[Any, Any] = {}
        parts: list[object] = []
        copies, named = [], dict(kwargs)
        for place, value in enumerate(args):
            part, copy = self._argument(place, value)
            parts.append(part)
            copies.append(copy)
        for name in sorted(kwargs) if kwargs else ():
            part, named[name] = self._argument(name, kwargs[name])
            parts.append((name, part))
        self.arguments = tuple(copies), named
        self._traits = self._opaque and arguments.traits_of(self._opaque)
        content = f"@{self.routine.action.name}#{(hashed(*parts) if key is None else hashed(key))[:16]}"
        self.slot = identity.take_slot(self.caller, content, self._traits)
        self.id = call_id(self.caller.id, self.slot)

    def _argument(self, name: int | str, value: Any) -> tuple[str, Any]:
        """Its digest, and what the function is given."""
        logged = self.caller.loop.run.event_store is not None
        try:
            part = digest(stored := freeze(value))[:16]
        except UnstorableValue:
            self._opaque |= {name: value} if logged else {}
            return "", value
        return part, thaw(stored) if logged else value

    def _replay(self, ended: e.CallCompleted | e.CallFailed) -> None:
        self._replayed = True
        if isinstance(ended, e.CallFailed):
            self.error = thaw_error(ended.error)
        else:
            self._result = ended.result
        self._delivery.hold(self.executor, ended.after, self._publish)

    def _group(self, siblings: Subtasks) -> TaskGroup:
        """Threads are bounded, and coroutines only by `max_concurrency`."""
        caller, size = self.caller, self.caller.loop.settings.max_concurrency
        in_thread = self.executor.blocks or not self.routine.action.acall
        kind, limits, groups = (self._event_loop, size or in_thread), siblings.limits, siblings.groups
        if kind not in limits:
            limits.setdefault(kind, Limit(size or (MAX_THREADS if in_thread else inf)))
        if (limit := limits[kind]) not in groups:
            groups.setdefault(limit, TaskGroup(self.executor, limit, nested=caller.holds_place))
        self._holds_place = caller.holds_place or limit.size < inf
        return groups[limit]

    def _new_context(self) -> Context:
        caller, routine = self.caller, self.routine
        name = routine.action.name if routine.streamed else caller.routine
        self.context = Context(
            caller.loop,
            caller.task,
            self.id,
            caller,
            self._caught,
            self._is_new,
            caller.depth + 1,
            self._holds_place,
            name,
        )
        return self.context

    async def _run(self) -> None:
        context, run = self._new_context(), self.caller.loop.run
        try:
            if not self.future.begin():
                raise asyncio.CancelledError
            if self._may_conflict:
                await identity.require_no_other_call(self.caller, self.executor, name_of(self.slot))
                self.caller.note(e.CallStarted(self.caller.id, self.slot))
            if self._watcher:
                self._watcher.called(context, self.routine.action.name, self.arguments)
            run.branches.add(self.id)
            cache = self.caller.loop.settings.cache
            result = await (self._retried() if cache is None else self._cached(cache))
            try:
                stored = run.codec.freeze(result)
            except (UnstorableValue, LimitExceeded) as error:
                raise type(error)(f"the result of {self.what} cannot be logged: {error}") from None
        except BaseException as error:
            self.error = error
            if isinstance(error, Halt):
                self._halt_caller()
            self._publish()
            return
        finally:
            run.branches.discard(self.id)
            if self._traits and (kept := arguments.unchanged(self._traits, self._opaque)) != self._traits:
                identity.note_traits(self.caller, self.slot, kept)
        self._after = self._delivery.progress
        event = e.CallCompleted(self.caller.id, self.slot, stored, self._after, self._hand_back_unmet())
        if self.routine.sole and self.caller.loop.commits_at_once(self.caller.task):
            run.session.note(records.end_call, event)
            self._result = stored
            self._publish()
            return
        # It does not wait for the commit, so its place is free, and results that come together share one.
        request = run.session.send(records.end_call, (event,), True, self.executor.blocks)
        request.on_done(partial(self._committed, request))

    def _hand_back_unmet(self) -> list[str]:
        """Effects that it no longer makes may have moved to its caller."""
        assert self.context is not None
        if self.id not in self.caller.thread.under:
            return []
        with self.caller.loop.run.lock:
            unmet = identity.unmet_of(self.context).effects
            identity.unmet_of(self.caller).effects |= unmet
            return list(unmet)

    def _halt_caller(self) -> None:
        inner, outer = self.context, self.caller
        assert inner is not None
        outer.pause_for(inner.waits)
        outer.fatal = outer.fatal or inner.fatal
        outer.stopped = outer.stopped or (inner.stopped and not outer.cancelled)

    async def _cached(self, cache: Any) -> Any:
        if (routine := self.routine).cache is None:
            return await self._retried()
        entry = Entry(cache, routine.namespace, routine.cache, *self.arguments[0], **self.arguments[1])
        result = await entry.get(self.executor)
        if result is UNSET:
            result = await self._retried()
            await entry.put(self.executor, result)
        return result

    async def _retried(self) -> Any:
        routine, clock, context = self.routine, self.caller.loop.run.session.clock, self.context
        assert context is not None
        attempts, last = context.thread.retries.get(self.id, (0, None))
        while True:
            if last is not None:
                if last.due is None:  # its caller paused before it saw this failure
                    raise thaw_error(last.error)
                upcoming = delays.Attempt(self.id, routine.action.name, attempts + 1)
                await delays.back_off(self.executor, context, upcoming, last.due)
            began = clock.now()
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
                failure = context.failure
                effect = failure[1] if failure and is_caused_by(error, failure[0]) else None
                if pause is None or isinstance(error, Abort):
                    if attempts > 1 and not effect:  # an effect's failure is replayed anyway
                        self.caller.note(e.AttemptFailed(self.caller.id, self.slot, freeze_error(error)))
                    raise
                replayed = effect and failure and failure[2]
                if replayed or (
                    effect and not await context.submit(self.executor, effects.reopen, effect, began)
                ):
                    raise  # its failure was only replayed, and the caller may have acted on it since
                last = e.AttemptFailed(
                    self.caller.id, self.slot, freeze_error(error), clock.now() + micros(pause)
                )
            context = self._new_context()
            context.check()
            await context.submit(self.executor, records.note, self.caller.id, last)

    def _committed(self, request: Request) -> None:
        self._result, self.error = request.value, request.error
        if isinstance(request.error, FoldlineError):  # an error of the log stops the node, and all under it
            self.caller.fatal, self.error = self.caller.fatal or request.error, Halt()
        self._publish()

    def _publish(self) -> None:
        """Resolves the caller's future, on its event loop if it has one."""
        if self._event_loop not in (None, running_loop()):
            assert self._event_loop is not None
            call_soon(self._event_loop, self._publish)
            return
        caller, context, error = self.caller, self.context, self.error
        with caller.loop.run.lock:
            if self._published:
                return
            self._published = True
        note_progress(caller)
        try:
            result = None if error else caller.loop.run.codec.thaw(self._result)
            if context and self._watcher and (error is None or isinstance(error, Exception)):
                shown = None if error else caller.loop.run.codec.thaw(self._result)
                self._watcher.returned(context, self.routine.action.name, shown, error)
        except Exception as unreadable:  # the caller must not take this for a failure of the subtask
            caller.fatal, error = caller.fatal or unreadable, Halt()
        if context and self._after != self._delivery.progress:
            self._after = self._delivery.progress
            if self.error is None:
                caller.note(e.CallDelivered(caller.id, self.slot, self._after))
        if not self.future.cancelled():
            if error is None:
                self.future.set_result(result)
            else:
                self.future.fail(error)
        if context:
            self._ended.resolve()

    @contextmanager
    def awaited(self) -> Iterator[None]:
        """The caller waits for this very result, so one that is held back is delivered now."""
        caller = self.caller
        if self._replayed:
            self._publish()
        blocks = flow() == caller.flow
        caller.blocked += blocks
        try:
            yield
        finally:
            caller.blocked -= blocks

    def noticed(self) -> None:
        """A pause holds for the caller, and a failure counts as caught, from when it is looked at."""
        caller, context, error = self.caller, self.context, self.error
        if isinstance(error, Halt):
            caller.halted = True
        elif context and isinstance(error, Exception) and caller.loop.run.event_store is not None:
            caller.failure = identity.open_failure(context) or caller.failure
            in_callback = self._event_loop and running_loop() and not asyncio.current_task()
            failed = e.CallFailed(caller.id, self.slot, freeze_error(error), self._after)
            caller.caught += ((caller.flow if in_callback else flow(), failed),)
        self._delivery.advance()
