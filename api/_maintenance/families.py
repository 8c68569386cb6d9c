"""Erasing a thread together with all that it has spawned. Whatever erases goes through `erase_family`."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from foldline.kernel.decide import children, runs
from foldline.kernel.errors import LogDamaged
from foldline.kernel.log import EventStore, edit
from foldline.kernel.model import Thread, Tx
from foldline.kernel.model import events as e

Who = tuple[str | None, str | None]
Check = Callable[[Thread], object]


class Member(NamedTuple):
    """A thread, and its link to its parent."""

    id: str
    is_finished: bool
    link: e.ParentLinked | None


def member_of(thread: Thread) -> Member:
    return Member(thread.id, bool(thread.ended), thread.parent.link if thread.parent else None)


def cancelling_parent(store: EventStore, member: Member) -> Member | None:
    """The thread's parent, if a cancel of the parent's latest run would undo the thread's effects too."""
    if (link := member.link) is None:
        return None

    def if_cancelling(parent: Thread) -> Member | None:
        child = parent.children.get(member.id)
        if not (child and child.spawned.token == link.token and child.follows(parent.run)):
            return None
        return member_of(parent) if parent.undo is None or member.id in parent.to_cancel else None

    with suppress(LogDamaged):  # a damaged thread cannot be cancelled
        return store.look(link.thread, if_cancelling)
    return None


def family_of(
    store: EventStore, thread_id: str, check: Check, *, damaged_too: bool = False
) -> dict[str, str]:
    """The thread and its descendants, each after its parent and with the token of its link.

    `check` sees each that exists. A thread that only has the id that a spawn asked for is left out.
    """

    def visit(token: str, thread: Thread) -> dict[str, str] | None:
        if token and not children.is_child(thread, token):
            return None if thread.scopes or thread.erased else {}
        check(thread)
        return {id: child.spawned.token for id, child in thread.children.items()}

    found, pending = {}, [(thread_id, "")]
    while pending:
        id, token = pending.pop()
        try:
            spawned = store.look(id, partial(visit, token))
        except LogDamaged:
            if not damaged_too:
                raise
            spawned = {}
        if spawned is not None:
            found[id] = token
            pending += spawned.items()
    return found


def erase_family(
    store: EventStore,
    thread_id: str,
    check: Check,
    who: Who,
    *,
    reusable: bool = False,
    erase_damaged: Callable[[str], object] | None = None,
) -> list[str]:
    """Erases the thread and its descendants, and gives their ids.

    `check` refuses by raising. It sees every thread before the first is erased, and each again in its
    commit. Children go first, so that after a crash the rest can still be found.
    """
    seen: set[str] = set()
    erased: dict[str, None] = {}
    parents: dict[str, tuple[e.ParentLinked, e.End]] = {}

    def survey(thread: Thread) -> None:
        check(thread)
        seen.update(thread.children)
        if thread.id == thread_id and thread.parent:
            parents[thread.id] = thread.parent.link, thread.parent.unreported or e.End("erased")

    def decide(tx: Tx, token: str) -> bool | None:
        """None if the thread has spawned another child since it was surveyed."""
        if token and not children.is_child(tx.thread, token):
            children.prevent_start(tx, token)
            return False
        check(tx.thread)
        return runs.erase(tx, reusable, *who) if seen.issuperset(tx.thread.children) else None

    while True:
        family = family_of(store, thread_id, survey, damaged_too=erase_damaged is not None)
        for link, end in parents.values():  # it would wait for ever
            edit(store, link.thread, children.take_end, thread_id, link.token, end)
        for id, token in reversed(family.items()):
            try:
                outcome = edit(store, id, decide, token)
            except LogDamaged:
                if erase_damaged is None:
                    raise
                erase_damaged(id)
                outcome = True
            if outcome is None:
                break
            if outcome:
                erased[id] = None
        else:
            return [*reversed(erased)]
