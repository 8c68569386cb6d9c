"""Starting, claiming, releasing, cancelling and erasing."""

from collections.abc import Sequence

from msgspec.structs import replace

from foldline.kernel.decide import effects
from foldline.kernel.errors import (
    NotFound,
    RequestConflict,
    StateConflict,
    ThreadBlocked,
    ThreadBusy,
    ThreadErased,
    UnknownNode,
)
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.ids import ROOT, request_label
from foldline.kernel.model.index import whole_index
from foldline.kernel.model.thread import Thread
from foldline.kernel.plan.evolving import output_of
from foldline.kernel.plan.graph import Plan
from foldline.kernel.values import Stored


def no_thread(thread_id: str) -> NotFound:
    return NotFound(f"the log has no thread {thread_id}")


def busy(thread_id: str) -> ThreadBusy:
    return ThreadBusy(f"thread {thread_id} is being run by another caller; try again later")


def waits_for_worker(thread_id: str) -> ThreadBusy:
    return ThreadBusy(f"thread {thread_id} has a run that was started and waits for a worker")


def require_unerased(thread: Thread) -> None:
    if thread.erased:
        raise ThreadErased(f"thread {thread.id} was erased; use another thread id")


def require_existing(thread: Thread) -> None:
    require_unerased(thread)
    if not thread.scopes:
        raise no_thread(thread.id)


def require_nodes(plan: Plan, thread: Thread) -> None:
    if missing := plan.missing(thread):
        raise UnknownNode(
            f"thread {thread.id} stands at {', '.join(missing)}, which graph {plan.name} does not have. "
            "If the node has a new name, add it with renamed_from="
        )


def require_withdrawable(thread: Thread, what: str, path: str = ROOT) -> None:
    """Refuses to drop the open step if that would lose track of a call."""
    require_unerased(thread)
    if thread.unsettled and (doubts := thread.doubts()):
        why = f"effect {doubts[0].name} (key {doubts[0].key}) is in doubt. Resolve it first"
    elif thread.undoing:
        why = "it is compensating. Continue it first, with invoke(None, config)"
    elif made := made_in_open_step(thread, path):
        why = f"its open step has made the effect {made}. Continue it with invoke(None, config), or cancel it"
    else:
        return
    raise ThreadBlocked(f"thread {thread.id} cannot take {what}: {why}")


def require_nothing_to_undo(thread: Thread, what: str) -> None:
    """Refuses to replace a run with effects to undo: a cancel of the next would not reach them."""
    if not thread.ended and (made := _undoable(thread)):
        raise ThreadBlocked(
            f"thread {thread.id} cannot take {what}: its run is unfinished, and may have to undo {made}. "
            "Continue it with invoke(None, config), or cancel it"
        )


def _undoable(thread: Thread) -> str | None:
    """Names something that a cancel of the run would undo. A child counts, whatever it has done."""
    if thread.effects and (made := effects.to_undo(thread)):
        return f"the effect {made[0].name} (key {made[0].key})"
    for id, child in thread.children.items():
        if child.follows(thread.run) and not (child.end and child.end.status in ("cancelled", "erased")):
            return f"its child {id}"
    return None


def _require_free_of_parent(thread: Thread, link: e.ParentLinked) -> None:
    """A parent's result and its cancel are of the child's first run."""
    if not thread.ended:
        why = "waits for the end of its run. Continue or cancel that"
    elif link.on_cancel == "cancel" and (made := _undoable(thread)):
        why = f"may have to undo {made}. Use another thread id"
    else:
        return
    raise ThreadBlocked(f"thread {thread.id} cannot take new input: its parent {link.thread} {why}")


def made_in_open_step(thread: Thread, path: str) -> str | None:
    scope = thread.scopes.get(path)
    for task in scope.tasks if scope and thread.under else ():
        for effect in map(thread.effects.__getitem__, thread.under.get(task, ())):
            if effect.state not in ("failed", "void", "reused", "compensated"):
                return f"{effect.name} (key {effect.key})"
    return None


def is_duplicate(thread: Thread, request: str | None, digest: str | None) -> bool:
    earlier = None if request is None else thread.requests.get(request)
    if earlier is not None and earlier.digest != digest:
        raise RequestConflict(
            f"request {request} already ran on thread {thread.id} with other input; use a new request id"
        )
    return earlier is not None


def require_version(plan: Plan, thread: Thread) -> None:
    if (thread.version or 0) > plan.declared_version and thread.graph == plan.name:
        raise ThreadBlocked(
            f"the run of thread {thread.id} was advanced by version {thread.version} of graph {plan.name}, "
            f"and this code is version {plan.declared_version}. After a rollback, use: foldline hand-back"
        )


