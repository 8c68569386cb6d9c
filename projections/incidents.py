"""What in a thread needs a person. An alert holds ids and names, never a value or an error's message."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from foldline.kernel.control import moment
from foldline.kernel.log import REMINDING, Head
from foldline.kernel.model import FINISHED, Question, Thread, hashed, node_of


@dataclass(frozen=True, slots=True)
class Alert:
    """What `Alerts` sends: a thread that needs a person, and why."""

    id: str  # of the incident: the same in every process, and if it is sent again
    rule: str
    message: str
    thread_id: str
    graph: str
    since: datetime
    request_id: str | None = None
    node: str | None = None
    key: str | None = None  # of the effect
    interrupt_id: str | None = None
    error_type: str | None = None
    role: str | None = None  # whose votes an approval needs


def _alert(thread: Thread, rule: str, identity: object, at: int, message: str, **details: Any) -> Alert:
    id = hashed(rule, thread.id, thread.seed, identity)
    return Alert(id, rule, message, thread.id, thread.graph, moment(at), thread.request, **details)


def _doubts(thread: Thread, now: int) -> Iterator[Alert]:
    """One for each attempt, however often `reconcile` is asked about it; and one for a dispute.

    None while an idempotent call only waits for its next attempt.
    """
    repeated = {timer.key for timer in thread.delays()}
    for effect in thread.doubts():
        if effect.id in repeated and effect.dispute is None:
            continue
        disputed, node = effect.dispute is not None, node_of(effect.task)
        what = "has an outcome that contradicts its settlement" if disputed else "is in doubt"
        message = f"effect {effect.name} (key {effect.key}) in node {node} of thread {thread.id} {what}"
        identity = (effect.id, effect.attempt, disputed)
        yield _alert(thread, "in_doubt", identity, effect.at, message, node=node, key=effect.key)


def _failures(thread: Thread, now: int) -> Iterator[Alert]:
    if thread.undo is None:
        tasks = (task for scope in thread.scopes.values() for task in scope.tasks.values())
        node = next((task.node for task in tasks if task.error and task.state not in FINISHED), None)
        kind = thread.failure["type"]
        message = f"thread {thread.id} failed{f' in node {node}' if node else ''} with {kind}"
        yield _alert(thread, "failed", thread.since, thread.since, message, node=node, error_type=kind)


def _failed_compensations(thread: Thread, now: int) -> Iterator[Alert]:
    if thread.undo is not None:
        undo = next((x for x in thread.effects.values() if x.undoes and x.state == "failed"), None)
        kind = (undo.error if undo else thread.failure)["type"]
        where = f" in {undo.name} (key {undo.key})" if undo else ""
        message = f"the compensation of thread {thread.id} failed{where} with {kind}"
        details = {"node": node_of(undo.task), "key": undo.key} if undo else {}
        since = thread.since
        yield _alert(thread, "compensation_failed", since, since, message, error_type=kind, **details)


def _questions(thread: Thread, now: int) -> Iterator[Alert]:
    """Timers are left out, and so are waits for a business key: the thread that holds the key is reported."""
    for id, question in thread.questions.items():
        if question.takes_answer:
            node, when = node_of(question.asked.task), f"{moment(question.at):%Y-%m-%d %H:%M} UTC"
            message = f"thread {thread.id} has waited for {question.asked.name or node} since {when}"
            yield _alert(thread, "waiting", id, question.at, message, node=node, interrupt_id=id)


def reminder_times(thread: Thread, now: int) -> Iterator[tuple[Question, int, int]]:
    """Each open approval with reminders, the time of its last one or 0, and that of its next."""
    for question in thread.questions.values():
        every, deadline = question.asked.remind, question.asked.deadline
        if every and (deadline is None or now < deadline):
            passed = max(now - question.at, 0) // every
            yield question, passed and question.at + passed * every, question.at + (passed + 1) * every


def _reminders(thread: Thread, now: int) -> Iterator[Alert]:
    """Only the latest of each approval, however many were missed."""
    for question, last, _ in reminder_times(thread, now):
        asked = question.asked
        if last and asked.policy:
            count = f"{len(question.votes)} of {asked.policy.quorum}"
            message = f"thread {thread.id} still waits for {asked.name}, with {count} approvals"
            details = {"node": node_of(asked.task), "interrupt_id": asked.id, "role": asked.policy.role}
            yield _alert(thread, "reminder", (asked.id, last), question.at, message, **details)


def _left(thread: Thread, now: int) -> Iterator[Alert]:
    if (since := thread.queued_at) is not None:
        code = f"version {thread.version}" if thread.version else f"shape {thread.shape}"
        message = (
            f"workers with older code leave thread {thread.id}, and all others that need {code} of graph "
            f"{thread.graph}. After a rollback, use: foldline hand-back"
        )
        yield _alert(thread, "left", since, since, message)


def unreadable(head: Head, error: Exception) -> Alert:
    """The alert for a thread that cannot be folded, made from its row in the index."""
    id, kind = hashed("unreadable", head.thread_id, head.position), type(error).__name__
    message = f"thread {head.thread_id} is {head.status} and cannot be read: {kind}"
    return Alert(id, "failed", message, head.thread_id, head.graph, moment(head.since), error_type=kind)


class Rule(NamedTuple):
    status: str
    incidents: Callable[[Thread, int], Iterator[Alert]]  # given the time


RULES = {
    "in_doubt": Rule("in_doubt", _doubts),
    "compensation_failed": Rule("failed", _failed_compensations),
    "failed": Rule("failed", _failures),
    "reminder": Rule(REMINDING, _reminders),
    "left": Rule("ready", _left),
    "waiting": Rule("waiting", _questions),
}
"""The most urgent first."""
