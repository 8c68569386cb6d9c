"""Running one thread with no caller present, and failing (parking) a thread that this code cannot run."""

import enum
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from foldline.kernel.concurrency.executor import Executor, finish
from foldline.kernel.concurrency.executors import BLOCKING
from foldline.kernel.control import RunControl
from foldline.kernel.decide import queues, runs
from foldline.kernel.driver.relaying import relay
from foldline.kernel.driver.run import Run
from foldline.kernel.errors import (
    EffectInDoubt,
    GraphDrained,
    LogDamaged,
    LogError,
    LogUnavailable,
    NewerFormat,
    RunCancelled,
    ThreadBusy,
    ThreadErased,
    ThreadParked,
    UnknownNode,
)
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.limiter import Permit
from foldline.kernel.log.port import Append, Head
from foldline.kernel.log.queues import key_in_queue
from foldline.kernel.log.session import edit
from foldline.kernel.model.events import QueueEntered, RunLeft
from foldline.kernel.model.ids import ROOT
from foldline.kernel.model.thread import FINISHED, Thread, wake_at
from foldline.kernel.plan.graph import Plan
from foldline.kernel.values import describe_error, freeze_error
from foldline.kernel.worker.polling import repair_queue_record
from foldline.kernel.worker.quarantine import Quarantine
from foldline.kernel.worker.versions import needs_newer_code

logger = logging.getLogger("foldline.worker")

_MOST_TAKEOVERS = 3
"""Takeovers without progress before a thread is parked. From the second on, it is in quarantine."""

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 30.0


class WorkerGraph(Protocol):
    """A compiled graph, as a worker needs it."""

    plan: Plan

    @property
    def event_store(self) -> EventStore: ...

    def resumption(self, thread_id: str, executor: Executor, control: RunControl, head: Head) -> Run: ...

    def start(self, input: Any, config: Any) -> str: ...


class Dequeued(NamedTuple):
    """A run that its queue has admitted. Of the head, the status and the times are not known."""

    graph: WorkerGraph
    head: Head
    key: bytes  # in the index of queues
    permit: Permit | None


class Pickup(enum.Enum):
    """What came of a worker's try to run a thread."""

    TAKEN = enum.auto()
    LOST = enum.auto()  # another worker came first
    QUEUED = enum.auto()  # it waits for its queue, or for newer code


@dataclass
class Backoff:
    """Pauses that double between tries that get nowhere, on the monotonic clock."""

    began: float = field(default_factory=time.monotonic)
    until: float = 0.0
    pause: float = _FIRST_BACKOFF

    def extend(self) -> None:
        self.until = time.monotonic() + self.pause
        self.pause = min(self.pause * 2, _LONGEST_BACKOFF)


