"""Running one task: its node with retries and timeouts, its error handler, and its routers."""

from contextlib import suppress
from functools import partial
from typing import Literal

from msgspec import Struct

from foldline.kernel.concurrency.task_group import TaskGroup
from foldline.kernel.control import UNSET, Command, GraphBubbleUp, ParentCommand, micros
from foldline.kernel.decide import records
from foldline.kernel.decide.steps import Outcome
from foldline.kernel.driver import caching, delays, identity
from foldline.kernel.driver.attempts import attempt, is_caused_by, pause_before_retry
from foldline.kernel.driver.context import Context, LoopState, RunState
from foldline.kernel.errors import (
    Abort,
    EffectConflict,
    FoldlineError,
    InvalidArgument,
    LogError,
    ThreadBusy,
    ThreadErased,
)
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.fold.steps import resolved
from foldline.kernel.model.thread import Scope, Task
from foldline.kernel.plan.graph import Node
from foldline.kernel.plan.reducing import BadWrite, with_writes
from foldline.kernel.plan.writes import goto_of, read, result_of, routed, update_of
from foldline.kernel.structs import often_changed
from foldline.kernel.values import freeze_error, thaw_error

RUN_ERRORS = (LogError, ThreadBusy, ThreadErased)
"""Errors of the run itself. They are no failure of a node, and nothing more can be logged about them."""


