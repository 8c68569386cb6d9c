"""Every event. This is the stored format: a name or a field's place never changes, and a new field
goes last, with a default. An event is stored as an array of its name and its fields.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from foldline.kernel.model.quotas import UNLIMITED, Quota
from foldline.kernel.patches import Patch
from foldline.kernel.values import Stored


class Part(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A piece of an event."""


class Sent(Part, frozen=True):
    node: str
    arg: Stored
    timeout: Stored = None
    digest: str = ""  # of the argument; it names the task, which is otherwise named by its index


Target = str | Sent
Writes = list[tuple[str, Patch]]
"""What a task wrote, each as a patch on the key's value before the step."""

Changes = dict[str, Patch | Literal["append", "merge", "clear"]]
"""What the reducers made of a step's writes. A written key that is absent takes its last write;
"append" and "merge" add the writes to the old value, so that their data is stored once;
"clear" removes an ephemeral key that the step did not write."""

Held = dict[str, list[str]]
"""Joins that have begun to fill, and deferred nodes: `node:which` to the sources that have arrived."""


class Event(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False, tag=True):
    pass


# Threads and owners


class GraphUsed(Event, frozen=True):
    graph: str
    shape: str
    version: int = 0  # as declared with `compile(version=)`
    migration: int = 0  # the highest version that the code has a migration to


class SearchDeclared(Event, frozen=True):
    """From here on, the thread is indexed by these state keys."""

    keys: list[str]


class Claimed(Event, frozen=True):
    owner: str
    call: str | None = None  # set if a node of another thread makes this call, which then counts only once


class Released(Event, frozen=True):
    pass


class Erased(Event, frozen=True):
    """The tombstone, and from then on the thread's first commit."""

    last_hash: bytes
    keys: list[str]  # hashed
    reusable: bool = False
    actor: str | None = None
    comment: str | None = None
    requests: list[str] = []  # hashed, so that their audits still lead here
    checkpoints: int = 0  # how many the thread had, which tells the keys of its earlier snapshots


class Noted(Event, frozen=True):
    """Foldline's own bookkeeping. None removes the topic."""

    topic: str
    data: Stored = None
    actor: str | None = None
    comment: str | None = None


# Runs


class RunStarted(Event, frozen=True):
    writes: Writes
    request: str | None = None
    digest: str | None = None  # of the input, if there is a request id
    defaults: dict[str, Stored] = {}  # the first values of keys with reducers
    config: dict[str, Stored] = {}
    actor: str | None = None
    comment: str | None = None
    changes: Changes | None = None  # what the reducers make of input that is left to a worker, for migrations


class RunCompleted(Event, frozen=True):
    pass


class RunFailed(Event, frozen=True):
    """A failure that is no node's."""

    error: Stored


class RetryRequested(Event, frozen=True):
    actor: str | None = None
    comment: str | None = None


class CancelRequested(Event, frozen=True):
    actor: str | None = None
    comment: str | None = None
    compensate: bool = True


class RunAborted(Event, frozen=True):
    task: str
    reason: str


class RunCancelled(Event, frozen=True):
    """Compensation is complete."""


class SubgraphStarted(Event, frozen=True):
    path: str
    task: str  # the caller
    slot: str
    writes: Writes
    defaults: dict[str, Stored] = {}
    graph: str = ""  # its name


# Queues and versions


class QueueAssigned(Event, frozen=True):
    """Each time that a worker is to take this run, it goes through this queue."""

    queue: str
    quota: Quota = UNLIMITED
    key: str | None = None
    priority: int = 0


class QueueEntered(Event, frozen=True):
    """The run has come due with no commit: a timer has ended, or its process has died."""


class RunDelayed(Event, frozen=True):
    until: int


class RunLeft(Event, frozen=True):
    """A worker with this older code has queued the run for a newer one."""

    version: int
    shape: str


class HandedBack(Event, frozen=True):
    """Code of any version may advance the run next."""

    actor: str | None = None
    comment: str | None = None


# Steps


