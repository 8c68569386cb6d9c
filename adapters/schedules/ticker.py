"""Schedules in the log, and the firing of their ticks.

A graph's schedules are notes in one system thread: `entry/NAME` is what was declared, `next/NAME`
the tick that is awaited, and `error/NAME` why that tick could not start. A tick's run is started
before `next/NAME` advances. Its request id is derived from its time, so after a crash between the
two, starting it again changes nothing.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from foldline.adapters.schedules.recurrence import CatchUp, Recurrence
from foldline.kernel.control import moment
from foldline.kernel.errors import LogDamaged, LogUnavailable, RequestConflict, ThreadBlocked, ThreadBusy
from foldline.kernel.log import edit
from foldline.kernel.model import SYSTEM, Thread, Tx, hashed, request_label
from foldline.kernel.model import events as e
from foldline.kernel.plan import Plan
from foldline.kernel.values import Stored, describe_error, same, thaw
from foldline.kernel.worker import Backoff, WorkerGraph

logger = logging.getLogger("foldline.worker")

PREFIX = f"{SYSTEM}schedules/"
_ENTRY, _NEXT, _ERROR = "entry/", "next/", "error/"
_BURST = 100
"""Ticks of one schedule in one pass, so that catching up does not hold up other work."""

_BUSY_PAUSE = 0.25
"""Seconds until a tick that waits for its thread is tried again."""


class _ThreadFailed(ThreadBlocked):
    """The thread that a schedule names holds a failed run, which waits for an operator."""


class Entry(msgspec.Struct, frozen=True):
    graph: str
    name: str
    times: Recurrence
    catch_up: CatchUp
    input: Stored
    config: Stored
    schema: int | None = None  # the `schema_of` the code that declared it; None if that was not logged

    def noted(self) -> dict[str, Stored]:
        return msgspec.structs.asdict(self) | {"times": msgspec.to_builtins(self.times)}


def schema_of(plan: Plan) -> int:
    """The version at which the graph's state last changed."""
    return max(plan.migrations, default=0)


def misfit(entry: Entry, plan: Plan) -> str | None:
    """Why this code cannot take the schedule's input. A migration needs a whole state, which that is not."""
    if entry.schema is None or schema_of(plan) <= entry.schema <= plan.declared_version:
        return None
    when, version = ("after", entry.schema) if entry.schema > schema_of(plan) else ("before", schema_of(plan))
    return (
        f"the input of schedule {entry.name} was declared {when} the state's migration to version {version}, "
        f"and this code is version {plan.declared_version}. Declare the schedule again"
    )


def thread_of(graph: str) -> str:
    return PREFIX + hashed(graph)


def request_of(graph: str, name: str, tick: int) -> str:
    return f"{graph}:{name}:{moment(tick).isoformat().removesuffix('+00:00')}Z"


def entry_of(thread: Thread, name: str) -> Entry | None:
    note = thread.notes.get(_ENTRY + name)
    return None if note is None else Entry(**note | {"times": Recurrence(**note["times"])})


def entries(thread: Thread) -> Iterator[tuple[Entry, int | None, str | None]]:
    """Each schedule with its next tick and its error."""
    for topic in thread.notes:
        if topic.startswith(_ENTRY) and (entry := entry_of(thread, topic.removeprefix(_ENTRY))):
            yield entry, thread.notes.get(_NEXT + entry.name), thread.notes.get(_ERROR + entry.name)


def declare(tx: Tx, entry: Entry) -> None:
    """A schedule whose times are unchanged keeps its next tick. An input that is replaced is erased."""
    thread, now = tx.thread, tx.now
    name, before = entry.name, entry_of(thread, entry.name)
    if before is not None and replace(before.times, anchor=None) == entry.times:
        times, due = before.times, thread.notes.get(_NEXT + name)
    else:
        times = replace(entry.times, anchor=now if entry.times.is_local_interval else None)
        due = times.first(now)
    entry = replace(entry, times=times)
    if before is not None and not same([before.input, before.config], [entry.input, entry.config]):
        withdraw(tx, name)
    elif before is not None and same(before.noted(), entry.noted()):
        return
    tx.emit(e.Noted(_ENTRY + name, entry.noted()))
    _note(tx, _NEXT + name, due)
    _note(tx, _ERROR + name, None)


def withdraw(tx: Tx, name: str) -> None:
    """Erases the thread's history, which holds every input that the schedule has had.

    The same commit writes the other schedules' notes again. It is made also if the schedule is gone
    already, since version 0.2.0 removed schedules without erasing them.
    """
    if (thread := tx.thread).position:
        own = {kind + name for kind in (_ENTRY, _NEXT, _ERROR)}
        kept = [e.Noted(topic, data) for topic, data in thread.notes.items() if topic not in own]
        tx.emit(e.Erased(thread.hash, [], True, None, None, []))
        tx.emit_all(kept)


