"""Under faults, a transaction's rows go with its record, limits hold, and waits hold no worker."""

from collections import Counter

import pytest
from msgspec.structs import replace

from foldline.kernel.decide import effects
from foldline.kernel.driver import delays
from foldline.kernel.driver.run import Run
from foldline.kernel.log import transactions
from foldline.kernel.log.limiter import Permit
from foldline.kernel.model.quotas import Usage
from foldline.testing import Fault
from simulation import orders
from simulation.changing.stand_ins import virtual_workers
from simulation.mutants import Mutant, mutated
from simulation.witness import Violation


@pytest.fixture(autouse=True)
def _virtual_workers():
    with virtual_workers():
        yield


def test_histories_of_orders_keep_the_invariants_and_reach_every_end():
    counts = sum((orders.simulate(seed).counts for seed in range(60)), Counter())
    reached = [
        "done",
        "failed",
        "cancelled",
        "backoff",
        "limit",
        "AttemptFailed",
        "EffectInDoubt",
        "decided again",
    ]
    assert [each for each in reached if not counts[each]] == []


def a_lost_append_is_sent_without_its_rows(real, store, append):
    return store.append_again(append) is None


def rows_are_committed_first(real, machine, work, again):
    def early(changes):
        append = work(changes)
        for row, change in changes:
            machine.world.table[row] += change
        changes.clear()
        return append

    return real(machine, early, again)


def slots_are_kept(real, run, *args):
    real(run, *args)
    run.may_delay = False


def without(**limit):
    return lambda real, usage, quota: real(usage, replace(quota, **limit))


async def no_wait(real, *args):
    pass


MUTANTS = {
    "resent": Mutant(transactions, "_was_stored", a_lost_append_is_sent_without_its_rows, "rows", False),
    "two commits": Mutant(orders.Machine, "transact", rows_are_committed_first, "rows", False),
    "in place": Mutant(Run, "__init__", slots_are_kept, "free slot", False),
    "no backoff": Mutant(delays, "back_off", no_wait, "backoff", False),
    "endless": Mutant(
        effects.Policy, "retries", lambda real, policy, *args: bool(policy.retry), "attempts", False
    ),
    "no concurrency": Mutant(Usage, "is_full", without(concurrency=0), "concurrency", False),
    "no rate": Mutant(Permit, "begin", lambda real, permit: None, "rate", False),
    "keeps nothing": Mutant(effects, "keep", lambda real, *args: True, "compensation", False),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_broken_rule_for_orders_is_caught(name):
    mutant = MUTANTS[name]
    for seed in range(60):
        faults = (
            [Fault(at, "outage") for at in range(seed, 90, 9)] if name in ("resent", "two commits") else []
        )
        try:
            with mutated(mutant):
                orders.simulate(seed, faults)
        except Violation as violation:
            if violation.invariant == mutant.invariant:
                orders.simulate(seed, faults)  # the mutant is to blame
                return
    pytest.fail(f"no history broke the invariant {mutant.invariant!r}")
