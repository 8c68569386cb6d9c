"""The kernel keeps its invariants in seeded histories."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foldline.testing import fault_schedules
from simulation.scheduler import virtual_threads
from simulation.world import simulate

RARE_EVENTS = [
    *["EffectInDoubt", "EffectNotDone", "EffectReused", "EffectShared", "EffectDisputed", "DisputeClosed"],
    *["InterruptExpired", "RunAborted", "CancelRequested", "RunCancelled", "RetryRequested", "Erased"],
    *["SubgraphStarted", "CallCompleted", "NodeSkipped", "Forked"],
]


@pytest.fixture(autouse=True)
def _virtual_threads():
    with virtual_threads():
        yield


def test_seeded_histories_keep_the_invariants_and_reach_the_rare_events():
    events = sum((simulate(seed).witness.counts for seed in range(0, 2000, 5)), Counter())
    assert [name for name in RARE_EVENTS if not events[name]] == []


@settings(max_examples=100)
@given(st.integers(0, 10**6), fault_schedules(points=50, max_faults=6))
def test_any_schedule_of_faults_keeps_the_invariants(seed, faults):
    simulate(seed, faults)


def test_a_seed_repeats_exactly():
    for seed in range(3, 600, 20):
        first = simulate(seed).clock.transcript
        simulate(seed + 1)
        assert simulate(seed).clock.transcript == first, seed
