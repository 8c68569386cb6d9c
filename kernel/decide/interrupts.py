"""Answers and deadlines. Each interrupt is closed once, by whichever of them is logged first."""

import difflib
import re
from collections.abc import Callable, Iterator
from typing import Any

from foldline.kernel.errors import AlreadyAnswered, InvalidAnswer
from foldline.kernel.model import events as e
from foldline.kernel.model.thread import Thread
from foldline.kernel.values import Stored, digest, freeze, plain

SchemaCheck = Callable[[Stored, Stored], str | None]
"""Given a JSON Schema and an answer, says what is wrong with the answer."""

_ID = re.compile("[0-9a-f]{32}")


def answer(
    thread: Thread,
    now: int,
    id: str,
    value: Stored,
    actor: str | None,
    comment: str | None,
    check: SchemaCheck,
) -> Iterator[e.Event]:
    where = f"interrupt {id} of thread {thread.id}"
    if (earlier := thread.answers.get(id)) is not None:
        if earlier.expired:
            raise AlreadyAnswered(f"{where} passed its deadline before this answer came")
        if digest(earlier.value) != digest(value):
            by = f" by {earlier.actor}" if earlier.actor else ""
            raise AlreadyAnswered(f"{where} was already answered{by}: {plain(earlier.value)!r:.200}")
        return
    if id not in thread.questions:
        raise InvalidAnswer(f"thread {thread.id} has no open interrupt {id}. {_open_ones(thread)}")
    asked = thread.questions[id].asked
    if asked.kind in ("sleep", "key"):
        raise InvalidAnswer(f"{where} is a timer and takes no answer; a worker or invoke(None) carries on")
    if asked.deadline is not None and asked.deadline <= now:
        raise AlreadyAnswered(f"{where} passed its deadline before this answer came")
    if asked.choices is not None and digest(value) not in map(digest, asked.choices):
        raise InvalidAnswer(
            f"{plain(value)!r:.200} is not among the choices of {where}: {plain(asked.choices)}"
        )
    if asked.schema is not None and (problem := check(asked.schema, value)):
        raise InvalidAnswer(f"the answer to {where} does not fit its response_schema: {problem}")
    yield e.Resumed(asked.task, id, value, actor, comment)


def addressed(thread: Thread, resume: Any) -> dict[str, Stored]:
    """The answers in `Command(resume=)`, by interrupt id."""
    if isinstance(resume, dict) and any(_is_meant_as_id(thread, key) for key in resume):
        return {str(id): freeze(value) for id, value in resume.items()}
    asked = [q.asked for q in thread.questions.values() if q.asked.kind == "question"]
    asked = asked or [q.asked for q in thread.questions.values() if q.asked.kind == "breakpoint"]
    if not asked:
        raise InvalidAnswer(f"thread {thread.id} is {thread.status} and has no open interrupt to answer")
    if len(asked) > 1 or asked[0].name is not None:
        raise InvalidAnswer(
            f"this answer must name its interrupt: Command(resume={{id: answer}}). {_open_ones(thread)}"
        )
    return {asked[0].id: freeze(resume)}


def _is_meant_as_id(thread: Thread, key: object) -> bool:
    """An id that was copied badly must not turn the whole dict into an answer, which would be truthy."""
    if not isinstance(key, str) or not 16 <= len(key) <= 64:
        return False
    return bool(_ID.fullmatch(key) or difflib.get_close_matches(key.lower(), list(thread.questions)))


def _open_ones(thread: Thread) -> str:
    asked = [q.asked for q in thread.questions.values()]
    listed = ", ".join(f"{q.id} ({q.name})" if q.name else q.id for q in asked[:20])
    return f"Open on thread {thread.id}: {listed}" if asked else f"It is {thread.status}, with none open"


def expire(thread: Thread, now: int) -> Iterator[e.Event]:
    for asked in [question.asked for question in thread.questions.values()]:
        if asked.deadline is not None and asked.deadline <= now:
            yield e.InterruptExpired(asked.task, asked.id)


def carry_on(thread: Thread, actor: str | None, comment: str | None) -> Iterator[e.Event]:
    """A caller, unlike a worker, passes breakpoints and looks at once at keys that others held."""
    for asked in [question.asked for question in thread.questions.values()]:
        if asked.kind == "breakpoint":
            yield e.Resumed(asked.task, asked.id, None, actor, comment)
        elif asked.kind == "key":
            yield e.InterruptExpired(asked.task, asked.id)
