"""From the state to a node's input, and from what it returned to writes and targets."""

from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import Any

from foldline.kernel import patches
from foldline.kernel.control import UNSET, Command, Overwrite, ParentCommand, Send, TimeoutPolicy
from foldline.kernel.errors import InvalidUpdateError, LimitExceeded, UnknownNode, UnstorableValue
from foldline.kernel.model.events import Sent, Target, Writes
from foldline.kernel.model.fold.steps import resolved
from foldline.kernel.model.ids import END, START
from foldline.kernel.model.thread import Task, Write
from foldline.kernel.patches import MISSING, Patch, Set
from foldline.kernel.plan import handles
from foldline.kernel.plan.evolving import as_declared
from foldline.kernel.plan.graph import WHOLE, Codec, Key, Node, Plan, Router, View
from foldline.kernel.plan.reducing import BadWrite, with_writes
from foldline.kernel.values import ATOMS, CopyCache, LazyCopy, Stored
from foldline.kernel.values.form import encode
from foldline.kernel.values.placeholders import AsWritten

_OVERWRITE = "__overwrite__"
_SCALARS = frozenset({type(None), bool, int, float})
_FIELD_LISTS = ("__pydantic_fields__", "__dataclass_fields__", "__struct_fields__", "__annotations__")


def read(
    plan: Plan,
    codec: Codec,
    view: View,
    values: Mapping[str, Stored],
    steps_left: int = 0,
    copies: CopyCache | None = None,
) -> Any:
    """A private copy of the state. What the reader provably never looks at is left out."""
    keys = view.keys if view.reads is None else view.reads
    if plan.evolving:
        values = as_declared(plan, codec, values, keys)
    state = {}
    for key in keys:
        if key not in values:
            if key in plan.unwritten:
                state[key] = plan.unwritten[key]()
        elif type(value := values[key]) in ATOMS:
            state[key] = value
        elif copies is None:
            state[key] = codec.thaw(value)
        elif key in view.tails and type(value) is list:
            state[key] = codec.thaw(view.tails[key](value))
        elif key in view.unseen:
            state[key] = LazyCopy(value) if view.build is None else copies.spare(key, value)
        else:
            state[key] = copies.lazily(key, value) if key in view.indexed else copies.thaw(key, value)
    if plan.untracked or plan.keeps_objects:
        handles.restore(plan, codec, state)
    if view.managed:
        for key, compute in view.managed:
            state[key] = compute(steps_left)
    return state if view.build is None else view.build(state)


def pairs_of(plan: Plan, update: Any, who: str) -> Iterable[tuple[str, Any]]:
    """An input or an update, as keys and values."""
    if update is None:
        return ()
    if plan.bare == WHOLE:
        return ((WHOLE, update),)
    if type(update) is dict or isinstance(update, Mapping):
        return [(plan.aliases.get(k) or k, v) for k, v in update.items()] if plan.aliases else update.items()
    return _fields_of(plan, update, who)


def _fields_of(plan: Plan, update: Any, who: str) -> list[tuple[str, Any]]:
    kind = type(update)
    _require_ported(update, who)
    fields = next(filter(None, (getattr(kind, name, None) for name in _FIELD_LISTS)), None)
    if fields is None or kind in (Command, Send, Overwrite):
        hint = " Did you forget an await?" if hasattr(update, "__await__") else ""
        raise InvalidUpdateError(f"{who} must be a dict with keys of the state, not {update!r:.80}.{hint}")
    pairs = [(key, getattr(update, key)) for key in fields if key in plan.keys and hasattr(update, key)]
    given = getattr(update, "model_fields_set", None)
    if given is None:
        return pairs
    # A None that a pydantic model got only by default is no write.
    return [(key, value) for key, value in pairs if value is not None or key in given]


def _require_ported(value: object, who: str) -> None:
    """LangGraph's Command would pass for a model that has none of the state's keys, and be dropped."""
    kind = type(value)
    if kind.__module__ == "langgraph.types":
        raise InvalidUpdateError(f"{who} is LangGraph's {kind.__name__}; import it from foldline.types")


