"""The rules: what may be appended to a thread, given what it holds.

A command is a rule with its arguments. A rule is a plain function that reads `tx.thread`, emits events
through `tx.emit` and returns a result. It runs no user code, does no I/O, reads no clock and takes no
lock, and it is run again if another writer got in first.
"""

from foldline.kernel.decide import (
    children,
    edits,
    effects,
    interrupts,
    keys,
    queues,
    records,
    runs,
    signals,
    votes,
)
from foldline.kernel.decide.effects import Policy, to_undo
from foldline.kernel.decide.matching import alike, same_question
from foldline.kernel.decide.runs import no_thread, require_existing

__all__ = [
    "Policy",
    "alike",
    "children",
    "edits",
    "effects",
    "interrupts",
    "keys",
    "no_thread",
    "queues",
    "records",
    "require_existing",
    "runs",
    "same_question",
    "signals",
    "to_undo",
    "votes",
]
