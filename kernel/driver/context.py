"""What user code can reach of its run: the context of the task in which it is called."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from msgspec import Struct

from foldline.kernel.concurrency.executor import Executor, flow
from foldline.kernel.control import GraphBubbleUp
from foldline.kernel.driver import registry
from foldline.kernel.errors import EffectConflict, FoldlineError, OutsideRun
from foldline.kernel.log.session import KeyClaimed, Rule
from foldline.kernel.model import events as e
from foldline.kernel.model.ids import call_id, inside, name_of
from foldline.kernel.model.thread import Task, Thread
from foldline.kernel.plan.graph import Action
from foldline.kernel.values import digest, freeze

if TYPE_CHECKING:
    from foldline.kernel.driver.loop import Loop

T = TypeVar("T")
_GRACE = 5.0
"""Seconds that a concurrent call waits for its siblings to claim their records."""


class Halt(GraphBubbleUp):
    """Unwinds a node that must pause or stop. Catching it changes nothing: the context remembers."""


class Visit(Struct, eq=False):
    """What the parts of one attempt of a task share: its node, its router and its `@task`s."""

    notes: list[e.Event] = []  # events that go with the task's next commit
    waits: list[str] = []
    busy: list[object] = []  # calls under way, which the task waits for
    fatal: BaseException | None = None  # fails the task, whatever the node catches
    stopped: bool = False  # nothing more may start
    progress: float = 0.0  # when it last showed signs of life, on the monotonic clock
    heartbeat: float = 0.0
    failure: tuple[BaseException, str] | None = None  # a sure failure after which no effect began


def after_notes(visits: Sequence[Visit], rule: Rule) -> tuple[Rule, Callable[[], None]]:
    """The rule with the visits' notes before it, and what forgets them once they are stored."""
    taken: list[tuple[Visit, int]] = []

    def noted(thread: Thread, now: int) -> Iterator[e.Event]:
        taken[:] = [(visit, len(visit.notes)) for visit in visits]
        for visit, count in taken:
            for note in visit.notes[:count]:
                if type(note) is not e.Interrupted or (note.id not in thread.answers and not thread.undo):
                    yield note
        yield from rule(thread, now)

    def forget() -> None:
        for visit, count in taken:
            del visit.notes[:count]

    return noted, forget


