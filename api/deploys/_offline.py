"""Running nodes against a copy of a thread. Nothing is stored, and no effect is called."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from foldline.kernel.concurrency import BLOCKING, Clock, finish
from foldline.kernel.control import RunControl
from foldline.kernel.driver import Context, Loop, RunState, Settings
from foldline.kernel.log import REPLAYING, EventStore, Session
from foldline.kernel.model import ROOT, Thread, Tx
from foldline.kernel.model import events as e
from foldline.kernel.plan import Plan, run_codec

_OWNER = "offline"


class _Hurried(Clock):
    """Pauses between retries take no time."""

    def sleep(self, seconds: float) -> None:
        pass

    async def asleep(self, seconds: float) -> None:
        await super().asleep(0)


class _Intercepted(Tx, kw_only=True):
    run: "OfflineRun"

    def emit(self, event: e.Event) -> None:
        if isinstance(event, e.StepEnded) and event.path == ROOT:
            self.run.control.request_drain("the step is over")
        if not isinstance(event, e.Released | e.RunCompleted):
            for kept in self.run.play(self.thread, event):
                Tx.emit(self, kept)
                self.run.folded(self.thread, kept)


class OfflineRun(RunState):
    """Runs the thread's open step. A subclass says what stands in for the outside world."""

    def __init__(self, event_store: EventStore, plan: Plan, settings: Settings, thread: Thread) -> None:
        session = Session.detached(thread, _OWNER, lambda thread, now: _Intercepted(thread, now, run=self))
        session.clock = _Hurried()
        super().__init__(event_store, session, _OWNER, run_codec(logged=True))
        settings.control = self.control = RunControl()
        settings.wrappers = (self._guard,)
        self.loop = Loop(self, plan, ROOT, settings, BLOCKING)

    def perform(self) -> None:
        token = REPLAYING.set(True)
        try:
            finish(self.loop.execute())
        finally:
            REPLAYING.reset(token)

    def play(self, thread: Thread, event: e.Event) -> Iterator[e.Event]:
        """What is folded in place of an event that the code has decided on. It must raise at an intent."""
        raise NotImplementedError

    def folded(self, thread: Thread, event: e.Event) -> None:
        """After each event of `play`."""

    def starting(self, context: Context, kind: str, name: str) -> None:
        """A "task" or a "reconcile" has no intent to refuse, so it must be halted here."""
        raise NotImplementedError

    def _guard(self, kind: str, name: str, context: Any) -> AbstractContextManager[object]:
        if kind in ("task", "effect", "reconcile"):
            self.starting(context, kind, name)
        return nullcontext()
