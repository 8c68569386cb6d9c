"""Under crashes, repeats and races, no vote counts twice and none is lost."""

from collections import Counter

import pytest
from msgspec.structs import replace

from foldline import AlreadyAnswered
from foldline.kernel.decide import interrupts, matching, votes
from foldline.kernel.log.commits import Envelope
from simulation.changing.stand_ins import virtual_workers
from simulation.mutants import Mutant, mutated
from simulation.voting import simulate
from simulation.witness import Violation


@pytest.fixture(autouse=True)
def _virtual_workers():
    with virtual_workers():
        yield


def test_histories_of_votes_keep_the_invariants_and_reach_every_end():
    counts = sum((simulate(seed).counts for seed in range(300)), Counter())
    ends = ["approved", "rejected", "expired", "unused vote", "fault"]
    assert [
        each for each in [*ends, "VoteRefused", "AlreadyAnswered", "InvalidAnswer"] if not counts[each]
    ] == []


def a_late_vote_is_acknowledged(real, *args):
    try:
        return real(*args)
    except AlreadyAnswered:
        return []


def a_snapshot_forgets_the_votes(real, *args):
    thread = real(*args)
    return thread and replace(
        thread, questions={id: replace(q, votes=()) for id, q in thread.questions.items()}
    )


def a_name_means_the_open_question(real, thread, address):
    return next((id for id, q in thread.questions.items() if q.asked.name == address), address)


def with_policy(**changes):
    return lambda real, asked, *args: real(replace(asked, policy=replace(asked.policy, **changes)), *args)


MUTANTS = {
    "repeats count": Mutant(votes, "is_repeat", lambda real, *args: False, "counted once"),
    "only case is ignored": Mutant(votes, "person", lambda real, name: name.lower().strip(), "counted once"),
    "no role is needed": Mutant(votes, "cast", with_policy(role=None), "policy"),
    "nobody is excluded": Mutant(votes, "cast", with_policy(exclude=[]), "policy"),
    "one vote is enough": Mutant(votes, "cast", with_policy(quorum=1), "quorum"),
    "late votes": Mutant(interrupts, "checked_answer", a_late_vote_is_acknowledged, "none lost"),
    "snapshots": Mutant(Envelope, "restore", a_snapshot_forgets_the_votes, "none lost"),
    "votes outlast a change": Mutant(matching, "same_question", lambda real, *args: True, "own question"),
    "names": Mutant(interrupts, "identified", a_name_means_the_open_question, "own question"),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_broken_rule_for_votes_is_caught(name):
    mutant = MUTANTS[name]
    for seed in range(1500):
        try:
            with mutated(mutant):
                simulate(seed)
        except Violation as violation:
            if violation.invariant == mutant.invariant:
                simulate(seed)  # the mutant is to blame
                return
    pytest.fail(f"no history broke the invariant {mutant.invariant!r}")
