"""The step loop of one graph or subgraph: run what is runnable, commit it, end the step."""

import enum
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Protocol

from foldline.kernel import events as e
from foldline.kernel.errors import GraphRecursionError
from foldline.kernel.names import START
from foldline.kernel.plan import Plan
from foldline.kernel.rules import steps
from foldline.kernel.rules.interrupts import expire
from foldline.kernel.rules.writes import BadWrite, ParentCommand
from foldline.kernel.run.context import Context, Visit
from foldline.kernel.run.hosts import Bell, Host
from foldline.kernel.run.journal import Rule
from foldline.kernel.run.lanes import Lanes
from foldline.kernel.run.settings import Settings
from foldline.kernel.run.tasks import Turn
from foldline.kernel.thread import FINISHED, Scope, Task, Thread
from foldline.kernel.values import freeze_error

if TYPE_CHECKING:
    from foldline.kernel.run.driver import Run


class Watcher(Protocol):
    """Makes a stream of what a loop does. Its methods are called from any thread."""

    live: bool  # whether chunks can come while a node runs
    bell: Bell | None  # to ring when one does

    def saw(self, loop: "Loop", thread: Thread, event: e.Event) -> None:
        """An event has been folded, and is not yet stored. The watcher takes what it will need."""

    def decided(self, loop: "Loop", stored: bool) -> None:
        """The events seen since the last such call are durable now, or are void."""

    def began(self, context: Context, input: Any) -> None: ...

    def custom(self, context: Context, chunk: Any) -> None: ...

    def pending(self) -> bool:
        """Whether chunks wait for the reader."""

    def child(self, loop: "Loop") -> "Watcher | None":
        """The watcher for a subgraph."""


class Verdict(enum.Enum):
    DONE = enum.auto()
    PAUSED = enum.auto()
    FAILED = enum.auto()
    STOPPED = enum.auto()  # by a cancel, an abort, a dispute or a doubt that no task waits for
    DRAINED = enum.auto()


