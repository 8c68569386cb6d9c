"""A queue keeps to its limits, leaks nothing and loses no run, and old code takes no newer run."""

from collections import Counter

import pytest
from msgspec.structs import replace

from foldline.adapters.logs.memory import MemoryBackend
from foldline.kernel.decide import queues, runs
from foldline.kernel.log import REGISTER, appends
from foldline.kernel.log.limiter import Limiter, Permit
from foldline.kernel.model import Usage
from foldline.kernel.model.events import RunLeft
from foldline.kernel.worker import dequeuing, runner
from simulation.changing.stand_ins import virtual_workers
from simulation.queueing import simulate
from simulation.witness import Violation


@pytest.fixture(autouse=True)
def _virtual_workers():
    with virtual_workers():
        yield


def test_histories_of_a_queue_keep_the_invariants():
    counts = sum((simulate(seed).counts for seed in range(60)), Counter())
    rare = ["full", "QueueEntered", "RunDelayed", "RunLeft", "Resumed", "RunCancelled"]
    assert [name for name in rare if not counts[name]] == []


def test_a_seed_repeats_exactly():
    for seed in range(3):
        assert simulate(seed).clock.transcript == simulate(seed).clock.transcript


def no_fence_on_a_limiter(patch):
    append = MemoryBackend._append

    def unfenced(backend, given):
        return append(backend, replace(given, expected_hash=None) if given.head.status == REGISTER else given)

    patch(MemoryBackend, "_append", unfenced)


def keys_are_not_counted(patch):
    patch(Usage, "is_key_full", lambda *args: False)


def a_start_counts_from_its_admission(patch):
    take_each = Limiter.take_each

    def begun_at_once(limiter, demands):
        permits = take_each(limiter, demands)
        for permit in filter(None, permits):
            Permit.begin(permit)
        return permits

    patch(Limiter, "take_each", begun_at_once)


def the_dead_keep_their_slots(patch):
    patch(Limiter, "_dead", lambda *args: [])


def timers_and_orphans_skip_the_queue(patch):
    reason = runner._reason_to_queue
    patch(
        runner, "_reason_to_queue", lambda *args: event if type(event := reason(*args)) is RunLeft else None
    )


def a_claim_leaves_its_record(patch):
    records = appends.queue_records
    patch(appends, "queue_records", lambda thread, envelope, before: records(thread, envelope, None))
    patch(runner, "repair_queue_record", lambda *args: None)


def a_delay_is_dropped(patch):
    assign = queues.assign
    patch(queues, "assign", lambda tx, queue, delay: assign(tx, queue, 0))


def any_code_takes_any_run(patch):
    for module in (runner, dequeuing):
        patch(module, "needs_newer_code", lambda *args: False)
    patch(runs, "require_version", lambda *args: None)


@pytest.mark.parametrize(
    ("mutant", "invariants"),
    [
        (no_fence_on_a_limiter, {"concurrency", "per key", "rate"}),
        (keys_are_not_counted, {"per key"}),
        (a_start_counts_from_its_admission, {"rate"}),
        (the_dead_keep_their_slots, {"progress", "no leak"}),
        (timers_and_orphans_skip_the_queue, {"concurrency", "per key", "rate"}),
        (a_claim_leaves_its_record, {"progress", "no leak"}),
        (a_delay_is_dropped, {"delay"}),
        (any_code_takes_any_run, {"newer code"}),
    ],
)
def test_each_mutant_is_caught(monkeypatch, mutant, invariants):
    mutant(monkeypatch.setattr)
    with pytest.raises(Violation) as caught:
        for seed in range(150):
            simulate(seed)
    assert caught.value.invariant in invariants
