"""Past checkpoints that `get_state` has folded, so that stepping through a thread folds it only once."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from foldline.kernel.log import Commit, EventStore, folding
from foldline.kernel.model import Thread
from foldline.projections import checkpoints
from foldline.projections.checkpoints import Checkpoint

_MAX_BYTES = 64 * 2**20
"""Bounds the kept checkpoints times the bytes that were folded, which no single state can exceed."""


class _Seen(NamedTuple):
    of: tuple[str, str, bytes]  # a thread's id, a path, and the hash of the thread's last commit
    checkpoints: dict[int, Checkpoint]


_LAST: WeakKeyDictionary[EventStore, _Seen] = WeakKeyDictionary()


def checkpoint_at(event_store: EventStore, thread_id: str, path: str, wanted: int) -> Checkpoint | None:
    """Keeps the checkpoints before it too. A log has them for one thread, until that thread changes."""
    if (head := event_store.head(thread_id)) is None:
        return None
    seen = _LAST.get(event_store)
    if seen is None or seen.of != (thread_id, path, head.hash) or wanted not in seen.checkpoints:
        folded, commits = event_store.from_snapshot(thread_id)
        if wanted > folded.thread.checkpoints:
            found = _fold(event_store, folded.thread, commits, folded.snapshot_size, path, wanted)
        else:
            found = _fold(event_store, Thread(thread_id), event_store.commits(thread_id), 0, path, wanted)
        seen = _LAST[event_store] = _Seen((thread_id, path, head.hash), found)
    return seen.checkpoints.get(wanted)


def _fold(
    event_store: EventStore, thread: Thread, commits: Iterable[Commit], size: int, path: str, last: int
) -> dict[int, Checkpoint]:
    def counted() -> Iterator[Commit]:
        nonlocal size
        for commit in commits:
            size += len(commit.body)
            yield commit

    earlier, found = thread.checkpoints, dict[int, Checkpoint]()
    for checkpoint in checkpoints.history(folding(event_store, thread, counted()), path):
        if earlier < checkpoint.id <= last:
            while found and len(found) * size > _MAX_BYTES:
                del found[next(iter(found))]
            found[checkpoint.id] = checkpoint
        if checkpoint.id >= last:
            break
    return found
