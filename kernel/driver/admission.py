"""Waiting until an effect's rate and concurrency limits admit a call."""

import weakref
from collections import deque
from contextlib import suppress
from typing import NoReturn

from msgspec import Struct

from foldline.kernel.concurrency.executor import Executor
from foldline.kernel.concurrency.future import Future
from foldline.kernel.driver.context import Context
from foldline.kernel.driver.delays import BRIEF, CHECK_EVERY, Attempt, pause_on_timer, timer_id, waiting
from foldline.kernel.driver.keys import read_log
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.limiter import Limiter, Permit, limiter_of
from foldline.kernel.model.quotas import Quota

_HORIZON = 60_000_000  # microseconds


class _Waiter(Struct, eq=False):
    woken: Future


class _WaitQueue:
    """This process's callers of one limited effect. Only the first of those that wait asks the log."""

    def __init__(self) -> None:
        self.waiters: deque[_Waiter] = deque()
        self.ask_at = 0  # before this time, asking is of no use
        self.timer = 0  # the latest time for which a paused caller was given a timer
        self.duration = float(BRIEF)  # of a call, as a moving average

    def wake_first(self) -> None:
        with suppress(IndexError):
            self.waiters[0].woken.resolve()

    def next_timer(self, quota: Quota, now: int, waited: int, chance: float) -> int:
        """Timers are spaced as the limit admits calls, so that paused callers do not all wake at once."""
        gap = max(
            quota.starts and quota.period / quota.starts,
            quota.concurrency and self.duration / quota.concurrency,
        )
        earliest, horizon = max(self.ask_at, now + BRIEF), max(waited, _HORIZON)
        timer = max(self.timer + int(gap), earliest)
        if timer > earliest + horizon:  # those ahead may be cancelled meanwhile, so it comes back sooner
            return earliest + int(horizon * (1 + chance) / 2)
        self.timer = timer
        # A slot's holder may take any time, so the pauses grow with the wait.
        return max(timer, now + min(waited // 4, _HORIZON // 2)) if quota.concurrency else timer


_QUEUES = weakref.WeakKeyDictionary[Limiter, _WaitQueue]()


class Admission:
    """The right to make one call of a limited effect. `end` must follow, however `wait` ends."""

    _permit: Permit | None = None
    _began = 0

    def __init__(self, store: EventStore, context: Context, attempt: Attempt, quota: Quota) -> None:
        self._context, self._attempt, self._quota, self._clock = context, attempt, quota, store.clock
        self._limiter = limiter_of(store, f"effect {attempt.name}")
        self._queue = _QUEUES.setdefault(self._limiter, _WaitQueue())

    async def wait(self, executor: Executor) -> None:
        context, queue, clock, waiter = self._context, self._queue, self._clock, _Waiter(Future())
        if not queue.waiters:
            await read_log(executor, context, self._ask)
            if self._permit:
                return
        queue.waiters.append(waiter)
        try:
            with waiting(context):
                idle_since = clock.now()
                while not self._permit:
                    context.check()
                    now, waiter.woken = clock.now(), Future()
                    if not context.loop.run.is_idle:
                        idle_since = now
                    elif max(now, queue.ask_at) - idle_since > BRIEF:
                        self._pause(now)
                    await self._ask_if_first(executor, waiter, queue.ask_at - now)
        finally:
            queue.waiters.remove(waiter)
            queue.wake_first()

    async def _ask_if_first(self, executor: Executor, waiter: _Waiter, left: int) -> None:
        queue, clock = self._queue, self._clock
        if queue.waiters[0] is not waiter:
            await executor.wait(waiter.woken, CHECK_EVERY / 1e6)
        elif left > CHECK_EVERY:
            await executor.sleep(clock, min(left, 4 * CHECK_EVERY) / 1e6)
        elif left > 0:
            await executor.wait(waiter.woken, left / 1e6)
            if (left := queue.ask_at - clock.now()) > 0:  # a virtual clock moves only when it is slept on
                await executor.sleep(clock, min(left, CHECK_EVERY) / 1e6)
        else:
            await read_log(executor, self._context, self._ask)

    def _ask(self) -> None:
        """It keeps the permit itself, since an awaiting caller may be cancelled before it sees a result."""
        taken = self._limiter.take(self._quota)
        if isinstance(taken, Permit):
            self._permit, self._queue.ask_at = taken, 0
            self._context.loop.run.branches.add(self._attempt.id)
        else:
            self._queue.ask_at = self._clock.now() + int(taken * 1e6)

    def _pause(self, now: int) -> NoReturn:
        context = self._context
        id = timer_id(context, self._attempt, "limit")
        if id not in context.thread.questions:
            waited = now - context.thread.delayed.get(id, now)
            now = self._queue.next_timer(self._quota, now, waited, self._clock.chance())
        pause_on_timer(context, self._attempt, "limit", now)

    def begin(self) -> None:
        """Right before the call."""
        if self._permit:
            self._began = self._clock.now()
            self._permit.begin()

    def end(self) -> None:
        permit, self._permit, queue = self._permit, None, self._queue
        if permit:
            permit.release()
            self._context.loop.run.branches.discard(self._attempt.id)
            if self._began:
                queue.duration += (self._clock.now() - self._began - queue.duration) / 4
            if self._quota.concurrency or not self._began:
                queue.ask_at = 0
                queue.wake_first()
