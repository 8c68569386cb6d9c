"""Running one task: its node with retries and timeouts, its error handler, and its routers."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from foldline.kernel import events as e
from foldline.kernel.control import TimeoutPolicy
from foldline.kernel.errors import Abort, EffectConflict, LogError, NodeTimeoutError, ThreadBusy, ThreadErased
from foldline.kernel.fold.steps import after_writes, resolved
from foldline.kernel.plan import Action, Node, View
from foldline.kernel.rules.writes import BadWrite, ParentCommand, changes_of, read, result_of, routed
from foldline.kernel.run.context import Context, Halt, Visit, perform
from foldline.kernel.thread import Task, Thread
from foldline.kernel.values import Stored, freeze_error, thaw_error

if TYPE_CHECKING:
    from foldline.kernel.run.loop import Loop

TROUBLE = (LogError, ThreadBusy, ThreadErased)
"""Errors of the run itself. They are no failure of a node, and nothing more can be logged about them."""


class Turn:
    """One task's turn in a step. When it is over, `events` is what is left to commit."""

    error: BaseException | None = None
    escape: ParentCommand | None = None

    def __init__(self, loop: "Loop", task: Task) -> None:
        self.loop = loop
        self.task = task
        self.visit = Visit()
        self.events: list[e.Event] = []

    async def take(self) -> "Turn":
        loop, task = self.loop, self.task
        node = loop.plan.nodes[task.node]
        try:
            if task.state == "wrote":
                await self._route(node, None)
            elif (completed := await self._complete(node)) is not None:
                if node.routers and self.task.state != "handling":
                    await self._route(node, completed)
                else:
                    self.events.append(completed)
        except Halt:
            self._halted(node)
        except ParentCommand as escape:
            self.escape = escape
        return self

    def _halted(self, node: Node) -> None:
        visit = self.visit
        if isinstance(visit.fatal, TROUBLE):
            raise visit.fatal
        if visit.fatal is not None:
            self._fail(node, visit.fatal)
        elif visit.waits and not visit.stopped:
            self.events.append(e.NodePaused(self.task.id, list(dict.fromkeys(visit.waits))))

    def _fail(self, node: Node, error: BaseException) -> None:
        self.error = error
        self.events.append(e.NodeFailed(self.task.id, freeze_error(error), "fail", self._escaped(error)))
        if self.loop.run.book is None:
            return
        if isinstance(error, Abort):
            self.events.append(e.RunAborted(self.task.id, str(error.reason)))
        elif node.compensates and not isinstance(error, EffectConflict):
            self.events.append(
                e.RunAborted(self.task.id, f"node {node.name} failed: {freeze_error(error)['type']}")
            )

    def _escaped(self, error: BaseException | None) -> str | None:
        """The effect whose sure failure this is. If the node went on to another effect, it caught it."""
        failure = self.visit.failure
        return failure[1] if failure and _stems_from(error, failure[0]) else None

    def _input(self, view: View, values: dict[str, Stored]) -> Any:
        loop = self.loop
        if self.task.sent is not None:
            return loop.run.codec.thaw(self.task.sent.arg)
        return read(loop.plan, loop.run.codec, view, values, loop.steps_left)

    async def _complete(self, node: Node) -> e.NodeCompleted | None:
        loop, id = self.loop, self.task.id
        run = loop.run
        cause: BaseException | None = None
        began: int | None = None
        while True:
            task = self.task
            values = run.journal.thread.scopes[loop.path].values
            context = Context(loop, task, id, self.visit)
            context.first_attempt_at = began
            action = node.action
            if task.state == "handling" and node.handler:
                action, context = node.handler, context.child("handler")
                context.error = cause or thaw_error(task.error)
            assert action is not None
            try:
                input = self._input(action.view, values)
                if loop.watcher:
                    loop.watcher.began(context, input)
                try:
                    result = await self._attempt(context, "node", action, input, self._timeout(node))
                except ParentCommand as escape:
                    result = escape.command
                return e.NodeCompleted(id, *result_of(loop.plan, run.codec, values, result, node.name))
            except Exception as error:
                then, pause = self._recourse(node, error)
                if then is None:
                    self._fail(node, error)
                    return None
                cause = error if task.state != "handling" else cause
                failed = e.NodeFailed(id, freeze_error(error), then, self._escaped(error))
            began = began or run.journal.clock.now()

            def log_failure(thread: Thread, now: int, failed: e.Event = failed) -> Iterator[e.Event]:
                yield failed

            await run.commit(loop.host, log_failure, context.visits())
            await loop.host.sleep(run.journal.clock, pause)
            self.task = run.journal.thread.scopes[loop.path].tasks[id]
            self.visit = Visit()
            if run.journal.thread.stopping or loop.stopped:
                return None

    def _timeout(self, node: Node) -> TimeoutPolicy | None:
        sent = self.task.sent
        policy: TimeoutPolicy | None = node.timeout
        if sent is not None and sent.timeout is not None:
            policy = self.loop.run.codec.thaw(sent.timeout)
        return policy

    def _recourse(self, node: Node, error: Exception) -> tuple[Any, float]:
        """What follows a failure: "retry" after a pause, "handle", or nothing."""
        if isinstance(error, Abort):
            return None, 0
        attempts = self.task.failures + 1
        policy = next((policy for policy in node.retry if policy.covers(error)), None)
        if policy and attempts < policy.max_attempts:
            return "retry", policy.pause(attempts, self.loop.run.journal.clock.chance())
        return "handle" if node.handler and self.task.state != "handling" else None, 0

    async def _attempt(
        self, context: Context, kind: str, action: Action, input: Any, timeout: TimeoutPolicy | None = None
    ) -> Any:
        """Whatever the function catches or returns, a pause or a stop within it holds."""
        host, visit = self.loop.host, context.visit
        try:
            work = perform(host, context, kind, action, input)
            result = await (work if timeout is None else self._within(timeout, context, work))
        except _Overdue as overdue:
            raise overdue.error from None
        except (Exception, Halt, BaseExceptionGroup, ParentCommand):
            await self._join(visit)
            raise
        except BaseException:  # the caller was interrupted or cancelled
            visit.stopped = True
            raise
        if visit.busy or visit.waits or visit.stopped or visit.fatal:
            await self._join(visit)
        return result

    async def _join(self, visit: Visit) -> None:
        """Calls that the node left running get to log their outcomes."""
        bell, pause = self.loop.host.bell(), 0.0002
        while visit.busy:
            await bell.wait(pause)
            pause = min(pause * 2, 0.02)
        if visit.waits or visit.stopped or visit.fatal:
            raise Halt

    async def _within(self, policy: TimeoutPolicy, context: Context, work: Any) -> Any:
        visit = context.visit
        began = visit.progress = visit.heartbeat = time.monotonic()
        job = self.loop.host.spawn(work)
        try:
            while not job.done:
                alive = (
                    visit.heartbeat
                    if policy.refresh_on == "heartbeat"
                    else max(visit.progress, visit.heartbeat)
                )
                caps = (("run", began, policy.run_timeout), ("idle", alive, policy.idle_timeout))
                due, kind, cap = min(
                    (since + cap, kind, cap) for kind, since, cap in caps if isinstance(cap, float)
                )
                if due <= time.monotonic():
                    visit.stopped = True  # a thread cannot be killed, but it can start no more effects
                    raise _Overdue(NodeTimeoutError(self.task.node, time.monotonic() - began, kind, cap))
                await job.bell.wait(due - time.monotonic())
        finally:
            job.cancel()
        return job.result()

    async def _route(self, node: Node, completed: e.NodeCompleted | None) -> None:
        """A router sees its own node's writes. They are logged even if it fails or pauses."""
        loop, task = self.loop, self.task
        plan, codec = loop.plan, loop.run.codec
        goto: list[e.Target] = []
        unrouted = completed and e.NodeCompleted(task.id, completed.writes, completed.goto, False)
        if unrouted:
            self.visit.notes.append(unrouted)  # so that they are logged before any effect of the router
        try:
            values = loop.run.journal.thread.scopes[loop.path].values
            own = (
                Task(task.id, task.node, writes=resolved(values, completed.writes)) if completed else task,
            )
            values = after_writes(values, own, changes_of(plan, codec, values, own))
            for number, router in enumerate(node.routers):
                context = Context(loop, task, f"{task.id}/route{number or ''}", self.visit)
                input = read(plan, codec, router.action.view, values, loop.steps_left)
                chosen = await self._attempt(context, "edge", router.action, input)
                goto += routed(plan, codec, node, router, chosen)
        except BadWrite as bad:
            self.error = bad.error
            self.events.append(e.NodeFailed(task.id, freeze_error(bad.error), "rewrite"))
        except Exception as error:
            self._fail(node, error)
        else:
            notes = self.visit.notes
            if completed and notes and notes[-1] is unrouted:
                notes.pop()
                self.events.append(e.NodeCompleted(task.id, completed.writes, completed.goto + goto))
            else:
                self.events.append(e.NodeRouted(task.id, goto))


class _Overdue(BaseException):
    def __init__(self, error: NodeTimeoutError) -> None:
        self.error = error


def _stems_from(error: BaseException | None, origin: BaseException) -> bool:
    """Also through `raise ... from` and exception groups."""
    if error is None or error is origin:
        return error is origin
    inner = error.exceptions if isinstance(error, BaseExceptionGroup) else (error.__cause__,)
    return any(cause is not error and _stems_from(cause, origin) for cause in inner)
