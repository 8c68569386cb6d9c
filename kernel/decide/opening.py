"""The first commit of a call: new input, an answer, a fork or a plain continuation, and the claim."""

from typing import Literal

from msgspec import Struct

from foldline.kernel.control import UNSET
from foldline.kernel.decide import edits, interrupts, runs
from foldline.kernel.errors import EmptyInputError, InvalidAnswer, RequestConflict, ThreadBlocked, ThreadBusy
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.thread import Question, Thread, wake_at
from foldline.kernel.plan.graph import Plan
from foldline.kernel.values import Stored


class Opening(Struct, frozen=True):
    """What a caller asks for."""

    kind: Literal["input", "command", "continue"]
    owner: str
    resume: Stored = UNSET
    edits: bool = False  # the Command has an update or a goto
    request: tuple[str | None, str | None] = (None, None)  # its id, and the digest of the input
    who: tuple[str | None, str | None] = (None, None)
    interactive: bool = True  # False for a worker, which passes no breakpoint and leaves failures alone
    checkpoint: int | None = None
    fork: e.Forked | None = None  # the thread at that checkpoint
    run: tuple[int, str, int | None] | None = None  # see Settings.run
    call: str | None = None  # see Claimed.call
    roles: tuple[str, ...] = ()  # the actor's
    streams: bool = False  # it needs to see the questions that it closes


class Opened(Struct, frozen=True):
    """What is left to do: "start" a run, "edit" the state, "run", "wait" for the owner, or only "report"."""

    then: Literal["start", "edit", "run", "wait", "report"]
    knew_of_cancel: bool = False
    revisits: bool = False
    earlier_run: int | None = None  # of which the call is a duplicate
    answered: tuple[Question, ...] = ()


def open_thread(tx: Tx, plan: Plan, call: Opening, dead: str | None, check: interrupts.SchemaCheck) -> Opened:
    """`dead` is an owner that has been found dead, and may be replaced."""
    thread = tx.thread
    runs.require_unerased(thread)
    if call.run not in (None, (thread.run, thread.shape, thread.version)):
        raise ThreadBusy(f"thread {thread.id} has begun another run, or was advanced by other code")
    first_run = _first_run(thread, call)
    if first_run not in (None, thread.run):
        return Opened("report", earlier_run=first_run)
    duplicate = first_run is not None
    starts, edited = call.kind == "input" and not duplicate, call.edits and not duplicate
    if not (starts or thread.scopes):
        if call.kind != "command":
            raise EmptyInputError(f"there is no input, and the log has no thread {thread.id} to continue")
        if call.resume is not UNSET or not edited:
            runs.require_existing(thread)
    fork = call.fork if call.fork and not (duplicate or edits.stands_at(thread, call.checkpoint)) else None
    if fork and call.resume is not UNSET:
        raise InvalidAnswer(
            f"checkpoint {call.checkpoint} of thread {thread.id} is in the past, so it has no open "
            "question. Replay it with invoke(None, config), then answer the question that it asks"
        )
    answers = [] if call.resume is UNSET or duplicate else _answers(tx, call, check)
    if not (starts or fork or edited or answers) and _is_idle(tx, call):
        return Opened("report", knew_of_cancel=not duplicate)
    if thread.owner not in (None, dead):
        return Opened("wait")
    if not starts:
        runs.require_version(plan, thread)
    if not (starts or fork):
        runs.require_nodes(plan, thread)
    runs.claim(tx, call.owner, call.call)
    if fork:
        edits.fork(tx, fork, marked=not (starts or edited))
        if not starts:
            runs.require_nodes(plan, thread)
    if starts:
        return Opened("start")
    if edited and thread.undo is not None:
        raise ThreadBlocked(f"the run of thread {thread.id} was cancelled; give it new input instead")
    asked = thread.questions.copy() if call.streams else {}
    for event in answers:
        tx.emit(event)
    revisits = call.interactive and not duplicate and (call.kind != "command" or edited)
    if thread.questions:
        interrupts.expire(tx)
        # A duplicate of the first request must not pass a breakpoint that a person has yet to look at.
        if call.interactive and not duplicate and (answers or revisits):
            interrupts.pass_stops(tx, *call.who)
    answered = tuple([asked[id] for id in asked if id not in thread.questions]) if asked else ()
    return Opened(
        "edit" if edited else "run", thread.undo is not None and not duplicate, revisits, None, answered
    )


def _first_run(thread: Thread, call: Opening) -> int | None:
    """The run in which this very call has been made before, if it has."""
    request, digest = call.request
    if not runs.is_duplicate(thread, request, digest):
        return thread.invocations.get(call.call) if call.call else None
    assert request is not None
    earlier = thread.requests[request]
    if earlier.replaced and earlier.run != thread.run:
        raise RequestConflict(
            f"request {request} never finished: another run of thread {thread.id} replaced it. "
            "To run it again, use a new request id"
        )
    return earlier.run


def _answers(tx: Tx, call: Opening, check: interrupts.SchemaCheck) -> list[e.Event]:
    """Checked before the thread's owner is, so that a late answer is told what it lost to."""
    return [
        event
        for id, value in interrupts.addressed(tx.thread, call.resume).items()
        for event in interrupts.checked_answer(tx, id, value, *call.who, call.roles, check, call.edits)
    ]


def _is_idle(tx: Tx, call: Opening) -> bool:
    """Whether the call has nothing to do but report how the thread stands."""
    thread = tx.thread
    if thread.owner or thread.ended:
        return not thread.owner
    due = (wake := wake_at(thread)) is not None and wake <= tx.now
    return not due and (not call.interactive or (thread.status == "waiting" and call.kind != "continue"))
