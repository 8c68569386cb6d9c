"""A graph as it was described, before it is checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from foldline.kernel.control import CachePolicy, RetryPolicy, TimeoutPolicy


@dataclass(frozen=True)
class NodeDraft:
    action: Any
    defer: bool
    metadata: Mapping[str, Any]
    input: type | None
    retry: RetryPolicy | Sequence[RetryPolicy] | None
    cache: CachePolicy | None
    handler: Callable[..., Any] | None
    destinations: tuple[str, ...] | None
    timeout: TimeoutPolicy | None
    compensates: bool
    former_names: tuple[str, ...]


@dataclass(frozen=True)
class Branch:
    source: str
    router: Callable[..., Any]
    paths: dict[Any, str] | None


@dataclass
class Draft:
    state: type
    input: type
    output: type
    nodes: dict[str, NodeDraft] = field(default_factory=dict)
    edges: dict[tuple[tuple[str, ...], str], None] = field(
        default_factory=dict
    )  # sources and target, in order
    branches: list[Branch] = field(default_factory=list)
