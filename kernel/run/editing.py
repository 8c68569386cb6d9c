"""Changes to a thread that need no run: they append, and whoever runs the thread next carries on."""

from collections.abc import Iterator
from typing import Any

from foldline.kernel import events as e
from foldline.kernel.errors import NotFound
from foldline.kernel.names import ROOT, key_label
from foldline.kernel.plan import EXACT, Plan
from foldline.kernel.rules import edits, effects, runs
from foldline.kernel.run import opening
from foldline.kernel.run.journal import Journal, edit
from foldline.kernel.run.logbook import Logbook
from foldline.kernel.run.settings import Settings
from foldline.kernel.thread import Thread
from foldline.kernel.values import Stored


def evict_if_dead(book: Logbook, thread: Thread) -> Iterator[e.Event]:
    if thread.owner and not book.patiently(book.presence.is_alive, thread.owner):
        yield from runs.evict(thread)


def require_idle(book: Logbook, thread: Thread) -> Iterator[e.Event]:
    runs.require_unerased(thread)
    yield from evict_if_dead(book, thread)
    if thread.owner:
        raise runs.busy(thread.id)


def start(book: Logbook, plan: Plan, settings: Settings, input: Any, tx: object = None) -> bool:
    """Logs a run for a worker. False if the request is a duplicate."""
    request = opening.identify(plan, settings, input)

    def decide(thread: Thread, now: int) -> Iterator[e.Event]:
        runs.require_unerased(thread)
        if not runs.is_duplicate(thread, *request):
            yield from require_idle(book, thread)
            yield from opening.start(plan, EXACT, settings, thread, input, request)
            scope = thread.scopes[ROOT]
            edits.applied(plan, EXACT, scope.values, list(scope.tasks.values()))  # refuses bad input now

    if tx is None:  # else this would wait for the application's own write lock; the worker saves it
        book.save_shape(plan)
    journal = Journal(book, settings.thread_id, likely_new=True, tx=tx)
    try:
        return bool(journal.commit(decide))
    finally:
        journal.close()


def cancel(book: Logbook, thread_id: str, actor: str | None, comment: str | None) -> None:
    def decide(thread: Thread, now: int) -> Iterator[e.Event]:
        yield from evict_if_dead(book, thread)
        yield from runs.cancel(thread, actor, comment)

    edit(book, thread_id, decide)


def resolve(
    book: Logbook,
    key: str,
    result: Stored,
    actor: str | None,
    comment: str | None,
    attempt: int | None = None,
) -> str:
    """Gives the id of the effect's thread."""

    def decide(thread: Thread, now: int) -> Iterator[e.Event]:
        yield from evict_if_dead(book, thread)
        yield from effects.resolve(thread, key, result, actor, comment, attempt)

    known: list[str] = []
    for thread_id in _threads_that_may_hold(book, key):
        thread = book.load(thread_id).thread
        if any(doubt.key == key for doubt in thread.doubts()):
            known = [thread_id]
            break
        if any(effect.key == key for effect in thread.effects.values()):
            known.append(thread_id)
    if not known:
        raise NotFound(f"no effect with the key {key} is in doubt")
    edit(book, known[0], decide)
    return known[0]


def _threads_that_may_hold(book: Logbook, key: str) -> Iterator[str]:
    backend, label = book.backend, key_label(key)
    if claimant := book.patiently(backend.claimant, label):
        yield claimant
    yield from book.patiently(backend.labelled, label)
    for status in ("running", "compensating"):  # a crash that nobody has noticed leaves no label
        yield from (head.thread_id for head in book.heads(status) if head.owner)
