"""The rules: what may be appended to a thread, given what it holds.

A rule is a generator over a thread and the time. Each event that it yields is folded before it
goes on, so it always reads the thread as its own events have left it. A rule does no I/O, and may
be run again if another writer got in first.
"""

from foldline.kernel.decide import edits, effects, interrupts, runs, steps
from foldline.kernel.decide.effects import Policy, to_undo
from foldline.kernel.decide.runs import no_thread, require_existing

__all__ = [
    "Policy",
    "edits",
    "effects",
    "interrupts",
    "no_thread",
    "require_existing",
    "runs",
    "steps",
    "to_undo",
]