class Context(Struct, eq=False, weakref=True):
    loop: "Loop"
    task: Task
    id: str
    visit: Visit
    halted: bool = False
    cut_off: tuple[str, ...] = ()  # calls that were cancelled midway; nothing may start after them
    flow: object = None
    error: BaseException | None = None  # for an error handler
    routine: str | None = None  # the name of the `@task` that runs in it
    first_attempt_at: int | None = None
    config: dict[str, Any] | None = None  # as the API has built it for this context
    _counters: dict[str, int] | None = None  # made for the first slot; most tasks take none
    _unclaimed: dict[str, set[str]] = {}

    def child(self, name: str) -> "Context":
        return Context(self.loop, self.task, call_id(self.id, name), self.visit)

    @property
    def thread(self) -> Thread:
        return self.loop.run.session.thread

    @property
    def where(self) -> str:
        return f"node {self.task.node} of thread {self.thread.id}"

    def halt(self, waits: Iterable[str] = (), fatal: BaseException | None = None) -> NoReturn:
        """With neither waits nor an error, the task just stops, and stays open."""
        self.halted = True
        waits = list(waits)
        self.visit.waits += waits
        if fatal is not None:
            self.visit.fatal = self.visit.fatal or fatal
        elif not waits:
            self.visit.stopped = True
        raise Halt(f"{self.where} must stop here; let this exception pass")

    def check(self) -> None:
        """A safe point."""
        if self.halted or self.visit.stopped or self.visit.fatal:
            raise Halt(f"{self.where} has been stopped")
        if self.cut_off:
            self.halt(self.cut_off)
        parent = self.loop.parent
        while parent is not None and not parent.visit.stopped:
            parent = parent.loop.parent
        if parent is not None or self.loop.run.cancelled:
            self.halt()

    async def commit(self, executor: Executor, rule: Rule, *, fenced: bool = True) -> list[e.Event]:
        """A node must not mistake trouble with the log for a failure of its own call."""
        try:
            return await self.loop.run.commit(executor, rule, self.visits() if fenced else (), fenced)
        except KeyClaimed:
            raise
        except FoldlineError as error:
            self.halt(fatal=error)

    def read(self, look: Callable[[Thread], T | None]) -> T | None:
        """A record that the log holds: never one from another lane's commit, which may yet be refused."""
        session = self.loop.run.session
        thread = session.thread
        found = look(thread)
        if found is None or session.is_stored(thread):
            return found
        try:
            return session.read(look)
        except FoldlineError as error:
            self.halt(fatal=error)

    async def aread(self, executor: Executor, look: Callable[[Thread], T | None]) -> T | None:
        """The same, with the wait kept off an event loop."""
        run = self.loop.run
        thread = run.session.thread
        found = look(thread)
        return (
            found
            if found is None or run.session.is_stored(thread)
            else await run.io(executor, self.read, look)
        )

    def doubts(self, thread: Thread) -> list[str]:
        """The calls of its task, and of all within it, whose outcome is unknown."""
        within = (f"{self.task.id}/", inside(self.task.id))
        return [doubt.id for doubt in thread.doubts() if doubt.id.startswith(within)]

    def visits(self) -> list[Visit]:
        """Its own and those of the tasks that it runs inside, whose notes must be logged first."""
        return [*self.loop.outer_visits, self.visit]

    # A call's slot is its name, a digest of its arguments, and its count among equals.

    def _recorded_slots(self) -> dict[str, set[str]]:
        thread = self.thread
        unclaimed: dict[str, set[str]] = {}
        for slot in thread.slots.get(self.id, ()):
            if thread.effects[call_id(self.id, slot)].state not in ("void", "not_done", "retrying"):
                unclaimed.setdefault(name_of(slot), set()).add(slot)
        for slot in thread.calls.get(self.id, ()):
            unclaimed.setdefault(name_of(slot), set()).add(slot)
        return unclaimed

    def slot(self, name: str, arguments: str = "") -> str:
        with self.loop.run.lock:
            if self._counters is None:
                self._counters, self._unclaimed = {}, self._recorded_slots()
            equals = f"{name}#{arguments}"
            count = self._counters[equals] = self._counters.get(equals, -1) + 1
            slot = f"{equals}#{count}"
            if name in self._unclaimed:
                self._unclaimed[name].discard(slot)
        return slot

    def require_no_renamed_record(self, name: str) -> None:
        """A logged call of an effect that the program no longer has may be this very call."""
        for slots in self._unclaimed.values():
            for slot in list(slots)[:1]:
                effect = self.thread.effects.get(call_id(self.id, slot))
                if effect is not None and not registry.named(effect):
                    message = (
                        f"{self.where} calls {name}, but it has already called {effect.name}, which this "
                        f"program does not have. If that was renamed, give it name={effect.name!r}"
                    )
                    self.halt(fatal=EffectConflict(message))

    async def require_no_other_record(self, executor: Executor, slot: str) -> None:
        """A call that the log does not hold is new only if no logged call of its name is left over."""
        name = name_of(slot)
        waited = 0.0 if flow() != self.flow else _GRACE
        while self._unclaimed.get(name):
            self.check()
            if waited >= _GRACE:
                message = (
                    f"{self.where} calls {name} with other arguments than it did before it was cut off. "
                    "Compute arguments only from the state, foldline.now(), foldline.uuid4() and other "
                    "effects; or cancel the run"
                )
                self.halt(fatal=EffectConflict(message))
            pause = min(max(waited, 0.001), 0.25)
            await executor.sleep(self.loop.run.session.clock, pause)
            waited += pause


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


def recorded(name: str, args: tuple[Any, ...], produce: Callable[[], T]) -> T:
    """A value that holds on replay. It is durable before any effect that could depend on it."""
    context = CURRENT.get()
    if context is None or context.loop.run.event_store is None or EFFECT_KEY.get() is not None:
        return produce()
    codec = context.loop.run.codec
    slot = context.slot(f"={name}", digest(freeze(list(args)))[:16] if args else "")
    known = context.thread.recorded
    if (id := call_id(context.id, slot)) in known:
        stored = known[id]
    else:
        stored = codec.freeze(produce())
        context.visit.notes.append(e.ValueRecorded(context.id, slot, stored))
    value: T = codec.thaw(stored)
    return value


def call_within(context: Context, kind: str, action: Action, function: Callable[..., Any], input: Any) -> Any:
    context.flow = flow()
    before = CURRENT.get()  # it changes inside the `try`, so that Ctrl-C cannot leave it set
    try:
        CURRENT.set(context)
        if action.inject is None and not context.loop.settings.wrappers:
            return function(input)
        with surroundings(context, kind, action.name):
            return function(input, **(action.inject(context) if action.inject else {}))
    finally:
        CURRENT.set(before)


async def _acall(
    context: Context, kind: str, action: Action, function: Callable[..., Any], input: Any
) -> Any:
    context.flow = flow()
    token = CURRENT.set(context)
    try:
        with surroundings(context, kind, action.name):
            return await function(input, **(action.inject(context) if action.inject else {}))
    finally:
        CURRENT.reset(token)


_NOTHING = nullcontext()


def surroundings(context: Context, kind: str, name: str) -> AbstractContextManager[object]:
    if not context.loop.settings.wrappers:
        return _NOTHING
    with ExitStack() as stack:
        for wrapper in context.loop.settings.wrappers:
            stack.enter_context(wrapper(kind, name, context))
        return stack.pop_all()


async def perform(executor: Executor, context: Context, kind: str, action: Action, input: Any) -> Any:
    """Runs a node or a router with its context in reach."""
    call = action.call and partial(call_within, context, kind, action, action.call)
    return await executor.call(
        call, action.acall and partial(_acall, context, kind, action, action.acall), input
    )
