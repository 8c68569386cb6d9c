"""The kernel and the Worker keep the invariants while rows, questions and code change."""

from collections import Counter

import pytest

from simulation.changing import programs
from simulation.changing.stand_ins import virtual_workers
from simulation.changing.world import simulate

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


def test_changing_histories_keep_the_invariants_and_reach_every_change():
    counts = sum((simulate(seed).witness.counts for seed in range(0, 2500, 5)), Counter())
    assert [name for name in RARE if not counts[name]] == []


def test_a_seed_of_a_changing_world_repeats_exactly():
    for seed in range(3, 600, 20):
        first = simulate(seed).clock.transcript
        simulate(seed + 1)
        assert simulate(seed).clock.transcript == first, seed
