"""A graph as it was described, before it is checked."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from foldline.graph._parts import TracePolicy
from foldline.kernel.control import CachePolicy, RetryPolicy, TimeoutPolicy


class Policies(Struct, frozen=True):
    """None leaves a policy to the graph's defaults."""

    retry_policy: tuple[RetryPolicy, ...] | None = None
    cache_policy: CachePolicy | None = None
    error_handler: Any = None
    timeout: TimeoutPolicy | None = None

    def over(self, defaults: "Policies") -> "Policies":
        return replace(defaults, **{name: own for name, own in asdict(self).items() if own is not None})


class NodeDraft(Struct, frozen=True):
    action: Any
    policies: Policies
    defer: bool
    metadata: Mapping[str, Any]
    input_schema: Any
    destinations: dict[str, str | None] | None  # with their labels
    compensates: bool
    former_names: tuple[str, ...]
    trace_policy: TracePolicy | None


class Edge(NamedTuple):
    sources: tuple[str, ...]
    target: str
    any: bool


class Branch(Struct, frozen=True):
    source: str
    router: Any
    paths: dict[Any, str] | None


class Draft(Struct):
    state: Any
    input: Any
    output: Any
    nodes: dict[str, NodeDraft] = field(default_factory=dict)
    edges: dict[Edge, None] = field(default_factory=dict)  # in order
    branches: list[Branch] = field(default_factory=list)
    defaults: Policies = field(default_factory=Policies)
