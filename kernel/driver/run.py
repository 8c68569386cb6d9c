"""One call's hold on a thread: claim it, run it, and always let it go."""

import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import ExitStack, aclosing, suppress
from functools import partial
from typing import Any, TypeVar

from foldline.kernel.concurrency.executor import BLOCKING, Executor, exhaust, finish
from foldline.kernel.concurrency.pool import in_thread, may_hold_the_logs_locks
from foldline.kernel.decide import effects, runs
from foldline.kernel.decide.effects import Policy
from foldline.kernel.driver import compensation
from foldline.kernel.driver.context import Visit, after_notes
from foldline.kernel.driver.loop import Loop, Verdict
from foldline.kernel.driver.opening import Opening, Owned
from foldline.kernel.driver.settings import Settings
from foldline.kernel.driver.sharing import SharedCommits
from foldline.kernel.driver.takeover import outlives
from foldline.kernel.errors import (
    CompensationFailed,
    GraphDrained,
    InvalidUpdateError,
    LogDamaged,
    LogError,
    LogUnavailable,
    RunCancelled,
)
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.scratch import Scratch
from foldline.kernel.log.session import Rule, Session, edit
from foldline.kernel.model import events as e
from foldline.kernel.model.ids import ROOT
from foldline.kernel.model.thread import Question, Thread
from foldline.kernel.plan.graph import Plan, run_codec
from foldline.kernel.values import Stored, freeze_error

T = TypeVar("T")


