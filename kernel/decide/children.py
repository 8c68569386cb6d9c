"""Parents and children. No commit spans two threads: each rule here may be repeated, and counts once."""

from foldline.kernel.decide import records, runs
from foldline.kernel.errors import StateConflict
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.ids import TRACE
from foldline.kernel.model.thread import Thread
from foldline.kernel.plan.graph import Plan
from foldline.kernel.values import Stored

# On the parent


def spawn(tx: Tx, event: e.ChildSpawned) -> None:
    if event.thread not in tx.thread.children and tx.thread.undo is None:
        records.note(tx, event.task, event)


def confirm_start(tx: Tx, thread_id: str) -> None:
    if (child := tx.thread.children.get(thread_id)) and not child.started:
        tx.emit(e.ChildStarted(thread_id))


def take_end(tx: Tx, thread_id: str, token: str, end: e.End) -> None:
    """An end may follow another, since a failed child can be retried, and an erasure refused."""
    child = tx.thread.children.get(thread_id)
    if child is None or child.spawned.token != token or child.end == end:
        return
    if child.end is None or (child.end.status in ("failed", "erased") and end.status != "erased"):
        tx.emit(e.ChildEnded(thread_id, end))


def confirm_cancels(tx: Tx, told: dict[str, tuple[str, bool]]) -> None:
    if confirmed := [id for id, how in told.items() if tx.thread.to_cancel.get(id) == how]:
        tx.emit(e.ChildrenCancelled(confirmed))


# On the child


def is_child(thread: Thread, token: str) -> bool:
    return thread.parent is not None and thread.parent.link.token == token


def start(tx: Tx, plan: Plan, link: e.ParentLinked, event: e.RunStarted, trace: Stored) -> None:
    thread = tx.thread
    if is_child(thread, link.token) or link.token in thread.forgotten:
        return
    if thread.scopes or thread.erased:
        raise StateConflict(
            f"thread {link.thread} cannot spawn {thread.id}: the log has a thread of that id, which is "
            f"{thread.status}. Give spawn() an unused thread_id, or none"
        )
    tx.emit(link)
    runs.start(tx, plan, event)
    if trace:  # so that its first span is linked to its parent's
        tx.emit(e.Noted(TRACE, [thread.run, trace[1]]))


def prevent_start(tx: Tx, token: str) -> None:
    """A child that is to be cancelled or erased was never started. A stalled process must not start it."""
    if not (tx.thread.scopes or tx.thread.erased):
        why = "its parent ended before it started"
        tx.emit(e.Erased(tx.thread.hash, tx.thread.spent, comment=why, requests=[token]))


def confirm_report(tx: Tx, end: e.End) -> None:
    if tx.thread.parent and tx.thread.parent.unreported == end:
        tx.emit(e.EndReported())
