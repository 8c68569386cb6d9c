"""Running one task: its node with retries and timeouts, its error handler, and its routers."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from msgspec import Struct, field

from foldline.kernel.concurrency.executor import Bell
from foldline.kernel.control import UNSET, Command, GraphBubbleUp, ParentCommand
from foldline.kernel.driver import caching
from foldline.kernel.driver.attempts import attempt, pause_before_retry
from foldline.kernel.driver.context import Context, Visit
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
from foldline.kernel.model.fold.steps import resolved
from foldline.kernel.model.thread import Task, Thread
from foldline.kernel.plan.graph import Node
from foldline.kernel.plan.reducing import BadWrite, seen_by_routers
from foldline.kernel.plan.writes import goto_of, read, result_of, routed, update_of
from foldline.kernel.values import freeze_error, thaw_error

if TYPE_CHECKING:
    from foldline.kernel.driver.loop import Loop

TROUBLE = (LogError, ThreadBusy, ThreadErased)
"""Errors of the run itself. They are no failure of a node, and nothing more can be logged about them."""


class Turn(Struct, eq=False):
    """One task's turn in a step. When it is over, `events` is what is left to commit."""

    loop: "Loop"
    task: Task
    visit: Visit = field(default_factory=Visit)
    events: list[e.Event] = []
    error: BaseException | None = None
    escape: ParentCommand | None = None
    bell: Bell | None = None  # a task in a race has one, so that it can be given up
    _stopped: bool = False
    _cause: BaseException | None = None  # the node's last error, for its handler
    _began: int | None = None

    def stop(self) -> None:
        """From any thread. The task ends at its next safe point."""
        self._stopped = self.visit.stopped = True
        if self.bell:
            self.bell.ring()

    async def take(self) -> "Turn":
        """Attempts the node, and then its error handler, until one of them succeeds or may try no more."""
        loop = self.loop
        node = loop.plan.nodes[self.task.node]
        completed = None
        try:
            while (task := self.task).state != "wrote":
                context, acting = Context(loop, task, task.id, self.visit), node
                if task.state == "handling" and node.handler:
                    context, acting = context.child("handler"), node.handler
                    context.error = self._cause or thaw_error(task.error)
                if acting.retry:
                    context.first_attempt_at = self._began = self._began or loop.run.session.clock.now()
                try:
                    completed = await self._run(acting, context)
                except Exception as error:
                    if not await self._recover(node, acting, context, error):
                        return self
                else:
                    if not completed.routed:
                        break
                    self.events.append(completed)
                    return self
            await self._route(node, completed)
        except ParentCommand as escape:
            self.escape = escape
        except GraphBubbleUp:
            self._halted(node)
        return self

    def _halted(self, node: Node) -> None:
        visit = self.visit
        if isinstance(visit.fatal, TROUBLE):
            raise visit.fatal
        if visit.fatal is not None:
            self._fail(node, visit.fatal)
        elif visit.waits and not self.loop.stopped:
            self.events.append(e.NodePaused(self.task.id, list(dict.fromkeys(visit.waits))))
        elif not visit.stopped:
            self._fail(node, InvalidArgument(f"node {node.name} raised a pause by itself; call interrupt()"))

    def _fail(self, node: Node, error: BaseException) -> None:
        self.error = error
        id, stored = self.task.id, freeze_error(error)
        self.events.append(e.NodeFailed(id, stored, "fail", self._escaped(error)))
        _note_place(error, node.name, self.loop.run.session.thread.id)
        if self.loop.run.event_store is None:
            return
        if isinstance(error, Abort):
            self.events.append(e.RunAborted(id, str(error.reason)))
        elif node.compensates and not isinstance(error, EffectConflict):
            self.events.append(e.RunAborted(id, f"node {node.name} failed: {stored['type']}"))

    def _escaped(self, error: BaseException | None) -> str | None:
        """The effect whose sure failure this is. If the node went on to another effect, it caught it."""
        failure = self.visit.failure
        return failure[1] if failure and stems_from(error, failure[0]) else None

    async def _recover(self, node: Node, acting: Node, context: Context, error: Exception) -> bool:
        """Whether there is to be another attempt, of the node or of its handler."""
        then, pause = self._recourse(acting, error)
        if then == "fail":
            self._fail(node, error)
            return False
        if acting is node:
            self._cause = error
        failed = e.NodeFailed(self.task.id, freeze_error(error), then, self._escaped(error))
        return await self._start_over(context, failed, pause)

    async def _run(self, node: Node, context: Context) -> e.NodeCompleted:
        loop, task, action = self.loop, self.task, node.action
        plan, codec, values = loop.plan, loop.run.codec, loop.scope.values
        assert action is not None
        if task.sent is None:
            input, timeout = (
                read(plan, codec, action.view, values, loop.steps_left, loop.copies),
                node.timeout,
            )
        else:
            input, timeout = codec.thaw(task.sent.arg), codec.thaw(task.sent.timeout) or node.timeout
        entry = None
        if node.cache and loop.settings.cache is not None:
            entry = caching.Entry(loop.settings.cache, caching.namespace_of(plan, node), node.cache, input)
            if (kept := await entry.get(loop.executor)) is not UNSET:
                loop.cached.add(task.id)
                writes, goto = result_of(plan, codec, values, kept, task.node)
                return e.NodeCompleted(task.id, writes, goto, not node.routers)
        if watcher := loop.watcher:
            watcher.began(context, input)
        try:
            result = await attempt(loop.executor, context, "node", action, input, timeout, self.bell)
        except ParentCommand as escape:
            result = escape.command
        if watcher:
            watcher.produced(context, result)
        writes, goto = result_of(plan, codec, values, result, task.node)
        if entry:
            update = update_of(codec, resolved(values, writes))
            await entry.put(loop.executor, Command(update=update, goto=goto_of(codec, goto)))
        return e.NodeCompleted(task.id, writes, goto, not node.routers)

    def _recourse(self, node: Node, error: Exception) -> tuple[Literal["fail", "retry", "handle"], float]:
        if isinstance(error, Abort):
            return "fail", 0
        pause = pause_before_retry(node.retry, error, self.task.failures + 1, self.loop.run.session.clock)
        return ("retry", pause) if pause is not None else ("handle" if node.handler else "fail", 0)

    async def _start_over(self, context: Context, failed: e.NodeFailed, pause: float) -> bool:
        """Logs the failure and waits. False if the task is to stay open instead."""
        loop, session = self.loop, self.loop.run.session

        def log_failure(thread: Thread, now: int) -> Iterator[e.Event]:
            if not loop.orphaned:
                yield failed

        await loop.run.commit(loop.executor, log_failure, context.visits())
        if self.bell is None:
            await loop.executor.sleep(session.clock, pause)
        else:
            job = loop.executor.spawn(loop.executor.sleep(session.clock, pause), self.bell)
            while not (job.done or self._stopped):
                await self.bell.wait()
            job.cancel()
        self.visit = Visit()
        if self._stopped or session.thread.stopping or loop.orphaned or loop.run.cancelled:
            return False
        self.task = session.thread.scopes[loop.path].tasks[self.task.id]
        return True

    async def _route(self, node: Node, unrouted: e.NodeCompleted | None) -> None:
        """A router sees its own node's writes. They are logged even if it fails or pauses."""
        loop, task, notes = self.loop, self.task, self.visit.notes
        plan, codec, values = loop.plan, loop.run.codec, loop.scope.values
        writes = task.writes or []
        if unrouted is not None:
            notes.append(unrouted)  # so that they are logged before any effect of the router
            writes = resolved(values, unrouted.writes)
        goto: list[e.Target] = []
        try:
            values = seen_by_routers(plan, codec, node, values, task, writes)
            for router in node.routers:
                context = Context(loop, task, task.id + router.suffix, self.visit)
                input = read(plan, codec, router.action.view, values, loop.steps_left, loop.copies)
                chosen = await attempt(loop.executor, context, "edge", router.action, input)
                goto += routed(plan, codec, node, router, chosen)
        except BadWrite as bad:
            self.error = bad.error
            self.events.append(e.NodeFailed(task.id, freeze_error(bad.error), "rewrite"))
        except Exception as error:
            self._fail(node, error)
        else:
            if notes and notes[-1] is unrouted:
                notes.pop()
                self.events.append(e.NodeCompleted(task.id, unrouted.writes, unrouted.goto + goto))
            else:
                self.events.append(e.NodeRouted(task.id, goto))


def _note_place(error: BaseException, node: str, thread_id: str) -> None:
    """Foldline's own errors name their place. A note is shown under the traceback of any other."""
    note = f"in node {node}{thread_id and ' of thread '}{thread_id}"
    if not isinstance(error, FoldlineError) and note not in getattr(error, "__notes__", ()):
        with suppress(AttributeError, TypeError):  # it is frozen
            error.add_note(note)


def stems_from(error: BaseException | None, origin: BaseException) -> bool:
    """Also through `raise ... from` and exception groups."""
    if error is None or error is origin:
        return error is origin
    inner = error.exceptions if isinstance(error, BaseExceptionGroup) else (error.__cause__,)
    return any(cause is not error and stems_from(cause, origin) for cause in inner)
