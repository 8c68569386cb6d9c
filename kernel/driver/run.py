"""One call of the outermost graph: claim the thread, run it, and always release it."""

from collections.abc import Coroutine
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from foldline.kernel.concurrency.executor import Executor, finish
from foldline.kernel.concurrency.executors import BLOCKING
from foldline.kernel.control import Command
from foldline.kernel.decide import effects, runs, steps
from foldline.kernel.decide.interrupts import SchemaCheck
from foldline.kernel.decide.opening import Opened, Opening, open_thread
from foldline.kernel.decide.steps import GO_ON, Progress
from foldline.kernel.driver import compensation, opening
from foldline.kernel.driver.context import RunState
from foldline.kernel.driver.loop import Loop
from foldline.kernel.driver.relaying import outbox_of, relay
from foldline.kernel.driver.settings import Settings
from foldline.kernel.errors import (
    CompensationFailed,
    GraphDrained,
    InvalidUpdateError,
    LogDamaged,
    LogError,
    LogUnavailable,
    RunCancelled,
    ThreadBusy,
)
from foldline.kernel.log import history
from foldline.kernel.log.deferred import Deferred
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.session import Session, edit
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.ids import ROOT
from foldline.kernel.model.thread import Question, Thread
from foldline.kernel.plan.graph import Plan, run_codec
from foldline.kernel.values import Stored


