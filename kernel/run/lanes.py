"""Running a step's tasks side by side. Lanes take tasks from one queue, so a fan-out of any size
needs few threads, and tasks that end together are committed together.
"""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from foldline.kernel.run.tasks import Turn
from foldline.kernel.thread import Task

if TYPE_CHECKING:
    from foldline.kernel.run.loop import Loop

_THREADS = 32


class Lanes:
    def __init__(self, loop: "Loop", tasks: Sequence[Task]) -> None:
        self._loop = loop
        self._waiting = deque(tasks)
        self._running: set[Turn] = set()
        self._finished: deque[Turn] = deque()
        self.bell = loop.host.bell()
        width = min(len(tasks), loop.settings.max_concurrency or self._default_width(tasks))
        self._jobs = [loop.host.spawn(self._lane(), self.bell) for _ in range(width)]

    def _default_width(self, tasks: Sequence[Task]) -> int:
        nodes = self._loop.plan.nodes
        actions = (nodes[name].action for name in {task.node for task in tasks})
        coroutines = not self._loop.host.blocks and all(action and action.acall for action in actions)
        return len(tasks) if coroutines else _THREADS

    async def _lane(self) -> None:
        while True:
            try:
                turn = Turn(self._loop, self._waiting.popleft())
            except IndexError:
                return
            self._running.add(turn)
            await turn.take()
            self._running.discard(turn)
            self._finished.append(turn)
            self.bell.ring()

    def collect(self) -> tuple[list[Turn], bool]:
        """The turns that have ended, and whether they are the last."""
        while self._jobs and self._jobs[-1].done:
            self._jobs.pop().result()
        over = not self._jobs
        return [self._finished.popleft() for _ in range(len(self._finished))], over

    def start_no_more(self) -> None:
        self._waiting.clear()

    def stop(self) -> None:
        """Tasks under way stop at their next safe point."""
        self._waiting.clear()
        for turn in list(self._running):
            turn.visit.stopped = True

    async def cancel(self) -> None:
        self.stop()
        for job in self._jobs:
            job.cancel()
        while not self._loop.host.blocks and not all(job.done for job in self._jobs):
            await self.bell.wait()
