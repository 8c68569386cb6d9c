"""A thread as an operator sees it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from foldline.kernel.control import Interrupt, moment
from foldline.kernel.log import IN_QUEUE, Head, head_of, public
from foldline.kernel.model import FINISHED, ROOT, Scope, Thread, wake_at
from foldline.projections.etag import etag
from foldline.projections.failures import Failure, failures
from foldline.projections.interrupts import Render, interrupt_of
from foldline.projections.ledger import EffectRecord, described, ledger
from foldline.projections.questions import AskedAgain, asked_again
from foldline.projections.signals import Awaited, ChildSummary, Signal, awaited, children_of, signal_of


@dataclass(frozen=True, slots=True)
class ThreadSummary:
    thread_id: str
    status: str
    graph: str
    since: datetime
    wake_at: datetime | None


@dataclass(frozen=True, slots=True)
class QueuePlace:
    name: str
    key: str | None
    priority: int
    queued_since: datetime | None  # None while it runs or waits for something else


@dataclass(frozen=True, slots=True)
class ThreadDetails(ThreadSummary):
    request_id: str | None
    values: dict[str, Any]
    next: tuple[str, ...]
    interrupts: list[Interrupt[Any]]  # those that take an answer: questions and breakpoints
    effects: list[EffectRecord]
    error: str | None  # why it failed, or was cancelled
    failures: list[Failure]
    asked_again: dict[str, AskedAgain]  # by the id of an open interrupt
    queue: QueuePlace | None  # of its unfinished run
    version: int | None  # of the code that last advanced it: 0 if undeclared, None if handed back
    position: int  # of its last commit
    etag: str  # give it to `cancel` or `retry` as `if_match`
    signals: list[Signal]  # those that no node has received
    awaits: list[Awaited]
    parent: str | None
    children: list[ChildSummary]


def _when(micros: int | None) -> datetime | None:
    return None if micros is None or micros == IN_QUEUE else moment(micros)


def summary(head: Head) -> ThreadSummary:
    return ThreadSummary(
        head.thread_id, public(head.status), head.graph, moment(head.since), _when(head.wake_at)
    )


def _queue_place(thread: Thread) -> QueuePlace | None:
    if (assigned := thread.queue) is None or thread.ended:
        return None
    return QueuePlace(assigned.queue, assigned.key, assigned.priority, _when(thread.queued_at))


def details(thread: Thread, render: Render) -> ThreadDetails:
    scope = thread.scopes.get(ROOT, Scope())
    questions = [q for q in thread.questions.values() if q.takes_answer]
    return ThreadDetails(
        thread_id=thread.id,
        status=thread.status,
        graph=thread.graph,
        since=moment(head_of(thread).since),
        wake_at=_when(wake_at(thread)) if thread.queued_at is None else None,
        request_id=thread.request,
        values={key: render(value) for key, value in scope.current.items()},
        next=tuple(task.node for task in scope.tasks.values() if task.state not in FINISHED),
        interrupts=[interrupt_of(question, render) for question in questions],
        effects=ledger(thread, render),
        error=described(thread.failure) or (thread.undo.reason if thread.undo else None),
        failures=failures(thread, render),
        asked_again={q.asked.id: again for q in questions if (again := asked_again(thread, q))},
        queue=_queue_place(thread),
        version=thread.version,
        position=thread.position,
        etag=etag(thread),
        signals=[signal_of(signal, render) for signal in thread.inbox.values()],
        awaits=awaited(thread),
        parent=thread.parent.link.thread if thread.parent else None,
        children=children_of(thread),
    )
