"""The step loop of one graph or subgraph: run what is runnable, commit the outcomes, end the step."""

from collections.abc import Collection, Sequence
from typing import Any

from msgspec.structs import replace

from foldline.kernel.concurrency.task_group import MAX_THREADS
from foldline.kernel.control import ParentCommand
from foldline.kernel.decide import races, runs, steps
from foldline.kernel.decide.steps import DRAINED, CallerState, Outcome, Progress
from foldline.kernel.driver.context import LoopState, StreamClosed
from foldline.kernel.driver.parallel import ParallelTasks
from foldline.kernel.driver.task_runner import TaskRunner
from foldline.kernel.log.mailbox import Rule
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.ids import START
from foldline.kernel.model.thread import Scope, Task, Write
from foldline.kernel.plan.races import won
from foldline.kernel.plan.step_end import StepEnd, end_of_step, stop_at
from foldline.kernel.plan.writes import for_parent


class Loop(LoopState):
    """Each commit gives a `Progress`: the next tasks, or the verdict that ends the loop."""

    async def execute(self) -> None:
        """Runs until there is a verdict."""
        watcher, run, parent, control = self.watcher, self.run, self.parent, self.settings.control
        if watcher:
            watcher.entered()
        while self.progress.verdict is None:
            tasks = self.progress.tasks
            if tasks is None or watcher or (parent or run).cancelled or (control and control.drain_reason):
                tasks = self._runnable()
            if watcher:
                if tasks:
                    watcher.stepping()
                if watcher.pending():
                    await self._deliver()
                    continue  # the reader may have asked for a drain
                if watcher.paces:  # else no chunk waits now
                    await watcher.room(self.executor)
            if len(tasks) == 1 and not (watcher and watcher.live):
                await self._finish([await TaskRunner(self, tasks[0]).run()])
            elif tasks:
                await self._run_in_parallel(tasks)
            else:
                await self._finish([])
            if watcher and watcher.pending():
                await self._deliver()
        if watcher:
            watcher.left()
            if watcher.pending():
                await self._deliver()

    def _runnable(self) -> list[Task]:
        run, control = self.run, self.settings.control
        thread = run.session.thread
        if self.steps_left < 0 or thread.stopping or run.cancelled or self.orphaned:
            return []
        drains = control and control.drain_reason
        return [] if drains else steps.runnable(self.plan, thread, self.path, run.revisits, run.tried)

    @property
    def escape(self) -> ParentCommand | None:
        """What the step's tasks have addressed to the parent graph."""
        if not (escapes := [each for each in self.abnormal_ends if each.escape]):
            return None
        order = list(self.scope.tasks)
        escapes.sort(key=lambda outcome: order.index(outcome.task.id))
        commands = [outcome.escape.command for outcome in escapes if outcome.escape]
        return ParentCommand(for_parent(self.plan, commands, "a step"))

    def set_limit(self, step: int, source: str) -> None:
        """As LangGraph counts: taking input is a step, and so is finding that nothing is left to run."""
        limit, run = self.settings.recursion_limit, self.run
        self.last_step = step + limit + (source not in ("input", "fork"))
        self._caller_state = CallerState(
            self.path, run.codec, self.last_step, limit, run.revisits, run.tried, self.watcher is not None
        )

    def end_of_input(self, values: dict[str, Any], writes: list[Write]) -> StepEnd | None:
        """The end of the step that takes input, if it needs users' code and no router comes first."""
        if not self.ends_steps_by_users_code or self.plan.nodes[START].routers:
            return None
        return self._end_of_step(Scope(values), [Task("", START, None, "done", writes)])

    def _end_of_step(self, scope: Scope, tasks: Collection[Task]) -> StepEnd:
        """Runs users' reducers and predicates, which no rule may do."""
        plan, codec, before, after = self.plan, self.run.codec, self.settings.before, self.settings.after
        end = end_of_step(plan, codec, scope, self.path, tasks)
        if end.event is None or not (before or after):
            return end
        return replace(end, stop=stop_at(plan, codec, scope, tasks, end.event, before, after))

    def caller_state(self) -> CallerState:
        """What the rule that ends a step must know of this call."""
        control = self.settings.control
        if not (
            self.abnormal_ends or self.reader_left or self.run.cancelled or (control and control.drain_reason)
        ):
            return self._caller_state
        leaving, draining = self.reader_left or self.run.cancelled, bool(control and control.drain_reason)
        errors = {outcome.task.id: outcome.error for outcome in self.abnormal_ends if outcome.error}
        error = next(filter(None, map(errors.get, self.scope.tasks)), None) if errors else None
        escaped = len(errors) < len(self.abnormal_ends)
        return replace(self._caller_state, error=error, escaped=escaped, leaving=leaving, draining=draining)

    async def _finish(self, outcomes: Sequence[Outcome]) -> None:
        """With no task running any more: commits the last outcomes, and with them the end of the step."""
        plan, end = self.plan, None
        if plan.has_races:  # which outcomes count is decided first, since the reducers need to know
            await self._record(outcomes, last=True)
            outcomes = ()
        if self.orphaned:
            self.progress = DRAINED
            return
        self._note_abnormal_ends(outcomes)
        if self.ends_steps_by_users_code:
            tasks = steps.tasks_after(self.scope, self.path, outcomes)
            end = await self.run.io(self.executor, self._end_of_step, self.scope, tasks)
        self.progress = await self.submit(steps.finish, plan, outcomes, end, self.caller_state()) or DRAINED

    async def _record(self, outcomes: Sequence[Outcome], last: bool = False) -> None:
        if self.plan.has_races:
            outcomes = await self.submit(races.judge, self.plan, self.path, outcomes, last) or ()
        else:
            await self.submit(steps.record, outcomes)
        self._note_abnormal_ends(outcomes)

    def _note_abnormal_ends(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            if outcome.error or outcome.escape:
                self.abnormal_ends += (outcome,)

    async def submit(self, rule: Rule, *args: Any) -> Any:
        """Commits a rule and streams its events. Gives None in a subgraph whose caller has been stopped."""
        if is_observed := self.parent or self.watcher:
            rule, args = self._unless_orphaned, (rule, args)
        request = self.run.session.send(rule, args, True, self.executor.blocks)
        result = request.result() if request.done else await self.executor.result(request)
        if is_observed:
            result, events = result
            if self.watcher:
                self.watcher.committed(events, result.ended if type(result) is Progress else None)
        return result

    def _unless_orphaned(self, tx: Tx, rule: Rule, args: tuple[Any, ...]) -> tuple[Any, list[e.Event]]:
        start = len(tx.events)
        return None if self.orphaned else rule(tx, *args), tx.events[start:]

    async def _deliver(self) -> None:
        """Hands chunks to the stream's reader, who may meanwhile take the thread over with another call."""
        run, watcher = self.run, self.watcher
        assert watcher is not None
        if self.parent is not None or run.event_store is None:
            await watcher.deliver()
            return
        leases = run.event_store.leases
        leases.suspend(run.owner)
        await watcher.deliver()
        leases.suspended.discard(run.owner)
        if run.owner not in leases.active:
            raise runs.busy(run.session.thread.id)

    async def _run_in_parallel(self, tasks: list[Task]) -> None:
        """Runs a step's tasks. Those that end together are committed together."""
        watcher, width = self.watcher, self.settings.max_concurrency or self._default_width(tasks)
        parallel = ParallelTasks(self, tasks, width)
        if watcher:
            watcher.listen(parallel.wake)
        try:
            while True:
                parallel.start()
                delivered = bool(watcher and watcher.pending())
                if delivered and not await self._delivered_or_left():
                    parallel.stop()
                outcomes = await parallel.collect(0 if delivered else None)
                if not parallel.left:
                    await self._finish(outcomes)
                    break
                if outcomes:
                    await self._record(outcomes)
                if self.plan.has_races and not self.orphaned:
                    parallel.stop(won(self.plan, self.scope))
                if self.abnormal_ends or self.orphaned or self.run.session.thread.stopping:
                    parallel.start_no_more()
        except BaseException:
            if watcher:
                watcher.abandon()
            self.reader_left = True
            await parallel.cancel()
            raise
        if self.reader_left:
            raise StreamClosed

    async def _delivered_or_left(self) -> bool:
        """False if the reader has left. What is under way is then still logged."""
        try:
            await self._deliver()
        except StreamClosed:
            self.reader_left = True
        return not self.reader_left

    def _default_width(self, tasks: Sequence[Task]) -> int:
        actions = (self.plan.nodes[name].action for name in {task.node for task in tasks})
        coroutines = not self.executor.blocks and all(action and action.acall for action in actions)
        return len(tasks) if coroutines else MAX_THREADS
