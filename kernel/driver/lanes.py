"""Running a step's tasks side by side. Lanes take tasks from one queue, so a fan-out of any size
needs few threads, and tasks that end together are committed together.
"""

from collections import deque
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from foldline.kernel.concurrency.executor import Job
from foldline.kernel.driver.tasks import Turn
from foldline.kernel.model.thread import Task
from foldline.kernel.plan.graph import Join

if TYPE_CHECKING:
    from foldline.kernel.driver.loop import Loop

_THREADS = 32
_BACKLOG = 512
"""Ended turns that may wait for their commit. Then lanes close, so a slow reader or log holds them back."""


class Lanes:
    def __init__(self, loop: "Loop", tasks: Sequence[Task]) -> None:
        self._loop = loop
        self._waiting = deque(tasks)
        self._running: set[Turn] = set()
        self._finished: deque[Turn] = deque()
        self._jobs: set[Job[None]] = set()
        self._closed: deque[Job[None]] = deque()
        self._lost: Collection[Join] = ()
        self._stopped = False
        self._width = loop.settings.max_concurrency or self._default_width(tasks)
        self.bell = loop.executor.bell()
        self._open()

    def _default_width(self, tasks: Sequence[Task]) -> int:
        nodes = self._loop.plan.nodes
        actions = (nodes[name].action for name in {task.node for task in tasks})
        coroutines = not self._loop.executor.blocks and all(action and action.acall for action in actions)
        return len(tasks) if coroutines else _THREADS

    def _open(self) -> None:
        for _ in range(min(self._width - len(self._jobs), len(self._waiting))):
            if self._waiting:
                self._jobs.add(self._loop.executor.spawn(self._lane(), self.bell, self._closed.append))

    async def _lane(self) -> None:
        loop = self._loop
        while len(self._finished) < _BACKLOG:
            try:
                turn = Turn(loop, self._waiting.popleft())
            except IndexError:
                return
            if race := loop.plan.nodes[turn.task.node].race:
                turn.bell = loop.executor.bell()
            self._running.add(turn)  # before the check, so that no stop can pass between the two
            if not (self._stopped or loop.run.cancelled or race in self._lost):
                await turn.take()
            self._running.discard(turn)
            self._finished.append(turn)
            self.bell.ring()

    def collect(self) -> tuple[list[Turn], bool]:
        """The turns that have ended, and whether they are the last."""
        while self._closed:
            job = self._closed.popleft()
            self._jobs.remove(job)
            job.result()
        over = not self._jobs and not self._waiting
        return [self._finished.popleft() for _ in range(len(self._finished))], over

    def go_on(self) -> None:
        """After a commit: lanes that closed on the backlog open again."""
        self._open()
        if not self._jobs:
            self.bell.ring()

    def start_no_more(self) -> None:
        self._waiting.clear()

    def stop(self) -> None:
        """Tasks under way stop at their next safe point."""
        self._stopped = True
        self._waiting.clear()
        for turn in list(self._running):
            turn.stop()

    def stop_losers(self, races: Collection[Join]) -> None:
        if len(races) > len(self._lost):
            self._lost = races
            for turn in list(self._running):
                if self._loop.plan.nodes[turn.task.node].race in races:
                    turn.stop()

    async def cancel(self) -> None:
        self.stop()
        for job in self._jobs:
            job.cancel()
        while self._jobs and not self._loop.executor.blocks:
            if self._closed:
                self._jobs.remove(self._closed.popleft())
            else:
                await self.bell.wait()
