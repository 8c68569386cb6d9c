"""Looking back: a thread's stream, folded again from its first commit or from a snapshot."""

from collections.abc import Callable, Iterable, Iterator
from itertools import dropwhile
from math import ceil

from msgspec.structs import replace

from foldline.kernel.errors import NotFound
from foldline.kernel.log import earlier_snapshots
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.port import Commit
from foldline.kernel.model import events as e
from foldline.kernel.model.fold.steps import position_of
from foldline.kernel.model.ids import ROOT
from foldline.kernel.model.thread import Scope, Thread

Moment = tuple[Thread, e.Batch, e.Event]
"""The thread just after an event. It is one object, which the next event changes."""


def moments(event_store: EventStore, thread_id: str) -> Iterator[Moment]:
    return folding(event_store, Thread(thread_id), event_store.commits(thread_id))


def start_before(event_store: EventStore, thread_id: str, checkpoint: int) -> tuple[Thread, Iterable[Commit]]:
    """The thread at its nearest snapshot before the checkpoint, or else empty, and the commits after it."""
    latest, tail = event_store.from_snapshot(thread_id)
    if latest.thread.checkpoints < checkpoint or not latest.thread.position:
        return latest.thread, tail
    prefix = earlier_snapshots.prefix_of(thread_id)
    after = earlier_snapshots.key_at(prefix, max(checkpoint, 0))
    found = event_store.with_retry(event_store.backend.scan_records, prefix, after, 1)
    thread = earlier_snapshots.restore(event_store.envelope, thread_id, found[0][1]) if found else None
    thread = thread or Thread(thread_id)
    commits_each = latest.thread.position / max(latest.thread.checkpoints, 1)
    needed = ceil((checkpoint + 1 - thread.checkpoints) * commits_each)  # the next checkpoint ends its step
    return thread, event_store.commits(thread_id, thread.position, likely_last=thread.position + needed)


def folding(
    event_store: EventStore,
    thread: Thread,
    commits: Iterable[Commit],
    seen_as: Callable[[e.Event], e.Event] | None = None,
    since: int = 0,
) -> Iterator[Moment]:
    for _, batch, index in event_store.envelope.replay(thread, commits, seen_as, since):
        yield thread, batch, batch.events[index]


def fork_at(event_store: EventStore, thread_id: str, checkpoint: int) -> e.Forked:
    for thread, batch, event in folding(event_store, *start_before(event_store, thread_id, checkpoint)):
        if thread.checkpoints >= checkpoint:
            if any(scope.checkpoint == checkpoint for scope in thread.scopes.values()):
                positions = {path: position_of(scope) for path, scope in thread.scopes.items()}
                fork = e.Forked(
                    thread.run,
                    thread.request,
                    positions,
                    thread.config,
                    thread.calls,
                    thread.results,
                    state_version=max(thread.state_version, _migrated_to(batch, event)),
                )
                return _with_signals(event_store, thread, fork)
            break
    raise NotFound(f"thread {thread_id} has no checkpoint {checkpoint}")


def _migrated_to(batch: e.Batch, event: e.Event) -> int:
    """The version to which this event migrated the state, or 0. It is logged just after the new state."""
    if type(event) is not e.StateUpdated:
        return 0
    _, *later = dropwhile(lambda each: each is not event, batch.events)
    following = next((each for each in later if type(each) is not e.StepPaused), None)
    return following.version if type(following) is e.GraphUsed else 0


def _with_signals(event_store: EventStore, then: Thread, fork: e.Forked) -> e.Forked:
    """The signals that were consumed after the checkpoint are there to be received again."""
    inbox, count = [*then.inbox.values()], then.signals
    if event_store.look(then.id, lambda thread: thread.signals) > count:
        for thread, _, _ in folding(event_store, *start_before(event_store, then.id, then.checkpoints)):
            if thread.signals > count:
                inbox.append(thread.inbox[count := thread.signals])
    return replace(fork, inbox=inbox, received=then.received, signals=count)


def after_run(event_store: EventStore, thread_id: str, run: int) -> Thread:
    """The values with which a run ended or was left, and whether it was cancelled."""
    left = Thread(thread_id)
    for thread, _, _ in moments(event_store, thread_id):
        if thread.run == run:
            left.scopes = {ROOT: Scope(values=thread.scopes[ROOT].current)}
            left.undo = thread.undo
            if thread.ended == "cancelled":
                break
        elif left.scopes:
            break
    return left
