"""Work on the ledger outside any node: settling doubts, and undoing a run."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from foldline.kernel.decide import effects as rules
from foldline.kernel.decide.effects import Policy
from foldline.kernel.driver import registry
from foldline.kernel.driver.context import Context, Halt, Visit
from foldline.kernel.driver.effects import Call
from foldline.kernel.errors import CompensationFailed
from foldline.kernel.model import events as e
from foldline.kernel.model.ids import call_id, node_of
from foldline.kernel.model.thread import Effect, Task, Thread
from foldline.kernel.values import thaw_error

if TYPE_CHECKING:
    from foldline.kernel.driver.loop import Loop


def _policy(loop: "Loop", effect: Effect) -> Policy:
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


def _undoing(loop: "Loop", effect: Effect) -> Policy:
    policy = _policy(loop, effect).compensate
    if policy is None:
        raise CompensationFailed(f"effect {effect.name} (key {effect.key}) no longer has its compensate=")
    return policy


async def _settle(call: Call, *, only_doubts: bool) -> Effect | None:
    """None if a dispute stopped it."""
    with suppress(Halt):
        return await call.settle(only_doubts=only_doubts)
    if call.context.visit.fatal:
        raise call.context.visit.fatal
    return None


def _context(loop: "Loop", task: str) -> Context:
    return Context(loop, Task(task, node_of(task)), task, Visit())


async def settle_doubts(loop: "Loop") -> None:
    """Tries each doubt that no node has tried in this call."""
    run = loop.run
    for effect in run.session.thread.doubts():
        if effect.dispute is None and effect.id not in run.tried:
            with suppress(CompensationFailed):  # without its code, it is left to a person
                context, policy = _context(loop, effect.task), _policy(loop, effect)
                call = Call(
                    loop.executor, context, policy, effect.slot, effect.key, effect.args, effect.undoes
                )
                await _settle(call, only_doubts=True)
        run.tried.add(effect.id)


async def compensate(loop: "Loop") -> None:
    """Undoes the run's effects, newest first. It returns early if something is in doubt."""
    session = loop.run.session
    for effect in rules.to_undo(session.thread):
        if session.thread.doubts():
            return
        await _undo(loop, effect)


async def _undo(loop: "Loop", effect: Effect) -> None:
    policy = _undoing(loop, effect)
    args, kwargs = effect.args
    earlier = effect.undone_by and loop.run.session.thread.effects[effect.undone_by]
    slot = earlier.slot if earlier else f"{policy.name}#undo-{effect.order}#0"
    context = _context(loop, effect.task)
    call = Call(
        loop.executor,
        context,
        policy,
        slot,
        f"{effect.key}:undo",
        [[effect.result, *args], kwargs],
        effect.id,
    )

    def renew(thread: Thread, now: int) -> Iterator[e.Event]:
        """A compensation that surely failed is tried again when the thread is continued."""
        undo = thread.effects.get(call_id(effect.task, slot))
        if undo and undo.state == "failed":
            yield e.EffectNotDone(*rules.ref(undo), "retry")

    await loop.run.commit(loop.executor, renew)
    undo = await _settle(call, only_doubts=False)
    if undo and undo.state == "failed":
        cause = call.error or thaw_error(undo.error, policy.fails_on)
        raise CompensationFailed(
            f"{policy.name} (key {undo.key}) failed to undo {effect.name} in thread {context.thread.id}: "
            f"{cause!r}. Fix the cause, then continue with invoke(None, config) or: foldline retry"
        ) from cause
