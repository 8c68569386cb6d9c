"""The simulator has teeth: each way of breaking the kernel breaks an invariant."""

import pytest

from simulation.mutants import MUTANTS, mutated
from simulation.scheduler import virtual_threads
from simulation.witness import Violation
from simulation.world import HISTORIES_PER_PROGRAM, reference, simulate


@pytest.mark.parametrize("name", MUTANTS)
def test_a_broken_kernel_is_caught(name):
    mutant = MUTANTS[name]
    with virtual_threads():
        for seed in range(0, 14_000, 7):
            reference(seed // HISTORIES_PER_PROGRAM)  # from the sound kernel
            try:
                with mutated(mutant):
                    simulate(seed)
            except Violation as violation:
                if violation.invariant == mutant.invariant:
                    simulate(seed)  # the mutant is to blame
                    return
    pytest.fail(f"no history broke the invariant {mutant.invariant!r}")
