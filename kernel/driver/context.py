"""The state of a call of a graph at its three levels: the call, each graph in it, and each attempt.

`Run`, `Loop` and `TaskRunner` add the behaviour. Effects, questions and subtasks need only this state.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol

from msgspec import Struct

from foldline.kernel.concurrency.executor import Executor
from foldline.kernel.concurrency.future import Future
from foldline.kernel.concurrency.task_group import Limit, TaskGroup
from foldline.kernel.control import GraphBubbleUp
from foldline.kernel.decide import records
from foldline.kernel.decide.effects import Policy
from foldline.kernel.decide.matching import Unmet
from foldline.kernel.decide.steps import GO_ON, Outcome
from foldline.kernel.driver.delivery import Delivery
from foldline.kernel.driver.settings import Settings
from foldline.kernel.errors import FoldlineError, OutsideRun, UnavailableValue
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.mailbox import Rule
from foldline.kernel.log.session import KeyClaimed, Session
from foldline.kernel.model import events as e
from foldline.kernel.model.thread import Question, Scope, Task, Thread
from foldline.kernel.plan.graph import Codec, Plan
from foldline.kernel.structs import often_changed
from foldline.kernel.values import CopyCache, Stored


class Halt(GraphBubbleUp):
    """Unwinds a node that must pause or stop. Catching it changes nothing: the context remembers."""


class StreamClosed(BaseException):
    """Raised where a loop waits for the reader of its stream, if that reader has left."""


class RunState:
    """One call of the outermost graph: an invoke, a stream, or a worker's run of a thread."""

    replays_the_past = False  # it runs steps that have ended, to compare them with the log
    may_delay = False  # it holds a worker's slot, which a long wait gives up
    shares_session = False  # with those in this process who send it signals and ends of children
    pause_error: Exception | None = None  # why a pause is no ordinary one, for the caller
    abort: BaseException | None = None  # what a node of a subgraph raised to end the run
    past: Thread | None = None  # the thread as an earlier run left it, if the call is a duplicate of that

    def __init__(self, event_store: EventStore | None, session: Session, owner: str, codec: Codec) -> None:
        self.event_store, self.session, self.owner, self.codec = event_store, session, owner, codec
        self.cancelled = False  # the caller has gone
        self.revisits = False  # paused tasks run once, although nothing has been answered
        self.lock = threading.Lock()  # on the records and subtasks of contexts
        self.policies: dict[str, Policy] = {}  # of the effects that this call has met
        self.active: set[str] = set()  # effects and subgraphs that a task is working on now
        self.tried: set[str] = set()  # paused tasks that have run, and doubts that this call cannot settle
        self.causes: dict[str, BaseException] = {}  # of those doubts
        self.answers_used: set[str] = set()
        self.branches: set[str] = set()  # parallel tasks, subtasks and limited calls that are under way
        self.waiting: dict[str, int] = {}  # how many waits for an attempt each of them holds; see delays.py

    @property
    def is_idle(self) -> bool:
        """Whether a pause would free a worker's slot: all that the run has under way is waiting."""
        return self.may_delay and len(self.branches) <= len(self.waiting)

    async def submit(self, executor: Executor, rule: Rule, *args: Any, fenced: bool = True) -> Any:
        """The rule's result, once its events are durable. If `fenced`, only as the thread's owner."""
        request = self.session.send(rule, args, fenced, executor.blocks)
        return request.result() if request.done else await executor.result(request)

    def met(self, context: "Context", record: str) -> None:
        """The context has come to this call or question, which the log may or may not have."""

    async def stopping_at_call(self, context: "Context", executor: Executor) -> None:
        """The context is about to halt at a call that is refused or in doubt."""

    async def io(self, executor: Executor, function: Callable[..., Any], *args: Any) -> Any:
        return await executor.io(function, *args) if self.session.blocking else function(*args)


