"""The simulator has teeth: each way of breaking the kernel breaks an invariant."""

import pytest

from simulation.changing import world as changing
from simulation.changing.stand_ins import virtual_workers
from simulation.mutants import MUTANTS, mutated
from simulation.witness import Violation
from simulation.world import HISTORIES_PER_PROGRAM, reference, simulate


@pytest.mark.parametrize("name", MUTANTS)
def test_a_broken_kernel_is_caught(name):
    mutant = MUTANTS[name]
    run = changing.simulate if mutant.changing else simulate
    with virtual_workers():
        for seed in range(0, 14_000, 7):
            if not mutant.changing:
                reference(seed // HISTORIES_PER_PROGRAM)  # from the sound kernel
            try:
                with mutated(mutant):
                    run(seed)
            except Violation as violation:
                if violation.invariant == mutant.invariant:
                    run(seed)  # the mutant is to blame
                    return
    pytest.fail(f"no history broke the invariant {mutant.invariant!r}")
