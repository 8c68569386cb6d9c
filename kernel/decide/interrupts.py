"""Answers and deadlines. Each interrupt is closed once, by whichever of them is logged first."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence

from foldline.kernel.decide import votes
from foldline.kernel.errors import AlreadyAnswered, InvalidAnswer
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.ids import hashed, inside
from foldline.kernel.model.thread import Thread
from foldline.kernel.values import Stored, digest, plain

SchemaCheck = Callable[[Stored, Stored], str | None]
"""Given a JSON Schema and an answer, says what is wrong with the answer."""

_ID = re.compile("[0-9a-f]{32}")


def identified(thread: Thread, address: str) -> str:
    """The id of the question, open or closed, that has this id or name.

    A name will do only if no other question of the thread has had it: the answerer may have seen that one.
    """
    id = thread.named.get(address, address)
    if address in thread.questions or address in thread.answers:
        return address
    if id is None:
        raise InvalidAnswer(
            f"more than one question has been named {address}; give the id of the one that you saw. "
            + _open_ones(thread)
        )
    return id


def answer(
    tx: Tx,
    address: str,
    value: Stored,
    actor: str | None,
    comment: str | None,
    check: SchemaCheck,
    roles: Sequence[str] = (),
) -> None:
    tx.emit_all(checked_answer(tx, address, value, actor, comment, roles, check))


def checked_answer(
    tx: Tx,
    address: str,
    value: Stored,
    actor: str | None,
    comment: str | None,
    roles: Sequence[str],
    check: SchemaCheck,
    with_edit: bool = False,
) -> list[e.Event]:
    """The events to emit; none if this is a repeat: the same answer or vote, and from nobody else."""
    thread, now = tx.thread, tx.now
    id = identified(thread, address)
    where = f"interrupt {id} of thread {thread.id}"
    earlier = thread.answers.get(id)
    if (known := earlier or thread.questions.get(id)) and votes.is_repeat(known.votes, value, actor):
        return []
    if earlier is not None:
        if earlier.expired:
            raise AlreadyAnswered(f"{where} passed its deadline before this answer came")
        if earlier.votes:
            by = ", ".join(vote.actor for vote in earlier.votes if vote.approved is earlier.value)
            raise AlreadyAnswered(
                f"{where} was already {'approved' if earlier.value else 'rejected'} by {by}"
            )
        if digest(earlier.value) != digest(value) or actor not in (None, earlier.actor):
            by = f" by {earlier.actor}" if earlier.actor else ""
            raise AlreadyAnswered(f"{where} was already answered{by}: {plain(earlier.value)!r:.200}")
        return []
    if id not in thread.questions:
        raise InvalidAnswer(f"thread {thread.id} has no open interrupt {address}. {_open_ones(thread)}")
    asked = thread.questions[id].asked
    if asked.kind in ("signal", "child"):
        raise InvalidAnswer(f"{where} waits for a {asked.kind} and takes no answer: {asked.value}")
    if asked.kind in ("sleep", "key", *e.DELAYS):
        raise InvalidAnswer(f"{where} is a timer and takes no answer; a worker or invoke(None) carries on")
    if asked.deadline is not None and asked.deadline <= now:
        raise AlreadyAnswered(f"{where} passed its deadline before this answer came")
    if asked.policy is not None:
        return votes.cast(asked, thread.questions[id].votes, value, actor, comment, roles, now)
    if asked.choices is not None and digest(value) not in map(digest, asked.choices):
        raise InvalidAnswer(
            f"{plain(value)!r:.200} is not among the choices of {where}: {plain(asked.choices)}"
        )
    if asked.schema is not None and (problem := check(asked.schema, value)):
        raise InvalidAnswer(f"the answer to {where} does not fit its response_schema: {problem}")
    edited = with_edit and thread.questions[id].edits == thread.edits  # else the answerer missed an edit
    return [e.Resumed(asked.task, id, value, actor, comment, edited)]


def addressed(thread: Thread, resume: Stored) -> dict[str, Stored]:
    """The answers in `Command(resume=)`, by interrupt id."""
    asked = [q.asked for q in thread.questions.values() if q.asked.kind == "question"]
    asked = asked or [q.asked for q in thread.questions.values() if q.asked.kind == "breakpoint"]
    takes_bare = len(asked) == 1 and asked[0].name is None
    if isinstance(resume, dict) and any(
        _is_meant_as_id(thread, key) or (key in thread.named and not takes_bare) for key in resume
    ):
        answers = {identified(thread, key): value for key, value in resume.items()}
        if len(answers) < len(resume):
            raise InvalidAnswer("this answers one question twice, by its id and by its name")
        return answers
    if isinstance(resume, dict) and resume and all(_is_late(thread, *pair) for pair in resume.items()):
        raise InvalidAnswer(
            f"{', '.join(resume)} is no longer open, and another question is; if this dict is the answer to "
            f"that one, give its id: Command(resume={{id: answer}}). {_open_ones(thread)}"
        )
    if not asked:
        raise InvalidAnswer(f"thread {thread.id} is {thread.status} and has no open interrupt to answer")
    if not takes_bare:
        raise InvalidAnswer(
            f"this answer must name its interrupt: Command(resume={{id: answer}}). {_open_ones(thread)}"
        )
    return {asked[0].id: resume}


def _is_late(thread: Thread, name: str, value: Stored) -> bool:
    """Whether this may be meant for a closed question of that name: a vote, or its answer sent again."""
    if name not in thread.named:
        return False
    answer = thread.answers.get(thread.named[name] or "")
    return type(value) is bool or (answer is not None and digest(answer.value) == digest(value))


def _is_meant_as_id(thread: Thread, key: object) -> bool:
    """An id that was copied badly must not turn the whole dict into an answer, which would be truthy."""
    if not isinstance(key, str) or not 16 <= len(key) <= 64:
        return False
    import difflib

    return bool(_ID.fullmatch(key) or difflib.get_close_matches(key.lower(), list(thread.questions)))


def _open_ones(thread: Thread) -> str:
    asked = [q.asked for q in thread.questions.values()]
    listed = ", ".join(f"{q.id} ({q.name})" if q.name else q.id for q in asked[:20])
    return f"Open on thread {thread.id}: {listed}" if asked else f"It is {thread.status}, with none open"


def breakpoint(thread: Thread, path: str, node: str, value: Stored = None) -> e.Interrupted:
    """An interrupt before the open step."""
    id = hashed(thread.id, thread.seed, path, thread.scopes[path].checkpoint)
    return e.Interrupted(f"{inside(path)}{node}:", id, value, kind="breakpoint")


def expire(tx: Tx) -> None:
    thread = tx.thread
    for _, id in thread.by_deadline[: bisect_left(thread.by_deadline, (tx.now + 1,))]:
        if not thread.has_come(asked := thread.questions[id].asked):
            tx.emit(e.InterruptExpired(asked.task, id))


def pass_stops(tx: Tx, actor: str | None, comment: str | None) -> None:
    """A caller, unlike a worker, passes breakpoints, and does its own waiting for keys and attempts."""
    for asked in [question.asked for question in tx.thread.questions.values()]:
        if asked.kind == "breakpoint":
            tx.emit(e.Resumed(asked.task, asked.id, None, actor, comment))
        elif asked.kind in ("key", *e.DELAYS):
            tx.emit(e.InterruptExpired(asked.task, asked.id))
