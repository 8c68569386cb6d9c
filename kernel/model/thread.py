"""What a thread's events fold to, and the status that follows from it. Only the fold changes these."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal, get_args

from msgspec import Struct

from foldline.kernel.model.events import (
    ANSWERABLE,
    DELAYS,
    AttemptFailed,
    CallCompleted,
    CallFailed,
    Changes,
    ChildSpawned,
    End,
    Held,
    Interrupted,
    ParentLinked,
    QueueAssigned,
    Sent,
    Signal,
    Target,
    Voted,
)
from foldline.kernel.model.ids import (
    ROOT,
    START,
    SYSTEM,
    enclosing,
    inside,
    name_of,
    path_of,
    sends_of,
    step_id,
    task_of,
)
from foldline.kernel.patches import MISSING, apply
from foldline.kernel.structs import often_changed
from foldline.kernel.values import Stored, digest

Status = Literal[
    "ready", "running", "waiting", "in_doubt", "failed", "compensating", "done", "cancelled", "erased"
]
STATUSES: tuple[Status, ...] = get_args(Status)

Write = tuple[str, Stored, bool]
"""A key, a value, and whether it passes by the reducer."""


@often_changed
class Task(Struct, array_like=True, gc=False):
    """One visit of one node. It is `open` until it has run, `wrote` until its router has, then `done`."""

    id: str
    node: str
    sent: Sent | None = None
    state: Literal["open", "handling", "wrote", "done", "handled", "skipped"] = "open"
    writes: list[Write] | None = None
    goto: list[Target] | None = None
    waits: list[str] | None = None  # while it is paused: interrupts, doubts and steps of subgraphs
    failures: int = 0  # in a row, under its retry policy
    error: Stored = None
    index: int = 0  # of its Send, among those of the step
    previewed: bool = False  # whether the scope's `preview` covers its writes
    changes: Changes | None = None  # for START: as in RunStarted
    waited: list[str] | None = None  # its waits before it failed


FINISHED = frozenset({"done", "handled", "skipped"})


class Question(Struct, frozen=True, array_like=True, gc=False):
    asked: Interrupted
    at: int
    edits: int = 0  # the thread's count of edits when it was asked
    previous: Interrupted | None = None  # the form in which it was asked before it changed
    wasted: int = 0  # answers in a row that were given to earlier forms, with no edit in between
    votes: tuple[Voted, ...] = ()

    @property
    def takes_answer(self) -> bool:
        return self.asked.kind in ANSWERABLE


@often_changed
class Scope(Struct, array_like=True, gc=False):
    """The graph, or one subgraph: its last checkpoint and its open step."""

    values: dict[str, Stored] = {}  # replaced, never changed in place
    tasks: dict[str, Task] = {}  # in the order in which their writes apply
    visits: dict[str, int] = {}  # how often each node has run, in this run
    held: Held = {}
    last: list[str] = []  # the nodes of the step before
    step: int = -2
    checkpoint: int = 0
    parent: int = 0  # the checkpoint before it
    at: int = 0
    source: str = "loop"  # what made the checkpoint
    opened: int = 0  # the checkpoint at which the open step was scheduled
    run: int = 0
    call: str = ""  # the call that started this subgraph
    children: list[str] = []  # subgraphs that end with the open step
    breakpoint: str | None = None  # the id of the interrupt before the open step
    preview: Changes | None = None  # what the writes so far of a paused step come to
    graph: str = ""  # the name of a subgraph
    visits_before: int = 0  # of all its nodes, when its present call began
    edit: tuple[Stored, Stored] | None = None  # the keys that the last edit under open questions changed
    asked: dict[str, dict[str, Question]] = {}  # in the open step, open or not: by context, then by id
    redone: bool = False  # the open step may have had other tasks before, which left effects or children

    @property
    def current(self) -> dict[str, Stored]:
        """The values, with the writes of a paused step."""
        if self.preview is None:
            return self.values
        return after_writes(self.values, [t for t in self.tasks.values() if t.previewed], self.preview)


class StepIndex(Struct, array_like=True, gc=False):
    """Of the open steps, once each of their tasks has finished or paused for questions."""

    awake: dict[str, dict[str, int]] = {}  # by path, the tasks that may have changed or may run, and places
    finished: dict[str, int] = {}  # by path, how many have, apart from those in `awake`
    waiters: dict[str, dict[str, int]] = {}  # the tasks to wake with a question, or with a subgraph's tasks
    nodes: dict[str, dict[str, None]] = {}  # that the steps have needed, by the `route_to` their graph


EffectState = Literal[
    "intended", "in_doubt", "not_done", "retrying", "failed", "void", "completed", "reused", "compensated"
]


class Call(Struct, frozen=True, gc=False):
    """An effect as its caller has it, whether or not the ledger does."""

    id: str
    task: str
    slot: str
    key: str
    args: Stored
    undoes: str | None = None


class Start(Struct, frozen=True, array_like=True, gc=False):
    """After a fork, a subgraph call that begins in the same way is the same call, and has the same ids."""

    input: str  # a digest
    visits_before: int
    path: str


@often_changed
class Effect(Struct, array_like=True, gc=False):
    """One call in the ledger. The fold changes only copies of it. `decide/effects.py` has its moves."""

    id: str
    task: str
    slot: str
    key: str
    run: int
    request: str | None
    state: EffectState
    at: int  # of its last change
    args: Stored = None
    origin: str = ""  # this field and the next four are as in EffectIntended
    business: bool = False
    undoable: bool = False
    undoes: str | None = None
    idempotent: bool = False
    attempt: int = 0
    tries: int = 0  # attempts that count against `retry`
    last: bool = False  # `retry` allows no further attempt
    deadline: int | None = None
    settles_at: int | None = None
    unsure: bool = False  # an earlier attempt is still in doubt
    manual: bool = False  # only a person may settle its doubt
    reason: str | None = None  # for the doubt
    dispute: str | None = None
    disputed: int = 0  # the attempt that it is about
    result: Stored = None
    error: Stored = None
    order: int = 0  # among the thread's completions
    shared_with: str | None = None  # a thread that has reused its result
    undone_by: str | None = None
    copy: str | None = None  # the call that took over its outcome
    result_schema: Stored = None
    resolved_by: str | None = None  # the person whose verdict stands; empty if they gave no name
    kept: bool = False  # it was undoable, until `keep_effects` or a cancel without compensation
    names: Sequence[str] = ()  # as in EffectIntended

    @property
    def name(self) -> str:
        return name_of(self.slot)

    @property
    def unknown(self) -> bool:
        """Whether the log cannot say if it happened."""
        return self.state in ("intended", "in_doubt") or self.dispute is not None

    @property
    def correctable(self) -> bool:
        return self.state == "completed" and self.resolved_by is not None and self.dispute is None

    @property
    def repeatable(self) -> bool:
        """Whether a doubt about it is met by calling again."""
        return self.idempotent and not (self.last or self.manual)


class Answer(Struct, frozen=True, array_like=True, gc=False):
    value: Stored
    actor: str | None = None
    expired: bool = False
    task: str = ""  # the context that asked
    edits: int | None = None  # if it came with an edit: the thread's count of edits after that
    unused: bool = False
    votes: tuple[Voted, ...] = ()


class Request(Struct, frozen=True, array_like=True, gc=False):
    run: int
    digest: str | None
    replaced: bool = False  # by another run, before it had ended


class Undo(Struct, frozen=True, array_like=True, gc=False):
    reason: str
    aborted: bool  # by a node, not from outside
    actor: str | None = None
    compensates: bool = True


class Child(Struct, frozen=True, array_like=True, gc=False):
    spawned: ChildSpawned
    run: int
    started: bool = False
    end: End | None = None
    kept: bool = False  # it was done when the run made its effects final

    def follows(self, run: int) -> bool:
        """Whether a cancel of this run of its parent reaches it."""
        return self.run == run and self.spawned.on_cancel == "cancel" and not self.kept


class Parent(Struct, frozen=True, array_like=True, gc=False):
    link: ParentLinked
    unreported: End | None = None
    final: bool = False  # the child was done or cancelled, so no later end is reported


@often_changed
class Thread(Struct, array_like=True, gc=False):
    """All that the log says of one thread. A snapshot is this, encoded."""

    id: str
    position: int = 0
    hash: bytes = b""
    status: str = ""
    since: int = 0
    seed: str = ""  # sets its keys apart from those of any thread that had this id
    graph: str = ""
    shape: str = ""
    shape_at: int = 0  # since when it has this shape
    version: int | None = 0  # of the code that last advanced it; None once it has been handed back
    state_version: int = 0  # the highest version that its state has been migrated to
    least_version: int = 0  # of code that knows its state's schema, until it is handed back
    owner: str | None = None
    caller: str | None = None  # the last owner's entry in `invocations`
    crashes: int = 0  # takeovers since it last made progress
    erased: bool = False
    spent: list[str] = []  # hashed business keys from before an erasure
    forgotten: list[str] = []  # hashed request ids, likewise
    notes: dict[str, Stored] = {}
    search: list[str] | None = None  # the state keys that it is indexed by
    cancelled_input: list[Write] | None = None  # of a run that was cancelled before its first step

    run: int = 0
    runs: int = 0
    request: str | None = None
    requests: dict[str, Request] = {}
    config: dict[str, Stored] = {}
    ended: Literal["done", "cancelled"] | None = None
    failure: Stored = None
    undo: Undo | None = None
    queue: QueueAssigned | None = None
    assigned_at: int = 0  # to its queue, in which this is its place each time
    queued_at: int | None = None  # while it waits in the index of queues
    not_before: int = 0  # the end of the run's delay

    scopes: dict[str, Scope] = {}  # by path
    checkpoints: int = 0
    questions: dict[str, Question] = {}  # the open interrupts, by id
    by_age: list[tuple[bool, int, str]] = []  # sorted: whether it takes no answer, its time, its id
    by_deadline: list[tuple[int, str]] = []  # sorted; only those that have one
    reminders: int = 0  # how many of them send reminders
    step_index: StepIndex | None = None
    answers: dict[str, Answer] = {}
    named: dict[str, str | None] = {}  # the id of the question with each name; None once there are several
    recorded: dict[str, Stored] = {}  # what `now()`, `uuid4()` and the like gave, by context and slot
    edits: int = 0
    # Per context, the slots of its @tasks and subgraphs in the open step, with each subgraph's input.
    calls: dict[str, dict[str, Stored]] = {}
    results: dict[str, CallCompleted | CallFailed] = {}  # of those calls
    retries: dict[str, tuple[int, AttemptFailed]] = {}  # their failed attempts: how many, and the last
    delayed: dict[str, int] = {}  # in the open step, when each timer among DELAYS was first set
    invocations: dict[str, int] = {}  # calls from nodes of other threads, and the run that each ended in

    effects: dict[str, Effect] = {}
    under: dict[str, list[str]] = {}  # per task or call, the effects made in it at any depth
    starts: dict[str, Start] = {}  # of each subgraph call with effects
    keys: dict[str, str] = {}  # the business keys that this thread holds, and by which call
    unsettled: dict[str, None] = {}  # calls whose outcome is not final, in order
    disputes: int = 0
    has_copies: bool = False  # whether any effect has a `copy`
    completions: int = 0
    asks: int = 0  # how often its doubts have been tried in vain
    ask_at: int | None = None  # when to try its doubts again

    signals: int = 0  # how many have come
    inbox: dict[int, Signal] = {}  # by number, in order
    received: dict[str, dict[str, Signal]] = {}  # by context and slot, until the step ends
    parent: Parent | None = None
    children: dict[str, Child] = {}
    unfinished_children: int = 0
    spawned: dict[str, list[str]] = {}  # as `under`, for children
    to_cancel: dict[str, tuple[str, bool]] = {}  # children yet to be told: token, and whether to compensate

    @property
    def has_outbox(self) -> bool:
        """Whether its parent has yet to be told of its end, or its children of its cancel."""
        return bool(self.to_cancel or (self.parent and self.parent.unreported))

    @property
    def undoing(self) -> bool:
        return self.undo is not None and self.ended != "cancelled"

    @property
    def stopping(self) -> bool:
        """Whether no further node and no new effect may start."""
        return self.undo is not None or self.disputes > 0

    def delays(self) -> list[Interrupted]:
        """The open timers that come before an attempt."""
        return [question.asked for question in self.questions.values() if question.asked.kind in DELAYS]

    def doubts(self, path: str = "") -> list[Effect]:
        effects = (self.effects[call] for call in list(self.unsettled))  # a task may commit meanwhile
        return [effect for effect in effects if effect.unknown and effect.task.startswith(inside(path))]

    def asked_by(self, task: Task) -> list[Question]:
        """The open questions that it waits for."""
        waits = dict.fromkeys(self.expanded(task.waits)) if task.waits else ()
        return [self.questions[wait] for wait in waits if wait in self.questions]

    def subgraph_at(self, wait: str) -> str | None:
        """The subgraph's path, if this is the `step_id` of its open step."""
        scope = self.scopes.get(path := path_of(wait))
        return path if path and scope and wait == step_id(path, scope.opened) else None

    def expanded(self, waits: Iterable[str], *, only_awake: bool = False) -> Iterator[str]:
        """The waits, with those of a subgraph's tasks in the place of its step."""
        for wait in waits:
            if path := self.subgraph_at(wait):
                for task in self.awake(path) if only_awake else self.scopes[path].tasks.values():
                    yield from self.expanded(task.waits or (), only_awake=only_awake)
            else:
                yield wait

    def is_open(self, wait: str) -> bool:
        if (question := self.questions.get(wait)) is not None:
            return not self.has_come(question.asked)
        if path := self.subgraph_at(wait):
            return not self.can_move(path)
        return wait in self.unsettled and self.effects[wait].unknown

    def has_come(self, wait: Interrupted) -> bool:
        """Whether the signal, or the end of the child, that it waits for is there to be taken."""
        if wait.kind == "child":
            return (child := self.children.get(wait.value["child"])) is not None and child.end is not None
        return wait.kind == "signal" and any(signal.fits(wait) for signal in list(self.inbox.values()))

    def has_visited(self, task_id: str) -> bool:
        """Whether any task of the same visit of its node has made an effect or spawned a child."""
        sends = sends_of(task_id)
        return any(id in self.under or id in self.spawned for id in (sends, sends[:-1]))

    def is_runnable(self, task: Task) -> bool:
        if task.waits is None:
            return task.state not in FINISHED
        return not all(map(self.is_open, task.waits))

    def awake(self, path: str) -> Collection[Task]:
        """The tasks of the open step, in order, less those that the index shows to be finished or blocked."""
        tasks, index = self.scopes[path].tasks, self.step_index
        if index is None or path not in index.awake:
            return tasks.values()
        places = index.awake[path]
        return [tasks[id] for id in sorted(places, key=places.__getitem__)]

    def has_blocked_tasks(self, path: str) -> bool:
        """Whether the index shows tasks that cannot run before one of their questions closes."""
        if (index := self.step_index) is None or path not in index.awake:
            return False
        return index.finished[path] + len(index.awake[path]) < len(self.scopes[path].tasks)

    def can_move(self, path: str = ROOT) -> bool:
        """Whether running the graph now would get anywhere."""
        scope = self.scopes.get(path)
        if scope is None or self.ended or self.stopping or scope.breakpoint in self.questions:
            return False
        finished = not self.has_blocked_tasks(path)
        for task in self.awake(path):
            if self.is_runnable(task):
                return True
            finished = finished and task.state in FINISHED
        return finished and not self.doubts(path)


