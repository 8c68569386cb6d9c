"""Ways to break the kernel. Each edits the source of one function, and names the invariant that tells."""

import functools
import inspect
import textwrap
from contextlib import contextmanager
from typing import NamedTuple

from foldline.adapters.logs.memory import MemoryBackend
from foldline.kernel.decide import effects, interrupts, runs
from foldline.kernel.driver import context, keys
from foldline.kernel.driver.effects import Call, call_effect
from foldline.kernel.log.commits import Envelope
from foldline.kernel.log.session import Session
from foldline.kernel.model.fold import effects as effect_folds


class Mutant(NamedTuple):
    function: object
    old: str
    new: str
    invariant: str


MUTANTS = {
    "the call comes before its intent": Mutant(
        Call._attempt,
        "    try:\n",
        "    if not seen:\n        await self._call_user(policy.function, 'effect')\n    try:\n",
        "intent first",
    ),
    "no fence on the head": Mutant(
        MemoryBackend._append,
        "append.expected != (0 if before is None else before.position)",
        "False",
        "one writer",
    ),
    "no fence on the owner": Mutant(
        Session._load,
        "if self._held and not self.may_hold:",
        "if self._held:\n        folded.thread.owner = self._owner\n    if False:",
        "one writer",
    ),
    "settle is ignored": Mutant(effects.reconciled, "asked_at >= effect.settles_at", "True", "no repeat"),
    "any doubt is met by calling again": Mutant(
        effects.next_move, "policy.idempotent and effect.idempotent and more", "more", "no repeat"
    ),
    "a call that was cut off is made again": Mutant(
        effects.doubted,
        "e.EffectInDoubt(*ref(effect), reason)",
        "e.EffectNotDone(*ref(effect), 'caller')",
        "no repeat",
    ),
    "business keys are not claimed": Mutant(
        Session._decide, "INDEXED.isdisjoint(map(type, events))", "True", "fold"
    ),
    "a business key is free within its thread": Mutant(
        keys.require_free, "if taken or", "if False and", "no repeat"
    ),
    "equal calls share one record": Mutant(
        call_effect, "digest(stored)[:16])", "digest(stored)[:16])[:-1] + '0'", "same ending"
    ),
    "recorded values are not logged": Mutant(
        context.recorded, "context.visit.notes.append(", "[].append(", "errors"
    ),
    "a lost reply is taken for a refusal": Mutant(
        Session._append_again, "found[0].hash == append.head.hash", "False", "no repeat"
    ),
    "a lost connection is taken for success": Mutant(
        Session._append,
        "except LogUnavailable:\n            pass",
        "except LogUnavailable:\n            return None",
        "fold",
    ),
    "a snapshot forgets the ledger": Mutant(
        Envelope.restore, "return thread if", "thread.completions = 0\n    return thread if", "fold"
    ),
    "a second answer is acknowledged": Mutant(
        interrupts.answer, "digest(earlier.value) != digest(value)", "False", "one answer"
    ),
    "compensation goes oldest first": Mutant(
        effects.to_undo, "reverse=True", "reverse=False", "compensation"
    ),
    "compensation undoes earlier runs": Mutant(
        effects.to_undo, "x.run == thread.run and ", "", "compensation"
    ),
    "a cancel is dropped while the thread runs": Mutant(
        runs.cancel,
        "if thread.undo is not None:",
        "if thread.undo is not None or thread.owner:",
        "nothing lost",
    ),
    "a duplicate request starts a run": Mutant(
        runs.is_duplicate, "return earlier is not None", "return False", "no repeat"
    ),
    "a late success is dropped": Mutant(effects.succeeded, "elif not (", "elif False and (", "no repeat"),
    "no worker is woken for a doubt": Mutant(
        effect_folds.plan_reconciliation, "if times else None", "if False else None", "progress"
    ),
}


@functools.cache
def _code(mutant):
    function = mutant.function
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(mutant.old) == 1, f"{function.__qualname__} no longer has {mutant.old!r} once"
    defined = {}
    exec(source.replace(mutant.old, mutant.new), function.__globals__, defined)
    return defined[function.__name__].__code__


@contextmanager
def mutated(mutant):
    function = mutant.function
    original, function.__code__ = function.__code__, _code(mutant)
    try:
        yield
    finally:
        function.__code__ = original
