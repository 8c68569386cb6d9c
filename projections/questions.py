"""For a question that is asked again: what changed, and what became of its answer."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import msgspec

from foldline.kernel.model import Interrupted, Question, Thread, path_of
from foldline.kernel.values import plain
from foldline.projections.differences import Difference, differences


@dataclass(frozen=True, slots=True)
class AskedAgain:
    """Its values are fit for JSON."""

    replaces: str  # the id of the earlier question
    changes: list[Difference]  # each path begins with "value", "choices", "response_schema" or "policy"
    note: str | None  # why it is asked again, if the changes do not show that
    answered: bool  # whether the earlier question has an answer, which was not used
    answer: Any = None
    actor: str | None = None
    more: int = 0  # changes that are not listed


def asked_again(thread: Thread, question: Question) -> AskedAgain | None:
    asked = question.asked
    earlier = question.previous or _refused(thread, asked)
    if earlier is None:
        return None
    changes = list(differences(_content(earlier), _content(asked)))
    answer = thread.answers.get(earlier.id)
    if answer is None or answer.expired:
        return AskedAgain(earlier.id, changes, asked.note, False)
    return AskedAgain(earlier.id, changes, asked.note, True, plain(answer.value), answer.actor)


def _refused(thread: Thread, asked: Interrupted) -> Interrupted | None:
    """A question that a validator has asked again follows the one whose answer it refused."""
    scope = thread.scopes.get(path_of(asked.task))
    if asked.note is None or scope is None:
        return None
    forms = (question.asked for question in scope.asked.get(asked.task, {}).values())
    before = [form for form in takewhile(lambda form: form.id != asked.id, forms) if form.name == asked.name]
    return next((form for form in reversed(before) if form.id in thread.answers), None)


def _content(asked: Interrupted) -> dict[str, Any]:
    return {
        "value": plain(asked.value),
        "choices": plain(asked.choices),
        "response_schema": plain(asked.schema),
        "policy": asked.policy and msgspec.structs.asdict(asked.policy),
    }