class Runner:
    """One for each process or worker. Any number of threads may call `pick_up` at once."""

    executor: Executor = BLOCKING
    complete: Callable[[Coroutine[Any, Any, None]], None]  # runs a coroutine of the executor to its end

    def __init__(self, *, waits_for_deploy: bool = True) -> None:
        """With `waits_for_deploy`, a thread that this code cannot run is left to others for one lease."""
        self.control = RunControl()
        self.complete = finish
        self._waits_for_deploy = waits_for_deploy
        self._quarantine = Quarantine()
        self._backoffs: dict[tuple[WorkerGraph, str], Backoff] = {}

    def backing_off(self, graph: WorkerGraph) -> set[str]:
        """The threads that should not be tried just now."""
        now, found = time.monotonic(), set()
        for key, backoff in self._backoffs.copy().items():
            if backoff.until + _LONGEST_BACKOFF < now:  # someone else has dealt with it
                self._backoffs.pop(key, None)
            elif key[0] is graph and backoff.until > now:
                found.add(key[1])
        return found

    def pick_up(self, graph: WorkerGraph, head: Head, dequeued: Dequeued | None = None) -> Pickup:
        """Runs a thread that is due, orphaned or dequeued as far as it goes."""
        try:
            return self._pick_up(graph, head, dequeued)
        except Exception as error:
            logger.error("thread %s is left for later: %s", head.thread_id, describe_error(error))
            self._back_off(graph, head)
            return Pickup.TAKEN
        finally:
            if dequeued and dequeued.permit:
                dequeued.permit.release(write=False)  # the caller may fill the slot in the same write

    def _pick_up(self, graph: WorkerGraph, head: Head, dequeued: Dequeued | None) -> Pickup:
        run, first = None, True
        cause: BaseException | None = None
        try:
            crashed = _loaded(graph.event_store, head) if head.owner else Thread(head.thread_id)
            if head.owner and crashed.position != head.position:
                return _missed(graph.event_store, head, dequeued)
            if crashed.crashes >= _MOST_TAKEOVERS:
                raise _parked(crashed)
            with self._quarantine.entered(self.control, alone=crashed.crashes > 0) as admit_others:
                if self.control.drain_requested:
                    return Pickup.TAKEN
                run = graph.resumption(head.thread_id, self.executor, self.control, head)
                found = run.session.thread
                if found.position < head.position:  # the cache has dropped it
                    found = _loaded(graph.event_store, head)
                first = found.position == head.position
                run.loop.settings.run = found.run, found.shape, found.version
                if dequeued and not (first and key_in_queue(found) == dequeued.key):
                    run.session.close()
                    return _missed(graph.event_store, head, dequeued)
                if not dequeued and (event := _reason_to_queue(graph, found)):
                    has_outbox = found.has_outbox
                    run.session.close()
                    return self._queue(graph, head, event, has_outbox) if first else Pickup.LOST
                if dequeued and dequeued.permit:
                    run.loop.settings.wrappers += (_on_node(dequeued.permit.begin),)
                if crashed.crashes:
                    session = run.session
                    run.loop.settings.wrappers += (
                        _on_node(lambda: session.thread.crashes or admit_others()),
                    )
                self.complete(run.execute())
        except (ThreadBusy, ThreadErased, GraphDrained) as error:
            if run is None or error is not run.loop.progress.error:
                return Pickup.TAKEN if isinstance(error, GraphDrained) else Pickup.LOST
            cause = error
        except (LogUnavailable, NewerFormat):
            raise
        except BaseException as error:
            cause, is_outcome = error, isinstance(error, EffectInDoubt | RunCancelled)
            if run is None or not (is_outcome or error is run.loop.progress.error):
                self._give_up(graph, head, run, error, dequeued)
                return Pickup.TAKEN
        assert run is not None
        thread = run.session.thread
        if run.pause_error is not None:
            logger.warning("thread %s waits: %s", thread.id, describe_error(run.pause_error))
        wake = wake_at(thread)
        if stalled := thread.position == head.position or (wake is not None and wake <= thread.since):
            self._back_off(graph, head)
        else:
            self._backoffs.pop((graph, thread.id), None)
        if cause is not None:
            _log_failure(thread, cause)
        elif not stalled:
            logger.info("thread %s is %s", thread.id, thread.status)
        return Pickup.TAKEN if first and run.claimed else Pickup.LOST

    def _queue(
        self, graph: WorkerGraph, head: Head, event: QueueEntered | RunLeft, has_outbox: bool
    ) -> Pickup:
        entered = edit(graph.event_store, head.thread_id, queues.enter, head.position, event)
        if entered and type(event) is RunLeft:
            logger.warning("thread %s is left to a worker with newer code", head.thread_id)
        if has_outbox:  # that needs no slot and no code
            relay(graph.event_store, head.thread_id)
        elif not (entered or head.owner):
            self._back_off(graph, head)
        return Pickup.QUEUED

    def _back_off(self, graph: WorkerGraph, head: Head) -> Backoff:
        backoff = self._backoffs.setdefault((graph, head.thread_id), Backoff())
        backoff.extend()
        return backoff

    def _give_up(
        self, graph: WorkerGraph, head: Head, run: Run | None, error: BaseException, dequeued: Dequeued | None
    ) -> None:
        """The thread is still due, and trying it again would end the same way."""
        event_store, backoff = graph.event_store, self._back_off(graph, head)
        # During a deploy, a worker with other code may be able to read and run it.
        if self._waits_for_deploy and isinstance(error, UnknownNode | LogError):
            deadline = backoff.began + event_store.lease
            if time.monotonic() < deadline:
                backoff.until = min(backoff.until, deadline)
                return
        position = max(head.position, run.session.thread.position if run else 0)
        damaged = isinstance(error, LogDamaged)
        if (
            _park_in_index(event_store, head, dequeued)
            if damaged
            else edit(event_store, head.thread_id, runs.park, position, freeze_error(error))
        ):
            self._backoffs.pop((graph, head.thread_id), None)
            logger.error("thread %s is parked: %s", head.thread_id, describe_error(error))


