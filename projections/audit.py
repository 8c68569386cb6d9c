"""The audit trail: what happened to a request, in order, and who did it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from foldline.kernel.control import moment
from foldline.kernel.model import (
    START,
    Thread,
    call_id,
    name_of,
    node_of,
    nodes_along,
    path_of,
    request_label,
)
from foldline.kernel.model import events as e
from foldline.kernel.patches import Append, Inside, Merge, Overwrite, Set, Slide, Splice
from foldline.kernel.values import ATOMS, plain
from foldline.projections.checkpoints import checkpoint_id
from foldline.projections.ledger import compensation_of

_BOOKKEEPING = (
    e.GraphUsed,
    e.Released,
    e.StepEnded,
    e.StepPaused,
    e.NodePaused,
    e.CallStarted,
    e.NodeRouted,
    e.Noted,
)
_IN_COLUMNS = frozenset(
    {"task", "slot", "key", "actor", "comment", "request", "positions", "last_hash", "keys", "requests"}
)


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
    path: tuple[str, ...] = ()  # the nodes through which its subgraph is reached

    @property
    def data(self) -> dict[str, Any]:
        """The rest of the event, fit for JSON."""
        fields = msgspec.structs.asdict(self.event) if self.event else {}
        data = {name: shown(value) for name, value in fields.items() if name not in _IN_COLUMNS}
        if "writes" in data:
            data["writes"] = dict(data["writes"])
        if isinstance(self.event, e.EffectEvent):
            data["effect"] = name_of(self.event.slot)
        return data


def shown(value: Any) -> Any:
    if type(value) in ATOMS:
        return plain(value)
    if isinstance(value, Set | Overwrite):
        return plain(value.value)
    if isinstance(value, Append | Splice | Slide | Merge | Inside):
        return {f"${type(value).__name__.lower()}": shown(msgspec.structs.asdict(value))}
    if isinstance(value, e.Part):
        return shown(msgspec.structs.asdict(value))
    if isinstance(value, list | tuple):
        return [shown(item) for item in value]
    return {key: shown(item) for key, item in value.items()} if isinstance(value, dict) else plain(value)


def entry(
    thread_id: str,
    position: int,
    batch: e.Batch,
    event: e.Event,
    thread: Thread | None = None,
    *,
    request_id: str | None = None,
    cursor: str | None = None,
) -> AuditEvent:
    """With the thread as this event left it, the entry also has a checkpoint and a compensation state."""
    task: str | None = getattr(event, "task", None)
    path = path_of(task) if task else getattr(event, "path", "")
    checkpoint, compensation = None, None
    if thread is not None:
        scope = thread.scopes.get(path)
        checkpoint = checkpoint_id(scope.checkpoint) if scope else None
        if isinstance(event, e.EffectEvent):
            compensation = compensation_of(thread, thread.effects[call_id(event.task, event.slot)])
    node = node_of(task) if task else None
    return AuditEvent(
        type=type(event).__name__,
        thread_id=thread_id,
        at=moment(batch.at),
        request_id=request_id or request_of(batch, event, thread) or thread_id,
        position=position,
        node=None if node == START else node,
        key=event.key if isinstance(event, e.EffectEvent) else None,
        actor=getattr(event, "actor", None),
        comment=getattr(event, "comment", None),
        checkpoint=checkpoint,
        compensation=compensation,
        event=event,
        cursor=cursor,
        path=tuple(nodes_along(path)) if path else (),
    )


def request_of(batch: e.Batch, event: e.Event, thread: Thread | None) -> str | None:
    """What becomes of an effect belongs to the request that made it, whichever runs by then."""
    if thread is not None and isinstance(event, e.EffectEvent):
        return thread.effects[call_id(event.task, event.slot)].request
    return batch.request


def concerns(request_id: str, thread_id: str, logged: str | None, event: e.Event) -> bool:
    """A tombstone concerns every request that it erased."""
    if type(event) is e.Erased and request_label(request_id) in event.requests:
        return True
    return (logged or thread_id) == request_id


def is_bookkeeping(event: e.Event, thread: Thread | None = None) -> bool:
    """A claim is news only when it takes over from a process that died."""
    if type(event) is e.Claimed:
        return thread is None or not thread.crashes
    return isinstance(event, _BOOKKEEPING)


def trail(
    moments: Iterable[tuple[Thread, e.Batch, e.Event]],
    *,
    request_id: str | None = None,
    everything: bool = False,
) -> Iterator[AuditEvent]:
    for thread, batch, event in moments:
        if request_id and not concerns(request_id, thread.id, request_of(batch, event, thread), event):
            continue
        if everything or not is_bookkeeping(event, thread):
            yield entry(thread.id, thread.position + 1, batch, event, thread, request_id=request_id)