def use_graph(tx: Tx, plan: Plan) -> None:
    thread = tx.thread
    version = plan.declared_version
    if (
        thread.shape != plan.version
        or thread.graph != plan.name
        or not thread.version == version <= thread.state_version
    ):
        tx.emit(e.GraphUsed(plan.name, plan.version, version, max(plan.migrations) if plan.migrations else 0))
    if thread.parent and not thread.parent.final:
        link = replace(thread.parent.link, output=output_of(plan))
        if link != thread.parent.link:  # a deploy has changed the graph's output
            tx.emit(link)
    if plan.search:
        index_by(tx, plan.search)


def index_by(tx: Tx, keys: Sequence[str]) -> None:
    """Adds keys to those that the thread is indexed by. None is removed, so older code keeps them."""
    if not set(had := tx.thread.search or ()).issuperset(keys):
        tx.emit(e.SearchDeclared(sorted({*had, *keys})))


def require_startable(plan: Plan, thread: Thread) -> None:
    if thread.scopes:
        require_withdrawable(thread, "new input")
        require_nothing_to_undo(thread, "new input")
        if thread.parent and thread.run == 1:
            _require_free_of_parent(thread, thread.parent.link)
        if not thread.spawned.keys().isdisjoint(thread.scopes[ROOT].tasks):
            raise ThreadBlocked(
                f"thread {thread.id} cannot take new input: its open step has spawned a child. "
                "Continue it with invoke(None, config), or cancel it"
            )
        if thread.least_version > plan.declared_version and thread.graph == plan.name:
            raise ThreadBlocked(
                f"thread {thread.id} cannot take new input from version {plan.declared_version} of graph "
                f"{plan.name}: its state is in the schema of version {thread.least_version}. "
                f"After a rollback, use: foldline hand-back --thread {thread.id}"
            )
        if thread.status == "ready" and thread.scopes[ROOT].source == "input":
            raise waits_for_worker(thread.id)


def start(tx: Tx, plan: Plan, event: e.RunStarted) -> None:
    require_startable(plan, tx.thread)
    use_graph(tx, plan)
    tx.emit(event)


def claim(tx: Tx, owner: str, call: str | None = None) -> None:
    tx.emit(e.Claimed(owner, call))
    if tx.thread.unsettled:
        effects.cut_off(tx, "the process ended during the call")


def release(tx: Tx, reason: str = "the run stopped during the call") -> None:
    if tx.thread.unsettled:
        effects.cut_off(tx, reason)
    tx.emit(e.Released())


def release_if_owner(tx: Tx, owner: str) -> None:
    if tx.thread.owner == owner:
        release(tx)


def evict(tx: Tx) -> None:
    """Releases a thread whose owner is dead, without claiming it."""
    if tx.thread.owner:
        release(tx, "the process ended during the call")


def cancel(tx: Tx, actor: str | None, comment: str | None, compensate: bool = True) -> None:
    """With nothing to stop, settle or undo, it is over at once; else whoever runs the thread ends it."""
    thread = tx.thread
    require_existing(thread)
    gives_up = thread.undo and thread.undoing and thread.undo.compensates and not compensate
    if (undo := thread.undo) is not None and not gives_up:
        if compensate != undo.compensates or not (undo.aborted or actor in (None, undo.actor)):
            how = f"aborted: {undo.reason}" if undo.aborted else undo.reason
            raise StateConflict(f"the run of thread {thread.id} was already {how:.300}")
        return
    tx.emit(e.CancelRequested(actor, comment, compensate))
    if not thread.owner and not thread.doubts() and not effects.to_undo(thread):
        effects.close_unfinished(tx)
        tx.emit(e.RunCancelled())


def retry(tx: Tx, actor: str | None, comment: str | None) -> None:
    thread = tx.thread
    require_existing(thread)
    if thread.failure is None:
        raise StateConflict(f"thread {thread.id} is {thread.status}; only a failed thread can be retried")
    tx.emit(e.RetryRequested(actor, comment))


def park(tx: Tx, position: int, failure: Stored) -> bool:
    """Fails a thread that no worker can run, unless it has moved on from this position."""
    thread = tx.thread
    if thread.position != position or not thread.scopes or thread.ended or thread.failure == failure:
        return False
    evict(tx)
    tx.emit(e.RunFailed(failure))
    return True


def erase(tx: Tx, reusable: bool, actor: str | None, comment: str | None) -> bool:
    thread = tx.thread
    if not (thread.scopes or thread.inbox or (thread.erased and reusable)):
        return False
    requests = [] if reusable else sorted(map(request_label, thread.requests))
    tx.emit(
        e.Erased(thread.hash, whole_index(thread)[1], reusable, actor, comment, requests, thread.checkpoints)
    )
    return True
