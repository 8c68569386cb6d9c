"""What a task logs as it runs. An attempt that timed out may outlive its step, and then logs nothing."""

from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.ids import call_id, enclosing, path_of, task_of
from foldline.kernel.model.thread import FINISHED, Thread, question_of
from foldline.kernel.values import Stored


def is_open(thread: Thread, context: str) -> bool:
    """Whether the context's task belongs to an open step."""
    scope = thread.scopes.get(path_of(context))
    return scope is not None and task_of(context) in scope.tasks


def note(tx: Tx, context: str, event: e.Event) -> None:
    if is_open(tx.thread, context):
        tx.emit(event)


def ask(tx: Tx, event: e.Interrupted) -> None:
    if event.id not in tx.thread.answers and tx.thread.undo is None:
        note(tx, event.task, event)


def end_call(tx: Tx, event: e.CallCompleted | e.CallFailed) -> Stored:
    """Gives the call's result. Of two attempts that both end, the first counts."""
    known = tx.thread.results.get(call_id(event.task, event.slot))
    if known is None:
        note(tx, event.task, event)
    return getattr(known if type(known) is e.CallCompleted else event, "result", None)


def mark_unused(tx: Tx, ids: list[str]) -> None:
    """These answers woke a task, which ran and did not ask their questions."""
    thread = tx.thread
    for id in ids:
        answer, question = thread.answers[id], question_of(thread, id)
        if question is None or question.asked.kind != "question" or answer.unused or answer.expired:
            continue
        context = question.asked.task
        task = thread.scopes[path_of(context)].tasks.get(task_of(context))
        # Work that has finished used its answer before a crash, and was not run again.
        if task and task.state not in FINISHED and thread.results.keys().isdisjoint(enclosing(context)):
            tx.emit(e.AnswerUnused(context, id))
