"""Pausing a node: for a person, or for a time. A question is matched with its answer by its content."""

from msgspec.structs import replace

from foldline.kernel.decide import records
from foldline.kernel.decide.matching import Unmet, alike, is_due_to_edit
from foldline.kernel.driver import identity
from foldline.kernel.driver.context import Context
from foldline.kernel.model import events as e
from foldline.kernel.model.ids import ROOT, hashed
from foldline.kernel.model.thread import Answer, Question, question_of

_KEEPS_CHANGING = (
    "This question has changed each time that its node ran again, so no answer to it could be used. "
    "Give interrupt() a key= that says what identifies it, or compute what varies in a @task or with "
    "foldline.now()."
)


def ask(context: Context, asked: e.Interrupted, timeout: int | None) -> Answer:
    """The answer, if the log has one; otherwise the task pauses.

    `asked` gets its id and its deadline here. `timeout` is in microseconds.
    """
    run, thread = context.loop.run, context.thread
    with run.lock:
        unmet = identity.unmet_of(context)
        logged = unmet.take_question(asked) if unmet.questions else None
        if logged is None:
            logged, asked = _as_new(context, unmet, asked, timeout)
    if context.subtasks:
        context.subtasks.delivery.advance()
    identity.keep_caught_failures(context)
    run.met(context, (logged.asked if logged else asked).id)
    if logged is not None:
        before = logged.asked
        if (answer := thread.answers.get(before.id)) is not None:
            run.answers_used.add(before.id)
            if answer.unused:
                context.note(e.AnswerUsed(context.id, before.id))
            if answer.edits is not None and not alike(before.value, asked.value):
                context.note(_in_place_of(before, asked))
            return answer
        asked = _in_place_of(before, asked)
    # One that is known by its key shows its latest value.
    if logged is None or asked.id not in thread.questions or not alike(logged.asked.value, asked.value):
        run.session.note(records.ask, asked)
    return context.halt([asked.id])


def _in_place_of(old: e.Interrupted, asked: e.Interrupted) -> e.Interrupted:
    return replace(asked, id=old.id, deadline=old.deadline, replaces=old.replaces, note=old.note)


def _as_new(
    context: Context, unmet: Unmet, asked: e.Interrupted, timeout: int | None
) -> tuple[Question | None, e.Interrupted]:
    """For a question that matches none in the log: the question to log, or one that an edit has changed."""
    loop, thread = context.loop, context.thread
    earlier = unmet.earlier_forms(asked) if unmet.questions else []
    for old in earlier:
        answer, edit = thread.answers.get(old.asked.id), thread.scopes[ROOT].edit
        if answer and edit and answer.edits == thread.edits and is_due_to_edit(old.asked, asked, edit):
            return unmet.questions.pop(old.asked.id), asked
    if context.parent is not None and not earlier:
        earlier = _in_replaced_calls(context, asked)
    old_form = earlier[0] if earlier and asked.kind == "question" else None
    note = asked.note
    if (
        old_form
        and old_form.wasted
        and old_form.asked.id in thread.answers
        and old_form.edits == thread.edits
    ):
        import logging

        logging.getLogger("foldline.interrupts").warning("%s: %s", context.where, note := _KEEPS_CHANGING)
    scope = thread.scopes.get(loop.path)
    unmet.asks += 1
    return None, replace(
        asked,
        id=hashed(thread.id, thread.seed, scope and scope.opened, context.id, unmet.asks),
        deadline=None if timeout is None else loop.run.session.clock.now() + timeout,
        replaces=old_form and old_form.asked.id,
        note=note,
    )


def _in_replaced_calls(context: Context, asked: e.Interrupted) -> list[Question]:
    """Earlier forms of the question in a subgraph call that was replaced by one with other input."""
    diverged = [each for each in context.lineage() if each.unmet and each.unmet.diverged]
    waited = diverged[-1].task.waits if diverged else None
    waits = (id for id in context.thread.expanded(waited or ()) if id not in context.loop.run.answers_used)
    found = filter(None, (question_of(context.thread, id) for id in waits if id in context.thread.answers))
    return [old for old in found if (old.asked.kind, old.asked.name) == (asked.kind, asked.name)]
