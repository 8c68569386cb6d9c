"""Folds of interrupts and their answers. Only `put` and `close` change the open ones."""

from bisect import bisect_left, insort
from collections.abc import Iterable

from msgspec.structs import replace

from foldline.kernel.model import events as e
from foldline.kernel.model.fold.table import folds
from foldline.kernel.model.ids import inside, path_of
from foldline.kernel.model.thread import Answer, Question, Scope, StepIndex, Thread, question_of


def put(thread: Thread, question: Question) -> None:
    """Opens the question, or gives an open one a new form."""
    asked = question.asked
    if asked.id in thread.questions:
        _unlist(thread, thread.questions[asked.id])
    thread.questions[asked.id] = question
    insort(thread.by_age, (asked.kind not in e.ANSWERABLE, question.at, asked.id))
    if asked.deadline is not None:
        insort(thread.by_deadline, (asked.deadline, asked.id))
    if asked.remind:
        thread.reminders += 1


def close(thread: Thread, id: str) -> None:
    """Does nothing unless the question is open."""
    if (question := thread.questions.pop(id, None)) is not None:
        _unlist(thread, question)
        if not thread.questions:
            thread.step_index = None
        elif thread.step_index:
            _wake(thread.step_index, id)


def _wake(index: StepIndex, cause: str) -> None:
    for id, place in index.waiters.pop(cause, {}).items():
        index.awake[path := path_of(id)][id] = place
        _wake(index, inside(path))


def withdraw(thread: Thread, waits: Iterable[str]) -> None:
    """Closes these questions, and all that the tasks of these subgraphs' steps wait for."""
    for wait in waits:
        if path := thread.subgraph_at(wait):
            for task in thread.scopes[path].tasks.values():
                withdraw(thread, task.waits or task.waited or ())
        else:
            close(thread, wait)


def close_all(thread: Thread) -> None:
    thread.questions, thread.by_age, thread.by_deadline, thread.reminders = {}, [], [], 0
    thread.step_index = None


def _unlist(thread: Thread, question: Question) -> None:
    asked = question.asked
    del thread.by_age[bisect_left(thread.by_age, (asked.kind not in e.ANSWERABLE, question.at, asked.id))]
    if asked.deadline is not None:
        del thread.by_deadline[bisect_left(thread.by_deadline, (asked.deadline, asked.id))]
    if asked.remind:
        thread.reminders -= 1


@folds
def interrupted(thread: Thread, event: e.Interrupted, at: int) -> None:
    scope = thread.scopes.get(path_of(event.task)) or Scope()
    if before := question_of(thread, event.id):
        question = replace(before, asked=event, edits=thread.edits)
    elif event.replaces and (old := question_of(thread, event.replaces)):
        wasted = event.replaces in thread.answers and old.edits == thread.edits
        question = Question(event, at, thread.edits, old.asked, old.wasted + 1 if wasted else 0)
    else:
        question = Question(event, at, thread.edits)
    if event.kind == "breakpoint":
        scope.breakpoint = event.id
    elif event.kind in e.DELAYS:
        thread.delayed.setdefault(event.id, at)
    else:
        asked = scope.asked.setdefault(event.task, {})
        if event.policy and event.id in asked:  # one that was withdrawn, and is now shown again
            question = replace(question, votes=asked[event.id].votes)
        asked[event.id] = question
    if event.name is not None:
        only = thread.named.get(event.name, event.id)
        is_refusal = only and event.note and not event.replaces  # a validator has it asked again, unchanged
        thread.named[event.name] = event.id if only == event.id or is_refusal else None
    if event.id in thread.answers:  # this is the form that the answerer's own edit gave it
        thread.answers[event.id] = replace(thread.answers[event.id], edits=None)
    else:
        put(thread, question)


@folds
def voted(thread: Thread, event: e.Voted, at: int) -> None:
    question = thread.questions[event.id]
    thread.questions[event.id] = question = replace(question, votes=(*question.votes, event))
    if scope := thread.scopes.get(path_of(event.task)):
        scope.asked.setdefault(event.task, {})[event.id] = question


@folds
def resumed(thread: Thread, event: e.Resumed, at: int) -> None:
    votes = thread.questions[event.id].votes
    close(thread, event.id)
    edits = thread.edits + 1 if event.edited else None
    thread.answers[event.id] = Answer(event.value, event.actor, False, event.task, edits, votes=votes)


@folds
def interrupt_expired(thread: Thread, event: e.InterruptExpired, at: int) -> None:
    question = thread.questions[event.id]
    close(thread, event.id)
    if question.asked.kind not in e.DELAYS:
        thread.answers[event.id] = Answer(None, None, True, event.task, votes=question.votes)


@folds
def answer_unused(thread: Thread, event: e.AnswerUnused, at: int) -> None:
    thread.answers[event.id] = replace(thread.answers[event.id], unused=True)


@folds
def answer_used(thread: Thread, event: e.AnswerUsed, at: int) -> None:
    thread.answers[event.id] = replace(thread.answers[event.id], unused=False)
