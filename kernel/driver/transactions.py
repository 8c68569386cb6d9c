"""An effect whose rows commit with its intent and its outcome, so that it is never in doubt."""

import contextvars
from collections.abc import Callable
from functools import partial
from typing import Any

from foldline.kernel.concurrency.executor import Executor
from foldline.kernel.decide import effects as rules
from foldline.kernel.decide.effects import Move, Policy
from foldline.kernel.driver.context import EFFECT_KEY, Context, wrappers_around
from foldline.kernel.errors import LogUnavailable
from foldline.kernel.log.transactions import RolledBack, Work
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.thread import Effect
from foldline.kernel.values import Stored, freeze, freeze_error

Advance = Callable[[Tx], tuple[Move, Any]]


async def transact(
    executor: Executor, context: Context, policy: Policy, args: Any, advance: Advance, retry_seconds: float
) -> tuple[Move, Any, Exception | None]:
    """`advance`'s move and effect. With "call", the call has been made, and the third item is what it raised.

    After a deadlock or a lost connection the function is run again, for up to `retry_seconds` seconds.
    """
    variables, clock, tries = contextvars.copy_context(), context.loop.run.session.clock, 0

    def call(connection: Any, key: str) -> Any:
        positional, keywords = context.thaw(args)
        EFFECT_KEY.set(key)
        with wrappers_around(context, "effect", policy.name):
            return freeze(policy.function(connection, *positional, **keywords))

    def write(effect: Effect, connection: Any) -> Stored:
        nonlocal tries
        tries = effect.tries
        result = variables.copy().run(call, connection, effect.key)
        context.check()  # the node may have timed out meanwhile
        return result

    def complete(effect: Effect, tx: Tx, result: Stored) -> tuple[Move, Effect]:
        rules.succeeded(tx, effect, effect.attempt, result, None, False)
        return "call", tx.thread.effects[effect.id]

    def begin(tx: Tx) -> tuple[Move, Any] | Work:
        move, effect = advance(tx)
        return Work(partial(write, effect), partial(complete, effect)) if move == "call" else (move, effect)

    def fail(tx: Tx, error: Stored, final: bool) -> tuple[Move, Any]:
        move, effect = advance(tx)
        if move == "call":
            rules.surely_failed(tx, effect, effect.attempt, error, final)
            effect = tx.thread.effects[effect.id]
        return move, effect

    pause, since = 0.01, None
    while True:
        try:
            move, effect = await context.submit(executor, begin)
            return move, effect, None
        except RolledBack as rollback:
            error, passing = rollback.error, rollback.passing
        if not isinstance(error, Exception):
            raise error
        if not passing:
            if not tries:  # this log has no transactions
                context.halt(fatal=error)
            final = not policy.retries(error, tries)
            move, effect = await context.submit(executor, fail, freeze_error(error), final)
            return move, effect, error if move == "call" else None
        since = since or clock.now()
        if clock.now() - since >= retry_seconds * 1e6:
            context.halt(fatal=LogUnavailable(f"transaction {policy.name} could not commit: {error}"))
        await executor.sleep(clock, pause * (1 + clock.chance()))
        pause = min(pause * 2, 0.5)
