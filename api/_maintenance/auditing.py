"""Reads the events of a thread or a request.

An entry's checkpoint and compensation state come from the fold. The state's values play no part in
them, and are left out: they are what makes folding a long thread slow.
"""

import heapq
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile

from msgspec.structs import replace

from foldline.kernel.log import FIRST_PAGE, Commit, EventStore, Moment, folding
from foldline.kernel.model import ROOT, Thread
from foldline.kernel.model import events as e
from foldline.projections.audit import AuditEvent, UnusedAnswers, concerns, trail

_VALUES: dict[type[e.Event], dict[str, object]] = {
    e.RunStarted: {"writes": [], "changes": None},
    e.SubgraphStarted: {"writes": []},
    e.NodeCompleted: {"writes": []},
    e.StepEnded: {"changes": {}},
    e.StepPaused: {"changes": {}},
    e.StateUpdated: {"patch": {}, "results": {}},
}


def of_thread(event_store: EventStore, thread_id: str, everything: bool) -> Iterator[AuditEvent]:
    return _trail(event_store, thread_id, event_store.commits(thread_id), None, everything)


def of_request(
    event_store: EventStore, request_id: str, thread_ids: list[str], everything: bool
) -> list[AuditEvent]:
    trails = [
        list(_trail(event_store, id, _commits_for(event_store, id, request_id), request_id, everything))
        for id in thread_ids
    ]
    return list(heapq.merge(*trails, key=lambda entry: entry.at))


def _trail(
    event_store: EventStore,
    thread_id: str,
    commits: Iterable[Commit],
    request_id: str | None,
    everything: bool,
) -> Iterator[AuditEvent]:
    """Whether an answer was used is known only when its step ends, so entries are held back until then."""
    unused, held = UnusedAnswers(), list[AuditEvent]()
    for moment in _moments(event_store, thread_id, commits):
        thread, _, event = moment
        unused.see(thread, event)
        for entry in trail([moment], request_id=request_id, everything=everything):
            if held or isinstance(event, e.Resumed | e.Voted):
                held.append(entry)
            else:
                yield entry
        if held and type(event) is e.StepEnded and event.path == ROOT:
            yield from map(unused.mark, held)
            held = []
    yield from map(unused.mark, held)


def _moments(event_store: EventStore, thread_id: str, commits: Iterable[Commit]) -> Iterator[Moment]:
    return folding(event_store, Thread(thread_id), commits, _without_values)


def _without_values(event: e.Event) -> e.Event:
    blanks = _VALUES.get(type(event))
    return replace(event, **blanks) if blanks else event


def _commits_for(event_store: EventStore, thread_id: str, request_id: str) -> Iterable[Commit]:
    """The thread's commits up to the request's last one, which a scan finds in a tenth of a fold's time."""
    if len(first := list(islice(event_store.commits(thread_id), FIRST_PAGE))) < FIRST_PAGE:
        return first
    link, last, calls = Thread(thread_id), 0, set()
    for commit in event_store.commits(thread_id):
        batch = event_store.envelope.checked(link, commit)
        link.position, link.hash = commit.position, commit.hash
        touched = [(event.task, event.slot) for event in batch.events if isinstance(event, e.EffectEvent)]
        if concerns(request_id, thread_id, batch.request, batch.events[0]):
            calls.update(touched)
            last = commit.position
        elif not calls.isdisjoint(touched):  # a late outcome, or a result that a later run shares
            last = commit.position
    return takewhile(lambda commit: commit.position <= last, event_store.commits(thread_id))
