"""A log in memory, on a virtual clock, whose process is started again when a fault ends it."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Unpack

from foldline.adapters.schedules.ticker import Ticker
from foldline.graph._compiled import CompiledStateGraph, Options
from foldline.graph._configs import Config, merged, settings_of
from foldline.kernel.concurrency import BLOCKING, finish
from foldline.kernel.control import Duration, micros, seconds
from foldline.kernel.errors import Abort, EffectInDoubt, InvalidArgument
from foldline.kernel.log import queues
from foldline.log import Log
from foldline.testing.clock import VirtualClock
from foldline.testing.faults import Fault, Point
from foldline.testing.processes import Database, Killed, Process

_LONGEST_DOUBT = 86400
"""Virtual seconds for which `invoke` follows a doubt that the effect may still settle by itself."""

_KILL_TIMEOUT = 5.0
"""Real seconds for which the other threads of a killed process are awaited."""


class Sandbox:
    """Compile graphs with `checkpointer=sandbox.log`. Faults strike within `invoke` and `advance`."""

    def __init__(self, faults: Iterable[Fault] = (), *, clock: VirtualClock | None = None) -> None:
        self.clock = clock or VirtualClock()
        self._database = Database(self.clock, faults)
        self._database.armed = False
        self._process = Process(self._database)
        self.log = Log(self._process.event_store)

    @property
    def db(self) -> Any:
        """The connection that each `@transaction` is given. The sandbox commits it, or rolls it back."""
        return self._database.db

    @db.setter
    def db(self, connection: Any) -> None:
        connection.commit()
        self._database.db = connection

    @property
    def points(self) -> list[Point]:
        """Those passed so far."""
        return sorted(self._database.points, key=lambda point: point.number)

    def invoke(
        self, graph: CompiledStateGraph, input: Any, config: Config, **options: Unpack[Options]
    ) -> Any:
        """As `graph.invoke`, with recovery: the input is sent again only if it was not logged.

        A doubt is followed while `reconcile` or `idempotent` may settle it; then it is raised.
        """
        self._require_own(graph)
        thread_id = settings_of(merged(graph.config, config), logged=True).thread_id
        before = self._database.head(thread_id)
        give_up_at = None
        while True:
            try:
                if self._database.head(thread_id) == before:
                    return self._with_faults(partial(graph.invoke, input, config, **options))
                return self._continue(graph, thread_id, config, options)
            except Killed:
                continue
            except EffectInDoubt:
                head = self._database.head(thread_id)
                give_up_at = give_up_at or self.clock.now() + micros(_LONGEST_DOUBT)
                if not head or head.status != "in_doubt" or head.wake_at is None or head.wake_at > give_up_at:
                    raise
                self.clock.reach(head.wake_at)

    def advance(self, duration: Duration, *graphs: CompiledStateGraph) -> None:
        """Lets time pass while a worker runs these graphs: each timer and tick fires at its own time.

        As with a worker, a thread that is in doubt or was cancelled raises nothing; look at its status.
        A node's own exception is raised.
        """
        for graph in graphs:
            self._require_own(graph)
        end = self.clock.now() + micros(seconds(duration, "the time to advance by", zero=True))
        while True:
            now = min(self.clock.now(), end)
            ticks = [self._until_done(partial(_fire, graph, now)) for graph in graphs]
            next_tick = min((tick for tick in ticks if tick is not None and tick <= end), default=None)
            horizon = end if next_tick is None else next_tick - 1
            if queued := self._next_queued(graphs):
                with suppress(EffectInDoubt, Abort):
                    self._until_done(partial(_work, *queued))
            elif due := [(head, g) for g in graphs for head in self._database.due(g.name, horizon, 1)]:
                head, graph = min(due, key=lambda pair: pair[0].wake_at or 0)
                self.clock.reach(head.wake_at or 0)
                with suppress(EffectInDoubt, Abort):
                    self._until_done(partial(_work, graph, head.thread_id))
            elif next_tick is not None:
                self.clock.reach(next_tick)
            else:
                return self.clock.reach(end)

    def _next_queued(self, graphs: Iterable[CompiledStateGraph]) -> tuple[CompiledStateGraph, str] | None:
        """A queue's limits do not apply here."""
        for graph in graphs:
            for _, first in queues.groups(self._database, self.log.event_store.envelope, graph.name):
                return graph, first.thread_id
        return None

    def _until_done(self, work: Callable[[], Any]) -> Any:
        """Does the work again in a new process each time that a fault kills it."""
        while True:
            with suppress(Killed):
                return self._with_faults(work)

    def _continue(self, graph: CompiledStateGraph, thread_id: str, config: Config, options: Options) -> Any:
        """`invoke(None)` would pass a breakpoint that the lost call had only just reached."""
        thread = self.log.event_store.load(thread_id).thread
        address = {**config.get("configurable", {}), "checkpoint_id": None}
        if any(question.asked.kind == "breakpoint" for question in thread.questions.values()):
            return self._with_faults(partial(_work, graph, thread_id))
        return self._with_faults(partial(graph.invoke, None, {**config, "configurable": address}, **options))

    def _with_faults(self, work: Callable[[], Any]) -> Any:
        self._database.armed = True
        try:
            return work()
        except (Killed, BaseExceptionGroup) as error:
            if isinstance(error, BaseExceptionGroup) and error.subgroup(Killed) is None:
                raise
            self._restart()
            raise Killed from None
        finally:
            self._database.armed = False

    def _restart(self) -> None:
        self._process.kill()
        until = time.monotonic() + _KILL_TIMEOUT
        while self._process.busy and time.monotonic() < until:
            time.sleep(0.001)
        self._process = Process(self._database)
        self.log.event_store = self._process.event_store

    def _require_own(self, graph: CompiledStateGraph) -> None:
        if graph.checkpointer is not self.log:
            raise InvalidArgument(f"graph {graph.name} must be compiled with checkpointer=sandbox.log")


def _fire(graph: CompiledStateGraph, now: int) -> int | None:
    """Starts the ticks that are due, and gives the time of the next one."""
    ticker = Ticker(graph)  # a new one has no backoffs, which would run on real time
    ticker.fire(now)
    return ticker.next_tick(now)


def _work(graph: CompiledStateGraph, thread_id: str) -> Any:
    run = graph.resumption(thread_id, BLOCKING)
    finish(run.execute())
    run.read_output()
    return graph._output(run)