class Loop:
    verdict: Verdict | None = None
    error: BaseException | None = None
    escape: ParentCommand | None = None
    stopped = False  # its reader has left
    outer_visits: Sequence[Visit] = ()
    _ended = 0  # how many steps the commit being decided ends

    def __init__(
        self, run: "Run", plan: Plan, path: str, settings: Settings, host: Host, parent: Context | None = None
    ) -> None:
        self.run, self.plan, self.path, self.settings = run, plan, path, settings
        self.host, self.parent = host, parent
        self.watcher: Watcher | None = None
        self.steps_left = settings.recursion_limit
        self._failures: dict[str, BaseException] = {}
        self._tried: set[str] = set()  # paused tasks that have run in this call
        if parent is not None:
            self.outer_visits = parent.visits()

    @property
    def scope(self) -> Scope:
        return self.run.journal.thread.scopes[self.path]

    async def steps(self) -> AsyncGenerator[None, None]:
        """Runs until there is a verdict. It yields whenever the watcher has chunks."""
        watcher = self.watcher
        while True:
            if watcher and watcher.pending():
                yield
            if self.verdict is not None:
                return
            tasks = self._runnable(self.run.journal.thread) if self._may_run() else []
            if len(tasks) == 1 and not (watcher and watcher.live):
                await self._commit([await Turn(self, tasks[0]).take()], True)
            elif tasks:
                async with aclosing(self._side_by_side(tasks)) as parallel:
                    async for _ in parallel:
                        yield
            else:
                await self._commit([], True)

    def _may_run(self) -> bool:
        control = self.settings.control
        return self.steps_left > 0 and not (
            self.run.journal.thread.stopping or (control and control.drain_reason)
        )

    def _runnable(self, thread: Thread) -> list[Task]:
        scope = thread.scopes[self.path]
        if scope.gate is not None and scope.gate in thread.questions:
            return []
        return [
            task
            for task in scope.tasks.values()
            if (task.state not in FINISHED if task.waits is None else self._wakes(thread, task, task.waits))
        ]

    def _wakes(self, thread: Thread, task: Task, waits: list[str]) -> bool:
        """A paused task runs again when a wait has closed; or once, to see whether its pause still holds."""
        if not all(map(thread.is_open, waits)):
            return True
        return task.id not in self._tried and (self.run.revisits or any(w in thread.unsettled for w in waits))

    async def _side_by_side(self, tasks: list[Task]) -> AsyncGenerator[None, None]:
        watcher = self.watcher
        lanes = Lanes(self, tasks)
        if watcher and self.parent is None:
            watcher.bell = lanes.bell
        over = False
        try:
            while not over:
                await lanes.bell.wait()
                turns, over = lanes.collect()
                if turns or over:
                    await self._commit(turns, over)
                    if self._failures or self.escape or self.run.journal.thread.stopping:
                        lanes.start_no_more()
                if watcher and not over and not self.stopped and watcher.pending():
                    try:
                        yield
                    except GeneratorExit:  # the reader has left; what is under way is still logged
                        self.stopped = True
                        lanes.stop()
        except BaseException:
            await lanes.cancel()
            raise

    async def _commit(self, turns: list[Turn], last: bool) -> None:
        for turn in turns:
            if turn.error is not None:
                self._failures[turn.task.id] = turn.error
            elif turn.escape is not None:
                self.escape = self.escape or turn.escape
            elif turn.visit.waits:
                self._tried.add(turn.task.id)

        def decide(thread: Thread, now: int) -> Iterator[e.Event]:
            for turn in turns:
                for event in turn.events:
                    if type(event) is not e.RunAborted or thread.undo is None:
                        yield event
            if last:
                yield from self.conclude(thread, now)

        await self.commit(decide, [turn.visit for turn in turns])

    async def commit(self, rule: Rule, visits: Sequence[Visit] = ()) -> None:
        """Commits a rule that may end a step, as the watcher looks on."""
        self._ended = 0
        await self.run.commit(self.host, self.watched(rule), [*self.outer_visits, *visits])
        if self.watcher:
            self.watcher.decided(self, True)
        self.steps_left -= self._ended

    def watched(self, rule: Rule) -> Rule:
        watcher = self.watcher
        if watcher is None:
            return rule

        def observed(thread: Thread, now: int) -> Iterator[e.Event]:
            watcher.decided(self, False)
            for event in rule(thread, now):
                yield event
                watcher.saw(self, thread, event)

        return observed

    def conclude(self, thread: Thread, now: int) -> Iterator[e.Event]:
        """With no task of this loop under way: end the step, go on, or say why not."""
        self.verdict, self.error, self._ended = None, None, 0
        scope = thread.scopes[self.path]
        if self._failures:
            self.error = next(self._failures[id] for id in scope.tasks if id in self._failures)
        if thread.stopping:
            self.verdict = Verdict.STOPPED
            return
        if thread.questions:
            yield from expire(thread, now)
        tasks = scope.tasks.values()
        doubts = thread.unsettled and thread.doubts(self.path)
        if not (self.error or self.escape or doubts) and all(task.state in FINISHED for task in tasks):
            yield from self._end_step(thread, scope)
        if self.verdict is None:
            self.verdict = self._hindrance(thread)
            if self.verdict is None:
                return
            if self.error and self.parent is None and thread.failure is None:
                yield e.RunFailed(freeze_error(self.error))
            yield from steps.preview(self.plan, self.run.codec, thread, self.path)
        if self.parent is None:
            yield from self.run.finish(thread, self)

    def begin(self, thread: Thread, now: int) -> Iterator[e.Event]:
        """Input that needs no router is applied in the commit that logs it."""
        if not self.plan.nodes[START].routers:
            (task,) = thread.scopes[self.path].tasks.values()
            yield e.NodeRouted(task.id)
            yield from self.conclude(thread, now)

    def _end_step(self, thread: Thread, scope: Scope) -> Iterator[e.Event]:
        plan, codec, settings = self.plan, self.run.codec, self.settings
        ended = scope.tasks
        if ended:
            try:
                event = steps.end_step(plan, codec, thread, self.path)
            except BadWrite as bad:
                self.error = bad.error
                yield e.NodeFailed(bad.task.id, freeze_error(bad.error), "rewrite")
                return
            yield event
            self._ended = scope.last != [START]
            if scope.tasks and (settings.before or settings.after):
                stop = steps.breakpoint_at(
                    plan, codec, thread, self.path, ended.values(), settings.before, settings.after
                )
                if stop is not None:
                    yield stop
        if not scope.tasks:
            self.verdict = Verdict.DONE

    def _hindrance(self, thread: Thread) -> Verdict | None:
        if self.error:
            return Verdict.FAILED
        control = self.settings.control
        if self.escape or self.stopped or (self.parent and self.parent.visit.stopped):
            return Verdict.DRAINED
        scope = thread.scopes[self.path]
        if not ((self._ended and scope.gate is None) or self._runnable(thread)):
            return Verdict.PAUSED
        if control and control.drain_reason:
            return Verdict.DRAINED
        if self.steps_left <= self._ended:
            self.error = GraphRecursionError(
                f"graph {self.plan.name} made {self.settings.recursion_limit} steps in thread "
                f"{thread.id} without reaching its end. If it needs more, raise recursion_limit in the config"
            )
            return Verdict.FAILED
        return None
