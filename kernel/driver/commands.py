"""Changes to a thread that need no run: they append, and whoever runs the thread next carries on."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from foldline.kernel.decide import queues, runs
from foldline.kernel.driver import opening
from foldline.kernel.driver.settings import Settings
from foldline.kernel.errors import NotFound
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.session import Session, commit, edit
from foldline.kernel.model.events import QueueAssigned
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.ids import ROOT, key_label
from foldline.kernel.plan.graph import EXACT, Plan
from foldline.kernel.plan.updates import reduced_input


def evict_if_dead(tx: Tx, event_store: EventStore) -> None:
    if owner := tx.thread.owner:
        event_store.leases.preempt(owner)
        if not event_store.with_retry(event_store.leases.is_alive, owner):
            runs.evict(tx)


def require_idle(tx: Tx, event_store: EventStore) -> None:
    runs.require_unerased(tx.thread)
    evict_if_dead(tx, event_store)
    if tx.thread.owner:
        raise runs.busy(tx.thread.id)


def start(
    event_store: EventStore,
    plan: Plan,
    settings: Settings,
    input: Any,
    within: object = None,
    queue: QueueAssigned | None = None,
    delay: int = 0,
    records: Mapping[bytes, bytes] = {},
) -> bool:
    """Logs a run for a worker, perhaps `within` the application's transaction. False if it is a duplicate."""
    request = opening.identify(plan, settings, input)

    def decide(tx: Tx) -> bool:
        thread = tx.thread
        runs.require_unerased(thread)
        if runs.is_duplicate(thread, *request):
            return False
        require_idle(tx, event_store)
        if thread.scopes and not thread.ended:
            if "schedule" in settings.logged.get("configurable", ()):
                raise runs.busy(thread.id)  # a tick never replaces an unfinished run
            if thread.status in ("ready", "running"):  # the latter if its process has died
                raise runs.waits_for_worker(thread.id)
        event = opening.new_run(tx, plan, EXACT, settings, input, request)
        runs.start(tx, plan, reduced_input(plan, thread.scopes[ROOT].values if thread.scopes else {}, event))
        queues.assign(tx, queue, delay)
        return True

    if within is None:
        event_store.save_plan(plan)
    records = {**records, **event_store.unsaved(plan)}  # written apart, they would wait for the caller's lock
    session = Session(event_store, settings.thread_id, likely_new=True, tx=within)
    session.records = records
    try:
        return commit(session, decide)
    finally:
        session.close()


def resolve(event_store: EventStore, key: str, verdict: Callable[[Tx], None]) -> str:
    """Applies a verdict to the thread that has the effect with this key, and gives that thread's id."""

    def decide(tx: Tx) -> None:
        evict_if_dead(tx, event_store)
        verdict(tx)

    known: list[str] = []
    for thread_id in _threads_that_may_hold(event_store, key):
        thread = event_store.load(thread_id).thread
        if any(doubt.key == key for doubt in thread.doubts()):
            known = [thread_id]
            break
        if any(effect.key == key for effect in thread.effects.values()):
            known.append(thread_id)
    if not known:
        raise NotFound(f"no effect with the key {key} is in doubt")
    edit(event_store, known[0], decide)
    return known[0]


def _threads_that_may_hold(event_store: EventStore, key: str) -> Iterator[str]:
    backend, label = event_store.backend, key_label(key)
    if claimant := event_store.with_retry(backend.claimant, label):
        yield claimant
    yield from event_store.with_retry(backend.labelled, label)
    for status in ("running", "compensating"):  # a crash that nobody has noticed leaves no label
        yield from (head.thread_id for head in event_store.heads(status) if head.owner)
