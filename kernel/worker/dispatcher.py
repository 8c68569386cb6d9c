"""The worker's loop: find what is due, and hand it to a bounded number of slots."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from foldline.kernel.concurrency.executor import block_on
from foldline.kernel.concurrency.future import Future
from foldline.kernel.concurrency.pool import in_thread
from foldline.kernel.errors import LogError
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.port import Head
from foldline.kernel.worker.polling import orphans
from foldline.kernel.worker.runner import Runner, Served

logger = logging.getLogger("foldline.worker")

_POLL_SHARE = 200
"""An idle worker pauses this many times as long as a poll takes: a near database is asked often,
and a far or overloaded one seldom."""

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_PAGE = 32
_WIDEST_SPREAD = 256


class Ticker(Protocol):
    """Starts the runs of one graph's schedules."""

    def is_due(self, now: int) -> bool: ...

    def retry_busy(self) -> None: ...

    def fire(self, now: int) -> None: ...


class Queue:
    """One graph's work, as last read from the log."""

    def __init__(self, graph: Served, ticker: Ticker) -> None:
        self.graph = graph
        self.ticker = ticker
        self.heads: deque[Head] = deque()
        self.running: set[str] = set()
        self.swept_at = self.ticked_at = float("-inf")


class Dispatcher:
    """Serves once. Only the thread that calls `serve` or `serve_due` changes it; `stop` is for any."""

    def __init__(self, queues: Sequence[Queue], concurrency: int, runner: Runner) -> None:
        self._queues = deque(queues)
        self._free = self._slots = concurrency
        self._runner = runner
        self._woken = Future()
        self._ended: deque[tuple[Queue, str, bool]] = deque()
        self._spread = 1  # among how many of the earliest threads the next is drawn; it grows with rivals
        self._poll_cost = 0.0
        self._outages: set[Queue] = set()

    def stop(self) -> None:
        """Takes no lock, so a signal handler may call it."""
        self._runner.control.request_drain("the worker is stopping")
        self._woken.resolve()

    @property
    def serving(self) -> bool:
        return not self._runner.control.drain_requested

    def serve(self) -> None:
        """Until `stop`, and then until each run under way has ended its step."""
        event_stores = {queue.graph.event_store for queue in self._queues}
        names = ", ".join(queue.graph.plan.name for queue in self._queues)
        logger.info("running %s, at most %d threads at once", names, self._slots)
        for event_store in event_stores:
            in_thread(partial(self._listen, event_store))
        try:
            while self.serving and not all(event_store.closed for event_store in event_stores):
                self._collect()
                pause = min([self._look(queue) for queue in self._queues])
                if not (self._hand_out() and self._free):
                    self._wait(pause)
        finally:
            self.stop()
        logger.info("stopping once the steps under way have ended")
        self._wait_for_slots()

    def serve_due(self) -> int:
        """Until nothing is due. Gives the number of turns that threads had."""
        turns = 0
        # Ticks that come due later are left, or a short interval would never end.
        began = {queue: queue.graph.event_store.clock.now() for queue in self._queues}
        try:
            while self.serving:
                self._collect()
                idle = self._free == self._slots
                for queue in self._queues:
                    with_retry = queue.graph.event_store.with_retry
                    if idle:
                        queue.ticker.retry_busy()  # the runs that they waited for may have ended
                        with_retry(queue.ticker.fire, began[queue])
                        queue.swept_at = float("-inf")
                    with_retry(self._refill, queue)
                started = self._hand_out()
                turns += started
                if idle and not started:
                    break
                self._wait(_LONGEST_PAUSE)
        except Exception:
            self.stop()
            self._wait_for_slots()
            raise
        finally:
            self.stop()
        self._wait_for_slots()
        return turns

    def _wait(self, seconds: float) -> None:
        """Less, if a slot is freed, the log has news or the worker is stopped."""
        block_on(self._woken, seconds)
        self._woken = Future()

    def _wait_for_slots(self) -> None:
        self._collect()
        while self._free < self._slots:
            self._wait(_LONGEST_PAUSE)
            self._collect()

    def _listen(self, event_store: EventStore) -> None:
        while self.serving and not event_store.closed:
            try:
                event_store.backend.listen(_LONGEST_PAUSE)
            except LogError:  # the next poll reports it
                time.sleep(_LONGEST_PAUSE)
            if self._spread > 1:  # all workers hear at once; the one that waits least goes first
                time.sleep(event_store.clock.chance() * min(self._spread / 1000, _SHORTEST_PAUSE))
            self._woken.resolve()

    def _look(self, queue: Queue) -> float:
        """Gives the seconds until the next look."""
        name = queue.graph.plan.name
        try:
            now = queue.graph.event_store.clock.now()
            if time.monotonic() >= queue.ticked_at + _LONGEST_PAUSE or queue.ticker.is_due(now):
                queue.ticker.fire(now)
                queue.ticked_at = time.monotonic()
            pause = self._refill(queue)
        except LogError as error:
            if queue not in self._outages and not queue.graph.event_store.closed:
                logger.error("the log of graph %s cannot be read, and is tried again: %s", name, error)
            self._outages.add(queue)
            return _LONGEST_PAUSE
        if queue in self._outages:
            self._outages.remove(queue)
            logger.warning("the log of graph %s is back", name)
        return pause

    def _refill(self, queue: Queue) -> float:
        graph, event_store = queue.graph, queue.graph.event_store
        pause = min(max(self._poll_cost * _POLL_SHARE, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if not self._free:
            return pause
        if time.monotonic() >= queue.swept_at + event_store.leases.interval:
            queued = self._taken(queue).union(head.thread_id for head in queue.heads)
            found = [head for head in orphans(event_store, graph.plan.name) if head.thread_id not in queued]
            queue.heads.extendleft(reversed(found))
            queue.swept_at = time.monotonic()
        if queue.heads:
            return pause
        taken, now, began = self._taken(queue), event_store.clock.now(), time.perf_counter()
        limit = len(taken) + max(_PAGE, self._spread)
        for head in event_store.backend.due(graph.plan.name, now + int(pause * 1e6), limit):
            if head.wake_at is not None and head.wake_at > now:
                pause = min(pause, (head.wake_at - now) / 1e6 + 0.001)
            elif head.thread_id not in taken:
                queue.heads.append(head)
        if not queue.heads:  # a slow poll counts only if more follow
            self._poll_cost = min(time.perf_counter() - began, self._poll_cost * 1.5 + 1e-5)
        return pause

    def _taken(self, queue: Queue) -> set[str]:
        return queue.running | self._runner.backing_off(queue.graph)

    def _hand_out(self) -> int:
        """The graphs take turns."""
        started = 0
        while self._free and self.serving and any(queue.heads for queue in self._queues):
            self._queues.rotate(-1)
            queue = self._queues[-1]
            if queue.heads:
                among = min(self._spread, len(queue.heads))
                index = int(queue.graph.event_store.clock.chance() * among) if among > 1 else 0
                head = queue.heads[index]
                del queue.heads[index]
                queue.running.add(head.thread_id)
                self._free -= 1
                started += 1
                in_thread(partial(self._fill_slot, queue, head))
        return started

    def _fill_slot(self, queue: Queue, head: Head) -> None:
        first = True
        try:
            first = self._runner.attend(queue.graph, head)
        finally:
            self._ended.append((queue, head.thread_id, first))
            self._woken.resolve()

    def _collect(self) -> None:
        while self._ended:
            queue, thread_id, first = self._ended.popleft()
            queue.running.remove(thread_id)
            self._free += 1
            if first:
                self._spread = max(self._spread - 1, 1)
            else:  # the rest of the page is as stale
                self._spread = min(self._spread * 2 + _PAGE, _WIDEST_SPREAD)
                queue.heads = deque(head for head in queue.heads if head.owner)


def repeat(check: Callable[[], object], dispatcher: Dispatcher) -> None:
    """Calls `check` about once a second while the dispatcher serves."""
    while dispatcher.serving:
        try:
            check()
        except Exception as error:
            if dispatcher.serving:
                logger.error("alerts could not be checked: %s: %s", type(error).__name__, error)
        time.sleep(1)
