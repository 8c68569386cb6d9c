"""Running coroutines side by side, a bounded number at a time."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from foldline.kernel.concurrency.executor import Executor, Job, finish
from foldline.kernel.concurrency.future import Future
from foldline.kernel.concurrency.pool import in_thread

MAX_THREADS = 32
"""The default bound for work that needs a thread for each job."""

Work = Callable[[], Coroutine[Any, Any, Any]]
_Admitted = tuple["TaskGroup", Job, Work, contextvars.Context]


class Limit:
    """A bound on running jobs, which nested groups share."""

    def __init__(self, size: float) -> None:
        self.size = size
        self.running = 0
        self.waiting: dict[TaskGroup, None] = {}  # groups with jobs to start, in order of arrival
        self.lock = threading.Lock()


class TaskGroup:
    """Starts jobs in order. Any thread may spawn, wake or cancel; one coroutine collects.

    A group is `nested` if its owner is itself a job under the limit. It may then always run one job,
    so owners that wait for their jobs cannot deadlock.
    """

    def __init__(self, executor: Executor, limit: Limit, *, nested: bool = False) -> None:
        self.executor, self.limit, self._nested = executor, limit, nested
        self._queued: deque[tuple[Job, Work, contextvars.Context]] = deque()
        self._running: set[Job] = set()
        self._ended: list[Job] = []
        self._changed = Future()

    def spawn(self, work: Work) -> Job:
        job = Job()
        with self.limit.lock:
            self._queued.append((job, work, contextvars.copy_context()))
            self.limit.waiting[self] = None
            admitted = self._admit()
        if admitted:
            TaskGroup._start(*admitted)
        return job

    async def collect(self, timeout: float | None = None) -> tuple[list[Job], bool]:
        """Waits for a job's end or a `wake`. Gives the jobs that have ended, and whether none is left."""
        if self._running or self._queued:
            await self.executor.wait(self._changed, timeout)
        self._changed = Future()
        with self.limit.lock:
            ended, self._ended = self._ended, []
            return ended, not (self._running or self._queued)

    def wake(self) -> None:
        if not self._changed.done:
            self._changed.resolve()

    def cancel(self) -> None:
        """Jobs that have not started never will, and running coroutines are cancelled. Threads run on."""
        with self.limit.lock:
            self._queued.clear()
            self.limit.waiting.pop(self, None)
        for job in list(self._running):
            job.cancel()

    def _admit(self) -> _Admitted | None:
        """Takes the next job, if it may start now. The limit's lock is held."""
        limit = self.limit
        if not self._queued or (limit.running >= limit.size and (self._running or not self._nested)):
            return None
        job, work, variables = self._queued.popleft()
        if not self._queued:
            del limit.waiting[self]
        limit.running += 1
        self._running.add(job)
        return self, job, work, variables

    def _release(self, job: Job) -> _Admitted | None:
        """Ends a job, and gives the one that takes its place."""
        limit = self.limit
        with limit.lock:
            limit.running -= 1
            self._running.remove(job)
            self._ended.append(job)
            admitted = self._admit() or (next(iter(limit.waiting))._admit() if limit.waiting else None)
        self.wake()
        return admitted

    def _start(self, job: Job, work: Work, variables: contextvars.Context) -> None:
        if self.executor.blocks:
            in_thread(partial(_in_one_thread, (self, job, work, variables)))
        else:
            job.cancel = variables.run(self.executor.spawn, self._in_one_task(job, work)).cancel

    async def _in_one_task(self, job: Job, work: Work) -> None:
        await job.run(work())
        if admitted := self._release(job):
            TaskGroup._start(*admitted)


def _in_one_thread(admitted: _Admitted | None) -> None:
    """The thread goes on with each job that takes the place of its last."""
    while admitted:
        group, job, work, variables = admitted
        variables.run(finish, job.run(work()))
        admitted = group._release(job)
