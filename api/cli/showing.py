"""`show`: a thread as it stands, or as it stood at a checkpoint."""

import shlex
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from foldline.cli.opening import existing_thread, open_log
from foldline.cli.options import AsJson, LogUrl, ThreadId
from foldline.cli.output import Styled, brief, print_json, print_json_array, say, span, status, table
from foldline.kernel.control import Approval, Interrupt, moment
from foldline.kernel.errors import InvalidArgument, NotFound
from foldline.kernel.log import moments
from foldline.kernel.model import ROOT
from foldline.kernel.values import plain
from foldline.log import Log
from foldline.projections.checkpoints import Checkpoint, checkpoint_id, history
from foldline.projections.threads import ThreadDetails


def show(
    thread_id: ThreadId,
    at: Annotated[
        int | None, typer.Option("--at", metavar="CHECKPOINT", help="The state at this checkpoint.")
    ] = None,
    checkpoints: Annotated[bool, typer.Option("--checkpoints", help="List its checkpoints.")] = False,
    url: LogUrl = None,
    json: AsJson = False,
) -> None:
    """Show a thread: its status, open questions, effects and state."""
    if checkpoints and at is not None:
        raise InvalidArgument("give either --at or --checkpoints")
    with open_log(url) as log:
        if checkpoints:
            _list_checkpoints(log, thread_id, json)
        elif at is not None:
            checkpoint = _checkpoint(log, thread_id, at)
            facts = _facts(checkpoint)
            values = plain(checkpoint.values)
            if json:
                print_json({"thread_id": thread_id, **facts, "values": values})
            else:
                _print_facts({"thread": thread_id} | facts | {"next": ", ".join(facts["next"])})
                _print_state(values)
        else:
            (print_json if json else _print_thread)(log.thread(thread_id, json=True))


def _list_checkpoints(log: Log, thread_id: str, json: bool) -> None:
    existing_thread(log, thread_id)
    found = map(_facts, history(moments(log.event_store, thread_id), ROOT))
    if json:
        print_json_array(found)
    else:
        columns = ("checkpoint", "parent", "at", "step", "source")
        table(
            (*columns, "next"), ([*map(each.get, columns), ", ".join(each["next"]) or None] for each in found)
        )


def _checkpoint(log: Log, thread_id: str, number: int) -> Checkpoint:
    thread = existing_thread(log, thread_id)
    # Subgraphs number their checkpoints in the thread's sequence, so the number tells the path.
    stands = (item for state, _, _ in moments(log.event_store, thread_id) for item in state.scopes.items())
    path = next((path for path, scope in stands if scope.checkpoint == number), ROOT)
    for checkpoint in history(moments(log.event_store, thread_id), path):
        if checkpoint.id == number:
            return checkpoint
    raise NotFound(f"thread {thread_id} has no checkpoint {number}: it has 1 to {thread.checkpoints}")


def _facts(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "checkpoint": checkpoint_id(checkpoint.id),
        "parent": checkpoint_id(checkpoint.parent) if checkpoint.parent else None,
        "path": checkpoint.path,
        "at": moment(checkpoint.at),
        "step": checkpoint.step,
        "source": checkpoint.source,
        "request_id": checkpoint.request,
        "next": [task.node for task in checkpoint.tasks.values()],
    }


def _print_thread(thread: ThreadDetails) -> None:
    _print_facts(
        {
            "thread": thread.thread_id,
            "status": status(thread.status),
            "since": thread.since,
            "for": span(datetime.now(UTC) - thread.since),
            "graph": thread.graph,
            "request": thread.request_id,
            "parent": thread.parent,
            "next": ", ".join(thread.next),
            "wakes": thread.wake_at,
            "queue": thread.queue and thread.queue.name,
            "key": thread.queue and thread.queue.key,
            "priority": (thread.queue and thread.queue.priority) or None,
            "queued since": thread.queue and thread.queue.queued_since,
            "version": thread.version or None,
            "error": thread.error,
        }
    )
    for interrupt in thread.interrupts:
        _heading("Question")
        _print_facts(_question(interrupt), "  ")
    if thread.awaits:
        _heading("Waits for")
        waits = ((w.node, ", ".join(w.signals) or None, w.child, w.deadline) for w in thread.awaits)
        table(("node", "signal", "child", "deadline"), waits, indent="  ")
    if thread.signals:
        _heading("Signals not received")
        signals = ((s.at, s.name, s.id, s.actor, brief(s.value)) for s in thread.signals)
        table(("time", "signal", "id", "actor", "value"), signals, indent="  ")
    if thread.children:
        _heading("Children")
        children = ((c.thread_id, c.graph, c.node, c.end and status(c.end)) for c in thread.children)
        table(("thread", "graph", "node", "end"), children, indent="  ")
    if thread.effects:
        _heading("Effects")
        rows = (
            (x.name, x.key, x.node, status(x.status), x.attempts, x.compensation, outcome)
            for x in thread.effects
            for outcome in [x.reason or x.error or (None if x.result is None else brief(x.result))]
        )
        table(("effect", "key", "node", "status", "attempts", "compensation", "outcome"), rows, indent="  ")
    _print_state(thread.values)
    if commands := list(_next_commands(thread)):
        _heading("To go on")
        table((), ([command] for command in commands), indent="  ")


def _question(interrupt: Interrupt[Any]) -> dict[str, object]:
    return {
        "id": interrupt.id,
        "name": interrupt.name,
        "node": interrupt.node,
        "asks": brief(interrupt.value, 2000),
        "choices": interrupt.choices and brief(interrupt.choices, 2000),
        "schema": interrupt.response_schema and brief(interrupt.response_schema, 2000),
        "deadline": interrupt.deadline,
    } | (_approval(interrupt.approval) if interrupt.approval else {})


def _approval(approval: Approval) -> dict[str, object]:
    return {
        "role": approval.role,
        "excluded": ", ".join(approval.exclude),
        "approvals": f"{len(approval.votes)} of {approval.quorum}",
        "approved by": ", ".join(vote.actor for vote in approval.votes),
    }


def _next_commands(thread: ThreadDetails) -> Iterator[str]:
    id = shlex.quote(thread.thread_id)
    for interrupt in thread.interrupts:
        role = interrupt.approval and interrupt.approval.role
        yield f"foldline answer {id} {interrupt.id} VALUE" + (f" --role {shlex.quote(role)}" if role else "")
    for name in dict.fromkeys(name for wait in thread.awaits for name in wait.signals):
        yield f"foldline signal {id} {shlex.quote(name)} VALUE"
    for effect in thread.effects:
        if effect.status == "in_doubt":
            resolve = f"foldline resolve {shlex.quote(effect.key)} --attempt {effect.attempts}"
            yield from (f"{resolve} --done RESULT", f"{resolve} --not-done")
    if thread.status == "failed":
        yield from (f"foldline retry {id}", f"foldline cancel {id}")


def _print_facts(facts: Mapping[str, object], indent: str = "") -> None:
    rows = ((Styled(name, "dim"), value) for name, value in facts.items() if value not in (None, ""))
    table((), rows, indent=indent)


def _print_state(values: Mapping[str, Any]) -> None:
    if values:
        _heading("State")
        _print_facts({key: brief(value) for key, value in values.items()}, "  ")


def _heading(text: str) -> None:
    say()
    say(Styled(text, "bold"))
