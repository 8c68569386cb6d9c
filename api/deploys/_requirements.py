"""What a live thread needs in order to go on, and today's code does not have."""

from collections.abc import Iterator
from contextlib import suppress

from foldline.kernel.decide import Policy, to_undo
from foldline.kernel.driver import registry
from foldline.kernel.model import FINISHED, Effect, Thread
from foldline.kernel.plan import Plan, reduced_otherwise, schema_losses
from foldline.kernel.values import losses, signature_of


def lacks(plan: Plan, thread: Thread) -> Iterator[str]:
    for node in plan.missing(thread):
        yield f"it needs node {node}, which the graph does not have. Keep it, or name it in renamed_from="
    for effect in to_undo(thread):
        yield from _lack(plan, effect, "may have to be undone", "compensate")
    for effect in thread.doubts():
        if effect.undoes is None and (effect.settles_at or effect.idempotent):
            yield from _lack(plan, effect, "has no outcome yet", "reconcile" if effect.settles_at else None)


def misread(plan: Plan, thread: Thread) -> Iterator[str]:
    """Stored values that the thread will read again, and that today's classes would drop or refuse."""
    for path, scope in thread.scopes.items():
        inner = plan.at(path)
        pending = (write[:2] for task in scope.tasks.values() for write in task.writes or ())
        dropped = (write for write in pending if inner and write[0] not in inner.keys)
        values = {
            key: value for key, value in (*dropped, *scope.values.items()) if value not in ([], {}, None)
        }
        yield from schema_losses(inner, values) if inner else losses(values, "the state")
        for key in reduced_otherwise(inner, scope) if inner else ():
            yield f"its open step has written {key!r}, whose reducer has changed. Add a migration"
        for task in scope.tasks.values():
            where = f"a record of node {task.node}"
            effects = (thread.effects[call] for call in thread.under.get(task.id, ()))
            stored = [task.sent and task.sent.arg, *(value for _, value, _ in task.writes or ())]
            yield from losses(
                [*stored, *(effect.result for effect in effects if task.state not in FINISHED)], where
            )
        answers = (
            thread.answers[id].value for asked in scope.asked.values() for id in asked if id in thread.answers
        )
        yield from losses(list(answers), "an answer")
    yield from losses(
        [getattr(ended, "result", None) for ended in thread.results.values()], "the result of a task"
    )
    signals = [*thread.inbox.values(), *(s for held in thread.received.values() for s in held.values())]
    yield from losses([signal.value for signal in signals], "a signal")
    ends = (child.end for child in thread.children.values() if child.run == thread.run)
    yield from losses([end.value for end in ends if end and end.status == "done"], "the result of a child")
    for effect in to_undo(thread):
        yield from losses([effect.args, effect.result], f"the record of effect {effect.name}")


def _lack(plan: Plan, effect: Effect, why: str, option: str | None) -> Iterator[str]:
    found = registry.find(plan, effect)
    if not found:
        problem = "this code defines no effect of that name"
    elif option is None:
        return
    elif len(found) > 1:
        problem = "this code defines several effects of that name"
    elif getattr(found[0], option) is None:
        problem = f"it no longer has its {option}="
    elif option == "compensate" and (misfit := _misfit(found[0], effect)):
        problem = f"its compensate= no longer takes the logged arguments: {misfit}"
    else:
        return
    yield f"effect {effect.name} (key {effect.key}) {why}, but {problem}"


def _misfit(policy: Policy, effect: Effect) -> str | None:
    undo, (args, kwargs) = policy.compensate, policy.arguments_of(effect)
    with suppress(ValueError):  # some built-in functions have no signature
        try:
            if undo:  # a transaction gets its connection before the result
                signature_of(undo.function).bind(*[None] * (1 + undo.transactional), *args, **kwargs)
        except TypeError as error:
            return str(error)
    return None
