"""What needs a person: a question to answer, a doubt to resolve or a failure to retry."""

from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from foldline.kernel.control import Interrupt
from foldline.kernel.decide import votes
from foldline.kernel.errors import InvalidAnswer
from foldline.kernel.model import ROOT, Question, Scope, Thread
from foldline.kernel.values import plain
from foldline.projections.brief import brief, brief_asked_again, brief_effect, brief_interrupt
from foldline.projections.ledger import EffectRecord
from foldline.projections.questions import AskedAgain
from foldline.projections.threads import details

Need = Literal["answer", "resolve", "retry"]

FOUND_IN: dict[Need, tuple[str, ...]] = {
    "answer": ("waiting", "in_doubt", "failed"),  # one branch may ask while another is stuck
    "resolve": ("in_doubt",),
    "retry": ("failed",),
}


class Case(Struct, frozen=True):
    """A thread with its values cut short, and the first of its questions and doubts."""

    thread_id: str
    status: str
    graph: str
    since: datetime
    request_id: str | None = None
    error: str | None = None
    failed_nodes: list[str] = []
    compensating: bool = False
    interrupts: list[Interrupt[Any]] = []
    asked_again: dict[str, AskedAgain] = {}
    doubts: list[EffectRecord] = []
    more: int = 0  # questions, or for "resolve" doubts, that are not listed
    position: int = 0
    etag: str = ""

    def needs(self, need: Need) -> bool:
        return bool(self.interrupts) if need == "answer" else self.status in FOUND_IN[need]


class Voter(NamedTuple):
    name: str | None
    roles: tuple[str, ...]


def may_answer(question: Question, voter: Voter) -> bool:
    """Anyone may answer a plain question. On an approval, the rule that counts votes is tried."""
    if question.asked.policy is None:
        return True
    with suppress(InvalidAnswer):
        if not votes.is_repeat(question.votes, True, voter.name):
            return bool(votes.cast(question.asked, question.votes, True, voter.name, None, voter.roles, 0))
    return False


def case_of(thread: Thread, need: Need, most: int, voter: Voter | None) -> Case:
    """With at most `most` questions and as many doubts. With a `voter`, only the questions open to them."""
    seen = details(thread, plain)
    asked = [x for x in seen.interrupts if voter is None or may_answer(thread.questions[x.id], voter)]
    doubts = [effect for effect in seen.effects if effect.status == "in_doubt"]
    tasks = thread.scopes.get(ROOT, Scope()).tasks.values()
    return Case(
        thread_id=seen.thread_id,
        status=seen.status,
        graph=seen.graph,
        since=seen.since,
        request_id=seen.request_id,
        error=brief(seen.error, 2000),
        failed_nodes=list(dict.fromkeys(task.node for task in tasks if task.error and thread.failure)),
        compensating=thread.undoing,
        interrupts=list(map(brief_interrupt, asked[:most])),
        asked_again=brief_asked_again(seen.asked_again, asked[:most]),
        doubts=list(map(brief_effect, doubts[:most])),
        more=len(doubts[most:] if need == "resolve" else asked[most:]),
        position=seen.position,
        etag=seen.etag,
    )