class Run(RunState):
    """When `execute` has returned, `values` and `questions` are what an interactive caller is shown."""

    values: dict[str, Stored]
    questions: list[Question]
    call: str | None = None  # see Claimed.call

    def __init__(
        self,
        event_store: EventStore | None,
        plan: Plan,
        settings: Settings,
        executor: Executor,
        input: Any,
        check: SchemaCheck,
    ) -> None:
        owner = event_store.leases.new_owner() if event_store else "caller"
        likely_new = input is not None and not isinstance(input, Command)
        session = Session(event_store, settings.thread_id, owner, likely_new)
        if settings.defers_steps:
            session.deferred = Deferred()
        super().__init__(event_store, session, owner, run_codec(logged=event_store is not None))
        if event_store and event_store.probes:
            settings.wrappers += tuple(probe.around for probe in event_store.probes)
        self.may_delay = not settings.interactive
        self.loop = Loop(self, plan, ROOT, settings, executor)
        self.input, self._check, self._announced = input, check, False
        self._opened: Opened | None = None

    @property
    def claimed(self) -> bool:
        return self._opened is not None and self._opened.then != "report"

    def execute(self) -> Coroutine[Any, Any, None]:
        return self._wrapped() if self.loop.settings.wrappers else self._execute()

    async def _wrapped(self) -> None:
        with ExitStack() as stack:
            for wrapper in self.loop.settings.wrappers:
                stack.enter_context(wrapper("graph", self.loop.plan.name, self))
            await self._execute()

    async def _execute(self) -> None:
        loop, session, store, executor = self.loop, self.session, self.event_store, self.loop.executor
        reachable, outbox = True, None
        try:
            self._announced = store is None or (store.leases.enter(self.owner) and store.knows(loop.plan))
            while True:
                if executor.blocks or loop.watcher or not loop.plan.is_sync:
                    await self._run_steps()
                elif loop.progress.verdict is None:
                    await self._run_steps_in_a_thread(executor)
                if session.thread.owner != self.owner:
                    break
                await self._settle_and_compensate()
            if session.thread.parent or session.thread.to_cancel:
                outbox = outbox_of(session.thread)
            self._report(self.past or session.thread)
        except BaseException as error:
            self.cancelled, reachable = True, not isinstance(error, LogUnavailable)
            raise
        finally:
            try:  # a caller that has already waited in vain for the log is not kept waiting again
                if reachable and (session.may_own or not session.idle):
                    with suppress(LogError):
                        await self.submit(executor, runs.release_if_owner, self.owner, fenced=False)
            finally:
                if store:
                    if session.may_own:  # until it is released, this process's heartbeat keeps others away
                        store.leases.pending_writes.append(
                            partial(_release_later, store, session.thread.id, self.owner)
                        )
                    store.leases.leave(self.owner)
                session.close()
            if store and outbox:
                with suppress(LogError):  # the thread stays due, so a worker tries again
                    await self.io(executor, relay, store, session.thread.id, outbox)

    async def _run_steps(self) -> None:
        if self._opened is None:
            await self._open()
        await self.loop.execute()

    async def _run_steps_in_a_thread(self, executor: Executor) -> None:
        """With no async code to run, all the steps go to one thread, not each node and each commit.

        If the caller is cancelled, the thread is released at once, and what still runs can start nothing.
        """
        self.loop.executor = BLOCKING
        await executor.call(lambda: finish(self._run_steps()), None)
        self.loop.executor = executor

    async def _open(self) -> None:
        loop, store, dead = self.loop, self.event_store, None
        executor, settings = loop.executor, loop.settings
        asked = opening.opening_of(loop.plan, settings, self.input, self.owner, store is not None)
        if loop.watcher:
            asked = replace(asked, streams=True)
        if store is not None:
            if not self._announced:
                await self.io(executor, self._announce, store)
            if settings.checkpoint is not None:
                fork = await self.io(
                    executor, history.fork_at, store, settings.thread_id, settings.checkpoint
                )
                asked = replace(asked, checkpoint=settings.checkpoint, fork=fork)
            if self.call:
                asked = replace(asked, call=self.call)
        while True:
            if executor.blocks or not loop.ends_steps_by_users_code:
                outcome = await self.submit(executor, self._first_commit, asked, dead, fenced=False)
            else:
                submission = self.submit(BLOCKING, self._first_commit, asked, dead, fenced=False)
                outcome = await self.io(executor, finish, submission)
            opened, loop.progress, events = outcome
            if opened.then != "wait":
                break
            owner = self.session.thread.owner
            assert store is not None and owner is not None
            dead = owner if await opening.is_dead(self, executor, store, settings, owner) else None
            self.session.forget()
        self._opened = opened
        if loop.watcher:
            loop.watcher.committed(events, loop.progress.ended, opened.answered)
        if store is not None and opened.earlier_run is not None:
            self.past = await self.io(
                executor, history.after_run, store, settings.thread_id, opened.earlier_run
            )

    def _announce(self, store: EventStore) -> None:
        """What the log must hold before a commit names it: the graph's shape and this process's lease."""
        store.save_plan(self.loop.plan)
        store.with_retry(store.leases.start)

    def _first_commit(
        self, tx: Tx, asked: Opening, dead: str | None
    ) -> tuple[Opened, Progress, list[e.Event]]:
        """Claims the thread and takes the input. Users' reducers may run: no task shares the session yet."""
        loop, thread = self.loop, tx.thread
        if self.cancelled:
            raise ThreadBusy(f"the caller of thread {thread.id} has left")
        opened = open_thread(tx, loop.plan, asked, dead, self._check)
        if opened.then in ("wait", "report"):
            return opened, Progress("done") if opened.then == "report" else GO_ON, []
        if opened.then == "start":
            event = opening.new_run(tx, loop.plan, self.codec, loop.settings, self.input, asked.request)
            runs.start(tx, loop.plan, event)
        else:
            opening.use_code(tx, loop.plan)
        if opened.then == "edit":
            opening.edit_state(tx, loop.plan, self.codec, self.input, asked.who)
        self.revisits = opened.revisits
        loop.set_limit(thread.scopes[ROOT].step, thread.scopes[ROOT].source)
        # A worker runs users' code only after its claim, by which that code's crashes are counted.
        takes_input = opened.then == "start" or (
            not (asked.interactive or loop.ends_steps_by_users_code) and steps.awaits_input_step(thread)
        )
        return opened, self._take_input(tx, opened.then == "start") if takes_input else GO_ON, tx.events

    def _take_input(self, tx: Tx, is_new: bool) -> Progress:
        """Ends the step of START. New input that is bad starts nothing."""
        loop, scope = self.loop, tx.thread.scopes[ROOT]
        (start,) = scope.tasks.values()
        end = loop.end_of_input(scope.values, start.writes or [])
        progress = steps.begin(tx, loop.plan, end, loop.caller_state())
        if is_new and progress.error:
            raise progress.error
        return progress

    async def _settle_and_compensate(self) -> None:
        """For a loop that has stopped with doubts that it has not tried, or with a run to undo."""
        loop, failure = self.loop, None
        await compensation.settle_doubts(loop)
        if self.session.thread.undoing:
            try:
                await compensation.compensate(loop)
            except CompensationFailed as failed:
                failure = failed
        loop.progress = await loop.submit(steps.after_ledger, loop.progress.error or self.abort, failure)

    def _report(self, thread: Thread) -> None:
        loop, progress, control = self.loop, self.loop.progress, self.loop.settings.control
        if thread.unsettled and thread is not self.past and (doubts := thread.doubts()):
            raise effects.doubt_error(thread.id, doubts[0]) from self.causes.get(doubts[0].id, progress.error)
        if progress.error is not None:
            raise progress.error
        if thread.undo is not None and (
            thread.undo.aborted or not (self._opened and self._opened.knew_of_cancel)
        ):
            raise RunCancelled(
                f"the run of thread {thread.id} was ended and compensated: {thread.undo.reason}"
            )
        if progress.verdict == "drained":
            if loop.escape is not None:
                raise InvalidUpdateError(
                    "a node returned Command(graph=Command.PARENT), but its graph has no parent"
                )
            if control and control.drain_reason:
                raise GraphDrained(control.drain_reason)
        if self.pause_error is not None and progress.verdict == "paused" and loop.settings.interactive:
            raise self.pause_error
        if loop.settings.interactive:
            self.read_output()

    def read_output(self) -> None:
        """Sets `values` and `questions`. A worker is not made to pay for that, as a step may have many."""
        thread = self.past or self.session.thread
        self.values = thread.scopes[ROOT].current
        self.questions = [] if thread is self.past else list(thread.questions.values())


def _release_later(store: EventStore, thread_id: str, owner: str) -> None:
    with suppress(LogDamaged):
        edit(store, thread_id, runs.release_if_owner, owner)
