"""Erasing by thread and by request."""

from collections.abc import Callable, Iterator
from itertools import chain

from foldline._maintenance.erasing_damaged import erase_damaged
from foldline._maintenance.reports import Erasure
from foldline.kernel.decide import no_thread, runs
from foldline.kernel.errors import LogDamaged, NotFound, ThreadBlocked
from foldline.kernel.log import EventStore, edit
from foldline.kernel.model import Thread, request_label, reuse_label, whole_index
from foldline.kernel.model import events as e

Who = tuple[str | None, str | None]


def erase_thread(event_store: EventStore, thread_id: str, who: Who, force: bool = False) -> Erasure:
    def require(thread: Thread) -> None:
        if not thread.position:
            raise no_thread(thread.id)

    return _erase(event_store, [thread_id], who, require)


def erase_request(
    event_store: EventStore,
    request_id: str,
    candidates: list[str],
    who: Who,
    with_others: bool,
    force: bool = False,
) -> Erasure:
    """A thread's later state is made from its earlier requests, so only whole threads can be erased."""

    def require(thread: Thread) -> None:
        if not with_others and (others := sorted(_requests(thread) - {request_id})):
            raise ThreadBlocked(
                f"request {request_id} shares thread {thread.id} with {len(others)} more, such as "
                f"{others[0]}, and a thread is erased whole. To erase those too, "
                "pass with_others=True or --with-others"
            )

    found = []
    for thread_id in candidates:
        try:
            thread = event_store.load(thread_id).thread
        except LogDamaged as error:
            if not with_others:
                raise ThreadBlocked(
                    f"request {request_id} may share thread {thread_id} with others, and {error}. "
                    "To erase it whole, pass with_others=True or --with-others"
                ) from None
            found.append(thread_id)
            continue
        erased = thread.erased and (request_id == thread_id or request_label(request_id) in thread.forgotten)
        if erased or request_id in _requests(thread):
            require(thread)
            found.append(thread_id)
    if not found:
        raise NotFound(f"the log has no request {request_id}")
    return _erase(event_store, found, who, require)


def delete_thread(event_store: EventStore, thread_id: str, force: bool = False) -> None:
    """Erases the thread, if there is one, and frees its id."""
    edit(event_store, thread_id, lambda thread, now: runs.erase(thread, True, None, None))


def _requests(thread: Thread) -> set[str]:
    return {*thread.requests, thread.id} if thread.runs > len(thread.requests) else {*thread.requests}


def _erase(
    event_store: EventStore, thread_ids: list[str], who: Who, require: Callable[[Thread], None]
) -> Erasure:
    claims: set[str] = set()

    def decide(thread: Thread, now: int) -> Iterator[e.Event]:
        require(thread)
        claims.update(whole_index(thread)[1])
        yield from runs.erase(thread, False, *who)

    for thread_id in thread_ids:
        try:
            edit(event_store, thread_id, decide)
        except LogDamaged:
            claims.update(erase_damaged(event_store, thread_id, *who))
    holders = (event_store.with_retry(event_store.backend.labelled, reuse_label(claim)) for claim in claims)
    return Erasure(thread_ids, sorted(set(chain.from_iterable(holders))))
