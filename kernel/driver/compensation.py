"""Work on the ledger outside any node: settling doubts, and undoing a run."""

from contextlib import suppress

from foldline.kernel.decide import effects as rules
from foldline.kernel.decide.effects import Policy
from foldline.kernel.driver import registry
from foldline.kernel.driver.context import Context, Halt, LoopState
from foldline.kernel.driver.effect_runner import EffectRunner
from foldline.kernel.driver.effects import result_of
from foldline.kernel.errors import CompensationFailed
from foldline.kernel.model.ids import call_id, node_of
from foldline.kernel.model.thread import Call, Effect, Task
from foldline.kernel.values import freeze, thaw


def _policy(loop: LoopState, effect: Effect) -> Policy:
    if effect.undoes:
        return _undoing(loop, loop.run.session.thread.effects[effect.undoes])
    known = loop.run.policies.get(effect.id)
    found = [known] if known else registry.find(loop.plan, effect)
    if len(found) != 1:
        problem = "several effects of that name; give each a name= of its own" if found else "no such effect"
        raise CompensationFailed(
            f"effect {effect.name} (key {effect.key}) of thread {loop.run.session.thread.id} must be undone, "
            f"but this program defines {problem}. Then continue with invoke(None, config)"
        )
    return found[0]


def _undoing(loop: LoopState, effect: Effect) -> Policy:
    policy = _policy(loop, effect).compensate
    if policy is None:
        raise CompensationFailed(f"effect {effect.name} (key {effect.key}) no longer has its compensate=")
    return policy


def _runner(loop: LoopState, policy: Policy, call: Call) -> EffectRunner:
    return EffectRunner(
        loop.executor, Context(loop, Task(call.task, node_of(call.task)), call.task), policy, call
    )


async def _settle(runner: EffectRunner, *, only_doubts: bool) -> Effect | None:
    """None if a dispute stopped it, or it waits on a timer."""
    with suppress(Halt):
        return await runner.settle(only_doubts=only_doubts)
    if runner.context.fatal:
        raise runner.context.fatal
    return None


async def settle_doubts(loop: LoopState) -> None:
    """Tries each doubt that no node has tried in this call."""
    run = loop.run
    for effect in run.session.thread.doubts():
        if effect.dispute is None and effect.id not in run.tried:
            with suppress(CompensationFailed):  # without its code, it is left to a person
                args = (policy := _policy(loop, effect)).arguments_of(effect)
                call = Call(effect.id, effect.task, effect.slot, effect.key, args, effect.undoes)
                await _settle(_runner(loop, policy, call), only_doubts=True)
        run.tried.add(effect.id)


async def compensate(loop: LoopState) -> None:
    """Undoes the run's effects, newest first. It returns early if something is in doubt, or has to wait."""
    session = loop.run.session
    for effect in rules.to_undo(session.thread):
        if session.thread.doubts() or not await _undo(loop, effect):
            return


async def _undo(loop: LoopState, effect: Effect) -> bool:
    """False if it was stopped."""
    policy = _undoing(loop, effect)
    args, kwargs = _policy(loop, effect).arguments_of(effect)
    earlier = effect.undone_by and loop.run.session.thread.effects[effect.undone_by]
    slot = earlier.slot if earlier else f"{policy.name}#undo-{effect.order}#0"
    result = effect.result
    if effect.resolved_by is not None:
        result = freeze(result_of(effect, _policy(loop, effect), thaw(result)))
    arguments = [[result, *args], kwargs]
    call = Call(call_id(effect.task, slot), effect.task, slot, f"{effect.key}:undo", arguments, effect.id)
    runner = _runner(loop, policy, call)
    await loop.run.submit(loop.executor, rules.reopen, call.id)  # if it has surely failed before
    undo = await _settle(runner, only_doubts=False)
    if undo and undo.state == "failed":
        cause, thread_id = runner.failure(undo), runner.context.thread.id
        raise CompensationFailed(
            f"{policy.name} (key {undo.key}) failed to undo {effect.name} in thread {thread_id}: "
            f"{cause!r}. Fix the cause, then continue with invoke(None, config) or: foldline retry"
        ) from cause
    return undo is not None
