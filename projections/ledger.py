"""The effect ledger: each call that a thread made, or may have made."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from foldline.kernel.control import moment
from foldline.kernel.model import Effect, Thread, node_of
from foldline.kernel.values import Stored


@dataclass(frozen=True, slots=True)
class EffectRecord:
    name: str
    key: str
    node: str
    status: str  # intended, in_doubt, not_done, failed, completed, reused or compensated
    attempts: int
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any
    error: str | None
    reason: str | None  # why it is in doubt
    at: datetime  # of its last change
    request_id: str | None
    compensates: str | None  # the key of the effect that this one undoes
    compensation: str | None
    result_schema: Any = None  # from its return annotation, once a doubt about it was left to a person
    correctable: bool = False  # a person gave its result


def compensation_of(thread: Thread, effect: Effect) -> str | None:
    """How far the undoing of an effect has come; for a compensation, of the effect that it undoes."""
    if effect.undoes:
        effect = thread.effects[effect.undoes]
    if effect.state == "compensated":
        return "compensated"
    undo = thread.effects[effect.undone_by] if effect.undone_by else None
    if effect.kept and not (undo and undo.unknown):
        return "kept"
    if undo:
        return {"in_doubt": "in doubt", "failed": "failed"}.get(undo.state, "compensating")
    if effect.undoable and effect.state == "completed":
        return "due" if thread.undoing and effect.run == thread.run else "available"
    return None


def described(error: Stored) -> str | None:
    return None if error is None else f"{error['type']}: {error['message']}".removesuffix(": ")


def ledger(thread: Thread, render: Callable[[Stored], Any]) -> list[EffectRecord]:
    return [effect_record(thread, effect, render) for effect in thread.effects.values()]


def effect_record(thread: Thread, effect: Effect, render: Callable[[Stored], Any]) -> EffectRecord:
    args, kwargs = render(effect.args) if effect.args else ([], {})
    status = (
        "in_doubt" if effect.dispute else "failed" if effect.state in ("void", "retrying") else effect.state
    )
    return EffectRecord(
        name=effect.name,
        key=effect.key,
        node=node_of(effect.task),
        status=status,
        attempts=effect.attempt,
        args=args,
        kwargs=kwargs,
        result=render(effect.result),
        error=described(effect.error) if status == "failed" else None,
        reason=effect.dispute or effect.reason if status == "in_doubt" else None,
        at=moment(effect.at),
        request_id=effect.request,
        compensates=thread.effects[effect.undoes].key if effect.undoes else None,
        compensation=compensation_of(thread, effect),
        result_schema=render(effect.result_schema),
        correctable=effect.correctable,
    )
