"""A step's tasks side by side. A bounded number of jobs take them from one queue, however many they are."""

from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from math import inf

from foldline.kernel.concurrency.task_group import Limit, TaskGroup
from foldline.kernel.decide.steps import Outcome
from foldline.kernel.driver.context import LoopState
from foldline.kernel.driver.task_runner import TaskRunner
from foldline.kernel.model.thread import Task

_BACKLOG = 512
"""Outcomes that may wait for their commit. Then jobs end, so a slow reader or log holds the tasks back."""


class ParallelTasks:
    def __init__(self, loop: LoopState, tasks: Sequence[Task], width: int) -> None:
        self.left = len(tasks)  # that have been neither collected nor dropped
        self._loop, self._free, self._group = loop, width, TaskGroup(loop.executor, Limit(inf))
        self.wake = self._group.wake
        self._waiting, self._running, self._ended = deque(tasks), set[TaskRunner](), deque[Outcome | None]()
        self._lost: Collection[object] = ()  # races that another task has won

    def start(self) -> None:
        for _ in range(min(self._free, len(self._waiting))):
            if self._waiting:
                self._free -= 1
                self._group.spawn(self._take_tasks)

    async def collect(self, timeout: float | None) -> list[Outcome]:
        """Waits for a task's end or a `wake`."""
        jobs, _ = await self._group.collect(timeout if self.left and not self._ended else 0)
        self._free += len(jobs)
        for job in jobs:
            job.result()
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        self.left -= len(ended)
        return [*filter(None, ended)]

    def start_no_more(self) -> None:
        with suppress(IndexError):
            while self._waiting.pop():
                self.left -= 1

    def stop(self, races: Collection[object] | None = None) -> None:
        """Running tasks stop at their next safe point: all of them, or the sources of these races."""
        self._lost = self._lost if races is None else races
        for runner in list(self._running):
            if races is None or self._loop.plan.nodes[runner.task.node].race in races:
                runner.stop()

    async def cancel(self) -> None:
        """Waits for coroutines to end. Threads run on."""
        self.start_no_more()
        self.stop()
        self._group.cancel()
        while not (self._loop.executor.blocks or (await self._group.collect())[1]):
            pass

    async def _take_tasks(self) -> None:
        loop, run = self._loop, self._loop.run
        while True:
            try:
                task = self._waiting.popleft()
            except IndexError:
                return
            race = loop.plan.nodes[task.node].race
            runner = TaskRunner(loop, task, TaskGroup(loop.executor, Limit(inf)) if race else None)
            self._running.add(runner)  # before the check, so that no stop can pass between the two
            run.branches.add(task.id)
            try:
                is_stopped = loop.reader_left or run.cancelled or race in self._lost
                outcome = None if is_stopped else await runner.run()
            finally:
                self._running.discard(runner)
                run.branches.discard(task.id)
            self._ended.append(outcome)
            self.wake()
            if len(self._ended) >= _BACKLOG:
                return
