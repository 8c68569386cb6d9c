"""Giving subtasks' recorded results to their caller in the order in which it first got them.

A caller that waits for the first of several subtasks must see the same winner when it runs again. So
its progress is counted: each record that it makes, and each result that it reads, is one. A result is
logged with the count at which it was delivered, and a replay holds it back until then.
"""

import heapq
import itertools
import threading
from collections.abc import Callable

from foldline.kernel.concurrency.executor import Executor
from foldline.kernel.concurrency.future import Future

GRACE = 5.0
"""Seconds to wait for a node that runs again to come to a record, before concluding that it will not."""


def next_pause(waited: float) -> float:
    """Seconds to sleep between polls during a grace period: as long again as so far, within bounds."""
    return min(max(waited, 0.001), 0.25)


class Delivery:
    def __init__(self) -> None:
        self.progress = 0
        self._held: list[tuple[int, int, Callable[[], None]]] = []
        self._arrivals = itertools.count()
        self._emptied: Future | None = None  # set while a job watches for a caller that has taken another way
        self._lock = threading.Lock()

    def advance(self) -> None:
        with self._lock:
            self.progress += 1
        if self._held:
            self.release(self.progress)

    def hold(self, executor: Executor, until: int, deliver: Callable[[], None]) -> None:
        """`deliver` must bear being called again, since a caller that asks for a result gets it at once."""
        with self._lock:
            heapq.heappush(self._held, (until, next(self._arrivals), deliver))
        self.release(self.progress)
        with self._lock:
            if not self._held or self._emptied:
                return
            emptied = self._emptied = Future()
        executor.spawn(self._watch(executor, emptied))

    def release(self, progress: float = float("inf")) -> None:
        due = []
        with self._lock:
            while self._held and self._held[0][0] <= progress:
                due.append(heapq.heappop(self._held)[2])
            emptied = None if self._held else self._emptied
            if emptied:
                self._emptied = None
        for deliver in due:
            deliver()
        if emptied:
            emptied.resolve()

    async def _watch(self, executor: Executor, emptied: Future) -> None:
        while not emptied.done:
            before = self.progress
            await executor.wait(emptied, GRACE)
            if self.progress == before and not emptied.done:
                self.release()