class NodeCompleted(Event, frozen=True):
    task: str
    writes: Writes = []
    goto: list[Target] = []
    routed: bool = True  # False: its router has yet to succeed
    restated: bool = False  # the same writes for a new schema: the task has not run, and waits as before


class NodeRouted(Event, frozen=True):
    task: str
    goto: list[Target] = []


class NodeFailed(Event, frozen=True):
    task: str
    error: Stored
    then: Literal["fail", "retry", "handle", "rewrite"] = "fail"  # rewrite: a reducer refused its writes
    escaped: str | None = None  # the call whose sure failure this is, and which may be made anew
    keeps_waits: bool = False  # the task's next outcome withdraws them; format 1 left them open


class NodePaused(Event, frozen=True):
    """The task runs again when one of its waits closes: an interrupt, a call in doubt or a subgraph."""

    task: str
    waits: Sequence[str | tuple[int, int]]  # an id, or a slice of those that it waited for before


class NodeSkipped(Event, frozen=True):
    """Another source of an any-of join won."""

    task: str


class StepEnded(Event, frozen=True):
    next: list[str] = []  # the tasks' Sends follow these
    changes: Changes = {}
    path: str = ""
    held: Held = {}


class StepPaused(Event, frozen=True):
    """A preview of the state with the writes of the tasks that have finished."""

    changes: Changes = {}
    path: str = ""


class StateUpdated(Event, frozen=True):
    patch: Changes
    next: list[Target] | None = None  # None keeps the open step
    as_nodes: list[str] = []
    path: str = ""
    held: Held = {}
    source: Literal["update", "fork"] = "update"
    actor: str | None = None
    comment: str | None = None
    added: list[Target] = []  # tasks that join the open step
    visits: dict[str, int] | None = None  # the counts of visits go back to these, as in a fork
    results: dict[str, list[tuple[str, Stored, bool]]] = {}  # by node: what the edits wrote, for history
    is_copy: bool = False  # the new checkpoint has the same parent as the one that it copies
    kept: dict[str, dict[str, int]] = {}  # by path, the visits of subgraphs that keep state, whose calls end


class Scheduled(Part, frozen=True):
    id: str
    node: str
    sent: Sent | None = None
    input: list[tuple[str, Stored, bool]] = []  # the writes of START


class Position(Part, frozen=True):
    """A graph or subgraph at a checkpoint."""

    checkpoint: int
    step: int
    values: dict[str, Stored]
    tasks: list[Scheduled]
    visits: dict[str, int]
    held: Held
    last: list[str]
    run: int
    call: str
    children: list[str]
    graph: str = ""
    parent: int = 0


# What a task records as it runs


class ValueRecorded(Event, frozen=True):
    task: str
    slot: str
    value: Stored


class CallStarted(Event, frozen=True):
    task: str
    slot: str


class CallCompleted(Event, frozen=True):
    """The result of a `@task`, of a subgraph that keeps its state, or of a call to another thread."""

    task: str
    slot: str
    result: Stored
    after: int = 0  # how far the caller had got when it was given the result; see driver/delivery.py
    unmet: list[str] = []  # effects from its earlier attempts that it did not make this time


class CallDelivered(Event, frozen=True):
    """Corrects `CallCompleted.after`, if the caller went on while the result was being stored."""

    task: str
    slot: str
    after: int


class CallFailed(Event, frozen=True):
    """The caller caught this failure of a `@task` and went on, so a replay raises it again."""

    task: str
    slot: str
    error: Stored
    after: int = 0


class Signal(Part, frozen=True):
    number: int  # counts the thread's signals, from 1
    name: str
    value: Stored
    id: str | None
    actor: str | None
    at: int

    def fits(self, wait: "Interrupted") -> bool:
        """One that came after the deadline is left for a later `receive`."""
        in_time = wait.deadline is None or self.at < wait.deadline
        return wait.kind == "signal" and in_time and self.name in wait.value["signals"]


class AttemptFailed(Event, frozen=True):
    """Of a `@task` that is retried. Its attempts count until its caller fails."""

    task: str
    slot: str
    error: Stored
    due: int | None = None  # of the next attempt, if there is to be one