class Run:
    """When `steps` is over, `values` and `questions` are what the caller is shown."""

    obstacle: Exception | None = None  # another thread's doubt, which a task waits for
    abort: BaseException | None = None  # what a node of a subgraph raised to end the run
    revisits = False  # whether paused tasks run again although nothing has been answered
    decides_by_users_code = False  # which may block, and so stays off an event loop
    _shared: SharedCommits | None = None  # most runs never need it
    _announced = _opened = False
    _may_claim = False  # its first commit may be under way in another thread
    values: dict[str, Stored]
    questions: list[Question]

    def __init__(
        self,
        event_store: EventStore | None,
        plan: Plan,
        settings: Settings,
        executor: Executor,
        opening: Opening,
    ) -> None:
        self.event_store = event_store
        self.opening = opening
        self.cancelled = False  # the caller has gone, while its steps run in another thread
        self.codec = run_codec(logged=event_store is not None)
        self.session: Session | Scratch
        if event_store:
            self.owner = event_store.leases.new_owner()
            self.session = Session(
                event_store, settings.thread_id, owner=self.owner, likely_new=opening.has_input
            )
            if event_store.probes:
                settings.wrappers += tuple(probe.around for probe in event_store.probes)
        else:
            self.session, self.owner = Scratch(settings.thread_id), "caller"
        self.loop = Loop(self, plan, ROOT, settings, executor)
        self.lock = threading.Lock()
        self.policies: dict[str, Policy] = {}  # the effects that this call has met
        self.settling: set[str] = set()  # those that a task is working on now
        self.tried: set[str] = set()  # those whose doubt this call cannot settle
        self.causes: dict[str, BaseException] = {}  # what put them in doubt

    async def io(self, executor: Executor, function: Callable[..., T], *args: Any) -> T:
        return (
            await executor.io(function, *args)
            if self.session.blocking and not executor.blocks
            else function(*args)
        )

    async def commit(
        self, executor: Executor, rule: Rule, visits: Sequence[Visit] = (), fenced: bool = True
    ) -> list[e.Event]:
        """A commit after what these tasks have noted; if `fenced`, only as the owner."""
        session, then = self.session, None
        if session.blocking and (session.lock.locked() or (self._shared and self._shared.serving)):
            return await self._sharing().commit(executor, rule, visits, fenced)
        for visit in visits:
            if visit.notes:
                rule, then = after_notes(visits, rule)
                break
        if executor.blocks or not session.blocking:
            return session.commit(rule, fenced, then)
        if self.decides_by_users_code:
            return await executor.io(session.commit, rule, fenced, then)
        assert isinstance(session, Session)
        events: list[e.Event] = await executor.io_from(partial(session.start_commit, rule, fenced, then))
        return events

    def _sharing(self) -> SharedCommits:
        assert isinstance(self.session, Session)
        with self.lock:
            self._shared = self._shared or SharedCommits(self.session)
            return self._shared

    def steps(self) -> AsyncGenerator[None, None]:
        return self._wrapped() if self.loop.settings.wrappers else self._steps()

    async def _wrapped(self) -> AsyncGenerator[None, None]:
        with ExitStack() as stack:
            for wrapper in self.loop.settings.wrappers:
                stack.enter_context(wrapper("graph", self.loop.plan.name, self))
            async with aclosing(self._steps()) as steps:
                async for _ in steps:
                    yield

    async def _steps(self) -> AsyncGenerator[None, None]:
        loop, session, executor = self.loop, self.session, self.loop.executor
        reachable, elsewhere = True, False
        try:
            self._announced = self.event_store is None or self.event_store.leases.enter(self.owner)
            while True:
                if executor.blocks or loop.watcher or not loop.plan.is_sync:
                    await self._open()
                    async with aclosing(loop.steps()) as steps:
                        async for _ in steps:
                            yield
                elif loop.verdict is None:
                    await self._step_aside(executor)
                if session.thread.owner != self.owner:
                    break
                await self._attend_to_ledger()
            self._report(self.opening.past or session.thread)
        except LogUnavailable:
            reachable = False
            raise
        except GeneratorExit:
            elsewhere = may_hold_the_logs_locks()
            raise
        finally:
            if elsewhere:
                in_thread(lambda: finish(self._let_go(BLOCKING, True)))
            else:
                await self._let_go(executor, reachable)

    async def _step_aside(self, executor: Executor) -> None:
        """With no async code to run, all the steps go to one thread, not each node and each commit.

        If the caller is cancelled, the thread is let go at once, and what still runs can start nothing.
        """
        loop = self.loop

        async def steps() -> None:
            await self._open()
            await exhaust(loop.steps())

        loop.executor = BLOCKING
        try:
            await executor.call(lambda: finish(steps()), None)
        except BaseException as error:
            self.cancelled = True
            self._may_claim = not isinstance(error, Exception) and not self._opened
            raise
        loop.executor = executor

    async def _open(self) -> None:
        event_store, dead = self.event_store, None
        if event_store is not None and not (self._announced and event_store.has_shape(self.loop.plan)):
            await self.io(self.loop.executor, self._announce, event_store)
        while not self._opened:
            try:
                await self.opening.commit(self, dead)
                self._opened = True
                return
            except Owned as owned:
                owner = owned.owner
            assert event_store is not None
            if await outlives(self, event_store, owner):
                dead = owner
            self.session.forget()

    def _announce(self, event_store: EventStore) -> None:
        """What the log must hold before a commit names it: the graph's shape and this process's lease."""
        event_store.save_shape(self.loop.plan)
        event_store.with_retry(event_store.leases.start)
        self._announced = True

    def finish(self, thread: Thread, loop: Loop) -> Iterator[e.Event]:
        """The thread is let go in the commit that brings the verdict, unless doubts are yet to be tried."""
        if loop.verdict is Verdict.DONE:
            yield from effects.close_unfinished(thread)
            yield e.RunCompleted()
        elif loop.verdict is Verdict.PAUSED and thread.unsettled and self._has_untried_doubts(thread):
            loop.verdict = Verdict.STOPPED
            return
        yield from runs.release(thread)

    def _has_untried_doubts(self, thread: Thread) -> bool:
        return any(doubt.id not in self.tried for doubt in thread.doubts())

    async def _attend_to_ledger(self) -> None:
        loop = self.loop
        error = loop.error or self.abort
        await compensation.settle_doubts(loop)
        failure: CompensationFailed | None = None
        if self.session.thread.undoing:
            try:
                await compensation.compensate(loop)
            except CompensationFailed as failed:
                failure = failed

        def conclude(thread: Thread, now: int) -> Iterator[e.Event]:
            loop.verdict, loop.error = Verdict.STOPPED, failure or error
            if failure:
                yield e.RunFailed(freeze_error(failure))
            elif thread.undoing and not thread.doubts():
                if effects.to_undo(thread):  # a late result came meanwhile
                    return
                yield from effects.close_unfinished(thread)
                yield e.RunCancelled()
            elif not thread.stopping:
                loop.verdict = None
                return
            yield from runs.release(thread)

        await loop.commit(conclude)

    def _report(self, thread: Thread) -> None:
        loop = self.loop
        if thread.unsettled and thread is not self.opening.past and (doubts := thread.doubts()):
            raise effects.doubt_error(thread.id, doubts[0]) from self.causes.get(doubts[0].id, loop.error)
        if loop.error is not None:
            raise loop.error
        if thread.undo is not None and (thread.undo.aborted or not self.opening.knew_of_cancel):
            raise RunCancelled(
                f"the run of thread {thread.id} was ended and compensated: {thread.undo.reason}"
            )
        if loop.escape is not None:
            raise InvalidUpdateError(
                "a node returned Command(graph=Command.PARENT), but its graph has no parent"
            )
        if loop.verdict is Verdict.DRAINED and loop.settings.control and loop.settings.control.drain_reason:
            raise GraphDrained(loop.settings.control.drain_reason)
        if self.obstacle is not None and loop.verdict is Verdict.PAUSED:
            raise self.obstacle
        self.values = thread.scopes[ROOT].current
        self.questions = [] if thread is self.opening.past else list(thread.questions.values())

    async def _let_go(self, executor: Executor, reachable: bool) -> None:
        """A caller that has already waited in vain for the log is not kept waiting again."""
        event_store, session = self.event_store, self.session
        try:
            if (session.may_hold or self._may_claim) and reachable:
                with suppress(LogError):
                    await self.commit(executor, partial(_release_if_held, self.owner), fenced=False)
        finally:
            if event_store:
                if session.may_hold:  # until it is let go, this process's heartbeat keeps others away
                    event_store.leases.chores.append(
                        partial(_release_later, event_store, session.thread.id, self.owner)
                    )
                event_store.leases.leave(self.owner)
            session.close()


def _release_if_held(owner: str, thread: Thread, now: int) -> Iterator[e.Event]:
    if thread.owner == owner:
        yield from runs.release(thread)


def _release_later(event_store: EventStore, thread_id: str, owner: str) -> None:
    with suppress(LogDamaged):
        edit(event_store, thread_id, partial(_release_if_held, owner))
