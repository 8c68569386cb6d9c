"""Folds of the links between a parent and its children, and of what each has yet to tell the other."""

from msgspec.structs import replace

from foldline.kernel.model import events as e
from foldline.kernel.model.fold.table import folds
from foldline.kernel.model.ids import ROOT, call_id
from foldline.kernel.model.thread import Child, Parent, Thread, around


@folds
def child_spawned(thread: Thread, event: e.ChildSpawned, at: int) -> None:
    thread.children[event.thread] = Child(event, thread.run)
    thread.unfinished_children += 1
    for outer in (call_id(event.task, event.slot), *around(thread, event.task)):
        thread.spawned.setdefault(outer, []).append(event.thread)


@folds
def child_started(thread: Thread, event: e.ChildStarted, at: int) -> None:
    thread.children[event.thread] = replace(thread.children[event.thread], started=True)


@folds
def child_ended(thread: Thread, event: e.ChildEnded, at: int) -> None:
    _end(thread, replace(thread.children[event.thread], started=True), event.end)


def _end(thread: Thread, child: Child, end: e.End) -> None:
    thread.unfinished_children -= child.end is None
    thread.children[child.spawned.thread] = replace(child, end=end)


def cancel_children(thread: Thread, compensate: bool) -> None:
    """From now on they count as cancelled, even those that were done and whose effects will be undone."""
    for id, child in thread.children.items():
        if child.follows(thread.run) and (compensate or not (child.end and child.end.status == "done")):
            thread.to_cancel[id] = child.spawned.token, compensate
            _end(thread, child, e.End("cancelled"))


@folds
def children_cancelled(thread: Thread, event: e.ChildrenCancelled, at: int) -> None:
    for id in event.threads:
        del thread.to_cancel[id]


@folds
def parent_linked(thread: Thread, event: e.ParentLinked, at: int) -> None:
    thread.parent = replace(thread.parent, link=event) if thread.parent else Parent(event)


def note_end(thread: Thread, parent: Parent) -> None:
    """The status has changed. The end is kept until it is reported, whatever becomes of the thread."""
    if not parent.final and (end := end_of(thread, parent.link.output)):
        thread.parent = Parent(parent.link, end, end.status != "failed")


def end_of(thread: Thread, output: e.Output) -> e.End | None:
    if thread.status == "done":
        stored, keys, bare = thread.scopes[ROOT].values, output.keys, output.bare
        renamed = {key: stored[old] for old, key in reversed(output.aliases.items()) if old in stored}
        values = output.defaults | renamed | stored
        return e.End("done", values.get(bare) if bare else {k: values[k] for k in keys if k in values})
    if thread.status == "failed":
        return e.End("failed", thread.failure)
    return e.End("cancelled", thread.undo.reason) if thread.status == "cancelled" and thread.undo else None


@folds
def end_reported(thread: Thread, event: e.EndReported, at: int) -> None:
    assert thread.parent is not None
    thread.parent = replace(thread.parent, unreported=None)
