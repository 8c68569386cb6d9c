"""Erasing by thread and by request. Unless forced, a run that is unfinished and has made calls is kept."""

from collections.abc import Callable
from itertools import chain

from foldline._maintenance.erasing_damaged import erase_damaged
from foldline._maintenance.families import Check, Who, cancelling_parent, erase_family, member_of
from foldline._maintenance.reports import Erasure
from foldline.kernel.decide import no_thread, to_undo
from foldline.kernel.errors import LogDamaged, NotFound, ThreadBlocked
from foldline.kernel.log import EventStore
from foldline.kernel.model import Thread, request_label, reuse_label, whole_index

_FORCE = "To erase it anyway, pass force=True or --force"


def _require_known(thread: Thread) -> None:
    if not thread.position:
        raise no_thread(thread.id)


def erase_thread(
    event_store: EventStore,
    thread_id: str,
    who: Who,
    force: bool,
    require: Callable[[Thread], None] = _require_known,
) -> Erasure:
    return _erase(event_store, [thread_id], who, require, force)


def erase_request(
    event_store: EventStore,
    request_id: str,
    candidates: list[str],
    who: Who,
    with_others: bool,
    force: bool,
) -> Erasure:
    """A thread's later state is made from its earlier requests, so only whole threads can be erased."""

    def require(thread: Thread) -> None:
        if not with_others and (others := sorted(_requests(thread) - {request_id})):
            raise ThreadBlocked(
                f"request {request_id} shares thread {thread.id} with {len(others)} more, such as "
                f"{others[0]}, and a thread is erased whole. To erase those too, "
                "pass with_others=True or --with-others"
            )

    found, require_no_open_calls = [], open_calls_check(event_store, force)
    for thread_id in candidates:
        try:
            thread = event_store.load(thread_id).thread
        except LogDamaged as error:
            if not with_others:
                raise ThreadBlocked(
                    f"request {request_id} may share thread {thread_id} with others, and {error}. "
                    "To erase it whole, pass with_others=True or --with-others"
                ) from None
            if not force:
                _require_finished_head(event_store, thread_id)
            found.append(thread_id)
            continue
        erased = thread.erased and (request_id == thread_id or request_label(request_id) in thread.forgotten)
        if erased or request_id in _requests(thread):
            require(thread)
            require_no_open_calls(thread)  # for all threads, before the first is erased
            found.append(thread_id)
    if not found:
        raise NotFound(f"the log has no request {request_id}")
    return _erase(event_store, found, who, require, force)


def delete_thread(event_store: EventStore, thread_id: str, force: bool) -> None:
    """Erases the thread, if there is one, and frees its id."""
    erase_family(event_store, thread_id, open_calls_check(event_store, force), (None, None), reusable=True)


def open_calls_check(event_store: EventStore, force: bool) -> Check:
    """Refuses a thread that holds the only record from which a run could be finished or compensated."""
    known: dict[str, str | None] = {}  # so that a long chain of children is walked once

    def unfinished_ancestor(thread: Thread) -> str | None:
        member = member_of(thread)
        while member.id not in known:
            parent = cancelling_parent(event_store, member)
            if parent is None or not parent.is_finished:
                known[member.id] = parent.id if parent else None
            else:
                member = parent
        return known.setdefault(thread.id, known[member.id])

    def check(thread: Thread) -> None:
        _require_no_open_calls(thread)
        if (made := to_undo(thread)) and (ancestor := unfinished_ancestor(thread)):
            raise ThreadBlocked(
                f"thread {thread.id} has made the call {made[0].name} (key {made[0].key}) for thread "
                f"{ancestor}, which is unfinished and may have to undo it. "
                f"Let {ancestor} finish, or cancel it, before you erase it. {_FORCE}"
            )

    return (lambda thread: None) if force else check


def _require_no_open_calls(thread: Thread) -> None:
    for effect in thread.effects.values():
        made = effect.state == "completed" and effect.run == thread.run and effect.undoes is None
        if effect.unknown or (made and not thread.ended):
            verb = "may have made" if effect.unknown else "has made"
            raise ThreadBlocked(
                f"thread {thread.id} is {thread.status}, and {verb} the call {effect.name} "
                f"(key {effect.key}). Let it finish, or cancel it, before you erase it. {_FORCE}"
            )


def _require_finished_head(event_store: EventStore, thread_id: str) -> None:
    """A damaged thread cannot be folded, so only the index tells whether it has finished."""
    head = event_store.head(thread_id)
    if head is not None and head.status not in ("done", "cancelled", "erased"):
        raise ThreadBlocked(
            f"thread {thread_id} is damaged and unfinished, and may have made calls. {_FORCE}"
        )


def _requests(thread: Thread) -> set[str]:
    return {*thread.requests, thread.id} if thread.runs > len(thread.requests) else {*thread.requests}


def _erase(
    event_store: EventStore, thread_ids: list[str], who: Who, require: Callable[[Thread], None], force: bool
) -> Erasure:
    claims: set[str] = set()
    require_no_open_calls = open_calls_check(event_store, force)

    def check(thread: Thread) -> None:
        require(thread)
        require_no_open_calls(thread)
        claims.update(whole_index(thread)[1])

    def damaged(thread_id: str) -> None:
        if not force:
            _require_finished_head(event_store, thread_id)
        claims.update(erase_damaged(event_store, thread_id, *who))

    erased = dict.fromkeys(thread_ids)
    for thread_id in thread_ids:
        erased |= dict.fromkeys(erase_family(event_store, thread_id, check, who, erase_damaged=damaged))
    holders = (event_store.with_retry(event_store.backend.labelled, reuse_label(claim)) for claim in claims)
    return Erasure([*erased], sorted(set(chain.from_iterable(holders))))
