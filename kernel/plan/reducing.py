"""From a step's writes to what they change in the state."""

from collections.abc import Container, Iterable, Mapping
from copy import copy
from typing import Any, cast

from foldline.kernel import patches
from foldline.kernel.errors import InvalidUpdateError
from foldline.kernel.model.events import Changes
from foldline.kernel.model.ids import START
from foldline.kernel.model.thread import Task, Write, after_writes
from foldline.kernel.patches import MISSING, Append, Set
from foldline.kernel.plan import reducers
from foldline.kernel.plan.evolving import stored_value
from foldline.kernel.plan.graph import Codec, Plan
from foldline.kernel.values import Stored, same

Written = list[tuple[Task, Stored, bool]]
"""The writes to one key, in order: by whom, what, and whether it passes by the reducer."""

_EXTENDS: dict[str | None, type] = {"append": list, "merge": dict}
"""The kinds of reducer that the fold applies by itself, and to what."""


class BadWrite(Exception):
    def __init__(self, task: Task, error: Exception) -> None:
        self.task, self.error = task, error


def changes_of(plan: Plan, codec: Codec, values: Mapping[str, Stored], tasks: Iterable[Task]) -> Changes:
    """Runs the reducers. Raises BadWrite for the task whose write cannot be applied."""
    writers: dict[str, Task] = {}
    reduced: dict[str, Written] = {}
    for task in tasks:
        for name, value, overwrites in task.writes or ():
            if name in plan.reducers:
                reduced.setdefault(name, []).append((task, value, overwrites))
            elif name in writers:
                raise _collision(name, writers[name], task, "Give the key a reducer: Annotated[T, reducer]")
            else:
                writers[name] = task
    changes = _reduced(plan, codec, values, reduced) if reduced else {}
    for name in plan.ephemeral:
        if name in values and name not in writers and name not in reduced:
            changes[name] = "clear"
    return changes


def _reduced(plan: Plan, codec: Codec, values: Mapping[str, Stored], written: dict[str, Written]) -> Changes:
    changes: Changes = {}
    for name, writes in written.items():
        old, reducer = values.get(name, MISSING), plan.reducers[name]
        if type(old) is _EXTENDS.get(kind := plan.reducer_kinds[name]) and _all_plain(type(old), writes):
            changes[name] = cast(Any, kind)
        elif type(old) is list and (added := _added(reducer, codec, old, writes)) is not None:
            changes[name] = "append" if _all_plain(list, writes) else Append(added)
        elif reducer is not reducers.replace or any(write[2] for write in writes):
            base = _first_value(plan, name, codec, values, writes[0][0]) if old is MISSING else old
            new = _reduce(plan, name, codec, base, writes)
            if not codec.exact:
                changes[name] = Set(new)
            elif not same(new, writes[-1][1]):
                patch = patches.diff(old, new)
                changes[name] = "append" if _appends(old, patch, writes) else patch
    return changes


def still_holds(plan: Plan, changes: Changes, tasks: Iterable[Task]) -> bool:
    """Whether a step's changes stay the same with these tasks' writes, since they only append or merge."""
    return all(
        (kind := plan.reducer_kinds.get(name)) in _EXTENDS
        and changes.get(name) == kind
        and _all_plain(_EXTENDS[kind], [(task, value, overwrites)])
        for task in tasks
        for name, value, overwrites in task.writes or ()
    )


def with_writes(
    plan: Plan,
    codec: Codec,
    values: dict[str, Stored],
    task: Task,
    writes: Iterable[Write],
    reducing: Container[str],
) -> dict[str, Stored]:
    """The state as if only this task had run in the step. Only the keys in `reducing` are reduced."""
    seen, reduced = values.copy(), []
    for name in plan.ephemeral:
        seen.pop(name, None)
    for write in writes:
        if write[0] in reducing:
            reduced.append(write)
        else:
            seen[write[0]] = write[1]
    return _after(plan, codec, seen, Task(task.id, task.node, writes=reduced), reducing) if reduced else seen


def _after(
    plan: Plan, codec: Codec, values: dict[str, Stored], task: Task, keys: Container[str]
) -> dict[str, Stored]:
    changes = changes_of(plan, codec, values, (task,))
    return after_writes(values, (task,), {name: changes[name] for name in changes if name in keys})


def _first_value(plan: Plan, name: str, codec: Codec, values: Mapping[str, Stored], writer: Task) -> Stored:
    """What the first write to a key is reduced with. An input takes the place of the schema's default."""
    key, former = plan.keys[name], stored_value(plan, values, name)
    make = key.initial if writer.node == START else key.default or key.initial
    return codec.freeze(make()) if former is MISSING and make and name not in plan.initials else former


def _all_plain(kind: type, writes: Written) -> bool:
    return all(type(value) is kind and not overwrites for _, value, overwrites in writes)


def _added(reducer: Any, codec: Codec, old: list[Stored], writes: Written) -> list[Stored] | None:
    """The written items, if the reducer is known to do nothing but append them."""
    only_adds = getattr(reducer, "only_adds", None) if codec.exact else None
    if not (only_adds or reducer is reducers.append) or any(write[2] for write in writes):
        return None
    items = [item for _, value, _ in writes for item in (value if isinstance(value, list) else (value,))]
    return None if only_adds and not only_adds(old, items) else items


def _appends(old: Stored, patch: patches.Patch, writes: Written) -> bool:
    """Whether the patch only repeats the writes, which are stored already."""
    if type(patch) is not Append or type(old) is not list or not _all_plain(list, writes):
        return False
    written = [item for _, value, _ in writes for item in value]
    return len(written) == len(patch.items) and all(map(same, patch.items, written))


def _reduce(plan: Plan, name: str, codec: Codec, old: Any, writes: Written) -> Stored:
    overwrites = [write for write in writes if write[2]]
    if len(overwrites) > 1:
        advice = "Only one write of a step can be an Overwrite"
        raise _collision(name, overwrites[0][0], overwrites[1][0], advice)
    if overwrites:
        return overwrites[0][1]
    task, reducer = writes[0][0], plan.reducers[name]
    try:
        if codec.exact and (on_stored := getattr(reducer, "stored_reducer", None)):
            join = getattr(reducer, "joins_writes", None) if len(writes) > 1 else None
            if join and (joined := join([write[1] for write in writes])) is not None:
                return on_stored(old, joined)
            for task, value, _ in writes:  # noqa: B007 - the task is blamed below
                old = on_stored(old, value)
            return old
        total = old if old is MISSING else codec.thaw(old)
        if total is old and isinstance(old, list | dict | set):
            total = copy(old)  # a reducer may work in place, and it runs for a router as well
        for task, value, _ in writes:  # noqa: B007
            new = codec.thaw(value)
            if (
                plan.reducer_kinds[name] == "merge"
                and type(total) is type(new) is dict
                and total is not writes[0][1]
            ):
                total |= new  # a copy for each write would make a fan-out quadratic
            else:
                total = new if total is MISSING else reducer(total, new)
        return codec.freeze(total)
    except Exception as error:
        error.add_note(f"while the reducer of {name!r} applied a write of node {task.node}")
        raise BadWrite(task, error) from None


def _collision(name: str, first: Task, second: Task, advice: str) -> BadWrite:
    who = f"nodes {first.node} and {second.node} both"
    if first.node == second.node:
        who = f"node {first.node} twice" if first is second else f"two tasks of node {first.node}"
    return BadWrite(second, InvalidUpdateError(f"{who} wrote {name!r} in one step. {advice}"))
