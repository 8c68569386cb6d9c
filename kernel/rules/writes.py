"""From what a node returned to writes and targets, and from a step's writes to the next state."""

import operator
from collections.abc import Hashable, Iterable, Mapping
from itertools import chain
from typing import Any

from foldline.kernel import patches
from foldline.kernel.control import UNSET, Command, Overwrite, Send, TimeoutPolicy
from foldline.kernel.errors import InvalidUpdateError, LimitExceeded, UnknownNode, UnstorableValue
from foldline.kernel.events import Changes, Sent, Target, Writes
from foldline.kernel.names import END, START
from foldline.kernel.patches import MISSING, Append, Set
from foldline.kernel.plan import EXACT, Codec, Node, Plan, Router, View
from foldline.kernel.thread import Task
from foldline.kernel.values import ATOMS, Stored, same


class ParentCommand(BaseException):
    """Carries a `Command(graph=Command.PARENT)` out of a subgraph, past any `except Exception`."""

    def __init__(self, command: Command[Any]) -> None:
        self.command = command


class BadWrite(Exception):
    def __init__(self, task: Task, error: Exception) -> None:
        self.task, self.error = task, error


def read(plan: Plan, codec: Codec, view: View, values: Mapping[str, Stored], steps_left: int = 0) -> Any:
    """A private copy of the state. What the reader provably never looks at is not copied."""
    state = {}
    reads = view.reads
    for key in view.keys:
        if key in values:
            value = values[key]
            if type(value) in ATOMS:
                state[key] = value
            elif reads is None or key in reads:
                state[key] = codec.thaw(value)
        elif key in plan.initials:
            state[key] = plan.initials[key]()
    for key, compute in view.managed:
        state[key] = compute(steps_left)
    return state if view.build is None else view.build(state)


def pairs_of(plan: Plan, update: Any, who: str) -> Iterable[tuple[str, Any]]:
    if isinstance(update, Mapping):
        return update.items()
    if update is None:
        return ()
    if isinstance(update, list | tuple) and all(type(p) is tuple and len(p) == 2 for p in update):
        return update
    kind = type(update)
    fields = next(filter(None, (getattr(kind, name, None) for name in _FIELD_LISTS)), None)
    if fields is None:
        raise InvalidUpdateError(f"{who} must be a dict of updates, a Command or None, not {update!r:.80}")
    pairs = [(key, getattr(update, key)) for key in fields if key in plan.keys]
    given = getattr(update, "model_fields_set", None)
    if given is None:
        return pairs
    # A None that a pydantic model got only by default is no write.
    return [(key, value) for key, value in pairs if value is not None or key in given]


_FIELD_LISTS = ("__pydantic_fields__", "__dataclass_fields__", "__struct_fields__")


def writes_of(
    plan: Plan, codec: Codec, values: Mapping[str, Stored], pairs: Iterable[tuple[str, Any]], who: str
) -> Writes:
    """Keys that the state does not have are dropped, as LangGraph drops them."""
    writes: Writes = []
    for name, value in pairs:
        key = plan.keys.get(name)
        if key is None:
            continue
        if type(value) is dict and len(value) == 1 and "__overwrite__" in value:
            value = Overwrite(value["__overwrite__"])
        try:
            if type(value) is Overwrite:
                writes.append((name, patches.Overwrite(codec.freeze(value.value))))
                continue
            new = codec.freeze(value if key.prepare is None else key.prepare(value))
        except (UnstorableValue, LimitExceeded) as error:
            raise type(error)(f"{who} has a value for {name!r} that cannot be logged: {error}") from None
        old = values.get(name, MISSING)
        repeats_old = key.reducer is None or (type(old) is type(new) is list and 0 < len(old) <= len(new))
        writes.append((name, codec.diff(old, new) if repeats_old and old is not MISSING else Set(new)))
    return writes


def targets_of(plan: Plan, codec: Codec, goto: Any, who: str) -> list[Target]:
    targets: list[Target] = []
    for target in goto if isinstance(goto, list | tuple) else (goto,):
        sent = isinstance(target, Send)
        name = target.node if sent else target
        node = plan.nodes.get(name) if isinstance(name, str) and name != START else None
        if node is None:
            if name == END and not sent:
                continue
            known = ", ".join(sorted(plan.nodes.keys() - {START}))
            raise UnknownNode(f"{who} leads to {name!r}, which is not a node. The nodes are: {known}")
        if sent:
            timeout = codec.freeze(TimeoutPolicy.coerce(target.timeout))
            targets.append(Sent(node.name, codec.freeze(target.arg), timeout))
        else:
            targets.append(node.name)
    return targets


