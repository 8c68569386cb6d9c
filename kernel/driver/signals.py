"""Receiving signals in a node. Only the owner takes from the inbox, so it chooses without a commit."""

from typing import Any, NoReturn

from msgspec.structs import replace

from foldline.kernel.concurrency.executor import finish
from foldline.kernel.concurrency.executors import BLOCKING
from foldline.kernel.decide import records, signals
from foldline.kernel.driver import identity
from foldline.kernel.driver.context import Context, wrappers_around
from foldline.kernel.log.batching import offer
from foldline.kernel.log.readonly import REPLAYING
from foldline.kernel.model import events as e
from foldline.kernel.model.ids import call_id, hashed
from foldline.kernel.model.thread import question_of


def share_session(context: Context) -> None:
    """Senders in this process then commit through this run, and do not make it load its thread again."""
    run = context.loop.run
    if run.event_store and not run.shares_session and not REPLAYING.get():
        run.shares_session = True
        offer(run.event_store, run.session)


def wait_of(context: Context, slot: str, **content: Any) -> tuple[e.Interrupted, bool]:
    """The interrupt under which the call at this slot pauses, and whether the log has it."""
    thread, run = context.thread, context.loop.run
    scope = thread.scopes.get(context.loop.path)
    id = hashed(thread.id, thread.seed, scope and scope.opened, context.id, slot)
    with run.lock:
        logged = identity.unmet_of(context).questions.pop(id, None) or question_of(thread, id)
    identity.keep_caught_failures(context)
    if logged:
        run.met(context, id)
        return logged.asked, True
    return e.Interrupted(context.id, id, key=slot, **content), False


def pause(context: Context, wait: e.Interrupted) -> NoReturn:
    if wait.id not in context.thread.questions:
        context.loop.run.session.note(records.ask, wait)
    context.halt([wait.id])


def receive(context: Context, names: list[str], timeout: int | None) -> e.Signal | None:
    """None if the deadline came first. With neither, the task pauses. `timeout` is in microseconds."""
    run = context.loop.run
    share_session(context)
    slot = identity.take_slot(context, f"=receive#{hashed(*names)[:16]}")
    deadline = None if timeout is None else run.session.clock.now() + timeout
    wait, logged = wait_of(context, slot, kind="signal", value={"signals": names}, deadline=deadline)
    signal = _take(context, slot, wait, logged)
    if signal is None and timeout == 0 and wait.id not in context.thread.answers:
        # The commit shows the signals that others have sent since this run's last one.
        finish(context.submit(BLOCKING, records.ask, wait))
        signal = _take(context, slot, replace(wait, deadline=None), True)
        if signal is None:
            finish(context.submit(BLOCKING, signals.give_up, wait))
    if signal is None and wait.id not in context.thread.answers:
        pause(context, wait)
    for loop in {each.loop for each in context.lineage()} if signal else ():
        if scope := context.thread.scopes.get(loop.path):  # as if it had paused for the signal
            loop.set_limit(scope.step, "loop")
    with wrappers_around(context, "receive", " ".join(names)):
        return signal


def _take(context: Context, slot: str, wait: e.Interrupted, logged: bool) -> e.Signal | None:
    run = context.loop.run
    stored = run.session.stored_signals  # a later one may yet be refused, and its number used again
    with run.lock:
        taking = [event for event, _ in run.session.noted(signals.take)]  # before the fold, which gains them
        thread, unmet, chosen = context.thread, identity.unmet_of(context), {t.number for t in taking}
        held = thread.received.get(context.id, {})
        for event in taking:
            if (event.task, event.slot) == (context.id, slot):  # by an earlier attempt of this subtask
                known = [*thread.inbox.values(), *held.values()]
                return next(signal for signal in known if signal.number == event.number)
        if (signal := held.get(slot)) and signal.number not in chosen:
            return signal
        if wait.id in thread.answers:
            return None
        # What the node received before its code or its data changed comes ahead of the inbox.
        left = {signal.number: at for at, signal in list(held.items()) if not unmet.has_taken(at)}
        for signal in [held[left[number]] for number in sorted(left)] + [*thread.inbox.values()]:
            if signal.number <= stored and signal.number not in chosen and signal.fits(wait):
                event = e.SignalReceived(
                    context.id, slot, signal.number, signal.name, wait.id if logged else None
                )
                run.session.note(signals.take, event, left.get(signal.number))
                return signal
    return None


def give_back_unmet(context: Context) -> None:
    """An attempt has ended without coming to a `receive` at which an earlier one took a signal.

    A paused attempt may yet come to it, so it gives back only what it is itself waiting for.
    """
    run, thread = context.loop.run, context.thread
    with run.lock:
        unmet = identity.unmet_of(context)
        own = list(thread.received.get(context.id, ()))
        left = [(context.id, slot) for slot in own if not unmet.has_taken(slot)]
        if calls := {call_id(context.id, slot) for slots in unmet.calls.values() for slot in slots}:
            left += signals.held_under(thread, calls)
    for holder, slot in left:
        run.session.note(signals.give_back, holder, slot, context.waits)
