"""The step loop of one graph or subgraph: run what is runnable, commit it, end the step."""

import enum
from collections.abc import AsyncGenerator, Awaitable, Iterable, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING

from foldline.kernel.concurrency.executor import Executor
from foldline.kernel.concurrency.pool import may_hold_the_logs_locks
from foldline.kernel.control import ParentCommand
from foldline.kernel.decide import races, steps
from foldline.kernel.decide.interrupts import expire
from foldline.kernel.driver.context import Context, Visit
from foldline.kernel.driver.lanes import Lanes
from foldline.kernel.driver.settings import Settings
from foldline.kernel.driver.tasks import Turn
from foldline.kernel.driver.watching import Watcher
from foldline.kernel.errors import Abort, GraphRecursionError
from foldline.kernel.log.session import Rule
from foldline.kernel.model import events as e
from foldline.kernel.model.ids import START
from foldline.kernel.model.thread import FINISHED, Scope, Task, Thread
from foldline.kernel.plan.graph import Join, Plan
from foldline.kernel.plan.reducing import BadWrite
from foldline.kernel.values import CopyCache, freeze_error

if TYPE_CHECKING:
    from foldline.kernel.driver.run import Run


_state, _visit, _stopped = attrgetter("state"), attrgetter("visit"), attrgetter("stopped")


class Verdict(enum.Enum):
    DONE = enum.auto()
    PAUSED = enum.auto()
    FAILED = enum.auto()
    STOPPED = enum.auto()  # by a cancel, an abort, a dispute or a doubt that no task waits for
    DRAINED = enum.auto()