def _pairs_in(plan: Plan, command: Command[Any], who: str) -> Iterable[tuple[str, Any]]:
    """A Command's update may also be a list of pairs, in which a key can come twice."""
    update = command.update
    if isinstance(update, list | tuple) and all(
        type(pair) is tuple and len(pair) == 2 and (plan.bare != WHOLE or pair[0] == WHOLE) for pair in update
    ):
        return update
    return pairs_of(plan, update, who)


def update_of(codec: Codec, writes: Iterable[Write], untracked: Container[str] = ()) -> list[tuple[str, Any]]:
    """Logged writes as the node gave them. Those to `untracked` keys are known only to their own call."""
    pairs, kept = [], codec.untracked or {}
    for key, value, passes in writes:
        if kept and type(value) is str and value in kept:
            pairs.append((key, kept[value]))
        elif key not in untracked:
            pairs.append((key, Overwrite(codec.thaw(value)) if passes else codec.thaw(value)))
    return pairs


def state_after(
    plan: Plan, codec: Codec, values: dict[str, Stored], task: Task, update: Iterable[tuple[str, Any]]
) -> dict[str, Stored]:
    """The state with writes that a task has made but not yet returned."""
    writes = resolved(values, writes_of(plan, codec, values, update, f"node {task.node}"))
    try:
        return with_writes(plan, codec, values, task, writes, plan.reducers)
    except BadWrite as bad:
        raise bad.error from None


def goto_of(codec: Codec, targets: Iterable[Target]) -> list[str | Send]:
    return [
        to if isinstance(to, str) else Send(to.node, codec.thaw(to.arg), timeout=codec.thaw(to.timeout))
        for to in targets
    ]


def writes_of(
    plan: Plan,
    codec: Codec,
    values: Mapping[str, Stored],
    pairs: Iterable[tuple[str, Any]],
    who: str,
    copies: CopyCache | None = None,
) -> Writes:
    """Keys that the state does not have are dropped, as LangGraph drops them."""
    writes: Writes = []
    for name, value in pairs:
        if (key := plan.keys.get(name)) is not None:
            try:
                writes.append((name, _patch(codec, name, key, values.get(name, MISSING), value, copies)))
            except (UnstorableValue, LimitExceeded) as error:
                if plan.keeps_objects and key.reducer is None and isinstance(error, UnstorableValue):
                    value = value.whole() if type(value) is LazyCopy else value
                    writes.append((name, Set(handles.handle_of(codec, value))))
                    continue
                raise type(error)(f"{who} has a value for {name!r} that cannot be logged: {error}") from None
    return writes


def _patch(codec: Codec, name: str, key: Key, old: Stored, value: Any, copies: CopyCache | None) -> Patch:
    if type(value) is LazyCopy and (key.untracked or key.upgrade):
        value = value.whole()
    if key.untracked:
        return Set(handles.new_handle(codec, value))
    if key.upgrade and codec.exact and key.reducer is None and key.upgrade(value, None) is not value:
        value = AsWritten(value)
    kind = type(value)
    if key.prepare is None and (kind in _SCALARS or (kind is str and old is MISSING)):
        return Set(codec.freeze(value))
    if kind is Overwrite:
        return patches.Overwrite(codec.freeze(value.value))
    if kind is dict and len(value) == 1 and _OVERWRITE in value:
        return patches.Overwrite(codec.freeze(value[_OVERWRITE]))
    if key.prepare is not None:
        value = key.prepare(value)
    if type(value) is LazyCopy:
        return codec.diff(old, value.frozen())
    new = codec.freeze(value) if copies is None else copies.freeze(name, value)
    repeats_old = key.reducer is None or (type(old) is type(new) is list and 0 < len(old) <= len(new))
    return codec.diff(old, new) if repeats_old and old is not MISSING else Set(new)