def after_writes(values: dict[str, Stored], tasks: Iterable[Task], changes: Changes) -> dict[str, Stored]:
    new = values.copy()
    for task in tasks:
        for key, value, _ in task.writes or ():
            if key not in changes:
                new[key] = value
            elif changes[key] == "append":
                if new[key] is values[key]:
                    new[key] = [*values[key]]
                new[key] += value
            elif changes[key] == "merge":
                if new[key] is values[key]:
                    new[key] = {**values[key]}
                new[key] |= value
    for key in changes:
        if not isinstance(change := changes[key], str):
            new[key] = apply(values.get(key, MISSING), change)
        elif change == "clear":
            del new[key]
    return new


def nodes_needed(scope: Scope | None, tasks: Iterable[Task]) -> Iterator[str]:
    """The nodes that a graph must have for the scope's joins and these tasks to go on."""
    for join, sources in scope.held.items() if scope else ():
        yield from (join.partition(":")[0], *sources)
    for task in tasks:
        yield task.node
        if task.state in FINISHED or task.state == "wrote":
            yield from (to if isinstance(to, str) else to.node for to in task.goto or ())


def start_of(input: Stored, visits_before: int, path: str) -> Start:
    return Start(digest(input), visits_before, path)


def visits_in(scope: Scope | None, run: int) -> int:
    """How often its nodes have run in this run. The ids of its next tasks follow from those counts."""
    return sum(n for node, n in scope.visits.items() if node != START) if scope and scope.run == run else 0


