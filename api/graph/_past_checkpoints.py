"""Finding a past checkpoint. The log stores changes, so the thread is folded from a snapshot up to it.

Whoever asks for a second one is likely to ask for more. That fold keeps the checkpoints around it,
which share all that their steps left unchanged.
"""

from collections import deque
from collections.abc import Iterator
from itertools import compress
from operator import is_not
from sys import getsizeof
from typing import Final
from weakref import WeakKeyDictionary

from msgspec import Struct, msgpack
from msgspec.msgpack import Ext
from msgspec.structs import replace

from foldline.kernel.log import Commit, EventStore, Head, folding, history
from foldline.kernel.values import Stored
from foldline.projections import checkpoints
from foldline.projections.checkpoints import Checkpoint

_MAX_THREADS, _MAX_BYTES = 32, 64 * 2**20  # for one log; a thread may take half of the bytes
_TASK_BYTES: Final = 1000  # with a checkpoint's own
_DECODED_BYTES: Final = 4  # for each stored byte


class _Kept(Struct, frozen=True):
    head: Head
    checkpoints: dict[int, Checkpoint] = {}
    size: int = 0  # an estimate
    newest: int = 0  # its step may still be open, so later commits may change it


_KEPT: WeakKeyDictionary[EventStore, dict[tuple[str, str], _Kept]] = WeakKeyDictionary()
"""By thread id and path. Threads share these dicts without a lock, so they are replaced, never changed."""


def checkpoint_at(event_store: EventStore, thread_id: str, path: str, wanted: int) -> Checkpoint | None:
    if (head := event_store.head(thread_id)) is None:
        return None
    key = (thread_id, path)
    if (kept := _KEPT.get(event_store, {}).get(key)) is None:
        _keep(event_store, key, _Kept(head))
        found = next(_Fold(event_store, head, wanted).checkpoints(path, wanted), None)
        return found if found and found.id == wanted else None
    if kept.head.hash != head.hash:
        _keep(event_store, key, kept := _still_right(event_store, kept, head))
    if wanted not in kept.checkpoints:
        _keep(event_store, key, kept := _around(_Fold(event_store, head, wanted), path, wanted, kept))
    return kept.checkpoints.get(wanted)


def _keep(event_store: EventStore, key: tuple[str, str], kept: _Kept) -> None:
    threads = _KEPT.get(event_store, {}).copy()
    threads.pop(key, None)
    threads[key] = kept
    while len(threads) > _MAX_THREADS or sum(each.size for each in threads.values()) > _MAX_BYTES:
        del threads[next(iter(threads))]
    _KEPT[event_store] = threads


def _still_right(event_store: EventStore, kept: _Kept, head: Head) -> _Kept:
    """Nothing, if the thread was erased or restored since."""
    then = event_store.with_retry(event_store.backend.read, head.thread_id, kept.head.position - 1, 1)
    if not then or then[0].hash != kept.head.hash:
        return _Kept(head)
    ended = kept.checkpoints.copy()
    ended.pop(kept.newest, None)
    return replace(kept, head=head, checkpoints=ended)


class _Fold:
    """From the nearest snapshot before the wanted checkpoint, up to a head."""

    def __init__(self, event_store: EventStore, head: Head, wanted: int) -> None:
        self._event_store, self.head = event_store, head
        self._thread, self._commits = history.start_before(event_store, head.thread_id, wanted)
        self.start = self._thread.checkpoints
        self.size = 0  # of the commits that have been folded

    def start_size(self) -> int:
        return len(msgpack.encode(self._thread))

    def checkpoints(self, path: str, first: int = 0) -> Iterator[Checkpoint]:
        first = max(first, self._thread.checkpoints + 1)
        moments = folding(self._event_store, self._thread, self._counted(), since=first)
        return (checkpoint for checkpoint in checkpoints.history(moments, path) if checkpoint.id >= first)

    def _counted(self) -> Iterator[Commit]:
        for commit in self._commits:
            if commit.position > self.head.position:
                return
            self.size += len(commit.body)
            yield commit


def _around(fold: _Fold, path: str, wanted: int, kept: _Kept) -> _Kept:
    """Adds as many as fit, and goes up to a few times as far as it must, which bounds the extra time."""
    window: deque[tuple[Checkpoint, int]] = deque()
    size = earlier = folded = 0  # `earlier` is the size of those before the wanted one
    shared, last = _DECODED_BYTES * fold.start_size(), wanted + 3 * (wanted - fold.start) + 256
    values: Stored = None
    for checkpoint in fold.checkpoints(path):
        own = _TASK_BYTES * (len(checkpoint.tasks) or 1) + _DECODED_BYTES * (fold.size - folded)
        own += _copied(checkpoint.values, values)
        values, folded = checkpoint.values, fold.size
        window.append((checkpoint, own))
        size += own
        if checkpoint.id < wanted:
            earlier += own
        while size > _MAX_BYTES // 2 and earlier > _MAX_BYTES // 4:
            _, freed = window.popleft()
            size, earlier = size - freed, earlier - freed
        if checkpoint.id >= wanted and (
            size > _MAX_BYTES // 2 or checkpoint.id > last or checkpoint.id in kept.checkpoints
        ):
            break
    found, size = {checkpoint.id: checkpoint for checkpoint, _ in window}, size + shared + folded
    if kept.size + size > _MAX_BYTES // 2:
        kept = _Kept(fold.head)
    return _Kept(fold.head, kept.checkpoints | found, kept.size + size, max(kept.newest, *found, 0))


def _copied(new: Stored, old: Stored) -> int:
    """The bytes that a patch took beside its own content: it copies each container or text it changes."""
    if type(new) is Ext:
        return getsizeof(new.data)
    size = getsizeof(new)
    if type(new) is dict and type(old) is dict:
        for key in compress(new, map(is_not, new.values(), map(old.get, new))):
            size += _copied(new[key], old.get(key))
    return size
