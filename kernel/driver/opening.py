"""From a caller's input to the first commit of its call, and waiting for an owner to let go or die."""

from typing import Any

from msgspec.structs import replace

from foldline.kernel.concurrency.executor import Executor
from foldline.kernel.control import UNSET, Command
from foldline.kernel.decide import runs
from foldline.kernel.decide.opening import Opening
from foldline.kernel.driver.context import RunState
from foldline.kernel.driver.settings import Settings
from foldline.kernel.errors import EmptyInputError, InvalidArgument, InvalidUpdateError
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.ids import ROOT, checked_id
from foldline.kernel.model.thread import Scope
from foldline.kernel.plan.graph import Codec, Plan
from foldline.kernel.plan.migrations import migration, renamed_writes
from foldline.kernel.plan.updates import Signature, amendment, as_task, input_of
from foldline.kernel.plan.writes import pairs_of
from foldline.kernel.values import digest, freeze

Request = tuple[str | None, str | None]
"""A run's request id, and the digest of its input, by which a duplicate is known."""


def identify(plan: Plan, settings: Settings, input: Any) -> Request:
    request = settings.request_id
    named = input if type(input) is dict else dict(pairs_of(plan, input, "the input"))
    if request is None and named.get("request_id") is not None:
        request = checked_id(named["request_id"], "request id")
    if request is None:
        return None, None
    keys, untracked = plan.input.keys, plan.untracked
    given = {
        key: value
        for key, value in pairs_of(plan, input, "the input")
        if key in keys and key not in untracked
    }
    return request, digest(freeze(given))


def opening_of(plan: Plan, settings: Settings, input: Any, owner: str, logged: bool) -> Opening:
    who = settings.actor, settings.comment
    if input is None:
        if not logged:
            raise EmptyInputError("there is no input, and nothing to continue: the graph has no log")
        return Opening("continue", owner, who=who, interactive=settings.interactive, run=settings.run)
    if not isinstance(input, Command):
        return Opening(
            "input", owner, UNSET, False, identify(plan, settings, input) if logged else (None, None), who
        )
    opening = Opening(
        "command", owner, UNSET, input.update is not None or input.goto != (), (None, None), who
    )
    if opening.edits and input.graph is not None:
        raise InvalidUpdateError("a Command given as input cannot name a graph")
    if input.resume is UNSET:
        return opening
    if not logged:
        raise InvalidArgument("Command(resume=...) needs a log: compile the graph with a checkpointer")
    return replace(opening, resume=freeze(input.resume), roles=settings.roles)


def use_code(tx: Tx, plan: Plan, who: Signature = (None, None)) -> None:
    """Logs that this code advances the thread, and first brings its state to the code's schema."""
    if plan.migrations:
        tx.emit_all(migration(plan, tx.thread, who))
    if plan.has_aliases:
        tx.emit_all(renamed_writes(plan, tx.thread))
    runs.use_graph(tx, plan)


def new_run(
    tx: Tx, plan: Plan, codec: Codec, settings: Settings, input: Any, request: Request
) -> e.RunStarted:
    """The event for `runs.start`. The state of an earlier run is brought to this code's schema."""
    if scopes := tx.thread.scopes:
        runs.require_startable(plan, tx.thread)  # before a migration applies any pending input
        use_code(tx, plan)
    writes, defaults = input_of(plan, codec, scopes[ROOT].values if scopes else {}, input)
    return e.RunStarted(writes, *request, defaults, settings.logged, settings.actor, settings.comment)


def edit_state(tx: Tx, plan: Plan, codec: Codec, given: Command[Any], who: Signature) -> None:
    """The update and the goto of a Command that is given as input."""
    scope = tx.thread.scopes.get(ROOT, Scope())
    edit = as_task(plan, codec, scope.values, "Command", Command(update=given.update, goto=given.goto))
    tx.emit_all(amendment(plan, codec, scope, ROOT, edit, who))


async def is_dead(
    run: RunState, executor: Executor, store: EventStore, settings: Settings, owner: str
) -> bool:
    """True if the owner is dead, False if it has let go, and ThreadBusy if it shows that it lives.

    A live owner renews its lease within a second; a dead one's runs out.
    """
    leases, busy = store.leases, runs.busy(settings.thread_id)
    if leases.is_local(owner):
        if settings.interactive:
            leases.preempt(owner)
        if owner in leases.active:
            raise busy
        return True
    first = lease = await run.io(executor, store.with_retry, leases.lease_of, owner)
    while first and lease:
        if lease.expires_at != first.expires_at or not settings.interactive:
            raise busy
        await executor.sleep(store.clock, min(0.05, leases.interval))
        head = await run.io(executor, store.head, settings.thread_id)
        if head is None or head.owner != owner:
            return False
        lease = await run.io(executor, store.with_retry, leases.lease_of, owner)
    return True