class Loop:
    def __init__(
        self,
        run: "Run",
        plan: Plan,
        path: str,
        settings: Settings,
        executor: Executor,
        parent: Context | None = None,
    ) -> None:
        self.run, self.plan, self.path, self.settings = run, plan, path, settings
        self.executor, self.parent = executor, parent
        self.steps_left = settings.recursion_limit  # after the open one
        self.copies = CopyCache() if run.codec.exact else None
        self.failures: dict[str, BaseException] = {}  # by task
        self.cached: set[str] = set()  # tasks whose writes came from the cache
        self._tried: set[str] = set()  # paused tasks that have run in this call
        self.outer_visits: Sequence[Visit] = () if parent is None else parent.visits()
        self.verdict: Verdict | None = None
        self.error: BaseException | None = None
        self.escape: ParentCommand | None = None
        self.watcher: Watcher | None = None
        self.stopped = False  # its reader has left
        self._last_step: int | None = None  # that the recursion limit allows
        self._won: frozenset[Join] = frozenset()  # the races of the open step that are over
        if plan.has_users_reducers or settings.before or settings.after:
            run.decides_by_users_code = True

    @property
    def scope(self) -> Scope:
        return self.run.session.thread.scopes[self.path]

    @property
    def orphaned(self) -> bool:
        """Whether this subgraph's caller was stopped. Its step may be over, so nothing more is logged."""
        return any(map(_stopped, self.outer_visits))

    async def steps(self) -> AsyncGenerator[None, None]:
        """Runs until there is a verdict. It yields whenever the watcher has chunks."""
        watcher = self.watcher
        if self._last_step is None and self.verdict is None:
            self._set_limit(self.scope)
        if watcher:
            watcher.entered()
        while self.verdict is None:
            tasks = self._runnable(self.run.session.thread) if self._may_run() else []
            if watcher:
                if tasks:
                    watcher.stepping()
                if watcher.pending():
                    yield
                    continue  # the reader may have asked for a drain
                await watcher.room(self.executor)
            if len(tasks) == 1 and not (watcher and watcher.live):
                await self._commit([await Turn(self, tasks[0]).take()], True)
            elif tasks:
                async with aclosing(self._side_by_side(tasks)) as parallel:
                    async for _ in parallel:
                        yield
            else:
                await self._commit([], True)
            if watcher and not self.stopped and watcher.pending():
                yield
        if watcher:
            watcher.left()
            if watcher.pending():
                yield

    def _set_limit(self, scope: Scope) -> None:
        """As LangGraph counts: taking input is a step, and so is finding that nothing is left to run."""
        self.steps_left = self.settings.recursion_limit + (scope.source not in ("input", "fork"))
        self._last_step = scope.step + self.steps_left

    def _may_run(self) -> bool:
        control = self.settings.control
        return self.steps_left >= 0 and not (
            self.run.session.thread.stopping
            or self.run.cancelled
            or (control and control.drain_reason)
            or (self.parent and self.orphaned)
        )

    def _runnable(self, thread: Thread) -> list[Task]:
        scope = thread.scopes[self.path]
        if scope.gate is not None and scope.gate in thread.questions:
            return []
        tasks = []
        for task in scope.tasks.values():
            if task.state not in FINISHED if task.waits is None else self._wakes(thread, task, task.waits):
                tasks.append(task)
        if self.plan.has_races and (won := races.won(self.plan, scope)):
            return [task for task in tasks if self.plan.nodes[task.node].race not in won]
        return tasks

    def _wakes(self, thread: Thread, task: Task, waits: list[str]) -> bool:
        """A paused task runs again when a wait has closed; or once, to see whether its pause still holds."""
        if not all(map(thread.is_open, waits)):
            return True
        return task.id not in self._tried and (self.run.revisits or any(w in thread.unsettled for w in waits))

    async def _side_by_side(self, tasks: list[Task]) -> AsyncGenerator[None, None]:
        watcher = self.watcher
        lanes = Lanes(self, tasks)
        if watcher:
            watcher.listen(lanes.bell)
        try:
            while True:
                if watcher and not self.stopped and watcher.pending():
                    try:
                        yield
                    except GeneratorExit:  # the reader has left; what is under way is still logged
                        self.stopped = True
                        if may_hold_the_logs_locks():  # then the tasks could not end while this waits
                            raise
                        lanes.stop()
                        watcher.abandon()
                else:
                    await lanes.bell.wait()
                turns, over = lanes.collect()
                if turns or over:
                    await self._commit(turns, over)
                    if over:
                        return
                    lanes.stop_losers(self._won)
                    if self.failures or self.escape or self.verdict or self.run.session.thread.stopping:
                        lanes.start_no_more()
                lanes.go_on()
        except BaseException:
            if watcher:
                watcher.abandon()
            await lanes.cancel()
            raise

    def _commit(self, turns: Sequence[Turn], last: bool) -> Awaitable[object]:
        rule, visits = partial(self._decide, turns, last), [*map(_visit, turns)]
        if self.parent is None and self.watcher is None:
            return self.run.commit(self.executor, rule, visits)
        return self.commit(rule, visits)

    def _decide(self, turns: Sequence[Turn], last: bool, thread: Thread, now: int) -> Iterator[e.Event]:
        if self.plan.has_races:
            yield from self._judge(thread, turns)
        else:
            for turn in turns:
                yield from self._count(thread, turn)
        if last:
            yield from self.conclude(thread, now)

    def _count(self, thread: Thread, turn: Turn) -> list[e.Event]:
        """Takes note of how the turn ended, and gives its events."""
        if turn.error is not None:
            self.failures[turn.task.id] = turn.error
            return [event for event in turn.events if type(event) is not e.RunAborted or thread.undo is None]
        if turn.escape is not None:
            self.escape = self.escape or turn.escape
        elif turn.visit.waits:
            self._tried.add(turn.task.id)
        return turn.events

    def _judge(self, thread: Thread, turns: Sequence[Turn]) -> Iterator[e.Event]:
        """`_count` for a graph with any-of joins. Successes come first, since they make failures moot."""
        plan, scope = self.plan, thread.scopes[self.path]
        won = races.won(plan, scope)
        for turn in sorted(turns, key=lambda turn: turn.error is not None):
            task, failed = scope.tasks[turn.task.id], turn.error is not None
            race = None if isinstance(turn.error, Abort) else plan.nodes[task.node].race
            if race and (race in won or (failed and races.has_rival(plan, scope, task, race))):
                yield from races.withdrawn(task, turn.events)
                continue
            if race and failed:
                yield from races.reopened(plan, scope, race)
            yield from self._count(thread, turn)
            if race and task.state == "done":
                won.add(race)
        self._won = frozenset(won)

    async def commit(self, rule: Rule, visits: Sequence[Visit] = ()) -> None:
        """Commits a rule that may end a step, as the watcher looks on."""
        if self.parent is not None:
            rule, visits = self._unless_orphaned(rule), [*self.outer_visits, *visits]
            if self.orphaned:
                self.verdict = Verdict.DRAINED
                return
        await self.run.commit(self.executor, self.watched(rule), visits)
        if self.watcher:
            self.watcher.decided(self, True)

    def _unless_orphaned(self, rule: Rule) -> Rule:
        def guarded(thread: Thread, now: int) -> Iterator[e.Event]:
            if self.orphaned:
                self.verdict = Verdict.DRAINED
            else:
                yield from rule(thread, now)

        return guarded

    def watched(self, rule: Rule) -> Rule:
        watcher = self.watcher
        if watcher is None:
            return rule

        def observed(thread: Thread, now: int) -> Iterator[e.Event]:
            watcher.decided(self, False)
            for event in rule(thread, now):
                watcher.foresees(thread, event)
                yield event
                watcher.saw(thread, event)

        return observed

    def begin(self, thread: Thread, now: int) -> Iterator[e.Event]:
        """Input that needs no router is applied in the commit that logs it."""
        scope = thread.scopes[self.path]
        self._set_limit(scope)
        if not self.plan.nodes[START].routers:
            (task,) = scope.tasks.values()
            yield e.NodeRouted(task.id)
            yield from self.conclude(thread, now)

    def conclude(self, thread: Thread, now: int) -> Iterator[e.Event]:
        """With no task of this loop under way: end the step, go on, or say why not."""
        self.verdict = self.error = None
        scope = thread.scopes[self.path]
        opened = scope.opened
        if self.failures:
            self.error = next(self.failures[id] for id in scope.tasks if id in self.failures)
        if thread.stopping:
            self.verdict = Verdict.STOPPED
            return
        if self.plan.has_races:
            yield from [e.NodeSkipped(task.id) for task in races.beaten(self.plan, scope)]
        if thread.questions and self.parent is None:  # a subgraph's deadline wakes the task that calls it
            yield from expire(thread, now)
        held_up = self.error or self.escape or (thread.unsettled and thread.doubts(self.path))
        if scope.tasks and not held_up and FINISHED.issuperset(map(_state, scope.tasks.values())):
            ended = scope.tasks.values()
            try:
                event = steps.end_step(self.plan, self.run.codec, scope, self.path)
            except BadWrite as bad:
                self.error = bad.error
                yield e.NodeFailed(bad.task.id, freeze_error(bad.error), "rewrite")
            else:
                yield event
                if self.settings.before or self.settings.after:
                    yield from self._break(thread, ended)
        if self._last_step is not None:
            self.steps_left = self._last_step - scope.step
        self.verdict = self._verdict(thread, scope, scope.opened != opened)
        if self.verdict is None:
            return
        if self.error and self.parent is None and thread.failure is None:
            yield e.RunFailed(freeze_error(self.error))
        if self.verdict is not Verdict.DONE:
            yield from steps.preview(self.plan, self.run.codec, thread, self.path)
        if self.parent is None:
            yield from self.run.finish(thread, self)

    def _break(self, thread: Thread, ended: Iterable[Task]) -> Iterator[e.Event]:
        before, after = self.settings.before, self.settings.after
        stop, self.error = steps.breakpoint_at(
            self.plan, self.run.codec, thread, self.path, ended, before, after
        )
        if stop is not None:
            yield stop

    def _verdict(self, thread: Thread, scope: Scope, fresh: bool) -> Verdict | None:
        """None if the loop goes on. `fresh` says that the open step has only just been scheduled."""
        if self.error:
            return Verdict.FAILED
        if self.escape:
            return Verdict.DRAINED
        if scope.gate is not None and scope.gate in thread.questions:
            return Verdict.PAUSED
        if self.steps_left < 0:
            self.error = GraphRecursionError(
                f"Recursion limit of {self.settings.recursion_limit} reached by graph {self.plan.name!r}"
                f"{thread.id and ' in thread '}{thread.id}. If it needs more steps, raise recursion_limit "
                "in the config"
            )
            return Verdict.FAILED
        if not scope.tasks:
            return Verdict.PAUSED if thread.unsettled and thread.doubts(self.path) else Verdict.DONE
        if self.stopped or self.run.cancelled:
            return Verdict.DRAINED
        if not (fresh or self._runnable(thread)):
            return Verdict.PAUSED
        control = self.settings.control
        return Verdict.DRAINED if control and control.drain_reason else None
