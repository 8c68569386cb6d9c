"""`approval`: a question that named people decide by their votes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from foldline._inputs.signatures import names_of
from foldline.kernel.control import Duration, Vote, micros, seconds
from foldline.kernel.driver import ask, current
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.model import checked_id
from foldline.kernel.model import events as e
from foldline.kernel.values import digest, freeze
from foldline.projections.interrupts import votes_of

__all__ = ["Decision", "Vote", "approval"]


@dataclass(frozen=True, slots=True)
class Decision:
    """What came of an approval. It is true only if approved."""

    approved: bool
    expired: bool = False
    votes: tuple[Vote, ...] = ()

    def __bool__(self) -> bool:
        return self.approved


def approval(
    value: Any,
    *,
    name: str = "approval",
    role: str | None = None,
    exclude: Iterable[str] = (),
    quorum: int = 1,
    remind: Duration | None = None,
    timeout: Duration | None = None,
    key: Any = None,
) -> Decision:
    """Pauses the thread until `quorum` people have approved, one has rejected, or `timeout` has passed.

    A voter needs `role`, must not be in `exclude`, and votes once. `Alerts` sends a reminder each `remind`.

    Votes hold only for the value and the policy that were shown: if either has changed when the node runs
    again, the question is asked anew and has no votes. `key` is as in `interrupt`.
    """
    context = current("approval()")
    if type(quorum) is not int or not 1 <= quorum <= 10_000:
        raise InvalidArgument(f"quorum is how many people must approve, from 1 to 10,000, not {quorum!r}")
    policy = e.ApprovalPolicy(
        quorum,
        None if role is None else checked_id(role, "role"),
        list(names_of(exclude, "exclude", "name to exclude")),
    )
    span = None if timeout is None else micros(seconds(timeout, "an approval's timeout"))
    question = e.Interrupted(
        context.id,
        "",
        value=context.loop.run.codec.freeze(value),
        name=checked_id(name, "name of an approval"),
        choices=[True, False],
        key=None if key is None else digest(freeze(key)),
        policy=policy,
        remind=None if remind is None else max(micros(seconds(remind, "the time between reminders")), 1),
    )
    answer = ask(context, question, span)
    return Decision(answer.value is True, answer.expired, votes_of(answer.votes))
