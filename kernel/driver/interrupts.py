"""Pausing a node: for a person, or for a time."""

from typing import Any

from msgspec.structs import replace

from foldline.kernel.driver.context import Context
from foldline.kernel.model import events as e
from foldline.kernel.model.ids import hashed
from foldline.kernel.model.thread import Answer
from foldline.kernel.values import same


def ask(context: Context, label: str, timeout: int | None = None, **question: Any) -> Answer:
    """The answer, if the log has one; otherwise the task pauses. `timeout` is in microseconds."""
    thread, loop = context.thread, context.loop
    id = hashed(
        thread.id, thread.seed, thread.scopes[loop.path].opened, context.id, context.slot(f"?{label}")
    )
    if (answer := thread.answers.get(id)) is not None:
        return answer
    deadline = None if timeout is None else loop.run.session.clock.now() + timeout
    asked = e.Interrupted(context.id, id, deadline=deadline, **question)
    earlier = thread.questions.get(id)
    if earlier is None:
        context.visit.notes.append(asked)
    elif asked.kind == "question" and not (loop.run.event_store and same(earlier.asked.value, asked.value)):
        context.visit.notes.append(replace(asked, deadline=earlier.asked.deadline))  # the state was edited
    return context.halt([id])
