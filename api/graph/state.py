"""The builder of graphs."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, Self, TypeVar

from foldline.graph.actions import name_of
from foldline.graph.compiled import CompiledStateGraph, Stops
from foldline.graph.drafts import Branch, Draft, NodeDraft
from foldline.graph.planning import plan_of
from foldline.graph.schemas import schema_of
from foldline.kernel.control import CachePolicy, Duration, RetryPolicy, TimeoutPolicy
from foldline.kernel.errors import InvalidGraph
from foldline.kernel.names import END, START, checked_id
from foldline.log import Log

__all__ = ["END", "START", "CompiledStateGraph", "StateGraph"]

StateT = TypeVar("StateT")
PathMap = Mapping[Hashable, str] | Mapping[str, str] | Sequence[str] | None


class StateGraph(Generic[StateT]):
    def __init__(
        self,
        state_schema: type[StateT],
        context_schema: type | None = None,
        *,
        input_schema: type | None = None,
        output_schema: type | None = None,
    ) -> None:
        self.state_schema, self.context_schema = state_schema, context_schema
        self._draft = Draft(state_schema, input_schema or state_schema, output_schema or state_schema)
        for schema in (state_schema, self._draft.input, self._draft.output):
            schema_of(schema)

    def add_node(
        self,
        node: Any,
        action: Any = None,
        *,
        defer: bool = False,
        metadata: Mapping[str, Any] | None = None,
        input_schema: type | None = None,
        retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None,
        cache_policy: CachePolicy | None = None,
        error_handler: Callable[..., Any] | None = None,
        destinations: Iterable[str] | None = None,
        timeout: Duration | TimeoutPolicy | None = None,
        on_failure: Literal["fail", "compensate"] = "fail",
        renamed_from: str | Iterable[str] = (),
    ) -> Self:
        """Adds a function or a compiled graph, under its own name or a given one.

        `on_failure="compensate"` undoes the run's effects when this node fails for good.
        `renamed_from` lets threads that wait at a former name go on.
        """
        if action is None:
            if isinstance(node, str):
                raise InvalidGraph(f"node {node} needs a function: add_node({node!r}, function)")
            node, action = name_of(node), node
        name = self._new_name(node)
        if on_failure not in ("fail", "compensate"):
            raise InvalidGraph(f"on_failure of node {name} is 'fail' or 'compensate', not {on_failure!r}")
        self._draft.nodes[name] = NodeDraft(
            action=action,
            defer=defer,
            metadata=metadata or {},
            input=input_schema,
            retry=retry_policy,
            cache=cache_policy,
            handler=error_handler,
            destinations=None if destinations is None else tuple(destinations),
            timeout=TimeoutPolicy.coerce(timeout),
            compensates=on_failure == "compensate",
            former_names=(renamed_from,) if isinstance(renamed_from, str) else tuple(renamed_from),
        )
        return self

    def _new_name(self, node: object) -> str:
        name = checked_id(node, "node name")
        if name in (START, END):
            raise InvalidGraph(f"{name} is reserved, and cannot be the name of a node")
        if "|" in name or ":" in name or name.startswith("#"):
            raise InvalidGraph(f"the node name {name!r} cannot hold '|' or ':', or begin with '#'")
        if name in self._draft.nodes:
            raise InvalidGraph(f"the graph already has a node named {name}")
        return name

    def add_edge(self, start_key: str | Sequence[str], end_key: str) -> Self:
        """With a list of sources, the target runs once all of them have."""
        sources = (start_key,) if isinstance(start_key, str) else tuple(start_key)
        if END in sources or end_key == START or not sources:
            raise InvalidGraph(f"an edge cannot lead from {start_key!r} to {end_key!r}")
        if not all(isinstance(name, str) for name in (*sources, end_key)):
            raise InvalidGraph(f"an edge joins names of nodes, not {start_key!r} and {end_key!r}")
        self._draft.edges[sources, end_key] = None
        return self

    def add_conditional_edges(self, source: str, path: Callable[..., Any], path_map: PathMap = None) -> Self:
        """After `source`, `path` gives the next nodes or Sends, or keys of `path_map`."""
        paths: dict[Any, str] | None = None
        if path_map is not None:
            paths = dict(path_map.items()) if isinstance(path_map, Mapping) else {n: n for n in path_map}
        self._draft.branches.append(Branch(source, path, paths))
        return self

    def add_sequence(self, nodes: Sequence[Any]) -> Self:
        if not nodes:
            raise InvalidGraph("a sequence needs at least one node")
        named = [node if isinstance(node, tuple) else (name_of(node), node) for node in nodes]
        for index, (name, action) in enumerate(named):
            self.add_node(name, action)
            if index:
                self.add_edge(named[index - 1][0], name)
        return self

    def set_entry_point(self, key: str) -> Self:
        return self.add_edge(START, key)

    def set_conditional_entry_point(self, path: Callable[..., Any], path_map: PathMap = None) -> Self:
        return self.add_conditional_edges(START, path, path_map)

    def set_finish_point(self, key: str) -> Self:
        return self.add_edge(key, END)

    def compile(
        self,
        checkpointer: Log | bool | None = None,
        *,
        cache: Any = None,
        store: Any = None,
        interrupt_before: Stops = None,
        interrupt_after: Stops = None,
        name: str | None = None,
    ) -> CompiledStateGraph:
        """Checks the graph. `name` is how workers and operators know it."""
        if not isinstance(checkpointer, Log | bool | None):
            raise InvalidGraph(
                f"checkpointer must be a Foldline log, not a {type(checkpointer).__name__}: "
                "use foldline.connect(url)"
            )
        plan = plan_of(self._draft, checked_id(name or "graph", "graph name"))
        return CompiledStateGraph(
            plan, checkpointer, store, cache, self.context_schema, interrupt_before, interrupt_after
        )
