"""Runs threads on a Celery cluster.

A message only names a thread; the log says what, if anything, is to be done there. Messages are
sent when a commit leaves a thread ready, and by sweeps, which find all else in the indexes: timers,
ticks, orphans and threads whose message was lost. A message that names no thread asks for the next
run of any queue, which is chosen when a Celery worker is free to run it.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from celery import Celery, bootsteps
from celery.exceptions import SoftTimeLimitExceeded

from foldline.adapters.schedules.ticker import Ticker
from foldline.kernel.concurrency import in_thread
from foldline.kernel.log import queues
from foldline.kernel.model import Batch, Thread, hashed, wake_at
from foldline.kernel.worker import QueueReader, Runner, WorkerGraph, needs_a_turn, orphans

logger = logging.getLogger("foldline.worker")

_MOST_MESSAGES = 5000
"""For each graph in one sweep, and waiting to be sent. Later sweeps find the rest."""

_NEXT_IN_QUEUE = ""

_SWEEP_MARK_TTL = 3600
"""Seconds for which the lease that records the end of the last sweep is kept."""


class Cluster:
    """The tasks `NAME.run` and `NAME.sweep`, and a probe that sends the first."""

    def __init__(
        self, app: Celery, graphs: Sequence[WorkerGraph], name: str, queue: str | None, every: float
    ) -> None:
        self._graphs = {graph.plan.name: graph for graph in graphs}
        self._tickers = {graph: Ticker(graph) for graph in graphs}
        self._runner = Runner()
        self._name, self._every = name, every
        self._route = {} if queue is None else {"queue": queue}
        self._outbox: deque[tuple[str, str, float | None]] = deque(maxlen=_MOST_MESSAGES)
        self._begin_process()
        os.register_at_fork(after_in_child=self._begin_process)

        def run(graph: str, thread_id: str) -> None:
            self._in_slot(partial(self.run, graph, thread_id))

        def sweep(sent_at: float) -> None:
            self._in_slot(partial(self.sweep, sent_at))

        options = {"ignore_result": True, "serializer": "json", "shared": False}
        self._run = app.task(run, name=f"{name}.run", **options)
        self._sweep = app.task(sweep, name=f"{name}.sweep", **options)
        app.steps["consumer"].add(_sweeping(name, every, self._ask_for_sweep))
        for event_store in {graph.event_store for graph in graphs}:
            event_store.probes += (self,)

    def _begin_process(self) -> None:
        self._sending, self._sweeping = threading.Lock(), threading.Lock()
        self._outbox.clear()
        self._choosing = threading.Lock()
        self._readers = {
            store: QueueReader([graph for graph in self._graphs.values() if graph.event_store is store])
            for store in {graph.event_store for graph in self._graphs.values()}
        }
        self._dequeued: set[str] = set()

    def _in_slot(self, work: Callable[[], object]) -> None:
        """Does a task's work on another thread, and holds the Celery slot until it has ended.

        Celery signals time limits and shutdown by raising in the main thread, where the exception
        would count as a node's failure. At the soft limit the run drains: it finishes its step and
        is left ready, which sends the next message. A process with time limits runs one task at a time.
        """
        outcome: Future[object] = Future()

        def target() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(work())
                except BaseException as error:
                    outcome.set_exception(error)

        try:
            in_thread(target)
            outcome.result()
        except SoftTimeLimitExceeded:
            self._runner.control.request_drain("Celery's soft time limit was reached")
            try:
                if not outcome.cancel():
                    outcome.result()
            finally:
                self._runner = Runner()  # a drained one starts no further run

    def run(self, graph_name: str, thread_id: str) -> None:
        graph = self._graphs.get(graph_name)
        if graph is None or thread_id in self._runner.backing_off(graph):
            return
        if thread_id == _NEXT_IN_QUEUE:
            self._run_next(graph)
            return
        event_store = graph.event_store
        head = event_store.head(thread_id)
        if (
            head is None
            or head.graph != graph_name
            or not event_store.with_retry(needs_a_turn, event_store, head)
        ):
            return
        self._runner.pick_up(graph, head)

    def _run_next(self, graph: WorkerGraph) -> None:
        """One more message goes out before the run, to fill the queue's slots, and one after, for its own."""
        with self._choosing:
            runs = self._readers[graph.event_store].take(
                1, lambda each: self._dequeued | self._runner.backing_off(each)
            )
            self._dequeued.update(run.head.thread_id for run in runs)
        for run in runs:
            try:
                self._post(run.graph.plan.name, _NEXT_IN_QUEUE)
                self._runner.pick_up(run.graph, run.head, run)
            finally:
                self._dequeued.discard(run.head.thread_id)
            if run.permit:
                run.permit.limiter.flush()
                self._post(run.graph.plan.name, _NEXT_IN_QUEUE)

    def sweep(self, sent_at: float | None = None) -> None:
        """A sweep that was asked for at `sent_at` is skipped if another has ended since."""
        with self._sweeping:
            for name, graph in self._graphs.items():
                event_store, mark = graph.event_store, f"sweep-{hashed(self._name, name)}"
                last = event_store.backend.lease(mark)
                if last is not None and sent_at is not None:
                    age = _SWEEP_MARK_TTL - (last.expires_at - last.now) / 1e6
                    if age < max(time.time() - sent_at, self._every / 2):
                        continue  # that sweep's messages are still on their way
                due = event_store.backend.due(name, event_store.clock.now(), _MOST_MESSAGES)
                self._tickers[graph].fire(event_store.clock.now())
                for head in (*orphans(event_store, name), *due):
                    self._run.apply_async((name, head.thread_id), **self._route)
                if event_store.backend.scan_records(queues.graph_prefix(name), b"", 1):
                    self._run.apply_async((name, _NEXT_IN_QUEUE), **self._route)
                event_store.backend.beat(mark, _SWEEP_MARK_TTL)

    def _ask_for_sweep(self) -> None:
        self._sweep.apply_async((time.time(),), retry=False, **self._route)

    def around(self, kind: str, name: str, subject: Any) -> AbstractContextManager[object]:
        return nullcontext()

    def committed(self, thread: Thread, batch: Batch) -> None:
        if thread.queued_at is not None and thread.graph in self._graphs:
            self._post(thread.graph, _NEXT_IN_QUEUE)
        elif thread.owner is None and thread.graph in self._graphs:
            wake = wake_at(thread)
            if wake is not None and wake <= batch.at:
                self._post(thread.graph, thread.id)
            elif wake is not None and wake - batch.at < self._every * 1e6 and thread.delays():
                self._post(thread.graph, thread.id, (wake - batch.at) / 1e6)  # a sweep would come too late

    def _post(self, graph_name: str, thread_id: str, countdown: float | None = None) -> None:
        self._outbox.append((graph_name, thread_id, countdown))
        if self._sending.acquire(blocking=False):
            in_thread(self._send)

    def _send(self) -> None:
        """A broker that is slow or unreachable must not hold up, or fail, a commit that is already stored."""
        while True:
            try:
                while self._outbox:
                    *arguments, countdown = self._outbox.popleft()
                    self._run.apply_async(arguments, countdown=countdown, retry=False, **self._route)
            except Exception as error:
                self._outbox.clear()
                logger.warning("the broker took no message (%s); a sweep will send it", type(error).__name__)
            self._sending.release()
            if not (self._outbox and self._sending.acquire(blocking=False)):
                return


def _sweeping(label: str, every: float, ask: Callable[[], None]) -> type:
    """Each Celery worker asks for sweeps while it is connected, so no beat process is needed."""

    class Sweeping(bootsteps.StartStopStep):  # type: ignore[misc]
        name = f"{label}.sweeping"
        requires = ("celery.worker.consumer.tasks:Tasks",)
        timer: Any = None

        def start(self, consumer: Any) -> None:
            self.timer = consumer.timer.call_repeatedly(every, ask)

        def stop(self, consumer: Any) -> None:
            if self.timer is not None:
                self.timer.cancel()

    return Sweeping