def _reason_to_queue(graph: WorkerGraph, thread: Thread) -> QueueEntered | RunLeft | None:
    if not thread.ended and needs_newer_code(graph.event_store, graph.plan, thread):
        return RunLeft(graph.plan.declared_version, graph.plan.version)
    return QueueEntered() if thread.queue or thread.queued_at is not None else None


def _missed(event_store: EventStore, head: Head, dequeued: Dequeued | None) -> Pickup:
    """The thread has moved on. If that has not changed its record in the queue, the record is wrong."""
    if dequeued and event_store.with_retry(event_store.backend.get_records, [dequeued.key]):
        repair_queue_record(event_store, head.thread_id, dequeued.key)
    return Pickup.LOST


def _loaded(event_store: EventStore, head: Head) -> Thread:
    thread = event_store.load(head.thread_id).thread
    if thread.position < head.position:
        raise LogDamaged(
            f"thread {thread.id} has lost the commits after {thread.position}. Run: foldline verify"
        )
    return thread


def _log_failure(thread: Thread, error: BaseException) -> None:
    cause = (type(error), error, _beyond_kernel(error.__traceback__)) if thread.status == "failed" else None
    logger.warning("thread %s is %s: %s", thread.id, thread.status, describe_error(error), exc_info=cause)


def _beyond_kernel(trace: TracebackType | None) -> TracebackType | None:
    """From the application's first frame on; all of it if there is none."""
    rest = trace
    while rest and rest.tb_frame.f_globals.get("__name__", "").startswith("foldline."):
        rest = rest.tb_next
    return rest or trace


def _on_node(then: Callable[[], object]) -> Callable[..., AbstractContextManager[object]]:
    def wrapper(kind: str, name: str, subject: Any) -> AbstractContextManager[object]:
        if kind == "node":
            then()
        return nullcontext()

    return wrapper


def _parked(thread: Thread) -> ThreadParked:
    nodes = sorted({task.node for task in thread.scopes[ROOT].tasks.values() if task.state not in FINISHED})
    place = "while it compensated" if thread.undoing else f"in node {', '.join(nodes)}"
    return ThreadParked(
        f"the process that ran thread {thread.id} ended {thread.crashes + 1} times {place}, also when it ran "
        "no other thread. Look for a crash or a lack of memory there, then continue with: foldline retry"
    )


def _park_in_index(event_store: EventStore, head: Head, dequeued: Dequeued | None) -> bool:
    """Nothing can follow a damaged commit. The index says failed, and `verify` says why."""
    if dequeued:
        head = event_store.head(head.thread_id) or head
    failed = replace(head, status="failed", since=event_store.clock.now(), owner=None, wake_at=None)
    records = {dequeued.key: None} if dequeued else {}
    append = Append(head.position, failed, None, expected_hash=head.hash, records=records)
    return event_store.backend.append([append])[0] is None
