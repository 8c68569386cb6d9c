"""Waiting before an attempt: a retry's backoff, or an effect's rate or concurrency limit.

A caller waits in place. A worker does so only briefly, or while other work of the run needs its slot
anyway. Otherwise the task pauses on a timer, and runs again from its start when that is due.
"""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from msgspec import Struct

from foldline.kernel.concurrency.executor import Executor
from foldline.kernel.concurrency.future import Future
from foldline.kernel.decide import records
from foldline.kernel.driver import identity
from foldline.kernel.driver.context import Context
from foldline.kernel.driver.keys import read_log
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.limiter import Limiter, Permit, limiter_of
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.ids import hashed
from foldline.kernel.model.quotas import Quota

# All in microseconds
_BRIEF = 100_000  # a wait that costs less than a pause
_CHECK_EVERY = 50_000
_HORIZON = 60_000_000


class Attempt(Struct, frozen=True):
    """What is waited for."""

    id: str  # of the task, subtask or effect
    name: str
    number: int
    in_node: bool = True  # else it compensates, or settles a doubt


async def back_off(executor: Executor, context: Context, attempt: Attempt, due: int) -> None:
    run, clock = context.loop.run, context.loop.run.session.clock
    if not run.may_delay:
        await executor.sleep(clock, max(due - clock.now(), 0) / 1e6)
        return
    with _waiting(context):
        while (left := due - clock.now()) > 0:
            context.check()
            if left > _BRIEF and run.is_idle:
                _pause(context, attempt, "backoff", due)
            await executor.sleep(clock, min(left, _CHECK_EVERY) / 1e6)


@contextmanager
def _waiting(context: Context) -> Iterator[None]:
    run = context.loop.run
    around = {id for each in context.lineage() for id in (each.id, each.task.id)}
    branches = around & run.branches
    with run.lock:
        for branch in branches:
            run.waiting[branch] = run.waiting.get(branch, 0) + 1
    try:
        yield
    finally:
        with run.lock:
            for branch in branches:
                run.waiting[branch] -= 1
                if not run.waiting[branch]:
                    del run.waiting[branch]


def _timer_id(context: Context, attempt: Attempt, kind: str) -> str:
    return hashed(context.thread.id, context.thread.seed, kind, attempt.id, attempt.number)


def _pause(context: Context, attempt: Attempt, kind: e.InterruptKind, due: int) -> NoReturn:
    run, thread, id = context.loop.run, context.thread, _timer_id(context, attempt, kind)
    identity.keep_caught_failures(context)
    if id not in thread.questions:
        value = {"attempt": attempt.number}
        timer = e.Interrupted(context.id, id, value, attempt.name, deadline=due, kind=kind, key=attempt.id)
        run.session.note(records.ask if attempt.in_node else Tx.emit, timer)
    if not thread.is_open(attempt.id):
        context.halt([id])
    run.tried.add(attempt.id)  # it is in doubt, and a person or a late result may settle it meanwhile
    context.halt([id, attempt.id])


class _Waiter(Struct, eq=False):
    woken: Future


class _Line:
    """This process's callers of one limited effect. Only the first of those that wait asks the log."""

    def __init__(self) -> None:
        self.waiters: deque[_Waiter] = deque()
        self.ask_at = 0  # before this time, asking is of no use
        self.turn = 0  # the latest time for which a paused caller was given a timer
        self.duration = float(_BRIEF)  # of a call, as a moving average

    def wake_first(self) -> None:
        with suppress(IndexError):
            self.waiters[0].woken.resolve()

    def next_turn(self, quota: Quota, now: int, waited: int, chance: float) -> int:
        """Timers are spaced as the limit admits calls, so that paused callers do not all wake at once."""
        gap = max(
            quota.starts and quota.period / quota.starts,
            quota.concurrency and self.duration / quota.concurrency,
        )
        earliest, horizon = max(self.ask_at, now + _BRIEF), max(waited, _HORIZON)
        turn = max(self.turn + int(gap), earliest)
        if turn > earliest + horizon:  # those ahead may be cancelled meanwhile, so it comes back sooner
            return earliest + int(horizon * (1 + chance) / 2)
        self.turn = turn
        # A slot's holder may take any time, so the pauses grow with the wait.
        return max(turn, now + min(waited // 4, _HORIZON // 2)) if quota.concurrency else turn


_LINES = weakref.WeakKeyDictionary[Limiter, _Line]()


class Admission:
    """The right to make one call of a limited effect. `end` must follow, however `wait` ends."""

    _permit: Permit | None = None
    _began = 0

    def __init__(self, store: EventStore, context: Context, attempt: Attempt, quota: Quota) -> None:
        self._context, self._attempt, self._quota, self._clock = context, attempt, quota, store.clock
        self._limiter = limiter_of(store, f"effect {attempt.name}")
        self._line = _LINES.setdefault(self._limiter, _Line())

    async def wait(self, executor: Executor) -> None:
        context, line, clock, waiter = self._context, self._line, self._clock, _Waiter(Future())
        if not line.waiters:
            await read_log(executor, context, self._ask)
            if self._permit:
                return
        line.waiters.append(waiter)
        try:
            with _waiting(context):
                idle_since = clock.now()
                while not self._permit:
                    context.check()
                    now, waiter.woken = clock.now(), Future()
                    if not context.loop.run.is_idle:
                        idle_since = now
                    elif max(now, line.ask_at) - idle_since > _BRIEF:
                        self._pause(now)
                    await self._ask_in_turn(executor, waiter, line.ask_at - now)
        finally:
            line.waiters.remove(waiter)
            line.wake_first()

    async def _ask_in_turn(self, executor: Executor, waiter: _Waiter, left: int) -> None:
        line, clock = self._line, self._clock
        if line.waiters[0] is not waiter:
            await executor.wait(waiter.woken, _CHECK_EVERY / 1e6)
        elif left > _CHECK_EVERY:
            await executor.sleep(clock, min(left, 4 * _CHECK_EVERY) / 1e6)
        elif left > 0:
            await executor.wait(waiter.woken, left / 1e6)
            if (left := line.ask_at - clock.now()) > 0:  # a virtual clock moves only when it is slept on
                await executor.sleep(clock, min(left, _CHECK_EVERY) / 1e6)
        else:
            await read_log(executor, self._context, self._ask)

    def _ask(self) -> None:
        """It keeps the permit itself, since an awaiting caller may be cancelled before it sees a result."""
        taken = self._limiter.take(self._quota)
        if isinstance(taken, Permit):
            self._permit, self._line.ask_at = taken, 0
            self._context.loop.run.branches.add(self._attempt.id)
        else:
            self._line.ask_at = self._clock.now() + int(taken * 1e6)

    def _pause(self, now: int) -> NoReturn:
        context = self._context
        id = _timer_id(context, self._attempt, "limit")
        if id not in context.thread.questions:
            waited = now - context.thread.delayed.get(id, now)
            now = self._line.next_turn(self._quota, now, waited, self._clock.chance())
        _pause(context, self._attempt, "limit", now)

    def begin(self) -> None:
        """Right before the call."""
        if self._permit:
            self._began = self._clock.now()
            self._permit.begin()

    def end(self) -> None:
        permit, self._permit, line = self._permit, None, self._line
        if permit:
            permit.release()
            self._context.loop.run.branches.discard(self._attempt.id)
            if self._began:
                line.duration += (self._clock.now() - self._began - line.duration) / 4
            if self._quota.concurrency or not self._began:
                line.ask_at = 0
                line.wake_first()