def _note(tx: Tx, topic: str, data: Stored) -> None:
    if tx.thread.notes.get(topic) != data:
        tx.emit(e.Noted(topic, data))


def _move(tx: Tx, name: str, due: int, to: int | None, error: str | None) -> None:
    if tx.thread.notes.get(_NEXT + name) == due:
        _note(tx, _NEXT + name, to)
        _note(tx, _ERROR + name, error)


class Ticker:
    """Fires one graph's schedules. While none is due or changed, a pass is one index lookup."""

    def __init__(self, graph: WorkerGraph) -> None:
        self._graph = graph
        self._thread = Thread(thread_of(graph.plan.name))
        self._awaited: list[tuple[int, str]] = []  # earliest first
        self._backoffs: dict[str, Backoff] = {}
        self._busy: set[str] = set()  # the schedules that back off only because their thread was in use
        self._damage_backoff = Backoff()

    def is_due(self, now: int) -> bool:
        return time.monotonic() >= self._damage_backoff.until and next(self._due(now), None) is not None

    def next_tick(self, after: int) -> int | None:
        """The earliest tick later than `after`."""
        self._refresh()
        return next((due for due, _ in self._awaited if due > after), None)

    def retry_busy(self) -> None:
        """The next pass tries the ticks that wait for their thread, however recently they were tried."""
        while self._busy:
            self._backoffs.pop(self._busy.pop(), None)

    def fire(self, now: int) -> None:
        """Starts the ticks that are due. Damage to the schedules is logged, and stops no other work."""
        if time.monotonic() < self._damage_backoff.until:
            return
        try:
            self._refresh()
            for due, name in list(self._due(now)):
                self._fire(name, due, now)
        except LogDamaged as error:
            logger.error("the schedules of graph %s cannot be read: %s", self._graph.plan.name, error)
            self._damage_backoff.extend()

    def _due(self, now: int) -> Iterator[tuple[int, str]]:
        for due, name in self._awaited:
            if due > now:
                return
            if name not in self._backoffs or self._backoffs[name].until <= time.monotonic():
                yield due, name

    def _refresh(self) -> None:
        event_store = self._graph.event_store
        head = event_store.backend.head(self._thread.id)
        if head is not None and head.hash != self._thread.hash:
            self._thread = event_store.load(self._thread.id).thread
            notes = self._thread.notes.items()
            self._awaited = sorted((due, t.removeprefix(_NEXT)) for t, due in notes if t.startswith(_NEXT))

    def _fire(self, name: str, due: int, now: int) -> None:
        event_store, entry = self._graph.event_store, entry_of(self._thread, name)
        assert entry is not None
        following: int | None = due
        problem = None
        self._busy.discard(name)
        try:
            for _ in range(_BURST):
                if following is None or following > now:
                    break
                tick, after = entry.times.decide(following, now, entry.catch_up)
                if tick is not None:
                    self._start(entry, tick)
                following = after
            self._backoffs.pop(name, None)
        except LogUnavailable:
            raise
        except (ThreadBusy, _ThreadFailed) as error:
            problem = str(error) if isinstance(error, _ThreadFailed) else None
            self._backoffs[name] = Backoff(until=time.monotonic() + _BUSY_PAUSE)
            self._busy.add(name)
        except Exception as error:
            problem = describe_error(error)
            logger.error("schedule %s of graph %s cannot start its run: %s", name, entry.graph, problem)
            self._backoffs.setdefault(name, Backoff()).extend()
        edit(event_store, self._thread.id, _move, name, due, following, problem)

    def _start(self, entry: Entry, tick: int) -> None:
        event_store, request = self._graph.event_store, request_of(entry.graph, entry.name, tick)
        config: dict[str, Any] = thaw(entry.config)
        about = {"request_id": request, "schedule": entry.name, "scheduled_at": moment(tick).isoformat()}
        config["configurable"] = address = {"thread_id": request, **config.get("configurable", {}), **about}
        head = event_store.backend.head(address["thread_id"])
        if head is not None:
            if address["thread_id"] == request or event_store.backend.labelled(request_label(request)):
                return
            # New input would replace an unfinished run, which could then never be continued or retried.
            if head.status == "failed":
                raise _ThreadFailed(
                    f"thread {head.thread_id} has failed. Retry or cancel it, and ticks resume"
                )
            if head.status not in ("done", "cancelled", "erased"):
                raise ThreadBusy(head.thread_id)
        if why := misfit(entry, self._graph.plan):
            raise ThreadBlocked(why)
        with suppress(RequestConflict):  # another worker started it, before the input was changed
            self._graph.start(thaw(entry.input), config)