def routed(plan: Plan, codec: Codec, node: Node, router: Router, chosen: Any) -> list[Target]:
    who = f"router {router.action.name} after {node.name}"
    if (paths := router.paths) is not None:
        choices = chosen if isinstance(chosen, list | tuple) else (chosen,)
        for choice in choices:
            if not isinstance(choice, Send) and not (isinstance(choice, Hashable) and choice in paths):
                raise UnknownNode(f"{who} returned {choice!r}, which is not in its path map: {list(paths)}")
        chosen = [choice if isinstance(choice, Send) else paths[choice] for choice in choices]
    return targets_of(plan, codec, chosen, who)


def result_of(
    plan: Plan, codec: Codec, values: Mapping[str, Stored], result: Any, node: str
) -> tuple[Writes, list[Target]]:
    who = f"the result of node {node}"
    if type(result) is dict:
        return writes_of(plan, codec, values, result.items(), who), []
    several = isinstance(result, list | tuple) and any(isinstance(part, Command) for part in result)
    writes: Writes = []
    goto: list[Target] = []
    for part in result if several else (result,):
        if isinstance(part, Command):
            if part.graph == Command.PARENT:
                raise ParentCommand(Command(update=part.update, goto=part.goto))
            if part.resume is not UNSET:
                raise InvalidUpdateError(f"{who} has resume=, which only a caller can give")
            goto += targets_of(plan, codec, part.goto, f"the goto of node {node}")
            part = part.update
        writes += writes_of(plan, codec, values, pairs_of(plan, part, who), who)
    return writes, goto


def changes_of(plan: Plan, codec: Codec, values: Mapping[str, Stored], tasks: Iterable[Task]) -> Changes:
    """Runs the reducers. Raises BadWrite for the task whose write cannot be applied."""
    writers: dict[str, Task] = {}
    reduced: dict[str, list[tuple[Task, Stored, bool]]] = {}
    for task in tasks:
        for name, value, overwrites in task.writes or ():
            key = plan.keys.get(name)
            if key is not None and key.reducer is not None:
                reduced.setdefault(name, []).append((task, value, overwrites))
            elif name in writers:
                raise _collision(name, writers[name], task, "Give the key a reducer: Annotated[T, reducer]")
            else:
                writers[name] = task
    changes: Changes = {}
    for name, writes in reduced.items():
        old = values.get(name, MISSING)
        reducer = plan.keys[name].reducer
        if reducer is operator.add and type(old) is list and _all_plain(list, writes):
            changes[name] = "append"
        elif reducer is operator.or_ and type(old) is dict and _all_plain(dict, writes):
            changes[name] = "merge"
        else:
            new = _reduce(name, reducer, codec, old, writes)
            if codec is not EXACT:
                changes[name] = Set(new)
            elif not same(new, writes[-1][1]):
                patch = patches.diff(old, new)
                echoes = type(patch) is Append and type(old) is list and _all_plain(list, writes)
                added = [*chain.from_iterable(value for _, value, _ in writes)] if echoes else None
                changes[name] = "append" if type(patch) is Append and same(patch.items, added) else patch
    return changes


def _all_plain(kind: type, writes: list[tuple[Task, Stored, bool]]) -> bool:
    return all(type(value) is kind and not overwrites for _, value, overwrites in writes)


def _reduce(
    name: str, reducer: Any, codec: Codec, old: Any, writes: list[tuple[Task, Stored, bool]]
) -> Stored:
    overwrites = [write for write in writes if write[2]]
    if len(overwrites) > 1:
        raise _collision(
            name, overwrites[0][0], overwrites[1][0], "Only one write of a step can be an Overwrite"
        )
    if overwrites:
        return overwrites[0][1]
    task = writes[0][0]
    try:
        if codec is EXACT and (on_stored := getattr(reducer, "stored_reducer", None)):
            for task, value, _ in writes:  # noqa: B007 - the task is blamed below
                old = on_stored(old, value)
            return old
        total = old if old is MISSING else codec.thaw(old)
        for task, value, _ in writes:  # noqa: B007
            total = codec.thaw(value) if total is MISSING else reducer(total, codec.thaw(value))
        return codec.freeze(total)
    except Exception as error:
        error.add_note(f"while the reducer of {name!r} applied a write of node {task.node}")
        raise BadWrite(task, error) from None


def _collision(name: str, first: Task, second: Task, advice: str) -> BadWrite:
    message = f"nodes {first.node} and {second.node} both wrote {name!r} in one step. {advice}"
    return BadWrite(second, InvalidUpdateError(message))
