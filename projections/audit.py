"""The audit trail: what happened to a request, in order, and who did it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from foldline.kernel import events as e
from foldline.kernel.control import moment
from foldline.kernel.names import START, call_id, name_of, node_of, path_of
from foldline.kernel.patches import Append, Inside, Merge, Overwrite, Set, Slide, Splice
from foldline.kernel.thread import Thread
from foldline.kernel.values import plain
from foldline.projections.checkpoints import checkpoint_id
from foldline.projections.ledger import compensation_of

_BOOKKEEPING = (e.GraphUsed, e.Released, e.StepEnded, e.StepPaused, e.NodePaused, e.CallStarted, e.NodeRouted)
_IN_COLUMNS = frozenset({"task", "slot", "key", "actor", "comment", "request", "positions", "last_hash"})


@dataclass(frozen=True, slots=True)
class AuditEvent:
    type: str
    thread_id: str
    at: datetime
    request_id: str
    position: int  # of its commit in the thread
    node: str | None = None
    key: str | None = None
    actor: str | None = None
    comment: str | None = None
    checkpoint: str | None = None  # where its graph stood
    compensation: str | None = None
    event: e.Event | None = None
    cursor: str | None = None  # in the feed: where to go on after this event

    @property
    def data(self) -> dict[str, Any]:
        """The rest of the event, fit for JSON."""
        fields = msgspec.structs.asdict(self.event) if self.event else {}
        data = {name: _shown(value) for name, value in fields.items() if name not in _IN_COLUMNS}
        if "writes" in data:
            data["writes"] = dict(data["writes"])
        if isinstance(self.event, e.EffectEvent):
            data["effect"] = name_of(self.event.slot)
        return data


def _shown(value: Any) -> Any:
    if isinstance(value, Set | Overwrite):
        return plain(value.value)
    if isinstance(value, Append | Splice | Slide | Merge | Inside):
        return {f"${type(value).__name__.lower()}": _shown(msgspec.structs.asdict(value))}
    if isinstance(value, e.Part):
        return _shown(msgspec.structs.asdict(value))
    if isinstance(value, list | tuple):
        return [_shown(item) for item in value]
    return {key: _shown(item) for key, item in value.items()} if isinstance(value, dict) else plain(value)


def entry(
    thread_id: str,
    position: int,
    batch: e.Batch,
    event: e.Event,
    thread: Thread | None = None,
    *,
    cursor: str | None = None,
) -> AuditEvent:
    """With the thread as this event left it, the entry also has a checkpoint and a compensation state."""
    task: str | None = getattr(event, "task", None)
    request, checkpoint, compensation = batch.request, None, None
    if thread is not None:
        scope = thread.scopes.get(path_of(task) if task else getattr(event, "path", ""))
        checkpoint = checkpoint_id(scope.checkpoint) if scope else None
        if isinstance(event, e.EffectEvent):
            effect = thread.effects[call_id(event.task, event.slot)]
            request, compensation = effect.request, compensation_of(thread, effect)
    node = node_of(task) if task else None
    return AuditEvent(
        type=type(event).__name__,
        thread_id=thread_id,
        at=moment(batch.at),
        request_id=request or thread_id,
        position=position,
        node=None if node == START else node,
        key=event.key if isinstance(event, e.EffectEvent) else None,
        actor=getattr(event, "actor", None),
        comment=getattr(event, "comment", None),
        checkpoint=checkpoint,
        compensation=compensation,
        event=event,
        cursor=cursor,
    )


def is_bookkeeping(event: e.Event, thread: Thread | None = None) -> bool:
    """A claim is news only when it takes over from a process that died."""
    if type(event) is e.Claimed:
        return thread is None or not thread.crashes
    return isinstance(event, _BOOKKEEPING)


def trail(
    moments: Iterable[tuple[Thread, e.Batch, e.Event]], *, everything: bool = False
) -> Iterator[AuditEvent]:
    for thread, batch, event in moments:
        if everything or not is_bookkeeping(event, thread):
            yield entry(thread.id, thread.position + 1, batch, event, thread)