def around(thread: Thread, context: str) -> list[str]:
    """Each context, task, visit by Sends and subgraph call that the context lies in, itself first."""
    outer: list[str] = []
    while context:
        task, scope = task_of(context), thread.scopes.get(path_of(context))
        outer += enclosing(context)
        if scope is not None and task in scope.tasks and scope.tasks[task].sent is not None:
            outer.append(sends_of(task))
        context = scope.call if scope else ""
    return outer


def question_of(thread: Thread, id: str) -> Question | None:
    """A question that is open, or was answered in a step that is."""
    if (answer := thread.answers.get(id)) is None:
        return thread.questions.get(id)
    scope = thread.scopes.get(path_of(answer.task))
    return scope.asked.get(answer.task, {}).get(id) if scope else None


def status_of(thread: Thread) -> str:
    """The first that fits."""
    if thread.owner:
        return "running" if thread.undo is None else "compensating"
    if thread.id.startswith(SYSTEM):
        return "system"
    if thread.erased or not thread.scopes:
        return "waiting" if thread.inbox else "erased"  # signals may come before the thread is started
    if thread.unsettled and thread.doubts():
        return "in_doubt"
    if thread.failure is not None:
        return "failed"
    if thread.undoing:
        return "compensating"
    return thread.ended or ("ready" if thread.can_move() else "waiting")


def _gathering(thread: Thread) -> int:
    """Microseconds for which a thread that a child has woken lets more of its many children end.

    Its node runs from the top each time, so a run for each of n children would take time in n squared.
    """
    waits = (question.asked for question in thread.questions.values() if question.asked.kind == "child")
    if len(thread.children) < 50 or not any(map(thread.has_come, waits)):
        return 0
    return min(thread.unfinished_children * 5000, 2_000_000)


def wake_at(thread: Thread) -> int | None:
    """When a worker next has something to do here."""
    status = thread.status
    if thread.owner or status not in ("ready", "compensating", "waiting", "in_doubt"):
        return None
    if status == "compensating" and (delays := thread.delays()):
        return min(timer.deadline or 0 for timer in delays)
    if status in ("ready", "compensating"):
        return max(thread.since + (_gathering(thread) if thread.children else 0), thread.not_before)
    if thread.failure is not None:  # running it would also try the failed node again
        return None
    if status == "in_doubt" and thread.can_move():
        return thread.since
    deadline = thread.by_deadline[0][0] if thread.by_deadline and not thread.stopping else None
    if status == "in_doubt" and thread.ask_at is not None:
        return thread.ask_at if deadline is None else min(deadline, thread.ask_at)
    return deadline
