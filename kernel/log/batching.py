"""A queue whose work one thread does in batches, so that those who arrive together share its cost."""

import threading
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Generic, TypeVar

from foldline.kernel.concurrency.pool import in_thread

Item = TypeVar("Item")
Result = TypeVar("Result")

_LARGEST_BATCH = 256


def unwrap(outcome: Result | BaseException) -> Result:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


class Batcher(Generic[Item, Result]):
    def __init__(self, work: Callable[[list[Item]], Sequence[Result | BaseException]]) -> None:
        """`work` does the first items, at least one, and gives the outcome of each. It must not raise."""
        self.turn = threading.Lock()  # held during the work
        self.serving = False
        self._work = work
        self._lock = threading.Lock()  # on `serving` and the queue
        self._queue: dict[Callable[[Result | BaseException], object], Item] = {}

    def submit(self, item: Item, told: Callable[[Result | BaseException], object]) -> None:
        """`told` is called in the thread that serves everyone, so it must neither wait nor raise."""
        with self._lock:
            if not self.serving:
                in_thread(self._serve)
                self.serving = True
            self._queue[told] = item

    def wait_for(self, item: Item) -> Result:
        outcomes: list[Result | BaseException] = []
        pending = threading.Lock()
        pending.acquire()

        def told(outcome: Result | BaseException) -> None:
            outcomes.append(outcome)
            pending.release()

        try:
            self.submit(item, told)
            pending.acquire()
        except BaseException:  # the caller was interrupted, and what it has given up is not to begin later
            with self._lock:
                self._queue.pop(told, None)
            raise
        return unwrap(outcomes[0])

    def _serve(self) -> None:
        while True:
            with self.turn:
                with self._lock:
                    batch = dict(islice(self._queue.items(), _LARGEST_BATCH))
                    self.serving = bool(batch)
                if not batch:
                    return
                done = [*zip(batch, self._work([*batch.values()]), strict=False)]
                with self._lock:
                    for told, _ in done:
                        self._queue.pop(told, None)
            for told, outcome in done:
                told(outcome)