@often_changed
class TaskRunner(Struct, eq=False):
    """Runs users' code for one task, and gives the events that the loop is to commit."""

    loop: LoopState
    task: Task
    supervisor: TaskGroup | None = None  # a task in a race has one, so that it can be given up
    context: Context | None = None  # of the attempt under way
    _stopped: bool = False

    def stop(self) -> None:
        """From any thread. The task ends at its next safe point."""
        self._stopped = True
        if self.context:
            self.context.stopped = True
        if self.supervisor:
            self.supervisor.wake()

    def _new_context(self, id: str) -> Context:
        context = self.context = Context(self.loop, self.task, id, self.loop.parent, self.loop.caught)
        if self._stopped:
            context.stopped = True
        return context

    async def run(self) -> Outcome:
        """Attempts the node, and then its error handler, until one of them succeeds or may try no more."""
        loop, task = self.loop, self.task
        node, thread = loop.plan.nodes[task.node], loop.run.session.thread
        scope, waited = (
            thread.scopes[loop.path],
            task.waits and [*thread.expanded(task.waits, only_awake=True)],
        )
        cause = began = completed = None
        try:
            while task.state != "wrote":
                handler = node.handler if task.state == "handling" else None
                acting = handler or node
                context = self._new_context(f"{task.id}/handler" if handler else task.id)
                if handler:
                    context.error = cause or thaw_error(task.error)
                if acting.retry:
                    context.first_attempt_at = began = began or loop.run.session.clock.now()
                try:
                    completed = await self._attempt(acting, context, scope)
                except Exception as error:
                    then, pause = self._after_error(acting, error)
                    if then == "fail":
                        return self._failed(node, task, error)
                    if not await self._prepare_retry(error, then, pause):
                        return Outcome(self.task, [])
                    task, cause = self.task, cause if handler else error
                    continue
                if not acting.routers:
                    outcome = Outcome(task, [completed])
                    break
                writes = resolved(scope.values, completed.writes)
                task = Task(task.id, task.node, task.sent, "wrote", writes, completed.goto)
            else:
                outcome = await self._route(node, task, scope, completed)
        except ParentCommand as escape:
            return Outcome(task, [], None, escape)
        except GraphBubbleUp:
            outcome = self._halted(node, task)
        if waited and outcome.events and not outcome.error:
            _note_unused_answers(loop.run, waited)
        return outcome

    async def _attempt(self, node: Node, context: Context, scope: Scope) -> e.NodeCompleted:
        loop, task, action = self.loop, self.task, node.action
        plan, codec, values = loop.plan, loop.run.codec, scope.values
        assert action is not None
        if task.sent is None:
            input = read(plan, codec, action.view, values, loop.last_step - scope.step, loop.copies)
            timeout = node.timeout
        else:
            input, timeout = codec.thaw(task.sent.arg), codec.thaw(task.sent.timeout) or node.timeout
        entry = None
        if node.cache and loop.settings.cache is not None:
            entry = caching.Entry(loop.settings.cache, caching.namespace_of(plan, node), node.cache, input)
            if (kept := await entry.get(loop.executor)) is not UNSET:
                loop.cached.add(task.id)
                return e.NodeCompleted(
                    task.id, *result_of(plan, codec, values, kept, task.node), not node.routers
                )
        if watcher := loop.watcher:
            watcher.began(context, input)
        try:
            result = await attempt(loop.executor, context, "node", action, input, timeout, self.supervisor)
        except ParentCommand as escape:
            result = escape.command
        if watcher:
            watcher.produced(context, result)
        writes, goto = result_of(plan, codec, values, result, task.node, loop.copies)
        if entry:
            update = update_of(codec, resolved(values, writes), plan.untracked)
            await entry.put(loop.executor, Command(update=update, goto=goto_of(codec, goto)))
        return e.NodeCompleted(task.id, writes, goto, not node.routers)

    async def _route(self, node: Node, task: Task, scope: Scope, unrouted: e.NodeCompleted | None) -> Outcome:
        """Runs the routers. They see their node's writes, which are logged even if they fail or pause."""
        loop = self.loop
        plan, codec, steps_left = loop.plan, loop.run.codec, loop.last_step - scope.step
        goto: list[e.Target] = []
        try:
            values = with_writes(plan, codec, scope.values, task, task.writes or (), node.routed_by)
        except BadWrite as bad:
            failed = e.NodeFailed(task.id, freeze_error(bad.error), "rewrite", keeps_waits=True)
            return Outcome(task, [*filter(None, [unrouted]), failed], bad.error)
        try:
            for router in node.routers:
                context = self._new_context(task.id + router.suffix)
                context.unrouted = unrouted  # its first record logs them, ahead of itself
                input = read(plan, codec, router.action.view, values, steps_left, loop.copies)
                chosen = await attempt(loop.executor, context, "edge", router.action, input)
                unrouted = context.unrouted
                goto += routed(plan, codec, node, router, chosen)
        except Exception as error:
            return self._failed(node, task, error)
        if unrouted is None:
            return Outcome(task, [e.NodeRouted(task.id, goto)])
        return Outcome(task, [e.NodeCompleted(task.id, unrouted.writes, unrouted.goto + goto)])

    def _ended(self, task: Task, *events: e.Event, error: BaseException | None = None) -> Outcome:
        unrouted = self.context and self.context.unrouted
        return Outcome(task, [unrouted, *events] if unrouted else [*events], error)

    def _halted(self, node: Node, task: Task) -> Outcome:
        """After Halt, the context says whether the task has failed, paused or been stopped."""
        context = self.context
        assert context is not None
        if isinstance(context.fatal, RUN_ERRORS):
            raise context.fatal
        if context.fatal is not None:
            self.loop.fatal = context.fatal
            return self._failed(node, task, context.fatal)
        if context.waits and not self.loop.reader_left:
            self.loop.run.tried.add(task.id)
            return self._ended(task, e.NodePaused(task.id, list(dict.fromkeys(context.waits))))
        if context.cancelled:
            return self._ended(task)
        return self._failed(
            node, task, InvalidArgument(f"node {node.name} raised a pause by itself; call interrupt()")
        )

    def _failed(self, node: Node, task: Task, error: BaseException) -> Outcome:
        stored = freeze_error(error)
        escaped = self._escaped(error)
        if escaped and self.loop.parent and self.context and self.context.failure:
            self.loop.failures += (self.context.failure,)  # the subgraph's caller may yet catch it
            escaped = None
        events: list[e.Event] = [e.NodeFailed(task.id, stored, "fail", escaped, keeps_waits=True)]
        _note_place(error, node.name, self.loop.run.session.thread.id)
        if self.loop.run.event_store is not None:
            if isinstance(error, Abort):
                events.append(e.RunAborted(task.id, str(error.reason)))
            elif node.compensates and not isinstance(error, EffectConflict):
                events.append(e.RunAborted(task.id, f"node {node.name} failed: {stored['type']}"))
        return self._ended(task, *events, error=error)

    def _escaped(self, error: BaseException) -> str | None:
        """The effect whose sure failure this is, unless the node has once caught it and gone on."""
        failure = self.context and identity.open_failure(self.context)
        return failure[1] if failure and is_caused_by(error, failure[0]) else None

    def _after_error(self, node: Node, error: Exception) -> tuple[Literal["fail", "retry", "handle"], float]:
        if isinstance(error, Abort):
            return "fail", 0
        pause = pause_before_retry(node.retry, error, self.task.failures + 1, self.loop.run.session.clock)
        return ("retry", pause) if pause is not None else ("handle" if node.handler else "fail", 0)

    async def _prepare_retry(self, error: Exception, then: Literal["retry", "handle"], pause: float) -> bool:
        """Logs the failure and waits. False if the task is to stay open instead."""
        loop, session = self.loop, self.loop.run.session
        failed = e.NodeFailed(self.task.id, freeze_error(error), then, self._escaped(error), keeps_waits=True)

        def log_failure(tx: Tx) -> None:
            if not loop.orphaned:
                tx.emit(failed)

        await loop.run.submit(loop.executor, log_failure)
        if loop.run.may_delay and not loop.orphaned:
            number = loop.scope.tasks[self.task.id].failures + 1
            upcoming, due = (
                delays.Attempt(self.task.id, self.task.node, number),
                session.clock.now() + micros(pause),
            )
            await delays.back_off(loop.executor, self._new_context(self.task.id), upcoming, due)
        elif self.supervisor is None:
            await loop.executor.sleep(session.clock, pause)
        else:
            job = self.supervisor.spawn(partial(loop.executor.sleep, session.clock, pause))
            while not (job.done or self._stopped):
                await self.supervisor.collect()
            self.supervisor.cancel()
        if self._stopped or session.thread.stopping or loop.orphaned or loop.run.cancelled:
            return False
        self.task = loop.scope.tasks[self.task.id]
        return True


def _note_unused_answers(run: RunState, waits: list[str]) -> None:
    if unused := [id for id in waits if id in run.session.thread.answers and id not in run.answers_used]:
        run.session.note(records.mark_unused, unused)


def _note_place(error: BaseException, node: str, thread_id: str) -> None:
    """Foldline's own errors name their place. A note is shown under the traceback of any other."""
    note = f"in node {node}{thread_id and ' of thread '}{thread_id}"
    if not isinstance(error, FoldlineError) and note not in getattr(error, "__notes__", ()):
        with suppress(AttributeError, TypeError):  # it is frozen
            error.add_note(note)
