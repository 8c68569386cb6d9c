"""Changing a thread from outside: forks and edits of its state. The log itself is never rewritten."""

from msgspec.structs import replace

from foldline.kernel.decide import runs
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.ids import is_kept_within
from foldline.kernel.model.thread import Thread


def stands_at(thread: Thread, checkpoint: int | None) -> bool:
    """Whether going on from this checkpoint needs no fork. A finished subgraph keeps an old one."""
    return any(
        s.checkpoint == checkpoint and (s.tasks or s.breakpoint or not path)
        for path, s in thread.scopes.items()
    )


def fork(tx: Tx, event: e.Forked, marked: bool) -> None:
    """A fork that nothing else follows is `marked` by a checkpoint, so that history shows its branch."""
    runs.require_withdrawable(tx.thread, "a fork")
    if event.run != tx.thread.run:
        runs.require_nothing_to_undo(tx.thread, "a fork of an earlier run")
    held = [signal.number for each in tx.thread.received.values() for signal in each.values()]
    if (
        sum(number > event.signals for number in (*tx.thread.inbox, *held))
        != tx.thread.signals - event.signals
    ):
        raise runs.busy(tx.thread.id)  # it has consumed a signal since the fork was made
    tx.emit(event)
    if marked:
        tx.emit(e.StateUpdated({}, source="fork"))


def replace_step(tx: Tx, event: e.StateUpdated, visits: dict[str, dict[str, int]] | None = None) -> None:
    """`visits` are the counts, by path, to go back to. Subgraphs that keep their state are called anew."""
    runs.require_withdrawable(tx.thread, "an update as a node", event.path)
    kept = {
        path: visits.get(path, {}) if visits else scope.visits.copy()
        for path, scope in tx.thread.scopes.items()
        if is_kept_within(path, event.path)
    }
    event = replace(event, visits=visits[event.path] if visits else None, kept=kept)
    tx.emit(replace(event, next=[]) if tx.thread.ended == "cancelled" else event)


def has_begun(thread: Thread, path: str) -> bool:
    """Whether the open step has anything to lose: a question, a finished task, a subgraph or an effect."""
    scope = thread.scopes.get(path)
    if scope is None:
        return False
    ran = any(task.waits or task.state != "open" for task in scope.tasks.values())
    return bool(ran or scope.children or runs.made_in_open_step(thread, path))
