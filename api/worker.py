"""The worker: it runs the threads that are ready, due or orphaned, and fires schedules."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Protocol, Self

from foldline.adapters.schedules.ticker import Ticker
from foldline.graph._compiled import CompiledStateGraph
from foldline.kernel.concurrency import async_executor, in_thread
from foldline.kernel.driver import CURRENT
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.worker import Backlog, Dispatcher, Runner, repeat


class Checked(Protocol):
    def check(self) -> object: ...


def served(graphs: Sequence[CompiledStateGraph]) -> list[CompiledStateGraph]:
    """The graphs, if a thread's log and graph name tell which of them is to run it."""
    if not graphs:
        raise InvalidArgument("name at least one compiled graph to run")
    found: dict[object, CompiledStateGraph] = {}
    for graph in graphs:
        if not isinstance(graph, CompiledStateGraph):
            raise InvalidArgument(f"a worker runs compiled graphs, not a {type(graph).__name__}")
        if found.setdefault((graph.event_store, graph.name), graph) is not graph:
            raise InvalidArgument(
                f"two graphs on one log are named {graph.name}: give each its own, with compile(name=...)"
            )
    return list(found.values())


class Worker:
    """Use `run()`, `with` or `async with` for one that keeps going, and `run_due()` for one pass.

    `concurrency` is how many threads it runs at once. `alerts.check()` is called about once a second.
    """

    def __init__(
        self, *graphs: CompiledStateGraph, concurrency: int = 8, alerts: Checked | None = None
    ) -> None:
        if type(concurrency) is not int or concurrency < 1:
            raise InvalidArgument(f"concurrency must be a whole number from 1, not {concurrency!r}")
        if alerts is not None and not callable(getattr(alerts, "check", None)):
            raise InvalidArgument("alerts must have a check() method, as foldline.Alerts has")
        self.graphs, self.concurrency, self.alerts = served(graphs), concurrency, alerts
        self._dispatcher: Dispatcher | None = None
        self._busy = threading.Lock()
        self._server: threading.Thread | None = None
        self._stopped = False

    def run(self) -> None:
        """Works until `stop()`, SIGTERM or Ctrl-C; then runs end their steps and are let go.

        A second signal raises KeyboardInterrupt at once.
        """
        dispatcher = self._begin(Runner())
        if self._stopped:  # a stop that overtook the thread which calls this
            dispatcher.stop()
        self._serve(dispatcher)

    def run_due(self) -> int:
        """Does all that is due now, and returns how many turns threads had."""
        dispatcher = self._begin(Runner(waits_for_deploy=False))
        with self._serving(dispatcher):
            turns = dispatcher.serve_due()
        if self.alerts is not None:
            self.alerts.check()
        return turns

    def stop(self, timeout: float | None = None) -> bool:
        """Asks the worker to drain, and waits until it has. False if runs are still under way."""
        self._stopped = True
        if (dispatcher := self._dispatcher) is not None:
            dispatcher.stop()
        if self._server is threading.current_thread() or CURRENT.get() is not None:
            return False  # a signal handler or a node would wait for itself
        if drained := self._busy.acquire(timeout=-1 if timeout is None else timeout):
            self._busy.release()
        return drained

    def __enter__(self) -> Self:
        return self._in_background(Runner())

    def __exit__(self, *exception: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        """Async nodes run on the caller's event loop, so they can use its clients."""
        import asyncio

        runner, loop = Runner(), asyncio.get_running_loop()
        runner.executor = async_executor()
        runner.complete = lambda work: asyncio.run_coroutine_threadsafe(work, loop).result()
        return self._in_background(runner)

    async def __aexit__(self, *exception: object) -> None:
        await async_executor().io(self.stop)

    def _in_background(self, runner: Runner) -> Self:
        dispatcher = self._begin(runner)
        threading.Thread(target=self._serve, args=(dispatcher,), name="foldline-worker", daemon=True).start()
        return self

    def _begin(self, runner: Runner) -> Dispatcher:
        if not self._busy.acquire(blocking=False):
            raise InvalidArgument("this worker is running already; make another Worker to have two")
        backlogs = [Backlog(graph, Ticker(graph)) for graph in self.graphs]
        self._dispatcher = Dispatcher(backlogs, self.concurrency, runner)
        return self._dispatcher

    def _serve(self, dispatcher: Dispatcher) -> None:
        with self._serving(dispatcher):
            if self.alerts is not None:
                in_thread(partial(repeat, self.alerts.check, dispatcher))
            dispatcher.serve()

    @contextmanager
    def _serving(self, dispatcher: Dispatcher) -> Iterator[None]:
        def on_signal(number: int, frame: object) -> None:
            if not dispatcher.serving:
                raise KeyboardInterrupt
            dispatcher.stop()

        self._server = threading.current_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if self._server is threading.main_thread() else ()
        handlers = {number: signal.signal(number, on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            self._dispatcher = self._server = None
            self._stopped = False
            self._busy.release()
