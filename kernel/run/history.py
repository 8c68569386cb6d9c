"""Looking back: a thread's stream, folded again from its first commit or from its snapshot."""

from collections.abc import Callable, Iterable, Iterator

from foldline.kernel import events as e
from foldline.kernel.errors import NotFound
from foldline.kernel.fold.steps import position_of
from foldline.kernel.names import ROOT
from foldline.kernel.port import Commit
from foldline.kernel.run.logbook import Logbook
from foldline.kernel.thread import Scope, Thread

Moment = tuple[Thread, e.Batch, e.Event]
"""The thread just after an event. It is one object, which the next event changes."""


def moments(book: Logbook, thread_id: str) -> Iterator[Moment]:
    return folding(book, Thread(thread_id), book.commits(thread_id))


def recent_moments(book: Logbook, thread_id: str) -> tuple[int, Iterator[Moment]]:
    """How many checkpoints the thread had at its snapshot, and the moments since."""
    folded, commits = book.from_snapshot(thread_id)
    return folded.thread.checkpoints, folding(book, folded.thread, commits)


def folding(
    book: Logbook,
    thread: Thread,
    commits: Iterable[Commit],
    seen_as: Callable[[e.Event], e.Event] | None = None,
) -> Iterator[Moment]:
    for _, batch, index in book.envelope.replay(thread, commits, seen_as):
        yield thread, batch, batch.events[index]


def fork_at(book: Logbook, thread_id: str, checkpoint: int) -> e.Forked:
    for thread, _, _ in moments(book, thread_id):
        if thread.checkpoints >= checkpoint:
            if any(scope.checkpoint == checkpoint for scope in thread.scopes.values()):
                positions = {path: position_of(scope) for path, scope in thread.scopes.items()}
                return e.Forked(thread.run, thread.request, positions, thread.config)
            break
    raise NotFound(f"thread {thread_id} has no checkpoint {checkpoint}")


def after_run(book: Logbook, thread_id: str, run: int) -> Thread:
    """The values with which a run ended or was left, and whether it was cancelled."""
    left = Thread(thread_id)
    for thread, _, _ in moments(book, thread_id):
        if thread.run == run:
            left.scopes = {ROOT: Scope(values=thread.scopes[ROOT].current)}
            left.undo = thread.undo
            if thread.ended == "cancelled":
                break
        elif left.scopes:
            break
    return left
