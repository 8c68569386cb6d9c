"""A question and its votes, as a caller sees them."""

from collections.abc import Callable, Iterable
from typing import Any

from foldline.kernel.control import Approval, Interrupt, Vote, moment
from foldline.kernel.model import Interrupted, Question, node_of
from foldline.kernel.model import events as e
from foldline.kernel.values import Stored

Render = Callable[[Stored], Any]
"""`thaw` for values as the program wrote them, or `plain` for JSON."""


def interrupt_of(question: Question, render: Render) -> Interrupt[Any]:
    asked = question.asked
    value = render(asked.value)
    if asked.kind == "sleep" and asked.deadline is not None:
        value = {"sleeping_until": moment(asked.deadline).isoformat()}
    return Interrupt(
        value,
        asked.id,
        response_schema=render(asked.schema),
        name=asked.name,
        choices=render(asked.choices),
        node=node_of(asked.task),
        asked_at=moment(question.at),
        deadline=None if asked.deadline is None else moment(asked.deadline),
        approval=approval_of(question),
        previous=_earlier_form(question.previous, render) if question.previous else None,
        note=asked.note,
    )


def _earlier_form(asked: Interrupted, render: Render) -> Interrupt[Any]:
    schema, choices = render(asked.schema), render(asked.choices)
    return Interrupt(render(asked.value), asked.id, response_schema=schema, name=asked.name, choices=choices)


def votes_of(votes: Iterable[e.Voted]) -> tuple[Vote, ...]:
    return tuple(Vote(vote.actor, vote.approved, vote.comment, moment(vote.at)) for vote in votes)


def approval_of(question: Question) -> Approval | None:
    if (policy := question.asked.policy) is None:
        return None
    return Approval(policy.quorum, policy.role, tuple(policy.exclude), votes_of(question.votes))
