"""Waiting before an attempt: a retry's backoff, or an effect's rate or concurrency limit.

A caller waits in place. A worker does so only briefly, or while other work of the run needs its slot
anyway. Otherwise the task pauses on a timer, and runs again from its start when that is due.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from msgspec import Struct

from foldline.kernel.concurrency.executor import Executor
from foldline.kernel.decide import records
from foldline.kernel.driver import identity
from foldline.kernel.driver.context import Context
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.ids import hashed

# Both in microseconds
BRIEF = 100_000  # a wait that costs less than a pause
CHECK_EVERY = 50_000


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
    with waiting(context):
        while (left := due - clock.now()) > 0:
            context.check()
            if left > BRIEF and run.is_idle:
                pause_on_timer(context, attempt, "backoff", due)
            await executor.sleep(clock, min(left, CHECK_EVERY) / 1e6)


@contextmanager
def waiting(context: Context) -> Iterator[None]:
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


def timer_id(context: Context, attempt: Attempt, kind: str) -> str:
    return hashed(context.thread.id, context.thread.seed, kind, attempt.id, attempt.number)


def pause_on_timer(context: Context, attempt: Attempt, kind: e.InterruptKind, due: int) -> NoReturn:
    run, thread, id = context.loop.run, context.thread, timer_id(context, attempt, kind)
    identity.keep_caught_failures(context)
    if id not in thread.questions:
        value = {"attempt": attempt.number}
        timer = e.Interrupted(context.id, id, value, attempt.name, deadline=due, kind=kind, key=attempt.id)
        run.session.note(records.ask if attempt.in_node else Tx.emit, timer)
    if not thread.is_open(attempt.id):
        context.halt([id])
    run.tried.add(attempt.id)  # it is in doubt, and a person or a late result may settle it meanwhile
    context.halt([id, attempt.id])
