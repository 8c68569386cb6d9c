"""The first commit of a call: new input, an answer, a fork or a plain continuation, and the claim."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from foldline.kernel.control import UNSET, Command
from foldline.kernel.decide import edits, interrupts, runs
from foldline.kernel.decide.interrupts import SchemaCheck
from foldline.kernel.driver.loop import Verdict
from foldline.kernel.driver.settings import Settings
from foldline.kernel.errors import (
    EmptyInputError,
    InvalidAnswer,
    InvalidArgument,
    RequestConflict,
    ThreadBusy,
)
from foldline.kernel.log import history
from foldline.kernel.model import events as e
from foldline.kernel.model.ids import ROOT, checked_id
from foldline.kernel.model.thread import Thread, wake_at
from foldline.kernel.plan.graph import Codec, Plan
from foldline.kernel.plan.writes import pairs_of
from foldline.kernel.values import digest, freeze

if TYPE_CHECKING:
    from foldline.kernel.driver.run import Run


class Owned(Exception):
    """Someone else holds the thread, and may be alive."""

    def __init__(self, owner: str) -> None:
        self.owner = owner


def identify(plan: Plan, settings: Settings, input: Any) -> tuple[str | None, str | None]:
    """A run's request id, and the digest by which a duplicate is known."""
    request = settings.request_id
    named = input if type(input) is dict else dict(pairs_of(plan, input, "the input"))
    if request is None and named.get("request_id") is not None:
        request = checked_id(named["request_id"], "request id")
    if request is None:
        return None, None
    given = {key: value for key, value in pairs_of(plan, input, "the input") if key in plan.input.keys}
    return request, digest(freeze(given))


def start(
    plan: Plan,
    codec: Codec,
    settings: Settings,
    thread: Thread,
    input: Any,
    request: tuple[str | None, str | None],
) -> Iterator[e.Event]:
    runs.require_withdrawable(thread, "new input")
    if thread.status == "ready" and not thread.scopes[ROOT].last and thread.scopes[ROOT].source == "input":
        raise ThreadBusy(f"thread {thread.id} has a run that was started and waits for a worker")
    writes, defaults = runs.input_of(plan, codec, thread.scopes[ROOT].values if thread.scopes else {}, input)
    yield from runs.use_graph(plan, thread)
    yield e.RunStarted(writes, *request, defaults, settings.logged, settings.actor, settings.comment)


