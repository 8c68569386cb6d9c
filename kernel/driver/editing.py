"""Changes to a thread that need no run: they append, and whoever runs the thread next carries on."""

from collections.abc import Iterator
from typing import Any

from foldline.kernel.decide import edits, effects, runs
from foldline.kernel.driver import opening
from foldline.kernel.driver.settings import Settings
from foldline.kernel.errors import NotFound
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.session import Session, edit
from foldline.kernel.model import events as e
from foldline.kernel.model.ids import ROOT, key_label
from foldline.kernel.model.thread import Thread
from foldline.kernel.plan.graph import EXACT, Plan
from foldline.kernel.values import Stored


def evict_if_dead(event_store: EventStore, thread: Thread) -> Iterator[e.Event]:
    if thread.owner and not event_store.with_retry(event_store.leases.is_alive, thread.owner):
        yield from runs.evict(thread)


def require_idle(event_store: EventStore, thread: Thread) -> Iterator[e.Event]:
    runs.require_unerased(thread)
    yield from evict_if_dead(event_store, thread)
    if thread.owner:
        raise runs.busy(thread.id)


def start(event_store: EventStore, plan: Plan, settings: Settings, input: Any, tx: object = None) -> bool:
    """Logs a run for a worker. False if the request is a duplicate."""
    request = opening.identify(plan, settings, input)

    def decide(thread: Thread, now: int) -> Iterator[e.Event]:
        runs.require_unerased(thread)
        if not runs.is_duplicate(thread, *request):
            yield from require_idle(event_store, thread)
            yield from opening.start(plan, EXACT, settings, thread, input, request)
            scope = thread.scopes[ROOT]
            edits.applied(plan, EXACT, scope.values, list(scope.tasks.values()))  # refuses bad input now

    if tx is None:  # else this would wait for the application's own write lock; the worker saves it
        event_store.save_shape(plan)
    session = Session(event_store, settings.thread_id, likely_new=True, tx=tx)
    try:
        return bool(session.commit(decide))
    finally:
        session.close()


def cancel(event_store: EventStore, thread_id: str, actor: str | None, comment: str | None) -> None:
    def decide(thread: Thread, now: int) -> Iterator[e.Event]:
        yield from evict_if_dead(event_store, thread)
        yield from runs.cancel(thread, actor, comment)

    edit(event_store, thread_id, decide)


def resolve(
    event_store: EventStore,
    key: str,
    result: Stored,
    actor: str | None,
    comment: str | None,
    attempt: int | None = None,
) -> str:
    """Gives the id of the effect's thread."""

    def decide(thread: Thread, now: int) -> Iterator[e.Event]:
        yield from evict_if_dead(event_store, thread)
        yield from effects.resolve(thread, key, result, actor, comment, attempt)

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
