"""Logs an answer or a vote that comes from outside a run."""

from collections.abc import Callable
from typing import Any

from foldline._inputs.schema_errors import schema_error
from foldline._inputs.signatures import names_of, signed
from foldline.kernel.decide import interrupts, runs
from foldline.kernel.errors import VoteRefused
from foldline.kernel.log import EventStore, edit
from foldline.kernel.model import Tx, checked_id, checked_thread_id
from foldline.kernel.values import freeze


def answer(
    event_store: EventStore,
    thread_id: str,
    address: str,
    value: Any,
    actor: str | None,
    comment: str | None,
    roles: object,
    *,
    known: bool = True,
) -> None:
    decide = answer_rule(address, value, actor, comment, roles, known)
    edit(event_store, checked_thread_id(thread_id), decide)


def answer_rule(
    address: str, value: Any, actor: str | None, comment: str | None, roles: object, known: bool
) -> Callable[[Tx], None]:
    """`known` is false if nothing vouches for the actor's name, as with a shared token."""
    stored, who, held = freeze(value), signed(actor, comment), names_of(roles, "roles", "role")
    address = checked_id(address, "interrupt id")

    def decide(tx: Tx) -> None:
        runs.require_existing(tx.thread)
        question = tx.thread.questions.get(interrupts.identified(tx.thread, address))
        if question and question.asked.policy and not known:
            raise VoteRefused(
                "a shared token does not tell who is voting. Log in as yourself, or use a personal token: "
                "foldline create-token NAME --role ROLE"
            )
        interrupts.answer(tx, address, stored, *who, schema_error, held)

    return decide
