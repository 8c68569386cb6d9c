"""What happens when a node calls an effect: its record is found or made, and its outcome is given back."""

from typing import Any

from foldline.kernel.concurrency.executor import Executor
from foldline.kernel.concurrency.future import Future
from foldline.kernel.decide import effects as rules
from foldline.kernel.decide.effects import Policy
from foldline.kernel.decide.matching import NOT_MADE
from foldline.kernel.driver import arguments, identity
from foldline.kernel.driver.attempts import note_progress
from foldline.kernel.driver.context import Halt, current
from foldline.kernel.driver.effect_runner import EffectRunner
from foldline.kernel.errors import InvalidArgument, LimitExceeded, OutsideRun, UnstorableValue
from foldline.kernel.model.events import EffectsKept
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.ids import call_id, checked_id, hashed
from foldline.kernel.model.thread import Call, Effect
from foldline.kernel.values import digest, freeze


async def call_effect(
    executor: Executor, policy: Policy, args: tuple[Any, ...], kwargs: dict[str, Any], client: Any = None
) -> Any:
    """What an `@effect` does when a node calls it. `client` is a method's `self` that cannot be logged."""
    context = current(f"effect {policy.name}")
    run = context.loop.run
    if run.event_store is None:
        raise OutsideRun(
            f"effect {policy.name} needs a log: compile the graph with checkpointer=connect(url)"
        )
    try:
        stored = [freeze(list(args)), kwargs and freeze(kwargs)]
    except (UnstorableValue, LimitExceeded) as error:
        raise type(error)(f"an argument of effect {policy.name} cannot be logged: {error}") from None
    traits = None if client is None else arguments.traits_of({"self": client})
    slot = identity.take_slot(context, f"{policy.name}#{digest(stored)[:16]}", traits)
    identity.keep_caught_failures(context)
    context.forget_failures()
    id, ended = call_id(context.id, slot), Future()
    context.busy.append(ended)
    try:
        thread = context.thread
        known, earlier = thread.effects.get(id), None
        is_new = known is None or known.state in NOT_MADE
        if is_new and thread.under and identity.has_unmet_effects(context):
            earlier = await identity.earlier_call(context, executor, policy.name, slot)
            if earlier and context.unmet and context.unmet.owns(earlier):
                id, slot = earlier.id, earlier.slot
                known, earlier = earlier, None
        if logged := known or earlier:
            key = logged.key
        elif policy.key is not None:
            key = checked_id(policy.key(*args, **kwargs), f"key of effect {policy.name}")
        else:
            key = hashed(thread.id, thread.seed, context.id, slot)
        runner = EffectRunner(executor, context, policy, Call(id, context.id, slot, key, stored))
        run.active.add(id)
        if earlier:
            await context.submit(executor, rules.take_over, runner.call, earlier)
        effect = await runner.settle()
        if effect.state == "failed" and not executor.blocks:
            await executor.sleep(run.session.clock, 0)  # calls gathered with it start first, on a replay too
    except (Exception, Halt):
        raise
    except BaseException:  # it was cancelled, perhaps by a timeout that the node set and may catch
        if (left := context.thread.effects.get(id)) is not None and left.unknown:
            context.cut_off += (id,)
            if context.failure is None:  # else a task group passes on that failure, which must be logged
                context.pause_for((id,))
        raise
    finally:
        run.active.discard(id)
        context.busy.remove(ended)
        ended.resolve()
    note_progress(context)
    if traits and not known and (kept := arguments.unchanged(traits, {"self": client})) != traits:
        identity.note_traits(context, slot, kept)
    if effect.unknown:
        await run.stopping_at_call(context, executor)
        context.halt([effect.id])
    if effect.state == "failed":
        failure = runner.failure(effect)
        if context.failure is None:  # `gather` raises the first
            context.failure = failure, effect.id, runner.error is None
        raise failure
    unchecked = effect.resolved_by is not None and effect.result_schema is None  # no process saw its doubt
    if unchecked and policy.returns and (problem := policy.returns.problem(effect.result)):
        what = f"the result entered for key {effect.key} does not fit what effect {effect.name} returns"
        context.halt(fatal=InvalidArgument(f"{what}: {problem}. Resolve it again with correct=True"))
    return result_of(effect, policy, context.thaw(effect.result))


async def keep_effects(executor: Executor) -> None:
    """Makes the effects so far final. It is recorded, so a replay does not make later ones final too."""
    context = current("keep_effects()")
    event = EffectsKept(context.id, identity.take_slot(context, "=keep_effects#"))

    def keep(tx: Tx) -> bool:
        context.check()
        return rules.keep(tx, event)

    known = call_id(context.id, event.slot) in context.thread.recorded
    if not known and not await context.submit(executor, keep):
        context.halt()


def result_of(effect: Effect, policy: Policy, value: Any) -> Any:
    """What a person entered as JSON is given the declared type, also where another call reuses it."""
    entered = effect.resolved_by is not None or (effect.state == "reused" and type(value) is dict)
    return policy.returns.restore(value) if entered and policy.returns else value
