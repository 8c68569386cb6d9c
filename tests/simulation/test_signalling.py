"""Signals and children keep their invariants under crashes and races. Each invariant can fail."""

from collections import Counter

import pytest
from msgspec.structs import replace

from foldline import _signalling
from foldline._maintenance import families
from foldline.kernel.driver import children as spawning
from foldline.kernel.log import appends, history
from foldline.kernel.model import Thread
from foldline.kernel.model.fold import children as child_folds
from foldline.kernel.model.fold import signals as signal_folds
from foldline.kernel.model.thread import wake_at
from simulation.changing.stand_ins import virtual_workers
from simulation.signalling import ACTS, simulate
from simulation.witness import Violation


@pytest.fixture(autouse=True)
def _virtual_workers():
    with virtual_workers():
        yield


def test_histories_keep_the_invariants_and_reach_every_case():
    counts = sum((simulate(seed).counts for seed in range(400)), Counter())
    rare = [*ACTS, "fault", "repeat", "SignalReturned", "NodeSkipped", "InterruptExpired", "child cancelled"]
    assert [name for name in rare if not counts[name]] == []


def test_a_seed_repeats_exactly():
    for seed in range(10):
        assert [*simulate(seed).reader.feed()] == [*simulate(seed).reader.feed()]


def no_id_is_remembered(real, thread_id, id):
    return "none"


def a_dropped_step_keeps_its_signals(real, thread, path):
    thread.received.clear()


def a_finished_task_gives_its_signal_back(real, thread, path, scope):
    pass


def a_fork_forgets_what_was_consumed(real, store, then, fork):
    return replace(real(store, then, fork), inbox=[*then.inbox.values()])


def a_signal_wakes_nobody(real, thread, wait):
    return wait.kind == "child" and real(thread, wait)


def a_deadline_beats_an_earlier_signal(real, thread, wait):
    return wait.deadline is None and real(thread, wait)


def a_child_gets_another_id_after_a_pause(real, context, plan, input, thread_id, on_cancel):
    context.thread.spawned.clear()
    return real(context, plan, input, f"child {input} {context.task.waits is None}", on_cancel)


def a_debt_makes_no_thread_due(real, thread):
    return replace(real(thread), wake_at=wake_at(thread))


def a_cancel_reaches_no_child(real, thread, compensate):
    real(thread, compensate)
    thread.to_cancel.clear()


def an_erasure_reaches_no_grandchild(real, store, thread_id, check, **options):
    return {id: token for id, token in real(store, thread_id, check, **options).items() if id.count("~") < 2}


MUTANTS = [
    (_signalling, "signal_label", no_id_is_remembered, "taken once"),
    (signal_folds, "withdraw", a_dropped_step_keeps_its_signals, "none lost"),
    (signal_folds, "consume", a_finished_task_gives_its_signal_back, "taken once"),
    (history, "_with_signals", a_fork_forgets_what_was_consumed, "none lost"),
    (Thread, "has_come", a_signal_wakes_nobody, "woken"),
    (Thread, "has_come", a_deadline_beats_an_earlier_signal, "one winner"),
    (spawning, "spawn", a_child_gets_another_id_after_a_pause, "started once"),
    (appends, "head_of", a_debt_makes_no_thread_due, "end reported"),
    (child_folds, "cancel_children", a_cancel_reaches_no_child, "cancel"),
    (families, "family_of", an_erasure_reaches_no_grandchild, "erasure"),
]


@pytest.mark.parametrize(
    ("owner", "name", "mutant", "invariant"), MUTANTS, ids=[row[2].__name__ for row in MUTANTS]
)
def test_each_invariant_can_fail(monkeypatch, owner, name, mutant, invariant):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: mutant(real, *args, **options))
    for seed in range(1500):
        try:
            simulate(seed)
        except Violation as violation:
            if violation.invariant == invariant:
                return
    pytest.fail(f"no history broke the invariant {invariant!r}")
