"""The builder of graphs."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, Literal, Never, Protocol, Self

from foldline._inputs.versions import checked_versions
from foldline.graph._actions import name_of
from foldline.graph._bound import Checkpointer, Stops
from foldline.graph._compiled import CompiledStateGraph
from foldline.graph._drafts import Branch, Draft, Edge, NodeDraft, Policies
from foldline.graph._parts import TracePolicy
from foldline.graph._planning import plan_of
from foldline.graph._runnable import register_if_loaded
from foldline.graph._schemas import schema_of
from foldline.graph._searched import searched_keys
from foldline.graph._widening import code_of
from foldline.kernel.control import CachePolicy, Duration, RetryPolicy, TimeoutPolicy, retry_policies
from foldline.kernel.errors import InvalidArgument, InvalidGraph
from foldline.kernel.model import END, START, checked_id
from foldline.log import Log
from foldline.typing import ContextT, InputT, OutputT, StateT

__all__ = ["END", "START", "CompiledStateGraph", "StateGraph"]


class Runnable(Protocol):
    """A compiled graph, a ToolNode or a LangChain runnable."""

    def invoke(self, input: Any, /) -> Any: ...

    async def ainvoke(self, input: Any, /) -> Any: ...


Work = Callable[..., Any] | Runnable
PathMap = Mapping[Hashable, str] | Mapping[str, str] | Mapping[bool, str] | Sequence[str] | None
Retries = RetryPolicy | Sequence[RetryPolicy] | None
Timeout = Duration | TimeoutPolicy | None


def _refuse(unsupported: Mapping[str, object], where: str) -> None:
    if unsupported:
        raise InvalidArgument(f"unsupported argument of {where}: {', '.join(sorted(unsupported))}")


def _names(given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for name in names:
        if not isinstance(name, str):
            raise InvalidGraph(f"expected the name of a node, not {name!r:.80}")
    return tuple(map("".join, names))  # plain text, also for a member of an enum


def _policies(
    who: str, retry: Retries, cache: CachePolicy | None, handler: Any, timeout: Timeout
) -> Policies:
    if not isinstance(cache, CachePolicy | None):
        raise InvalidGraph(f"cache_policy of {who} must be a CachePolicy, not {cache!r:.80}")
    retries = None if retry is None else retry_policies(retry, who)
    return Policies(retries, cache, handler, TimeoutPolicy.coerce(timeout))


class StateGraph(Generic[StateT, ContextT, InputT, OutputT]):
    """Builds a graph of nodes that read and write one state. `compile` makes it runnable."""

    def __init__(
        self,
        state_schema: type[StateT],
        context_schema: type[ContextT] | None = None,
        *,
        input_schema: type[InputT] | None = None,
        output_schema: type[OutputT] | None = None,
        config_schema: type[ContextT] | None = None,
        input: type[InputT] | None = None,
        output: type[OutputT] | None = None,
        **unsupported: Never,
    ) -> None:
        """`config_schema`, `input` and `output` are LangGraph's former names for the other schemas."""
        _refuse(unsupported, "StateGraph")
        context_schema = context_schema or config_schema
        input_schema, output_schema = input_schema or input, output_schema or output
        self.state_schema, self.context_schema = state_schema, context_schema
        self.input_schema, self.output_schema = input_schema or state_schema, output_schema or state_schema
        self._draft = Draft(state_schema, self.input_schema, self.output_schema)
        for schema in (state_schema, self.input_schema, self.output_schema):
            schema_of(schema)

    @property
    def nodes(self) -> Mapping[str, NodeDraft]:
        return MappingProxyType(self._draft.nodes)

    @property
    def schemas(self) -> dict[Any, Mapping[str, Any]]:
        """The keys of the state, input and output schemas."""
        kinds = (self.state_schema, self.input_schema, self.output_schema)
        return {kind: MappingProxyType(schema_of(kind).keys) for kind in kinds}

    @property
    def edges(self) -> set[tuple[str, str]]:
        """The plain edges, without joins and conditional edges."""
        return {(e.sources[0], e.target) for e in self._draft.edges if len(e.sources) == 1 and not e.any}

    def set_node_defaults(
        self,
        *,
        retry_policy: Retries = None,
        cache_policy: CachePolicy | None = None,
        error_handler: Work | None = None,
        timeout: Timeout = None,
    ) -> Self:
        """Sets policies for every node that lacks its own, whether it is added before or after this call."""
        given = _policies("the defaults", retry_policy, cache_policy, error_handler, timeout)
        self._draft.defaults = given.over(self._draft.defaults)
        return self

    def add_node(
        self,
        node: str | Work,
        action: Work | None = None,
        *,
        defer: bool = False,
        metadata: Mapping[str, Any] | None = None,
        input_schema: type | None = None,
        retry_policy: Retries = None,
        cache_policy: CachePolicy | None = None,
        error_handler: Work | None = None,
        destinations: Iterable[str] | Mapping[str, str] | None = None,
        timeout: Timeout = None,
        on_failure: Literal["fail", "compensate"] = "fail",
        renamed_from: str | Iterable[str] = (),
        trace_policy: TracePolicy | None = None,
        retry: Retries = None,
        input: type | None = None,
        **unsupported: Never,
    ) -> Self:
        """Adds a function or a compiled graph, under its own name or a given one.

        `on_failure="compensate"` undoes the run's effects when this node fails for good.
        `renamed_from` lets threads that wait at a former name go on.
        `retry` and `input` are LangGraph's former names for `retry_policy` and `input_schema`.
        """
        _refuse(unsupported, "add_node")
        if action is None:
            if isinstance(node, str):
                raise InvalidGraph(f"node {node} needs a function: add_node({node!r}, function)")
            action = node
            node = name_of(action)
        name = self._new_name(node)
        if on_failure not in ("fail", "compensate"):
            raise InvalidGraph(f"on_failure of node {name} is 'fail' or 'compensate', not {on_failure!r}")
        labels = destinations if isinstance(destinations, Mapping) else {}
        self._draft.nodes[name] = NodeDraft(
            action=action,
            policies=_policies(
                f"node {name}",
                retry if retry_policy is None else retry_policy,
                cache_policy,
                error_handler,
                timeout,
            ),
            defer=defer,
            metadata=dict(metadata or {}),
            input_schema=input_schema or input,
            destinations={target: labels.get(target) for target in _names(destinations or ())} or None,
            compensates=on_failure == "compensate",
            former_names=_names(renamed_from),
            trace_policy=trace_policy,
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

    def add_edge(self, start_key: str | Sequence[str], end_key: str, *, any: bool = False) -> Self:
        """With a list of sources, the target runs once all of them have.

        With `any=True` it runs once, after the first of them that succeeds, and the others are stopped.
        """
        sources, (target,) = _names(start_key), _names([end_key])
        if END in sources or target == START or not sources or (any and START in sources):
            raise InvalidGraph(f"an edge cannot lead from {start_key!r} to {end_key!r}")
        self._draft.edges[Edge(sources, target, any)] = None
        return self

    def add_conditional_edges(self, source: str, path: Work, path_map: PathMap = None) -> Self:
        """After `source`, `path` gives the next nodes or Sends, or keys of `path_map`."""
        paths: dict[Any, str] | None = None
        if path_map is not None:
            targets = _names(path_map.values() if isinstance(path_map, Mapping) else path_map)
            paths = dict(zip(path_map if isinstance(path_map, Mapping) else targets, targets, strict=True))
        self._draft.branches.append(Branch(_names([source])[0], path, paths))
        return self

    def add_sequence(self, nodes: Sequence[Work | tuple[str, Work]]) -> Self:
        """Adds the nodes, with an edge from each to the next."""
        if not nodes:
            raise InvalidGraph("a sequence needs at least one node")
        named = [node if isinstance(node, tuple) else (name_of(node), node) for node in nodes]
        for index, (name, action) in enumerate(named):
            self.add_node(name, action)
            if index:
                self.add_edge(named[index - 1][0], name)
        return self

    def set_entry_point(self, key: str) -> Self:
        """Adds an edge from START."""
        return self.add_edge(START, key)

    def set_conditional_entry_point(self, path: Work, path_map: PathMap = None) -> Self:
        """Adds conditional edges from START."""
        return self.add_conditional_edges(START, path, path_map)

    def set_finish_point(self, key: str) -> Self:
        """Adds an edge to END."""
        return self.add_edge(key, END)

    def validate(self) -> Self:
        """Raises what `compile` would."""
        plan_of(self._draft, "graph")
        return self

    def compile(
        self,
        checkpointer: Checkpointer = None,
        *,
        cache: Any = None,
        store: Any = None,
        interrupt_before: Stops = None,
        interrupt_after: Stops = None,
        debug: bool = False,
        name: str | None = None,
        search: Sequence[str] = (),
        version: int | None = None,
        migrations: Mapping[int, Callable[[Any], Any]] | None = None,
        transformers: object = None,
        **unsupported: Never,
    ) -> CompiledStateGraph[StateT, ContextT, InputT, OutputT]:
        """Checks the graph. `name` is how workers and operators know it.

        `search` names the state keys by which `log.threads(where=...)` finds its threads.
        Code never advances a run that a higher `version` has advanced. `migrations` has, for a version,
        the function from the state of the version before to its own.

        `transformers` shape only LangGraph's `stream_events(version="v3")`, which is refused when called.
        """
        _refuse(unsupported, "compile")
        register_if_loaded()
        plan = plan_of(self._draft, checked_id(name or "graph", "graph name"))
        plan = dataclasses.replace(plan, search=searched_keys(plan, search))
        plan.declared_version, plan.migrations = checked_versions(version, migrations)
        plan.keeps_objects = checkpointer is False
        graph: CompiledStateGraph[StateT, ContextT, InputT, OutputT] = CompiledStateGraph(
            plan, checkpointer, store, cache, self.context_schema, interrupt_before, interrupt_after
        )
        graph.builder, graph.debug, graph._code_read = self, debug, code_of(self._draft)
        if plan.search and isinstance(checkpointer, Log):
            checkpointer.event_store.compiled.add(plan.declaration)
        return graph