class Forked(Event, frozen=True):
    """The thread goes on from an earlier checkpoint, in that checkpoint's run."""

    run: int
    request: str | None
    positions: dict[str, Position]
    config: dict[str, Stored] = {}
    calls: dict[str, dict[str, Stored]] = {}  # those of the nodes around a subgraph, as in Thread
    results: dict[str, CallCompleted | CallFailed] = {}
    inbox: list[Signal] = []  # that of the checkpoint, and all that came after it
    received: dict[str, dict[str, Signal]] = {}
    signals: int = 0  # how many had come when this was made
    state_version: int = 0  # as in Thread


# Interrupts

InterruptKind = Literal["question", "breakpoint", "sleep", "key", "signal", "child", "backoff", "limit"]
ANSWERABLE = ("question", "breakpoint")
DELAYS = ("backoff", "limit")
"""Timers before an attempt. No code asks for them, so they are no record that a node must come to again."""


class ApprovalPolicy(Part, frozen=True):
    quorum: int
    role: str | None = None
    exclude: list[str] = []


class Interrupted(Event, frozen=True):
    task: str
    id: str
    value: Stored = None
    name: str | None = None
    choices: list[Stored] | None = None
    deadline: int | None = None
    schema: Stored = None
    kind: InterruptKind = "question"
    key: str | None = None  # a digest that identifies it in place of its value
    replaces: str | None = None  # the question that it is a changed form of
    note: str | None = None  # why it is asked again, if the change does not show that
    policy: ApprovalPolicy | None = None  # with one, it is decided by votes
    remind: int | None = None  # microseconds between reminders


class Voted(Event, frozen=True):
    """The vote that decides a question is followed by Resumed."""

    task: str
    id: str
    approved: bool
    actor: str
    at: int  # the time of its commit, which a replay cannot reproduce
    comment: str | None = None
    roles: list[str] = []


class Resumed(Event, frozen=True):
    task: str
    id: str
    value: Stored = None
    actor: str | None = None
    comment: str | None = None
    edited: bool = False  # the answerer also edited the state; the answer holds if that changes the question


class AnswerUnused(Event, frozen=True):
    """The node ran again and did not ask the question that was answered."""

    task: str
    id: str


class AnswerUsed(Event, frozen=True):
    """The node asked it after all."""

    task: str
    id: str


class InterruptExpired(Event, frozen=True):
    task: str
    id: str


# Signals


class Signalled(Event, frozen=True):
    name: str
    value: Stored = None
    id: str | None = None
    actor: str | None = None


class SignalReceived(Event, frozen=True):
    task: str
    slot: str
    number: int
    name: str
    wait: str | None = None  # the interrupt that this closes


class SignalReturned(Event, frozen=True):
    """The node ran again and did not come to this `receive`, so the signal goes back to the inbox."""

    task: str
    slot: str
    number: int
    name: str


# Children

OnCancel = Literal["cancel", "keep"]


class End(Part, frozen=True):
    status: Literal["done", "failed", "cancelled", "erased"]
    value: Stored = None  # the output, the error, or why it was cancelled


class ChildSpawned(Event, frozen=True):
    task: str
    slot: str
    thread: str
    graph: str
    token: str  # tells this child from any other thread that has, or had, its id
    on_cancel: OnCancel = "cancel"


class ChildStarted(Event, frozen=True):
    thread: str


class ChildEnded(Event, frozen=True):
    thread: str
    end: End


class ChildrenCancelled(Event, frozen=True):
    threads: list[str]


class Output(Part, frozen=True):
    """How a thread's result is read from its state."""

    keys: list[str]
    bare: str | None = None  # the one key whose value is the result, in place of a dict of `keys`
    aliases: dict[str, str] = {}  # today's key for each former name
    defaults: dict[str, Stored] = {}  # for keys that nothing has written


class ParentLinked(Event, frozen=True):
    """A child's first event. It is logged again if a deploy changes the graph's output."""

    thread: str
    token: str
    output: Output
    on_cancel: OnCancel = "cancel"


