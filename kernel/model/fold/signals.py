"""Folds of signals. A signal waits in the inbox, is held by the task that receives it, and leaves the
thread when that task's writes are applied. If they never are, it goes back to the inbox.
"""

from collections.abc import Iterable

from foldline.kernel.model import events as e
from foldline.kernel.model.fold import questions
from foldline.kernel.model.fold.table import folds
from foldline.kernel.model.ids import ROOT, path_of, task_of
from foldline.kernel.model.thread import Scope, Thread


@folds
def signalled(thread: Thread, event: e.Signalled, at: int) -> None:
    number = thread.signals = thread.signals + 1
    thread.inbox[number] = e.Signal(number, event.name, event.value, event.id, event.actor, at)


@folds
def signal_received(thread: Thread, event: e.SignalReceived, at: int) -> None:
    thread.received.setdefault(event.task, {})[event.slot] = thread.inbox.pop(event.number)
    questions.close(thread, event.wait or "")


@folds
def signal_returned(thread: Thread, event: e.SignalReturned, at: int) -> None:
    _put_back(thread, [thread.received[event.task].pop(event.slot)])


def _put_back(thread: Thread, signals: Iterable[e.Signal]) -> None:
    if returned := {signal.number: signal for signal in signals}:
        thread.inbox = dict(sorted((thread.inbox | returned).items()))


def consume(thread: Thread, path: str, scope: Scope) -> None:
    """The writes of the step's finished tasks are applied. Those of a subgraph still need its caller's."""
    for context in [context for context in thread.received if path_of(context) == path]:
        if (task := scope.tasks.get(task_of(context))) and task.state in ("done", "handled"):
            signals = thread.received.pop(context).values()
            if scope.call and path.startswith(task_of(scope.call)):  # else it keeps its own state
                thread.received.setdefault(scope.call, {}).update({str(s.number): s for s in signals})


def withdraw(thread: Thread, path: str) -> None:
    for context in [context for context in thread.received if path in (ROOT, path_of(context))]:
        _put_back(thread, thread.received.pop(context).values())


def rewind(thread: Thread, event: e.Forked) -> None:
    """The fork's step has been withdrawn, so nothing is held."""
    later = {number: signal for number, signal in thread.inbox.items() if number > event.signals}
    thread.inbox = {signal.number: signal for signal in event.inbox} | later
    thread.received = {context: held.copy() for context, held in event.received.items()}
