"""Starting, claiming, releasing, cancelling and erasing."""

from collections.abc import Iterator, Mapping
from typing import Any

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
from foldline.kernel.model.ids import ROOT, path_of, request_label
from foldline.kernel.model.index import whole_index
from foldline.kernel.model.thread import Thread
from foldline.kernel.plan.graph import Codec, Plan
from foldline.kernel.plan.writes import pairs_of, writes_of
from foldline.kernel.values import Stored


def no_thread(thread_id: str) -> NotFound:
    return NotFound(f"the log has no thread {thread_id}")


def busy(thread_id: str) -> ThreadBusy:
    return ThreadBusy(f"thread {thread_id} is being run by another caller; try again later")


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
    """Dropping the open step must not lose track of a call."""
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


def made_in_open_step(thread: Thread, path: str) -> str | None:
    scope = thread.scopes.get(path)
    if scope is None or not scope.tasks or not thread.effects:
        return None
    depth = path.count("|") + 1 if path else 0
    for effect in thread.effects.values():
        if effect.run != thread.run or effect.state in ("failed", "void", "reused", "compensated"):
            continue
        task = effect.task
        kept = thread.scopes.get(path_of(task))
        while kept and kept.call and not task.startswith(kept.call.rpartition("/")[0]):
            task = kept.call  # a subgraph that keeps its state belongs to the task that last called it
            kept = thread.scopes.get(path_of(task))
        parts = task.split("|")[: depth + 1]
        node, _, visit = parts[-1].partition(":")
        if "|".join([*parts[:-1], f"{node}:{visit.partition('/')[0]}"]) in scope.tasks:
            return f"{effect.name} (key {effect.key})"
    return None


def is_duplicate(thread: Thread, request: str | None, digest: str | None) -> bool:
    earlier = None if request is None else thread.requests.get(request)
    if earlier is not None and earlier.digest != digest:
        raise RequestConflict(
            f"request {request} already ran on thread {thread.id} with other input; use a new request id"
        )
    return earlier is not None


def input_of(
    plan: Plan, codec: Codec, values: Mapping[str, Stored], input: Any
) -> tuple[e.Writes, dict[str, Stored]]:
    """The writes of START, and first values for the keys with reducers that have none yet."""
    pairs = [pair for pair in pairs_of(plan, input, "the input") if pair[0] in plan.input.keys]
    defaults = {key: codec.freeze(make()) for key, make in plan.initials.items() if key not in values}
    return writes_of(plan, codec, values, pairs, "the input"), defaults


def use_graph(plan: Plan, thread: Thread) -> Iterator[e.Event]:
    if thread.shape != plan.version or thread.graph != plan.name:
        yield e.GraphUsed(plan.name, plan.version)


def evict(thread: Thread) -> Iterator[e.Event]:
    """The owner is dead, and nobody takes its place."""
    if thread.owner:
        yield from release(thread, "the process ended during the call")


def claim(thread: Thread, owner: str) -> Iterator[e.Event]:
    yield e.Claimed(owner)
    if thread.unsettled:
        yield from effects.cut_off(thread, "the process ended during the call")


def release(thread: Thread, reason: str = "the run stopped during the call") -> Iterator[e.Event]:
    if thread.unsettled:
        yield from effects.cut_off(thread, reason)
    yield e.Released()


def cancel(thread: Thread, actor: str | None, comment: str | None) -> Iterator[e.Event]:
    """With nothing to stop, settle or undo, it is over at once; else whoever runs the thread ends it."""
    require_existing(thread)
    if thread.undo is not None:
        return
    yield e.CancelRequested(actor, comment)
    if not thread.owner and not thread.doubts() and not effects.to_undo(thread):
        yield from effects.close_unfinished(thread)
        yield e.RunCancelled()


def retry(thread: Thread, actor: str | None, comment: str | None) -> Iterator[e.Event]:
    require_existing(thread)
    if thread.failure is None:
        raise StateConflict(f"thread {thread.id} is {thread.status}; only a failed thread can be retried")
    yield e.RetryRequested(actor, comment)


def erase(thread: Thread, reusable: bool, actor: str | None, comment: str | None) -> Iterator[e.Event]:
    if thread.scopes or (thread.erased and reusable):
        requests = [] if reusable else sorted(map(request_label, thread.requests))
        yield e.Erased(thread.hash, whole_index(thread)[1], reusable, actor, comment, requests)
