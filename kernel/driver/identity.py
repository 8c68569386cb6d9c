"""Finding the records of a node that runs again. `decide/matching.py` has the rule; this adds the waiting.

Before a call of which the log has no record is made, the records that the node has not come to are
looked through, at every level that the call is nested in. Either one of them is the same call from code
that has moved, or none can be, or the run stops with EffectConflict before anything is called.
"""

from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import cache, partial
from operator import methodcaller
from typing import Any, NoReturn, TypeVar

from foldline.kernel.concurrency.executor import Executor, flow
from foldline.kernel.decide import records
from foldline.kernel.decide.matching import DIVERGED, Unmet, last_copy, of_dropped_tasks
from foldline.kernel.driver import arguments, delivery, registry
from foldline.kernel.driver.arguments import Traits
from foldline.kernel.driver.context import CURRENT, EFFECT_KEY, Caught, Context, Failure
from foldline.kernel.errors import EffectConflict, FoldlineError
from foldline.kernel.model import events as e
from foldline.kernel.model.ids import call_id, content_of, sends_of
from foldline.kernel.model.thread import Effect
from foldline.kernel.values import digest, freeze, thaw

T = TypeVar("T")
_ADVICE = (
    "Compute arguments only from the state, foldline.now(), foldline.uuid4() and other effects, and keep "
    "the order of the calls; or cancel the run"
)


def unmet_of(context: Context) -> Unmet:
    """The run's lock is held."""
    if context.unmet is None:
        thread, task = context.thread, context.task
        unmet = context.unmet = Unmet(thread, thread.scopes.get(context.loop.path), context.id)
        if context.parent and context.parent.unmet and context.parent.unmet.copied:
            unmet.add_copies(thread, context.parent.unmet.copied)
        # A node's routers and its handler account for their own records.
        if context.id == task.id and (task.id in thread.under or unmet.children):
            routers = context.loop.plan.nodes[task.node].routers
            for slot in ("handler", *(router.suffix[1:] for router in routers)):
                unmet.take(thread, slot)
        if context.unrouted:
            context.note(context.unrouted)
            context.unrouted = None
    return context.unmet


def take(context: Context, choose: Callable[[Unmet], str]) -> str:
    """Takes the slot that `choose` picks, as the next record of the context."""
    with context.loop.run.lock:
        unmet, thread = unmet_of(context), context.thread
        slot = choose(unmet)
        met = unmet.take(thread, slot)
        if unmet.diverges_at(thread, slot):
            context.note(e.ValueRecorded(context.id, DIVERGED, True))
        shared = _claimed_twice(context, met) if met else None
    if shared:
        _conflict(
            context, f"has given the record of {shared[0].name} to an equal call, and now needs it again"
        )
    if context.subtasks:
        context.subtasks.delivery.advance()
    context.loop.run.met(context, call_id(context.id, slot))
    return slot


def take_slot(context: Context, content: str, traits: Traits | None = None) -> str:
    """The slot of the first equal call that is not yet taken, or else a new one."""
    if not traits:
        return take(context, methodcaller("free_slot", content))
    slot = take(context, partial(_slot_by_traits, context, content, traits))
    if traits_at(context, slot) is None:
        note_traits(context, slot, traits)
    return slot


def _slot_by_traits(context: Context, content: str, traits: Traits, unmet: Unmet) -> str:
    passed: list[tuple[str, Traits]] = []

    def fits(slot: str) -> bool:
        if (logged := traits_at(context, slot)) is None or arguments.fits(logged, traits):
            return True
        passed.append((slot, logged))
        return False

    slot = unmet.free_slot(content, fits)
    if passed and traits_at(context, slot) is None and all(logged == passed[0][1] for _, logged in passed):
        return passed[0][0] if arguments.fits(passed[0][1], traits, strictly=False) else slot
    return slot


def traits_at(context: Context, slot: str) -> Traits | None:
    traits: Traits | None = context.thread.recorded.get(f"{call_id(context.id, slot)}/traits")
    return traits


def note_traits(context: Context, slot: str, traits: Traits) -> None:
    context.note(e.ValueRecorded(context.id, f"{slot}/traits", traits))


