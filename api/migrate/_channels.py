"""What a checkpoint's channels mean for the ported graph: its state, its next tasks and its joins."""

from collections.abc import Iterable
from typing import Any, NamedTuple
from uuid import UUID

from foldline.kernel.control import Overwrite, Send
from foldline.kernel.errors import MissingExtra
from foldline.kernel.model import START
from foldline.kernel.plan import Plan
from foldline.migrate._decoding import NotImportable
from foldline.migrate._savers import Checkpoint

try:
    from xxhash import xxh3_128_hexdigest
except ImportError as error:
    raise MissingExtra("migrate", "importing from LangGraph") from error

TRIGGER, JOIN, SENDS = "branch:to:", "join:", "__pregel_tasks"
_FORMAT = 4
_ENTRYPOINT_KEYS = {START: "input", "__end__": "output"}


class Scheduled(NamedTuple):
    id: str  # LangGraph's
    node: str  # under its name in LangGraph
    target: str | Send


def is_entrypoint(plan: Plan) -> bool:
    return plan.bare == "output"


def key_of(plan: Plan, channel: str) -> str | None:
    """The state key that a channel holds, or None for a channel that steers the run."""
    key = _ENTRYPOINT_KEYS.get(channel, channel) if is_entrypoint(plan) else channel
    if key in plan.keys:
        return key
    if channel in (START, SENDS) or channel.startswith((TRIGGER, JOIN)):
        return None
    raise NotImportable(f"it has a value for {channel!r}, which is no key of graph {plan.name}")


def reduced(plan: Plan, values: dict[str, Any], writes: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(values)
    for name, write in writes:
        key = plan.keys[name]
        if isinstance(write, dict) and list(write) == ["__overwrite__"]:
            write = Overwrite(write["__overwrite__"])
        if isinstance(write, Overwrite):
            values[name] = write.value
        elif key.reducer and (name in values or key.initial):
            values[name] = key.reducer(values[name] if name in values else key.initial(), write)  # type: ignore[misc]
        else:
            values[name] = write
    return values


class Channels:
    def __init__(self, plan: Plan, namespace: str, checkpoint: Checkpoint) -> None:
        if (found := checkpoint.body["v"]) != _FORMAT:
            raise NotImportable(
                f"its checkpoint has format {found}, and only {_FORMAT} is read: "
                "finish it, and save it again with LangGraph 1 by update_state(config, None)"
            )
        self._plan, self._namespace, self._checkpoint = plan, namespace, checkpoint
        self.values: dict[str, Any] = checkpoint.body["channel_values"]
        self.versions: dict[str, Any] = checkpoint.body["channel_versions"]
        seen = checkpoint.body["versions_seen"]
        self._seen: dict[str, dict[str, Any]] = {n: seen[n] for n in seen if not n.startswith("__")}
        if self._seen and self._seen.keys().isdisjoint(plan.nodes):
            raise NotImportable(f"it ran the nodes {sorted(self._seen)}, of which graph {plan.name} has none")

    def state(self) -> dict[str, Any]:
        keys = {channel: key_of(self._plan, channel) for channel in self.values}
        return {key: self.values[channel] for channel, key in keys.items() if key}

    def last_nodes(self) -> list[str]:
        """Those of the last step, from which `update_state` goes on by default."""
        steps = {
            n: max(int(str(v).partition(".")[0]) for v in seen.values())
            for n, seen in self._seen.items()
            if seen
        }
        last = max(steps.values(), default=0)
        return [self._name(node) for node in steps if steps[node] == last and node in self._plan.nodes]

    def next_step(self) -> tuple[list[Scheduled], dict[str, list[str]]]:
        """Its tasks, and the joins and deferred nodes that are held for later steps."""
        plan = self._plan
        if is_entrypoint(plan):
            waiting = START in self.values and self._is_new(plan.name, START)
            return [self._task(plan.name, plan.name, "__pregel_pull", START)] * waiting, {}
        joins = {f"{JOIN}{'+'.join(join.order)}:{join.target}": join for join in plan.joins}
        nodes: set[str] = set()
        held: dict[str, list[str]] = {}
        for channel, value in self.values.items():
            if channel in plan.keys or not channel.startswith((TRIGGER, JOIN)):
                continue
            value, released = value if isinstance(value, list) else (value, True)  # a pair if deferred
            if channel.startswith(TRIGGER):
                node = channel.removeprefix(TRIGGER)
            elif not value:
                continue
            elif (join := joins.get(channel)) is None:
                raise NotImportable(f"it waits at {channel}, a join that graph {plan.name} does not have")
            else:
                node, held[join.id] = join.target, sorted(value)
                if not join.sources <= value:
                    continue
            if not released:
                held[f"{self._name(node)}:defer"] = []
            elif self._is_new(node, channel):
                nodes.add(node)
        tasks = []
        for node in sorted(nodes):
            triggers = sorted([TRIGGER + node, *(name for name in joins if joins[name].target == node)])
            tasks.append(self._task(node, self._name(node), "__pregel_pull", *triggers))
        for index, send in enumerate(self.values.get(SENDS) or ()):
            self._name(send.node)
            tasks.append(self._task(send.node, send, "__pregel_push", str(index)))
        return tasks, held

    def _is_new(self, node: str, channel: str) -> bool:
        return bool(self._seen.get(node, {}).get(channel) != self.versions.get(channel))

    def _name(self, node: str) -> str:
        if node not in self._plan.nodes:
            raise NotImportable(f"it stands at node {node}, which graph {self._plan.name} does not have")
        return self._plan.nodes[node].name

    def _task(self, node: str, target: str | Send, *cause: str) -> Scheduled:
        """A saver stores a task's writes under a hash of where and why the task runs."""
        checkpoint, namespace = self._checkpoint, self._namespace
        parts = (
            f"{namespace}|{node}" if namespace else node,
            str(checkpoint.metadata["step"] + 1),
            node,
            *cause,
        )
        id = UUID(xxh3_128_hexdigest(UUID(checkpoint.id).bytes + "".join(parts).encode()))
        return Scheduled(str(id), node, target)
