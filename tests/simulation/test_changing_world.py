"""The kernel and the Worker keep the invariants while rows, questions and code change."""

import functools
import itertools
from collections import Counter

import pytest

import foldline
from simulation.changing import programs
from simulation.changing.stand_ins import virtual_workers
from simulation.changing.world import Provider, World, program_of, simulate
from simulation.witness import Violation

RARE = [
    *programs.DEPLOYS,
    *["row added", "row dropped", "rows reordered", "amount changed", "fee edited", "answer with an edit"],
    *[
        "fork",
        "edit as an earlier node",
        "worker",
        "check passed",
        "check reported",
        "conflict",
        "EffectInDoubt",
    ],
    *["ended done", "ended failed", "ended cancelled"],
]


@pytest.fixture(autouse=True)
def _virtual_workers():
    with virtual_workers():
        yield
    program_of.cache_clear()  # a test may have built them with a broken part


def test_changing_histories_keep_the_invariants_and_reach_every_change():
    counts = sum((simulate(seed).witness.counts for seed in range(0, 2500, 5)), Counter())
    assert [name for name in RARE if not counts[name]] == []


def test_a_seed_of_a_changing_world_repeats_exactly():
    for seed in range(3, 600, 20):
        first = simulate(seed).clock.transcript
        simulate(seed + 1)
        assert simulate(seed).clock.transcript == first, seed


def questions_known_by(key):
    def patch(monkeypatch):
        ask, numbers = foldline.interrupt, itertools.count()
        monkeypatch.setattr(foldline, "interrupt", lambda value, **_: ask(value, key=key(next(numbers))))

    return patch


def doubts_are_called_again(monkeypatch):
    monkeypatch.setattr(programs, "effect", functools.partial(foldline.effect, idempotent=True))


def receipts_are_mixed_up(monkeypatch):
    charge = Provider.charge
    monkeypatch.setattr(Provider, "charge", lambda self, *call: charge(self, *call) and self.charges[0])


def amounts_change_unannounced(monkeypatch):
    monkeypatch.setattr(World, "query", lambda self: [[row, self.clock.now()] for row, _ in self.rows])


@pytest.mark.parametrize(
    ("invariant", "fault"),
    [
        ("own answer", questions_known_by(lambda number: "position")),
        ("asked once", questions_known_by(str)),
        ("no repeat", doubts_are_called_again),
        ("own result", receipts_are_mixed_up),
        ("no false conflict", amounts_change_unannounced),
    ],
)
def test_each_invariant_of_a_changing_world_can_fail(monkeypatch, invariant, fault):
    fault(monkeypatch)
    for seed in range(0, 2000, 7):
        try:
            simulate(seed)
        except Violation as violation:
            if violation.invariant == invariant:
                return
    pytest.fail(f"no history broke the invariant {invariant!r}")