def recorded(
    name: str,
    args: tuple[Any, ...],
    produce: Callable[[], T],
    take: Callable[[Context, str], str] = take_slot,
) -> T:
    """A value that holds on replay. It is durable before any effect that could depend on it."""
    context = CURRENT.get()
    if context is None or context.loop.run.event_store is None or EFFECT_KEY.get() is not None:
        return produce()
    slot = take(context, f"={name}#{digest(freeze(list(args)))[:16] if args else ''}")
    known = context.thread.recorded
    if (id := call_id(context.id, slot)) in known:
        stored = known[id]
    else:
        context.note(e.ValueRecorded(context.id, slot, stored := freeze(produce())))
    value: T = context.thaw(stored)
    return value


def keep_caught_failures(context: Context) -> None:
    """The caller goes on to an effect or a question, so the failures that led there must hold on replay."""
    if not context.caught:
        return
    for event in caught_by(context):
        context.loop.run.session.note(records.end_call, event)
    context.caught = tuple([each for each in context.caught if each[0] not in (None, flow())])


def caught_by(context: Context) -> list[e.CallFailed]:
    return [event for catcher, event in context.caught if catcher is None or catcher == flow()]


def handed_down(context: Context) -> tuple[Caught, ...]:
    """The failures that led to a subtask or a subgraph, whose own calls must keep them too."""
    return context.caught and tuple([(None, event) for event in caught_by(context)])


def open_failure(context: Context) -> Failure | None:
    """The context's sure failure, unless an earlier attempt caught it and got further than this one."""
    failure = context.failure
    if failure and failure[2]:
        with context.loop.run.lock:
            ahead = (
                unmet.effects or unmet.children
                for unmet, owner, suspect in _levels(context)
                if suspect or (owner and owner.blocked)
            )
            # A wait for a business key is part of a call, and is not made again once that call has ended.
            asked = (old.asked.kind != "key" for old in unmet_of(context).questions.values())
            if any(asked) or any(ahead):
                return None
    return failure


def _levels(context: Context) -> Iterator[tuple[Unmet, Context | None, bool]]:
    """The unmet records around a call, innermost first, each with the context that may still come to them.

    The flag says whether a call with other arguments is suspect there. At an outer level whose code has
    always kept to its records, what is unmet belongs to siblings that are yet to start. The lock is held.
    """
    for outer in context.lineage():
        unmet, loop, thread = unmet_of(outer), outer.loop, outer.thread
        yield unmet, outer, outer is context or unmet.diverged
        if not outer.depth and (scope := thread.scopes.get(loop.path)) and scope.redone:
            visit = sends_of(outer.task.id)
            dropped = loop.dropped.get(visit) or of_dropped_tasks(thread, scope, outer.task.id)
            yield loop.dropped.setdefault(visit, dropped), None, True


def _claimed_twice(context: Context, met: dict[str, Effect]) -> list[Effect]:
    return [effect for effect in met.values() if effect.copy and not _take_copy(context, effect, met)]


def _take_copy(context: Context, effect: Effect, met: Container[str]) -> bool:
    """False if the call that took over this record has been met already, so that two calls claim it."""
    last = last_copy(context.thread, effect)
    if last.id in met:
        return True
    unmet_of(context).copied.add(effect.id)
    return any(unmet.take_copy(last.id, effect.id) for unmet, _, _ in _levels(context))


def _may_still_come(owner: Context, context: Context) -> bool:
    """Whether the owner's function is running beside the calling flow."""
    return not owner.blocked and (owner is not context or flow() != owner.flow)


def has_concurrent_flows(context: Context, owner: Context | None = None) -> bool:
    """Whether any code under `owner`, or under the outermost graph, is running beside the calling flow."""
    for outer in context.lineage():
        if _may_still_come(outer, context) or sum(not call.done for call in outer.busy) > 1:
            return True
        if outer is owner:
            break
        if not outer.depth and outer.loop.path in outer.thread.scopes and len(outer.loop.scope.tasks) > 1:
            return True
    return False


def _waits_under(owner: Context | None, context: Context) -> list[str]:
    """What the contexts from this one up to `owner`, or else all around it, have paused for."""
    lineage = context.lineage()
    within = lineage[: lineage.index(owner) + 1] if owner else lineage
    return [wait for outer in within for wait in outer.waits]


async def _poll(context: Context, executor: Executor, look: Callable[[float], T | None]) -> T:
    """Until `look` has an answer. It is given the time waited so far, in grace periods."""
    waited, run = 0.0, context.loop.run
    assert run.event_store is not None
    clock = run.event_store.clock  # an offline run's own clock skips pauses, but its nodes take their time
    while True:
        context.check()
        with run.lock:
            if (answer := look(waited / delivery.GRACE)) is not None:
                return answer
        pause = delivery.next_pause(waited)
        await executor.sleep(clock, pause)
        waited += pause


