"""Ways to break the kernel. Each replaces one function, and names the invariant that tells."""

from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

from msgspec.structs import replace

from foldline import LogUnavailable
from foldline.adapters.logs.memory import MemoryBackend
from foldline.deploys._dry_run import _DryRun
from foldline.kernel.decide import edits, effects, interrupts, keys, matching, records, runs
from foldline.kernel.decide.matching import Unmet
from foldline.kernel.driver import arguments, identity
from foldline.kernel.driver.effect_runner import EffectRunner
from foldline.kernel.driver.subgraphs import Subrun
from foldline.kernel.errors import AlreadyAnswered
from foldline.kernel.log import appends
from foldline.kernel.log.commits import Envelope
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.session import Session
from foldline.kernel.log.writer import Writer
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import runs as run_folds


class Mutant(NamedTuple):
    owner: object
    name: str
    faulty: Callable  # is given the real function, and then that function's arguments
    invariant: str
    changing: bool = False  # only a changing world shows it


MUTANTS = {}


def mutant(owner, name, invariant, changing=False):
    def register(faulty):
        MUTANTS[faulty.__name__.replace("_", " ")] = Mutant(owner, name, faulty, invariant, changing)

    return register


@contextmanager
def mutated(mutant):
    real = getattr(mutant.owner, mutant.name)
    with patch.object(mutant.owner, mutant.name, lambda *args, **kw: mutant.faulty(real, *args, **kw)):
        yield


@mutant(EffectRunner, "settle", "intent first")
async def the_call_comes_before_its_intent(real, runner, **options):
    if runner.call.id not in runner.context.thread.effects:
        await runner._call_user(runner.policy.function, "effect")
    return await real(runner, **options)


@mutant(MemoryBackend, "_append", "one writer")
def no_fence_on_the_head(real, backend, append):
    head = backend._heads.get(append.head.thread_id)
    return real(backend, replace(append, expected=head.position if head else 0, expected_hash=None))


@mutant(Session, "_load", "one writer")
def no_fence_on_the_owner(real, session):
    def load(thread_id):
        folded = store.load(thread_id)
        if session.phase == "owning_stale":
            folded.thread.owner = session._owner
        return folded

    store, session._store = session._store, _With(session._store, load=load)
    try:
        real(session)
    finally:
        session._store = store


class _With:
    """An object with some of its attributes replaced."""

    def __init__(self, original, **replaced):
        vars(self).update(replaced, _original=original)

    def __getattr__(self, name):
        return getattr(self._original, name)


@mutant(effects, "reconciled", "no repeat")
def settle_is_ignored(real, tx, effect, attempt, found, asked_at, running):
    real(tx, effect, attempt, found, effect.settles_at, running)


@mutant(effects, "next_move", "no repeat")
def any_doubt_is_met_by_calling_again(real, effect, policy, asked):
    return real(effect and replace(effect, idempotent=True), replace(policy, idempotent=True), asked)


@mutant(effects, "doubted", "no repeat")
def a_call_that_was_cut_off_is_made_again(real, tx, effect, attempt, reason):
    if effect.state == "intended":
        effects.never_sent(tx, effect, attempt)


@mutant(appends, "index_changes", "fold")
def business_keys_are_not_claimed(real, thread, events):
    return real(thread, events)[0], [], []


@mutant(keys, "is_free", "no repeat")
def a_business_key_is_free_within_its_thread(real, thread, call, active):
    return True


@mutant(Unmet, "free_slot", "same ending")
def equal_calls_share_one_record(real, unmet, content, *fits):
    is_effect = content[0] not in "@=" and content[:6] != "graph#"
    return f"{content}#0" if is_effect else real(unmet, content, *fits)


@mutant(records, "note", "errors")
def recorded_values_are_not_logged(real, tx, context, event):
    if not isinstance(event, e.ValueRecorded):
        real(tx, context, event)


@mutant(EventStore, "append_again", "no repeat")
def a_lost_reply_is_taken_for_a_refusal(real, store, append):
    return store.with_retry(store.writer.write, append)


@mutant(Writer, "write", "fold")
def a_lost_connection_is_taken_for_success(real, writer, append):
    try:
        return real(writer, append)
    except LogUnavailable:
        return None


@mutant(Envelope, "restore", "fold")
def a_snapshot_forgets_the_ledger(real, envelope, thread_id, snapshot):
    thread = real(envelope, thread_id, snapshot)
    return thread and replace(thread, completions=0)


@mutant(interrupts, "checked_answer", "one answer")
def a_second_answer_is_acknowledged(real, *args):
    try:
        return real(*args)
    except AlreadyAnswered:
        return []


@mutant(effects, "to_undo", "compensation")
def compensation_goes_oldest_first(real, thread):
    return real(thread)[::-1]


@mutant(effects, "to_undo", "compensation")
def compensation_undoes_earlier_runs(real, thread):
    return [effect for run in range(thread.run, 0, -1) for effect in real(replace(thread, run=run))]


@mutant(runs, "cancel", "nothing lost")
def a_cancel_is_dropped_while_the_thread_runs(real, tx, *args):
    if not tx.thread.owner:
        real(tx, *args)


@mutant(runs, "is_duplicate", "no repeat")
def a_duplicate_request_starts_a_run(real, thread, request, digest):
    return False


@mutant(effects, "succeeded", "no repeat")
def a_late_success_is_dropped(real, tx, effect, attempt, *args):
    if effect.attempt == attempt and effect.state in ("intended", "in_doubt"):
        real(tx, effect, attempt, *args)


@mutant(run_folds, "plan_reconciliation", "progress")
def no_worker_is_woken_for_a_doubt(real, thread, at):
    thread.ask_at = None


# Identity


@mutant(matching, "same_question", "own answer", changing=True)
def questions_are_matched_by_position(real, logged, asked):
    return (logged.kind, logged.name) == (asked.kind, asked.name)


@mutant(matching, "same_question", "asked once", changing=True)
def the_key_of_a_question_is_ignored(real, logged, asked):
    return real(replace(logged, key=None), asked)


@mutant(Subrun, "_is_call", "own result", changing=True)
def subgraph_calls_are_matched_by_position(real, subrun, slot, logged):
    return True


@mutant(arguments, "fits", "own result", changing=True)
def objects_that_cannot_be_logged_are_all_alike(real, logged, given, strictly=True):
    return True


@mutant(Unmet, "diverges_at", "no repeat", changing=True)
def a_new_task_may_call_whatever_its_caller_has_called(real, unmet, thread, slot):
    return False


@mutant(identity, "of_dropped_tasks", "no repeat", changing=True)
def a_fork_forgets_the_effects_of_its_old_sends(real, thread, scope, task_id):
    return Unmet(thread, None, "")


@mutant(Unmet, "like", "no repeat", changing=True)
def a_renamed_effect_is_a_new_one(real, unmet, name, is_defined):
    return real(unmet, name, lambda effect: True)


@mutant(edits, "replace_step", "no repeat", changing=True)
def an_edit_as_an_earlier_node_makes_a_new_visit(real, tx, event, visits=None):
    real(tx, event)


@mutant(identity, "_may_still_come", "no false conflict", changing=True)
def a_gathered_call_does_not_wait_for_its_siblings(real, owner, context):
    return False


@mutant(_DryRun, "remaining", "check", changing=True)
def check_runs_no_node(real, run):
    return False