class Watcher(Protocol):
    """Makes a stream of what one loop does. Its methods are called from any thread."""

    live: bool  # whether this loop's own reader is given chunks while a node runs
    paces: bool  # whether any reader is

    def child(self, loop: "LoopState") -> "Watcher | None": ...

    def entered(self) -> None:
        """The loop is about to run, or has nothing to run."""

    def stepping(self) -> None:
        """Tasks of the open step are about to run."""

    def committed(
        self, events: Sequence[e.Event], ended: Scope | None, answered: Sequence[Question] = ()
    ) -> None:
        """These events of the loop are durable. `ended` is the step that they ended."""

    def left(self) -> None:
        """The loop has its verdict."""

    def began(self, context: "Context", input: Any) -> None: ...

    def produced(self, context: "Context", result: Any) -> None:
        """A node has returned. Its writes are not yet logged."""

    def called(self, context: "Context", name: str, input: Any) -> None:
        """A `@task` starts."""

    def returned(self, context: "Context", name: str, result: Any, error: BaseException | None) -> None: ...

    def custom(self, context: "Context", chunk: Any) -> None: ...

    def pending(self) -> bool:
        """Whether chunks wait for this loop's own reader."""

    async def deliver(self) -> None:
        """Suspends the loop until that reader has taken them. Raises StreamClosed if it leaves."""

    def listen(self, wake: Callable[[], None]) -> None:
        """Has `wake` called when a chunk comes."""

    def abandon(self) -> None:
        """Nobody will read any further chunk."""

    async def room(self, executor: Executor) -> None:
        """Waits while a reader is too far behind."""


Failure = tuple[BaseException, str, bool]
"""A sure failure of an effect, its call, and whether it was replayed."""

Caught = tuple[object, e.CallFailed]
"""A subtask's failure that a flow has looked at; with None for the flow, that the context's caller had."""


class LoopState:
    """One graph or subgraph within a call."""

    fatal: BaseException | None = None  # of a task; a subgraph's caller cannot catch it either
    failures: tuple[Failure, ...] = ()  # that have ended tasks of a subgraph, for its caller

    def __init__(
        self,
        run: RunState,
        plan: Plan,
        path: str,
        settings: Settings,
        executor: Executor,
        parent: "Context | None" = None,
    ) -> None:
        self.run, self.plan, self.path, self.settings = run, plan, path, settings
        self.executor, self.parent = executor, parent
        self.progress, self.reader_left = GO_ON, False
        self.ends_steps_by_users_code = plan.has_users_reducers or bool(settings.before or settings.after)
        """Such code may block, so it stays out of commits and off an event loop."""
        self.watcher: Watcher | None = None
        self.last_step = 0  # that the recursion limit allows
        self.caught: tuple[Caught, ...] = ()
        self.abnormal_ends: tuple[Outcome, ...] = ()  # of tasks that failed, or addressed the parent graph
        self.copies = CopyCache() if run.codec.exact else None
        self.cached: set[str] = set()  # tasks whose writes came from the cache
        self.dropped: dict[str, Unmet] = {}  # by visit; see `of_dropped_tasks`

    @property
    def scope(self) -> Scope:
        return self.run.session.thread.scopes[self.path]

    def set_limit(self, step: int, source: str) -> None:
        """Counts the recursion limit from this step."""
        raise NotImplementedError

    @property
    def steps_left(self) -> int:
        """How many steps the recursion limit allows after the open one."""
        scope = self.run.session.thread.scopes.get(self.path)
        return self.last_step - scope.step if scope else 0

    def commits_at_once(self, task: Task) -> bool:
        """Whether no router, reducer, cache or stream's reader comes between a node's return and a commit."""
        node, is_read = self.plan.nodes[task.node], self.watcher and self.watcher.paces
        return not (node.routers or node.cache or is_read or self.ends_steps_by_users_code)

    @property
    def orphaned(self) -> bool:
        """Whether this subgraph's caller was stopped. Its step may be over, so nothing more is logged."""
        return self.parent is not None and self.parent.cancelled


class Subtasks(Struct):
    """The `@task`s and tool calls that one attempt has started."""

    delivery: Delivery
    limits: dict[object, Limit]  # shared by all depths under one attempt of a node
    groups: dict[Limit, TaskGroup] = {}