class Opening:
    past: Thread | None = None  # the thread as an earlier run left it, if the call is a duplicate of that
    knew_of_cancel = False
    run_number: int | None = None  # the run whose logged config a worker has taken
    _earlier_run: int | None = None
    _fork: e.Forked | None = None

    def __init__(self, input: Any, check: SchemaCheck) -> None:
        self.command = input if isinstance(input, Command) else None
        self.has_input = input is not None and self.command is None
        self._input = input
        self._check = check
        self._request: tuple[str | None, str | None] = (None, None)

    async def commit(self, run: "Run", dead: str | None) -> None:
        """`dead` is an owner that has been found dead, and may be replaced."""
        loop, event_store = run.loop, run.event_store
        settings, executor = loop.settings, loop.executor
        if event_store is not None:
            if self.has_input:
                self._request = identify(loop.plan, settings, self._input)
            if settings.checkpoint is not None:
                self._fork = await run.io(
                    executor, history.fork_at, event_store, settings.thread_id, settings.checkpoint
                )
        await run.commit(executor, loop.watched(partial(self._decide, run, dead)), fenced=False)
        if loop.watcher:
            loop.watcher.decided(loop, True)
        if event_store is not None and self._earlier_run is not None:
            self.past = await run.io(
                executor, history.after_run, event_store, settings.thread_id, self._earlier_run
            )

    def _decide(self, run: "Run", dead: str | None, thread: Thread, now: int) -> Iterator[e.Event]:
        loop, command = run.loop, self.command
        plan, settings = loop.plan, loop.settings
        loop.verdict = loop.error = self._earlier_run = None  # this may not be the first decision
        run.revisits = self.knew_of_cancel = False
        if run.cancelled:
            raise ThreadBusy(f"the caller of thread {thread.id} has left")
        runs.require_unerased(thread)
        if self.run_number not in (None, thread.run):
            raise ThreadBusy(f"thread {thread.id} has begun another run")
        request = self._request[0]
        duplicate = runs.is_duplicate(thread, *self._request)
        if duplicate and request is not None and thread.requests[request].run != thread.run:
            if thread.requests[request].replaced:
                raise RequestConflict(
                    f"request {request} never finished: another run of thread {thread.id} replaced it. "
                    "To run it again, use a new request id"
                )
            loop.verdict, self._earlier_run = Verdict.DONE, thread.requests[request].run
            return
        starts = self.has_input and not duplicate
        edited = command is not None and (command.update is not None or command.goto != ())
        if not (starts or thread.scopes):
            self._require_something_to_start(thread, run, edited)
        fork = self._fork if self._fork and not edits.stands_at(thread, settings.checkpoint) else None
        forks = fork is not None and not duplicate
        if forks and command is not None and command.resume is not UNSET:
            raise InvalidAnswer(
                f"checkpoint {settings.checkpoint} of thread {thread.id} is in the past, so it has no open "
                "question. Replay it with invoke(None, config), then answer the question that it asks"
            )
        answers = self._answers(run, thread, now)
        if not (starts or forks or edited) and self._is_idle(thread, settings, now, answers):
            self.knew_of_cancel = not duplicate
            loop.verdict = Verdict.DONE
            return
        if thread.owner is not None and thread.owner != dead:
            raise Owned(thread.owner)
        if not (starts or forks):
            runs.require_nodes(plan, thread)
        yield from runs.claim(thread, run.owner)
        if fork and forks:
            yield from edits.fork(thread, fork, marked=not starts and not edited)
            if not starts:
                runs.require_nodes(plan, thread)
        if starts:
            yield from start(plan, run.codec, settings, thread, self._input, self._request)
            yield from loop.begin(thread, now)
            if loop.error is not None and loop.verdict is Verdict.FAILED:  # bad input starts nothing
                raise loop.error
            return
        yield from runs.use_graph(plan, thread)
        yield from answers
        if command is not None and edited:
            yield from edits.steer(plan, run.codec, thread, command)
        self.knew_of_cancel = thread.undo is not None and not duplicate
        run.revisits = settings.attended and not duplicate and (command is None or edited)
        if thread.questions:
            yield from interrupts.expire(thread, now)
            # A duplicate of the first request must not pass a breakpoint that a person has yet to look at.
            if settings.attended and not duplicate and (answers or run.revisits):
                yield from interrupts.carry_on(thread, settings.actor, settings.comment)

    def _require_something_to_start(self, thread: Thread, run: "Run", edited: bool) -> None:
        if self.command is None:
            what = f"the log has no thread {thread.id}" if run.event_store else "the graph has no log"
            raise EmptyInputError(f"there is no input, and nothing to continue: {what}")
        if run.event_store is None and self.command.resume is not UNSET:
            raise InvalidArgument("Command(resume=...) needs a log: compile the graph with a checkpointer")
        if self.command.resume is not UNSET or not edited:
            runs.require_existing(thread)

    def _answers(self, run: "Run", thread: Thread, now: int) -> list[e.Event]:
        """Checked before the thread's owner is, so that a late answer is told what it lost to."""
        command = self.command
        if command is None or command.resume is UNSET:
            return []
        settings = run.loop.settings
        return [
            event
            for id, value in interrupts.addressed(thread, command.resume).items()
            for event in interrupts.answer(
                thread, now, id, value, settings.actor, settings.comment, self._check
            )
        ]

    def _is_idle(self, thread: Thread, settings: Settings, now: int, answers: list[e.Event]) -> bool:
        """Whether the call has nothing to do but report how the thread stands."""
        if answers or thread.owner:
            return False
        if thread.ended:
            return True
        due = (wake := wake_at(thread)) is not None and wake <= now
        if not settings.attended:
            return not due
        return thread.status == "waiting" and not due and (self.command is not None or self.has_input)