def targets_of(plan: Plan, codec: Codec, goto: Any, who: str) -> list[Target]:
    targets: list[Target] = []
    for target in goto if isinstance(goto, list | tuple) else (goto,):
        sent = isinstance(target, Send)
        name = target.node if sent else target
        node = plan.nodes.get(name) if isinstance(name, str) and name != START else None
        if node is None:
            if name == END and not sent:
                continue
            _require_ported(target, f"a target of {who}")
            known = ", ".join(sorted(plan.nodes.keys() - {START}))
            raise UnknownNode(f"{who} leads to {name!r}, which is not a node. The nodes are: {known}")
        if sent:
            timeout = codec.freeze(TimeoutPolicy.coerce(target.timeout))
            try:
                arg = codec.freeze(target.arg)
            except (UnstorableValue, LimitExceeded) as error:
                raise type(error)(f"{who} sends {name} a value that cannot be logged: {error}") from None
            name = blake2b(encode(arg), digest_size=6).hexdigest() if codec.exact else ""
            targets.append(Sent(node.name, arg, timeout, name))
        else:
            targets.append(node.name)
    return targets


def routed(plan: Plan, codec: Codec, node: Node, router: Router, chosen: Any) -> list[Target]:
    if type(chosen) is str:  # as it nearly always is
        name = chosen if router.paths is None else router.paths.get(chosen)
        if name in plan.nodes and name != START:
            return [plan.nodes[name].name]
    who = f"router {router.action.name} after {node.name}"
    return targets_of(
        plan, codec, chosen if router.paths is None else _mapped(router.paths, chosen, who), who
    )


def _mapped(paths: Mapping[Hashable, str], chosen: Any, who: str) -> list[str | Send]:
    choices = chosen if isinstance(chosen, list | tuple) else (chosen,)
    for choice in choices:
        if not isinstance(choice, Send) and not (isinstance(choice, Hashable) and choice in paths):
            _require_ported(choice, f"a target of {who}")
            raise UnknownNode(f"{who} returned {choice!r}, which is not in its path map: {list(paths)}")
    return [choice if isinstance(choice, Send) else paths[choice] for choice in choices]


def result_of(
    plan: Plan,
    codec: Codec,
    values: Mapping[str, Stored],
    result: Any,
    node: str,
    copies: CopyCache | None = None,
) -> tuple[Writes, list[Target]]:
    who = f"the result of node {node}"
    if type(result) is dict and plan.bare != WHOLE:
        return writes_of(plan, codec, values, result.items(), who, copies), []
    if isinstance(result, Send):
        result = Command(goto=result)
    several = isinstance(result, list | tuple) and any(isinstance(part, Command) for part in result)
    parts = result if several else (result,)
    if outward := [part for part in parts if isinstance(part, Command) and part.graph is not None]:
        raise ParentCommand(for_parent(plan, outward, who))
    writes: Writes = []
    goto: list[Target] = []
    for part in parts:
        if isinstance(part, Command):
            if part.resume is not UNSET:
                raise InvalidUpdateError(f"{who} has resume=, which only a caller can give")
            goto += targets_of(plan, codec, part.goto, f"the goto of node {node}")
            pairs = _pairs_in(plan, part, who)
        else:
            pairs = pairs_of(plan, part, who)
        writes += writes_of(plan, codec, values, pairs, who, copies)
    return writes, goto


def for_parent(plan: Plan, commands: Sequence[Command[Any]], who: str) -> Command[Any]:
    """Tools that hand over in one step each give a Command of their own."""
    for command in commands:
        if command.graph not in (Command.PARENT, None):
            raise InvalidUpdateError(f"{who} names the graph {command.graph!r}; only Command.PARENT is known")
    if len(commands) == 1:
        return Command(update=commands[0].update, goto=commands[0].goto)
    gotos = (c.goto if isinstance(c.goto, list | tuple) else (c.goto,) for c in commands)
    pairs = [pair for command in commands for pair in _pairs_in(plan, command, who)]
    return Command(update=pairs, goto=[target for goto in gotos for target in goto])
