"""One call's hold on a thread: claim it, run it, and always let it go."""

import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import ExitStack, aclosing, suppress
from functools import partial
from typing import Any, TypeVar

from foldline.kernel import events as e
from foldline.kernel.errors import (
    CompensationFailed,
    GraphDrained,
    InvalidUpdateError,
    LogDamaged,
    LogError,
    LogUnavailable,
    RunCancelled,
)
from foldline.kernel.names import ROOT
from foldline.kernel.plan import EXACT, LOOSE, Plan
from foldline.kernel.rules import effects, runs
from foldline.kernel.rules.effects import Policy
from foldline.kernel.run import compensation
from foldline.kernel.run.context import Visit, after_notes
from foldline.kernel.run.hosts import BLOCKING, Host, exhaust, finish
from foldline.kernel.run.journal import Journal, Rule, edit
from foldline.kernel.run.logbook import Logbook
from foldline.kernel.run.loop import Loop, Verdict
from foldline.kernel.run.opening import Opening, Owned
from foldline.kernel.run.scratch import Scratch
from foldline.kernel.run.settings import Settings
from foldline.kernel.run.sharing import SharedCommits
from foldline.kernel.run.takeover import outlives
from foldline.kernel.run.threads import in_thread, may_hold_the_logs_locks
from foldline.kernel.thread import Question, Thread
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
        self, book: Logbook | None, plan: Plan, settings: Settings, host: Host, opening: Opening
    ) -> None:
        self.book = book
        self.opening = opening
        self.cancelled = False  # the caller has gone, while its steps run in another thread
        self.codec = EXACT if book else LOOSE
        self.journal: Journal | Scratch
        if book:
            self.owner = book.presence.new_owner()
            self.journal = Journal(book, settings.thread_id, owner=self.owner, likely_new=opening.has_input)
            if book.probes:
                settings.wrappers += tuple(probe.around for probe in book.probes)
        else:
            self.journal, self.owner = Scratch(settings.thread_id), "caller"
        self.loop = Loop(self, plan, ROOT, settings, host)
        self.lock = threading.Lock()
        self.policies: dict[str, Policy] = {}  # the effects that this call has met
        self.settling: set[str] = set()  # those that a task is working on now
        self.tried: set[str] = set()  # those whose doubt this call cannot settle
        self.causes: dict[str, BaseException] = {}  # what put them in doubt

    async def io(self, host: Host, function: Callable[..., T], *args: Any) -> T:
        return (
            await host.io(function, *args) if self.journal.blocking and not host.blocks else function(*args)
        )

    async def commit(
        self, host: Host, rule: Rule, visits: Sequence[Visit] = (), fenced: bool = True
    ) -> list[e.Event]:
        """A commit after what these tasks have noted; if `fenced`, only as the owner."""
        journal, then = self.journal, None
        if journal.blocking and (journal.lock.locked() or (self._shared and self._shared.serving)):
            return await self._sharing().commit(host, rule, visits, fenced)
        for visit in visits:
            if visit.notes:
                rule, then = after_notes(visits, rule)
                break
        if host.blocks or not journal.blocking:
            return journal.commit(rule, fenced, then)
        if self.decides_by_users_code:
            return await host.io(journal.commit, rule, fenced, then)
        assert isinstance(journal, Journal)
        events: list[e.Event] = await host.io_from(partial(journal.start_commit, rule, fenced, then))
        return events

    def _sharing(self) -> SharedCommits:
        assert isinstance(self.journal, Journal)
        with self.lock:
            self._shared = self._shared or SharedCommits(self.journal)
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
        loop, journal, host = self.loop, self.journal, self.loop.host
        reachable, elsewhere = True, False
        try:
            self._announced = self.book is None or self.book.presence.enter(self.owner)
            while True:
                if host.blocks or loop.watcher or not loop.plan.is_sync:
                    await self._open()
                    async with aclosing(loop.steps()) as steps:
                        async for _ in steps:
                            yield
                elif loop.verdict is None:
                    await self._step_aside(host)
                if journal.thread.owner != self.owner:
                    break
                await self._attend_to_ledger()
            self._report(self.opening.past or journal.thread)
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
                await self._let_go(host, reachable)

    async def _step_aside(self, host: Host) -> None:
        """With no async code to run, all the steps go to one thread, not each node and each commit.

        If the caller is cancelled, the thread is let go at once, and what still runs can start nothing.
        """
        loop = self.loop

        async def steps() -> None:
            await self._open()
            await exhaust(loop.steps())

        loop.host = BLOCKING
        try:
            await host.call(lambda: finish(steps()), None)
        except BaseException as error:
            self.cancelled = True
            self._may_claim = not isinstance(error, Exception) and not self._opened
            raise
        loop.host = host

    async def _open(self) -> None:
        book, dead = self.book, None
        if book is not None and not (self._announced and book.has_shape(self.loop.plan)):
            await self.io(self.loop.host, self._announce, book)
        while not self._opened:
            try:
                await self.opening.commit(self, dead)
                self._opened = True
                return
            except Owned as owned:
                owner = owned.owner
            assert book is not None
            if await outlives(self, book, owner):
                dead = owner
            self.journal.forget()

    def _announce(self, book: Logbook) -> None:
        """What the log must hold before a commit names it: the graph's shape and this process's lease."""
        book.save_shape(self.loop.plan)
        book.patiently(book.presence.start)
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
        if self.journal.thread.undoing:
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

    async def _let_go(self, host: Host, reachable: bool) -> None:
        """A caller that has already waited in vain for the log is not kept waiting again."""
        book, journal = self.book, self.journal
        try:
            if (journal.may_hold or self._may_claim) and reachable:
                with suppress(LogError):
                    await self.commit(host, partial(_release_if_held, self.owner), fenced=False)
        finally:
            if book:
                if journal.may_hold:  # until it is let go, this process's heartbeat keeps others away
                    book.presence.chores.append(partial(_release_later, book, journal.thread.id, self.owner))
                book.presence.leave(self.owner)
            journal.close()


def _release_if_held(owner: str, thread: Thread, now: int) -> Iterator[e.Event]:
    if thread.owner == owner:
        yield from runs.release(thread)


def _release_later(book: Logbook, thread_id: str, owner: str) -> None:
    with suppress(LogDamaged):
        edit(book, thread_id, partial(_release_if_held, owner))