class EndReported(Event, frozen=True):
    """The parent's log has the child's end."""


# Effects


class EffectEvent(Event, frozen=True):
    task: str
    slot: str
    key: str
    attempt: int


class EffectIntended(EffectEvent, frozen=True):
    args: Stored = None  # [args, kwargs], on the first attempt
    origin: str = ""  # tells apart effects of one name; never imported
    business: bool = False  # its key is from `key=`, and is claimed across threads
    undoable: bool = False  # it has a `compensate=`
    idempotent: bool = False
    deadline: int | None = None
    settles_at: int | None = None  # from when `reconcile`'s NOT_DONE counts
    undoes: str | None = None  # the call that this one compensates
    last: bool = False  # `retry` allows no attempt after this one
    transaction: bool = False  # its outcome and its rows are in the same commit
    names: list[str] = []  # of the positional `args`, if they may be passed again outside the node


Witness = Literal["caller", "reconcile", "person", "retry"]


class EffectCompleted(EffectEvent, frozen=True):
    result: Stored = None
    by: Witness = "caller"
    actor: str | None = None
    comment: str | None = None
    corrects: bool = False  # it replaces the result that a person gave before


class EffectFailed(EffectEvent, frozen=True):
    error: Stored
    final: bool = True
    original: str | None = None  # as in EffectReused
    by: Witness = "caller"
    actor: str | None = None
    comment: str | None = None
    seen: bool = True  # by a node; if not, a fork that comes to the call makes it


class EffectInDoubt(EffectEvent, frozen=True):
    reason: str
    manual: bool = False  # it must not be called again, even if idempotent


class ResultDeclared(EffectEvent, frozen=True):
    """The JSON Schema that a person's result must fit. Only a doubt that is left to a person logs it."""

    schema: Stored


class ReconcileFailed(EffectEvent, frozen=True):
    error: str


class EffectNotDone(EffectEvent, frozen=True):
    by: Witness
    actor: str | None = None
    comment: str | None = None


class EffectDisputed(EffectEvent, frozen=True):
    """A late outcome contradicts a settlement."""

    reason: str
    result: Stored = None
    reclaims: bool = False  # it takes back the business key that the settlement gave up


class DisputeClosed(EffectEvent, frozen=True):
    actor: str | None = None
    comment: str | None = None


class EffectReused(EffectEvent, frozen=True):
    result: Stored
    source: str  # the claimant's thread
    original: str | None = None  # an equal call of this node's visit, from code that has since moved


class EffectShared(EffectEvent, frozen=True):
    """Another run is about to reuse this result."""

    thread: str


class EffectsKept(Event, frozen=True):
    """The effects that the run has completed so far are never compensated."""

    task: str
    slot: str


AnyEvent = (
    GraphUsed | Claimed | Released | Erased | Noted
    | RunStarted | RunCompleted | RunFailed | RetryRequested | CancelRequested | RunAborted | RunCancelled
    | SubgraphStarted | NodeCompleted | NodeRouted | NodeFailed | NodePaused | NodeSkipped
    | StepEnded | StepPaused | StateUpdated | Forked | ValueRecorded | CallStarted | CallCompleted
    | CallDelivered | CallFailed | Interrupted | Resumed | InterruptExpired | AnswerUnused | AnswerUsed
    | EffectIntended | EffectCompleted | EffectFailed | EffectInDoubt | EffectNotDone
    | EffectDisputed | DisputeClosed | EffectReused | EffectShared | ReconcileFailed | ResultDeclared
    | EffectsKept | AttemptFailed
    | Signalled | SignalReceived | SignalReturned
    | ChildSpawned | ChildStarted | ChildEnded | ChildrenCancelled | ParentLinked | EndReported
    | Voted
    | SearchDeclared
    | QueueAssigned | QueueEntered | RunDelayed | RunLeft | HandedBack
)  # fmt: skip


class Batch(Part, frozen=True):
    """The content of one commit."""

    at: int  # microseconds since the epoch
    events: list[AnyEvent]
    request: str | None = None
