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
from foldline.kernel.worker.dequeuing import FRESH_FOR, QueueReader
from foldline.kernel.worker.polling import orphans
from foldline.kernel.worker.runner import Dequeued, Pickup, Runner, WorkerGraph

logger = logging.getLogger("foldline.worker")

_POLL_SHARE = 200
"""An idle worker pauses this many times as long as a poll takes: a near database is asked often,
and a far or overloaded one seldom."""

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_PAGE = 32
_WIDEST_WINDOW = 256


class Ticker(Protocol):
    """Starts the runs of one graph's schedules."""

    def is_due(self, now: int) -> bool: ...

    def retry_busy(self) -> None: ...

    def fire(self, now: int) -> None: ...


class Backlog:
    """One graph's work, as last read from the log."""

    def __init__(self, graph: WorkerGraph, ticker: Ticker) -> None:
        self.graph = graph
        self.ticker = ticker
        self.heads: deque[Head] = deque()
        self.running: set[str] = set()
        self.swept_at = self.polled_at = self.ticked_at = float("-inf")


class Dispatcher:
    """Serves once. Only the thread that calls `serve` or `serve_due` changes it; `stop` is for any."""

    def __init__(self, backlogs: Sequence[Backlog], concurrency: int, runner: Runner) -> None:
        self._backlogs = deque(backlogs)
        self._free = self._slots = concurrency
        self._runner = runner
        self._woken = Future()
        self._ended: deque[tuple[Backlog, str, Pickup]] = deque()
        self._window = 1  # among how many of the earliest threads the next is drawn; it grows with rivals
        self._poll_cost = 0.0
        self._outages: set[Backlog] = set()
        self._backlog_of = {backlog.graph: backlog for backlog in backlogs}
        self._readers = {
            store: QueueReader([graph for graph in self._backlog_of if graph.event_store is store])
            for store in dict.fromkeys(graph.event_store for graph in self._backlog_of)
        }
        self._rounds = self._pickups = 0

    def stop(self) -> None:
        """Takes no lock, so a signal handler may call it."""
        self._runner.control.request_drain("the worker is stopping")
        self._woken.resolve()

    @property
    def serving(self) -> bool:
        return not self._runner.control.drain_requested

    def serve(self) -> None:
        """Until `stop`, and then until each run under way has ended its step."""
        event_stores = {backlog.graph.event_store for backlog in self._backlogs}
        names = ", ".join(backlog.graph.plan.name for backlog in self._backlogs)
        logger.info("running %s, at most %d threads at once", names, self._slots)
        for event_store in event_stores:
            in_thread(partial(self._listen, event_store))
        try:
            while self.serving and not all(event_store.closed for event_store in event_stores):
                self._collect()
                pause = min([self._look(backlog) for backlog in self._backlogs])
                if not (self._hand_out() and self._free):
                    self._wait(pause)
        finally:
            self.stop()
        logger.info("stopping once the steps under way have ended")
        self._wait_for_slots()

    def serve_due(self) -> int:
        """Until nothing is due. Gives the number of turns that threads had."""
        # Ticks that come due later are left, or a short interval would never end.
        began = {backlog: backlog.graph.event_store.clock.now() for backlog in self._backlogs}
        started = 0
        try:
            while self.serving:
                self._collect()
                idle = not started and self._free == self._slots
                for backlog in self._backlogs:
                    with_retry = backlog.graph.event_store.with_retry
                    if idle:
                        backlog.ticker.retry_busy()  # the runs that they waited for may have ended
                        with_retry(backlog.ticker.fire, began[backlog])
                        backlog.swept_at = backlog.polled_at = float("-inf")
                    with_retry(self._refill, backlog)
                if not (started := self._hand_out(with_retry=True)) and idle:
                    break
                if self._free < self._slots:
                    self._wait(_LONGEST_PAUSE)
        except Exception:
            self.stop()
            self._wait_for_slots()
            raise
        finally:
            self.stop()
        self._wait_for_slots()
        return self._pickups

    def _wait(self, seconds: float) -> None:
        """Less, if a slot is freed, the log has news or the worker is stopped."""
        block_on(self._woken, seconds)
        self._woken = Future()

    def _wait_for_slots(self) -> None:
        self._collect()
        while self._free < self._slots:
            self._write_releases()
            self._wait(_LONGEST_PAUSE)
            self._collect()
        for event_store in self._readers:
            for limiter in list(event_store.limiters.values()):
                limiter.flush()

    def _listen(self, event_store: EventStore) -> None:
        while self.serving and not event_store.closed:
            try:
                event_store.backend.listen(_LONGEST_PAUSE)
            except LogError:  # the next poll reports it
                time.sleep(_LONGEST_PAUSE)
            if self._window > 1:  # all workers hear at once; the one that waits least goes first
                time.sleep(event_store.clock.chance() * min(self._window / 1000, _SHORTEST_PAUSE))
            self._woken.resolve()

    def _look(self, backlog: Backlog) -> float:
        """Gives the seconds until the next look."""
        name = backlog.graph.plan.name
        try:
            # An idle worker's code, too, is older than what is deployed after it.
            backlog.graph.event_store.save_plan(backlog.graph.plan)
            now = backlog.graph.event_store.clock.now()
            if time.monotonic() >= backlog.ticked_at + _LONGEST_PAUSE or backlog.ticker.is_due(now):
                backlog.ticker.fire(now)
                backlog.ticked_at = time.monotonic()
            pause = self._refill(backlog)
        except LogError as error:
            if backlog not in self._outages and not backlog.graph.event_store.closed:
                logger.error("the log of graph %s cannot be read, and is tried again: %s", name, error)
            self._outages.add(backlog)
            return _LONGEST_PAUSE
        if backlog in self._outages:
            self._outages.remove(backlog)
            logger.warning("the log of graph %s is back", name)
        return pause

    def _refill(self, backlog: Backlog) -> float:
        graph, event_store = backlog.graph, backlog.graph.event_store
        pause = min(max(self._poll_cost * _POLL_SHARE, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if not self._free:
            return pause
        if time.monotonic() >= backlog.swept_at + event_store.leases.interval:
            queued = self._taken(backlog).union(head.thread_id for head in backlog.heads)
            found = [head for head in orphans(event_store, graph.plan.name) if head.thread_id not in queued]
            backlog.heads.extendleft(reversed(found))
            backlog.swept_at = time.monotonic()
        if backlog.heads:
            return pause
        if (
            backlog.polled_at <= self._readers[event_store].served_at
            and time.monotonic() < backlog.polled_at + FRESH_FOR
        ):
            return min(pause, FRESH_FOR)
        backlog.polled_at = time.monotonic()
        taken, now, began = self._taken(backlog), event_store.clock.now(), time.perf_counter()
        self._readers[event_store].found = True  # so its queues are polled as often
        limit = len(taken) + max(_PAGE, self._window)
        for head in event_store.backend.due(graph.plan.name, now + int(pause * 1e6), limit):
            if head.wake_at is not None and head.wake_at > now:
                pause = min(pause, (head.wake_at - now) / 1e6 + 0.001)
            elif head.thread_id not in taken:
                backlog.heads.append(head)
        if backlog.heads:  # more may be due, so a busy queue does not put the next poll off
            backlog.polled_at = float("-inf")
        else:  # a slow poll counts only if more follow
            self._poll_cost = min(time.perf_counter() - began, self._poll_cost * 1.5 + 1e-5)
        return pause

    def _taken(self, backlog: Backlog) -> set[str]:
        return backlog.running | self._runner.backing_off(backlog.graph)

    def _hand_out(self, *, with_retry: bool = False) -> int:
        """Queues get half of the free slots if other threads are due too. Among those, graphs take turns."""
        self._rounds += 1
        rivals = any(backlog.heads for backlog in self._backlogs)
        started = self._dequeue((self._free + self._rounds % 2) // 2 if rivals else self._free, with_retry)
        while self._free and self.serving and any(backlog.heads for backlog in self._backlogs):
            self._backlogs.rotate(-1)
            backlog = self._backlogs[-1]
            if backlog.heads:
                among = min(self._window, len(backlog.heads))
                index = int(backlog.graph.event_store.clock.chance() * among) if among > 1 else 0
                head = backlog.heads[index]
                del backlog.heads[index]
                if head.thread_id not in backlog.running:  # an orphan may have come from its queue since
                    started += 1
                    self._start(backlog, head, None)
        return started

    def _dequeue(self, most: int, with_retry: bool) -> int:
        """Unless `with_retry`, a log that is down is passed over; the next poll reports it."""
        started = 0
        for event_store, reader in sorted(self._readers.items(), key=lambda pair: pair[1].served_at):
            if started < most and reader.found and self.serving:
                take = partial(
                    reader.take,
                    most - started,
                    self._skipped,
                    min(self._window, _PAGE),
                    alone=self._window == 1,
                )
                try:
                    runs = event_store.with_retry(take) if with_retry else take()
                except LogError:
                    if with_retry:
                        raise
                    continue
                for run in runs:
                    self._start(self._backlog_of[run.graph], run.head, run)
                started += len(runs)
        self._write_releases()
        return started

    def _write_releases(self) -> None:
        """Those that no dequeue has taken along."""
        for event_store in self._readers:
            for limiter in list(event_store.limiters.values()):
                limiter.flush_soon()

    def _skipped(self, graph: WorkerGraph) -> set[str]:
        return self._taken(self._backlog_of[graph])

    def _start(self, backlog: Backlog, head: Head, dequeued: Dequeued | None) -> None:
        backlog.running.add(head.thread_id)
        self._free -= 1
        in_thread(partial(self._fill_slot, backlog, head, dequeued))

    def _fill_slot(self, backlog: Backlog, head: Head, dequeued: Dequeued | None) -> None:
        pickup = Pickup.TAKEN
        try:
            pickup = self._runner.pick_up(backlog.graph, head, dequeued)
        finally:
            self._ended.append((backlog, head.thread_id, pickup))
            self._woken.resolve()

    def _collect(self) -> None:
        while self._ended:
            backlog, thread_id, pickup = self._ended.popleft()
            backlog.running.remove(thread_id)
            self._free += 1
            self._pickups += pickup is not Pickup.QUEUED
            if pickup is Pickup.LOST:  # the rest of the page is as stale
                self._window = min(self._window * 2 + _PAGE, _WIDEST_WINDOW)
                backlog.heads = deque(head for head in backlog.heads if head.owner)
            else:
                self._window = max(self._window - 1, 1)


def repeat(check: Callable[[], object], dispatcher: Dispatcher) -> None:
    """Calls `check` about once a second while the dispatcher serves."""
    while dispatcher.serving:
        try:
            check()
        except Exception as error:
            if dispatcher.serving:
                logger.error("alerts could not be checked: %s: %s", type(error).__name__, error)
        time.sleep(1)