def has_unmet_effects(context: Context) -> bool:
    """If not, as on a first attempt, there is no `earlier_call` to look for."""
    with context.loop.run.lock:
        for unmet, _, _ in _levels(context):
            if unmet.effects:
                return True
    return False


async def earlier_call(context: Context, executor: Executor, name: str, slot: str) -> Effect | None:
    """For an effect that has no record at its slot: the record that it left elsewhere, if any."""
    content = content_of(slot)

    @cache
    def is_equal(call: str) -> bool:
        effect = context.thread.effects[call]
        if f"{call}/traits" in context.thread.recorded:  # `take_slot` has found it to be another object's
            return False
        with suppress(FoldlineError):  # a class of its arguments may have gained a field since
            return content in (
                content_of(effect.slot),
                f"{effect.name}#{digest(freeze(thaw(effect.args)))[:16]}",
            )
        return False

    def look(waited: float) -> list[Effect] | None:
        in_the_way, undecided = list[tuple[Effect, list[str]]](), False
        for unmet, owner, suspect in _levels(context):
            if not unmet.effects:
                continue
            final = waited >= 1 or (owner is not None and not _may_still_come(owner, context))
            is_concurrent = has_concurrent_flows(context, owner)
            for effect in unmet.like(name, registry.is_defined):
                equal = effect.name == name and is_equal(effect.id)
                if not (equal or suspect):
                    continue
                if owner and owner.halted and owner.waits:
                    raise _Paused(owner.waits)
                own = unmet_of(context).owns(effect)
                if equal and (final or owner is None or (own and content_of(effect.slot) != content)):
                    if effect.unknown and not own:
                        raise _Paused((effect.id,))
                    if own or effect.state != "compensated":
                        return [unmet.effects.pop(effect.id)]
                elif equal:  # it takes the record after one period, so the others must wait for longer
                    unmet.wanted.add(effect.id)
                in_the_way.append((effect, _waits_under(owner, context)))
                undecided |= is_concurrent and waited < 1 + (effect.id in unmet.wanted)
        if undecided or not in_the_way:
            return None if undecided else []
        # Code that has paused under a record's owner may come to that record once it goes on.
        if (other := next((effect for effect, waits in in_the_way if not waits), None)) is None:
            raise _Paused(tuple(in_the_way[-1][1]))
        if other.name == name:
            _conflict(
                context, f"calls {name} with other arguments than it did before (key {other.key}). {_ADVICE}"
            )
        _conflict(
            context,
            f"calls {name}, but it has already called {other.name}, which this program does not have. "
            f"If that was renamed, give it name={other.name!r}",
        )

    try:
        return next(iter(await _poll(context, executor, look)), None)
    except _Paused as paused:
        context.halt(context.thread.expanded(paused.waits))


async def require_no_other_call(
    context: Context, executor: Executor, name: str, counts: Callable[[str], bool] = lambda slot: True
) -> None:
    """A subtask, or a call to another thread, is new only if no logged one of its name is left over."""

    def look(waited: float) -> bool | None:
        if not any(map(counts, unmet_of(context).calls.get(name, ()))):
            return True
        return None if _may_still_come(context, context) and waited < 1 else False

    if not await _poll(context, executor, look):
        _conflict(context, f"calls {name.lstrip('@')} with other arguments than it did before. {_ADVICE}")


async def require_no_other_child(context: Context, executor: Executor, graph: str) -> None:
    """A child is new only if the visit of the node has no unmet child of the same graph."""

    def look(waited: float) -> str | None:
        for unmet, owner, suspect in _levels(context):
            for id in unmet.children if suspect else ():
                if context.thread.children[id].spawned.graph == graph:
                    return None if owner and _may_still_come(owner, context) and waited < 1 else id
        return ""

    if other := await _poll(context, executor, look):
        what = f"spawns {graph} with other input, or from another place, than it did before (thread {other})"
        _conflict(context, f"{what}. {_ADVICE}")


class _Paused(Exception):
    """Whether a call is a repeat cannot be told until these interrupts or doubts are closed."""

    def __init__(self, waits: tuple[str, ...]) -> None:
        self.waits = waits


def _conflict(context: Context, what: str) -> NoReturn:
    context.halt(fatal=EffectConflict(f"{context.where} {what}"))