@often_changed
class Context(Struct, eq=False, weakref=True):
    """One attempt of a node, router, error handler or subtask: what its user code can reach of the run."""

    loop: LoopState
    task: Task
    id: str
    parent: "Context | None" = None  # the caller of the subtask, or of the subgraph that the task is in
    caught: tuple[Caught, ...] = ()
    is_new: bool = False  # a subtask of which the log had no record
    depth: int = 0  # of subtasks
    holds_place: bool = False  # a subtask that counts against a limit, itself or through its caller
    routine: str | None = None  # the name of the `@task` that runs in it
    error: BaseException | None = None  # for an error handler
    first_attempt_at: int | None = None
    config: dict[str, Any] | None = None  # as the API has built it for this context
    flow: object = None  # the thread or asyncio task that runs its function
    is_async: bool = False
    blocked: int = 0  # whether that flow is waiting for a subtask or a subgraph
    progress: float = 0.0  # when it last made progress, on the monotonic clock
    heartbeat: float = 0.0

    unmet: Unmet | None = None  # these two are made on first use
    subtasks: Subtasks | None = None
    unrouted: e.NodeCompleted | None = None  # a router's node's writes, until they have to be logged
    starts: list[Any] | None = None  # children that are yet to be started, while a job starts others
    busy: list[Future] = []  # calls under way, which the attempt waits for
    abandoned: tuple[Callable[[], object], ...] = ()  # cancels the async calls that it stopped awaiting
    failure: Failure | None = None

    returned: bool = False  # its function has returned, and all that it had started has ended
    halted: bool = False  # Halt has been raised in it
    waits: tuple[str, ...] = ()  # the interrupts and doubts that it pauses for
    cut_off: tuple[str, ...] = ()  # calls that were cancelled midway; nothing may start after them
    fatal: BaseException | None = None  # fails the task, whatever the node catches
    stopped: bool = False  # nothing more may start in it or below it

    @property
    def thread(self) -> Thread:
        return self.loop.run.session.thread

    @property
    def where(self) -> str:
        return f"node {self.task.node} of thread {self.thread.id}"

    def lineage(self) -> list["Context"]:
        """This context, and then each that it is nested in."""
        contexts, context = [self], self.parent
        while context is not None:
            contexts.append(context)
            context = context.parent
        return contexts

    @property
    def cancelled(self) -> bool:
        """Cancellation is nested: it holds for all that a stopped or failed context has started."""
        context: Context | None = self
        while context is not None:
            if context.stopped or context.fatal is not None:
                return True
            context = context.parent
        return self.loop.run.cancelled

    def forget_failures(self) -> None:
        """It goes on to a call, so no earlier failure is on its way out of it, or out of its callers."""
        self.failure = None
        if self.parent:
            self.parent.forget_failures()

    def halt(self, waits: Iterable[str] = (), fatal: BaseException | None = None) -> NoReturn:
        """With neither waits nor an error, the task just stops, and stays open."""
        self.halted, waits = True, tuple(waits)
        if waits:
            self.pause_for(waits)
        elif fatal is None:
            self.stopped = True
        self.fatal = self.fatal or fatal
        raise Halt(f"{self.where} must stop here; let this exception pass")

    def pause_for(self, waits: tuple[str, ...]) -> None:
        with self.loop.run.lock:
            self.waits += waits

    def check(self) -> None:
        """A safe point: raises Halt if the context has been stopped."""
        if self.halted or self.fatal:
            raise Halt(f"{self.where} has been stopped")
        if self.cancelled:
            self.halt()
        if self.cut_off:
            self.halt(self.cut_off)

    def thaw(self, stored: Stored) -> Any:
        """A record for user code, which must not mistake a missing class for a failure of its call."""
        try:
            return self.loop.run.codec.thaw(stored)
        except UnavailableValue as error:
            self.halt(fatal=error)

    def note(self, event: e.Event) -> None:
        """Logs an event with the run's next commit, and so before any effect that could depend on it."""
        if not self.cancelled:
            self.loop.run.session.note(records.note, self.id, event)

    async def submit(self, executor: Executor, rule: Rule, *args: Any, fenced: bool = True) -> Any:
        """As `RunState.submit`. An error of the log halts the node, which might take it for its call's."""
        try:
            request = self.loop.run.session.send(rule, args, fenced, executor.blocks)
            return request.result() if request.done else await executor.result(request)
        except KeyClaimed:
            raise
        except FoldlineError as error:
            await self.loop.run.stopping_at_call(self, executor)
            self.halt(fatal=error)


CURRENT: ContextVar[Context | None] = ContextVar("foldline_task", default=None)
EFFECT_KEY: ContextVar[str | None] = ContextVar("foldline_effect_key", default=None)


def current(what: str) -> Context:
    """The context of the calling task, for something that will be recorded in it."""
    if (key := EFFECT_KEY.get()) is not None:
        raise OutsideRun(f"{what} cannot be used inside an effect (key {key}); call it from the node")
    context = CURRENT.get()
    if context is None:
        raise OutsideRun(f"{what} can only be used in a node of a running graph")
    context.check()
    return context


_NOTHING = nullcontext()


def wrappers_around(context: Context, kind: str, name: str) -> AbstractContextManager[object]:
    """The wrappers, such as tracing, that go around user code."""
    if len(wrappers := context.loop.settings.wrappers) <= 1:
        return wrappers[0](kind, name, context) if wrappers else _NOTHING
    with ExitStack() as stack:
        for wrapper in wrappers:
            stack.enter_context(wrapper(kind, name, context))
        return stack.pop_all()
