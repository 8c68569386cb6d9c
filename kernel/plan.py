"""A compiled graph as the kernel sees it: checked, and with all of its signatures already read."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from foldline.kernel.control import CachePolicy, RetryPolicy, TimeoutPolicy
from foldline.kernel.names import START, hashed, nodes_along
from foldline.kernel.patches import Patch, Set, diff
from foldline.kernel.thread import FINISHED, Thread
from foldline.kernel.values import Stored, freeze, thaw


@dataclass(frozen=True, slots=True)
class Codec:
    freeze: Callable[[Any], Stored]
    thaw: Callable[[Stored], Any]
    diff: Callable[[Any, Stored], Patch]


EXACT = Codec(freeze, thaw, diff)
LOOSE = Codec(lambda value: value, lambda value: value, lambda old, new: Set(new))
"""For a graph without a log, whose state may hold any object."""


@dataclass(frozen=True, slots=True)
class Key:
    reducer: Callable[[Any, Any], Any] | None = None
    initial: Callable[[], Any] | None = None
    prepare: Callable[[Any], Any] | None = None  # applied to a write before it is stored


@dataclass(frozen=True, slots=True)
class View:
    """The part of the state that a function or a caller gets, and in which form."""

    keys: tuple[str, ...]
    build: Callable[[dict[str, Any]], Any] | None = None
    reads: frozenset[str] | None = None  # if known: no other key is ever looked at
    managed: tuple[tuple[str, Callable[[int], Any]], ...] = ()  # keys computed from the steps left


@dataclass(frozen=True, slots=True)
class Action:
    """A user's function. It has a sync form, an async form or both."""

    name: str
    call: Callable[..., Any] | None
    acall: Callable[..., Awaitable[Any]] | None
    view: View
    inject: Callable[[Any], dict[str, Any]] | None = None  # keyword arguments, from the task's context


@dataclass(frozen=True, slots=True)
class Router:
    action: Action
    paths: Mapping[Any, str] | None = None


@dataclass(frozen=True, slots=True)
class Join:
    id: str  # `target:number`
    sources: frozenset[str]
    target: str
    any: bool = False


@dataclass(slots=True)
class Node:
    name: str
    action: Action | None = None  # None for START
    edges: tuple[str, ...] = ()
    routers: tuple[Router, ...] = ()
    joins: tuple[Join, ...] = ()  # those that it is a source of
    retry: tuple[RetryPolicy, ...] = ()
    timeout: TimeoutPolicy | None = None
    cache: CachePolicy | None = None
    handler: Action | None = None
    defer: bool = False
    compensates: bool = False
    subgraph: "Plan | None" = None
    metadata: Mapping[str, Any] = field(default_factory=dict)


Breakpoints = Mapping[str, Callable[[Any], Any] | None]
"""Nodes to stop at: always, or when a predicate gives something true, which the interrupt carries."""


@dataclass
class Plan:
    name: str
    nodes: dict[str, Node]  # also under their former names
    keys: dict[str, Key]
    input: View
    state: View
    output: View
    shape: dict[str, Any]  # nodes and edges as plain data, for diagrams

    @cached_property
    def version(self) -> str:
        return hashed(msgspec.json.encode(self.shape))[:12]

    @cached_property
    def initials(self) -> dict[str, Callable[[], Any]]:
        return {name: key.initial for name, key in self.keys.items() if key.initial}

    def actions(self) -> Iterator[Action]:
        for node in self.nodes.values():
            yield from filter(None, (node.action, node.handler, *(router.action for router in node.routers)))
            if node.subgraph:
                yield from node.subgraph.actions()

    def at(self, path: str) -> "Plan | None":
        """The subgraph at this path, if it can be known without running the nodes on the way."""
        plan: Plan | None = self
        for name in nodes_along(path):
            plan = plan.nodes[name].subgraph if plan and name in plan.nodes else None
        return plan

    def missing(self, thread: Thread) -> list[str]:
        """Nodes that the thread needs in order to go on, and that this graph does not have."""
        absent: set[str] = set()
        for path, scope in thread.scopes.items():
            plan = self.at(path)
            if plan is None or not scope.tasks:
                continue
            needed = {join.partition(":")[0] for join in scope.held}.union(*scope.held.values())
            for task in scope.tasks.values():
                needed.add(task.node)
                if task.state in FINISHED or task.state == "wrote":
                    needed.update(to if isinstance(to, str) else to.node for to in task.goto or ())
            absent.update("/".join([*nodes_along(path), n]) for n in needed - plan.nodes.keys() - {START})
        return sorted(absent)
