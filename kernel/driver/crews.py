"""When a node's `@task`s run: in order, a bounded number at a time, with results committed together.

A caller that holds a place may always run one call of its own. So calls that wait for their own calls
cannot deadlock, and there are at most as many threads as places, times the depth of nesting.
"""

import asyncio
from collections import deque
from collections.abc import Iterator
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from foldline.kernel.concurrency.executor import Executor, Job
from foldline.kernel.driver.context import Context
from foldline.kernel.model import events as e
from foldline.kernel.model.thread import Thread

if TYPE_CHECKING:
    from foldline.kernel.driver.calls import Call

_THREADS = 32


class Pool:
    """The places for one kind of call under one attempt of a node, at all depths."""

    def __init__(self, executor: Executor, limit: float) -> None:
        self.executor, self.limit = executor, limit
        self.taken = 0
        self.queue: deque[_Crew] = deque()
        self.ended: list[tuple[_Crew, Call]] | None = None  # a list while results are being committed

    async def commit(self, node: Context) -> None:
        """Trouble with the log stops the node's own context, and so every call under it."""
        while ended := self.ended:
            with node.loop.run.lock:
                self.ended = []
            returned = [call for _, call in ended if call.error is None]
            try:
                if returned:
                    await node.commit(self.executor, partial(_record, returned))
            except BaseException as error:
                for call in returned:
                    call.error = error
            for _, call in ended:
                call.publish()
            with node.loop.run.lock:
                for crew, _ in ended:
                    crew.release()
                if not self.ended:
                    self.ended = None
                    return


def _record(calls: list["Call"], thread: Thread, now: int) -> Iterator[e.Event]:
    for call in calls:
        yield from call.record(thread)


_POOLS: WeakKeyDictionary[Context, dict[object, Pool]] = WeakKeyDictionary()


def enlist(call: "Call", *, in_thread: bool) -> None:
    """The run's lock must be held."""
    caller, node, limit = call.caller, call.node, call.node.loop.settings.max_concurrency
    holds_place = call.above is not None and call.above.holds_place
    pools, kind = _POOLS.setdefault(node, {}), (asyncio._get_running_loop(), limit or in_thread)
    pool = pools.get(kind) or pools.setdefault(
        kind, Pool(call.executor, limit or (_THREADS if in_thread else inf))
    )
    call.holds_place = holds_place or pool.limit < inf
    for crew in caller.visit.busy[:]:
        if isinstance(crew, _Crew) and crew.caller is caller and crew.pool is pool:
            break
    else:
        crew = _Crew(caller, node, pool, holds_place)
        caller.visit.busy.append(crew)
    crew.add(call)


class _Crew:
    """One caller's calls in one pool. The caller's visit is busy with it until they have all ended."""

    def __init__(self, caller: Context, node: Context, pool: Pool, holds_place: bool) -> None:
        self.caller, self.pool = caller, pool
        self._node, self._holds_place = node, holds_place
        self._waiting: deque[Call] = deque()
        self._running = self._open = 0
        self._queued = False

    def add(self, call: "Call") -> None:
        self._open += 1
        self._waiting.append(call)
        self._start()

    def release(self) -> None:
        self._open -= 1
        if not self._open:
            self.caller.visit.busy.remove(self)

    def _start(self) -> None:
        pool = self.pool
        while self._waiting and (pool.taken < pool.limit or (self._holds_place and not self._running)):
            call = self._waiting.popleft()
            self._running += 1
            pool.taken += 1
            job = call.variables.run(pool.executor.spawn, self._run(call))
            if not pool.executor.blocks:
                call.future.add_done_callback(partial(_pass_on_cancel, job))
        if self._waiting and not self._queued:
            self._queued = True
            pool.queue.append(self)

    async def _run(self, call: "Call") -> None:
        pool = self.pool
        await call.run()
        with self.caller.loop.run.lock:
            self._running -= 1
            pool.taken -= 1
            commits = pool.ended is None
            pool.ended = pool.ended or []
            pool.ended.append((self, call))
            self._start()
            while pool.queue and pool.taken < pool.limit:
                crew = pool.queue.popleft()
                crew._queued = False
                crew._start()
        if commits and pool.executor.blocks:
            await pool.commit(self._node)
        elif commits:  # in a job of its own, which cancelling the call does not reach
            pool.executor.spawn(pool.commit(self._node))


def _pass_on_cancel(job: Job[None], future: Any) -> None:
    if future.cancelled():
        job.cancel()
