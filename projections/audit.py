"""The audit trail: what happened to a request, in order, and who did it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from typing import Any

import msgspec

from foldline.kernel.control import moment
from foldline.kernel.model import (
    START,
    Quota,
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
from foldline.projections.failures import error_report
from foldline.projections.ledger import compensation_of
from foldline.projections.questions import AskedAgain, asked_again

_BOOKKEEPING = (
    e.GraphUsed,
    e.SearchDeclared,
    e.Released,
    e.QueueEntered,
    e.StepEnded,
    e.StepPaused,
    e.NodePaused,
    e.CallStarted,
    e.NodeRouted,
    e.Noted,
    e.ChildStarted,
    e.EndReported,
    e.CallDelivered,
    e.ResultDeclared,
)
_HIDDEN = "<hidden>"
_TASK_NAME = re.compile("/@(.+?)#")
"""In a task's id, the `@task` functions and tools that it runs inside."""

_IN_COLUMNS = frozenset(
    {
        "task",
        "slot",
        "key",
        "actor",
        "comment",
        "request",
        "positions",
        "last_hash",
        "keys",
        "requests",
        "quota",
        "token",
        "received",
    }
)


class QueueLimited(e.Event, frozen=True):
    """How an audit shows the note in which an operator's limits are stored."""

    queue: str
    concurrency: int | None
    per_key: int | None
    rate: str | None
    paused: bool
    reset: bool


@dataclass(frozen=True, slots=True)
class AuditEvent:
    """One logged event, as `audit`, `events` and `feed` give it."""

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
    sent: e.Sent | None = None  # the Send that made its task, if the event ends or pauses that task
    asked_again: AskedAgain | None = None  # of a question that replaces another
    unused: bool = False  # of an answer or a vote: its question had changed, or a validator refused it

    @property
    def data(self) -> dict[str, Any]:
        """The rest of the event, fit for JSON."""
        fields = msgspec.structs.asdict(self.event) if self.event else {}
        data = {name: shown(value) for name, value in fields.items() if name not in _IN_COLUMNS}
        if isinstance(self.event, e.Voted):
            del data["at"]
        if "writes" in data:
            data["writes"] = dict(data["writes"])
        if isinstance(self.event, e.QueueAssigned):
            quota = self.event.quota
            data |= {"key": self.event.key, "concurrency": quota.concurrency or None}
            data |= {"per_key": quota.per_key or None, "rate": quota.rate}
        if isinstance(self.event, e.EffectEvent):
            data["effect"] = name_of(self.event.slot)
        elif isinstance(self.event, e.CallCompleted | e.CallFailed | e.AttemptFailed | e.ValueRecorded):
            data["call"] = name_of(self.event.slot).lstrip("@=")  # the signs of a task and of a value
        if isinstance(data.get("error"), dict):
            data["error"] |= asdict(error_report(fields["error"]))
        if tasks := _TASK_NAME.findall(fields.get("task", "").rpartition("|")[2]):
            data["tasks"] = tasks
        if self.asked_again is not None:
            data["changes"] = msgspec.json.decode(msgspec.json.encode(self.asked_again.changes))
        if self.unused:
            data["unused"] = True
        if self.sent is not None:
            data["argument"] = plain(self.sent.arg)
        return data


def shown(value: Any) -> Any:
    if type(value) in ATOMS:
        return plain(value)
    if isinstance(value, Set | Overwrite):
        return plain(value.value)
    if isinstance(value, Append | Splice | Slide | Merge | Inside):
        return {f"${type(value).__name__.lower()}": shown(msgspec.structs.asdict(value))}
    if isinstance(value, e.Part | Quota):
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
    checkpoint, compensation, sent = None, None, None
    if thread is not None:
        scope = thread.scopes.get(path)
        checkpoint = checkpoint_id(scope.checkpoint) if scope else None
        if isinstance(event, e.EffectEvent):
            compensation = compensation_of(thread, thread.effects[call_id(event.task, event.slot)])
        elif (
            scope
            and task in scope.tasks
            and isinstance(event, e.NodeCompleted | e.NodeFailed | e.Interrupted)
        ):
            sent = scope.tasks[task].sent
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
        event=_without_config(event),
        cursor=cursor,
        path=tuple(nodes_along(path)) if path else (),
        sent=sent,
        asked_again=_asked_again(thread, event) if thread and type(event) is e.Interrupted else None,
    )


def _asked_again(thread: Thread, event: e.Interrupted) -> AskedAgain | None:
    question = thread.questions.get(event.id)
    return asked_again(thread, question) if question else None


def _without_config(event: e.Event) -> e.Event:
    """Config and context values may be secrets, whatever their names. Only the entries' names are shown."""
    if not isinstance(event, e.RunStarted | e.Forked) or not event.config:
        return event
    config = {
        part: dict.fromkeys(held, _HIDDEN) if part in ("configurable", "metadata") else held
        for part, held in event.config.items()
    }
    return msgspec.structs.replace(
        event, config=config | ({"context": _HIDDEN} if "context" in config else {})
    )


def request_of(batch: e.Batch, event: e.Event, thread: Thread | None) -> str | None:
    """An effect's events belong to the request that made the call, even if another one runs by then."""
    if thread is not None and isinstance(event, e.EffectEvent):
        return thread.effects[call_id(event.task, event.slot)].request
    return batch.request


def concerns(request_id: str, thread_id: str, logged: str | None, event: e.Event) -> bool:
    """A tombstone concerns every request that it erased."""
    if type(event) is e.Erased and request_label(request_id) in event.requests:
        return True
    return (logged or thread_id) == request_id


def is_bookkeeping(event: e.Event, thread: Thread | None = None) -> bool:
    """A claim is shown only when it takes over from a process that died."""
    if type(event) is e.Claimed:
        return thread is None or not thread.crashes
    if type(event) is e.ValueRecorded:  # only a program's own values, such as `now()`, begin so
        return not event.slot.startswith("=") or event.slot.endswith("/traits")
    return isinstance(event, _BOOKKEEPING)


class UnusedAnswers:
    """Marks the answers that later events show not to have been used."""

    def __init__(self) -> None:
        self._ids: set[str] = set()

    def see(self, thread: Thread, event: e.Event) -> None:
        if type(event) is e.AnswerUnused:
            self._ids.add(event.id)
        elif type(event) is e.AnswerUsed:
            self._ids.discard(event.id)
        elif type(event) is e.Interrupted and event.policy:  # a question may change before it is decided
            self._ids.update([event.replaces] if event.replaces else [])
            self._ids.discard(event.id)
        elif type(event) is e.Interrupted and event.note:  # as when a validator refused the answer
            again = _asked_again(thread, event)
            self._ids.update([again.replaces] if again else [])

    def mark(self, entry: AuditEvent) -> AuditEvent:
        unused = isinstance(entry.event, e.Resumed | e.Voted) and entry.event.id in self._ids
        return replace(entry, unused=True) if unused else entry


def is_decision(event: e.Event) -> bool:
    """Whether it is an answer, a vote, a verdict, a retry, a cancel or an edit."""
    if isinstance(event, e.EffectCompleted | e.EffectFailed | e.EffectNotDone):
        return event.by == "person"
    return isinstance(
        event, e.Resumed | e.Voted | e.HandedBack | e.RetryRequested | e.CancelRequested | e.StateUpdated
    )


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
