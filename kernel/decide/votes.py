"""Votes on a question that has a policy. Every way to answer comes through `cast`."""

import re
import unicodedata
from collections.abc import Sequence

from foldline.kernel.errors import AlreadyAnswered, InvalidAnswer, VoteRefused
from foldline.kernel.model import events as e
from foldline.kernel.values import Stored, plain

_INVISIBLE = re.compile("[\u034f\u115f\u1160\u180b-\u180f\u2800\ufe00-\ufe0f\U000e0100-\U000e01ef]")
"""What shows as nothing, besides Unicode's format characters."""


def person(name: str) -> str:
    """The same for spellings that differ in case, width, spacing, composition or invisible characters."""
    shown = "".join(char for char in name if unicodedata.category(char) != "Cf")
    folded = _INVISIBLE.sub("", unicodedata.normalize("NFKC", shown)).casefold()
    return " ".join(unicodedata.normalize("NFKC", folded).split())


def is_repeat(votes: Sequence[e.Voted], value: Stored, actor: str | None) -> bool:
    """Whether this person has cast this very vote. Another vote from them is refused."""
    earlier = next((vote for vote in votes if person(vote.actor) == person(actor or "")), None)
    if earlier is not None and earlier.approved is not value:
        did = "approved" if earlier.approved else "rejected"
        raise AlreadyAnswered(f"{earlier.actor} has already {did} this, and a vote cannot be changed")
    return earlier is not None


def cast(
    asked: e.Interrupted,
    votes: Sequence[e.Voted],
    value: Stored,
    actor: str | None,
    comment: str | None,
    roles: Sequence[str],
    now: int,
) -> list[e.Event]:
    """The vote of one who has not voted, and the answer if that vote decides the question."""
    policy = asked.policy
    assert policy is not None
    if type(value) is not bool:
        raise InvalidAnswer(f"a vote is True to approve or False to reject, not {plain(value)!r:.200}")
    if actor is None or not person(actor):
        raise VoteRefused(f"a vote on {asked.name} must say who casts it: give an actor")
    if person(actor) in map(person, policy.exclude):
        raise VoteRefused(f"{actor} is excluded from voting on {asked.name}; someone else must decide")
    if policy.role is not None and policy.role not in roles:
        has = ", ".join(roles) or "none"
        raise VoteRefused(f"a vote on {asked.name} needs the role {policy.role}, and {actor} has {has}")
    vote = e.Voted(asked.task, asked.id, value, actor, now, comment, list(roles))
    if value and len(votes) + 1 < policy.quorum:
        return [vote]
    # Never `edited`: what one voter changes, the others have not seen.
    return [vote, e.Resumed(asked.task, asked.id, value, actor)]
