"""Plain steps that wait for a later commit, for a caller who asks for `durability="exit"`.

They are folded but not stored, so a crash only makes their nodes run again. They made no call.
"""

from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.thread import Thread
from foldline.kernel.values.form import encode

_PLAIN = frozenset({e.NodeCompleted, e.NodeRouted, e.StepEnded, e.SubgraphStarted, e.ValueRecorded})
_MAX_BYTES = 2**20
_MAX_MICROS = 1_000_000  # after which readers see progress, and the run sees a cancel


class Deferred:
    def __init__(self) -> None:
        self.events: list[e.Event] = []
        self._since = self._size = 0

    def take(self, tx: Tx) -> bool:
        """Keeps the transaction's events, if they can wait. Otherwise puts those that it has in front."""
        if not self.events:
            self._since, self._size = tx.now, 0
        if _PLAIN.issuperset(map(type, tx.events)) and tx.now - self._since < _MAX_MICROS:
            self._size += len(encode(tx.events))
            if self._size < _MAX_BYTES:
                self.events += tx.events
                return True
        if self.events:
            tx.events = self.events + tx.events
            for scope in tx.thread.scopes.values():
                if scope.at >= self._since:  # as a fold of the stored commit will have it
                    scope.at = tx.now
        return False

    def fold_into(self, thread: Thread) -> None:
        """After the thread was loaded again, because another writer got in first."""
        Tx(thread, self._since).emit_all(self.events)
