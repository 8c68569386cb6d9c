"""A compiled graph as the kernel sees it: checked, and with all of its signatures already read."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from foldline.kernel.control import CachePolicy, RetryPolicy, TimeoutPolicy
from foldline.kernel.model.ids import START, hashed, nodes_along
from foldline.kernel.model.thread import Thread, nodes_needed
from foldline.kernel.patches import Patch, Set, diff
from foldline.kernel.plan.reducers import is_known, reducer_kind
from foldline.kernel.values import Stored, Upgrade, freeze, thaw, thaw_strictly

WHOLE = "__root__"
"""The one key of a state whose schema has none, such as `dict`."""


class Codec(msgspec.Struct, frozen=True):
    """Converts between users' values and the form in which a thread holds them."""

    freeze: Callable[[Any], Stored]
    thaw: Callable[[Stored], Any]
    diff: Callable[[Any, Stored], Patch]
    exact: bool  # whether values are encoded, and so copied
    untracked: dict[str, Any] | None = None  # the values of untracked keys, by the handle that is stored

    def for_readers(self) -> "Codec":
        """Gives `Unloaded` for an instance whose class is missing, where a node must get an error."""
        return Codec(self.freeze, thaw, self.diff, True, self.untracked) if self.exact else self


EXACT = Codec(freeze, thaw_strictly, diff, True)
"""For reading and editing a stored thread outside of a run."""


def _unchanged(value: Any) -> Any:
    return value


def _replacement(old: Any, new: Stored) -> Patch:
    return Set(new)


def run_codec(*, logged: bool) -> Codec:
    """The codec of one call of a graph. Without a log, the state may hold any object."""
    if logged:
        return Codec(freeze, thaw_strictly, diff, True, {})
    return Codec(_unchanged, _unchanged, _replacement, False, {})


@dataclass(frozen=True, slots=True)
class Key:
    reducer: Callable[[Any, Any], Any] | None = None
    initial: Callable[[], Any] | None = None
    prepare: Callable[[Any], Any] | None = None  # applied to a write before it is stored
    ephemeral: bool = False  # cleared by the first step that does not write it
    untracked: bool = False  # its value lasts for one call of the graph, and only a handle is stored
    # These say how to read a key, and two schemas may differ in them.
    default: Callable[[], Any] | None = field(default=None, compare=False)  # unless the input gives a value
    aliases: tuple[str, ...] = field(default=(), compare=False)
    upgrade: Upgrade | None = field(default=None, compare=False)


class View(msgspec.Struct, frozen=True):
    """The part of the state that a function or a caller gets, and in which form."""

    keys: tuple[str, ...]
    build: Callable[[dict[str, Any]], Any] | None = None
    reads: tuple[str, ...] | None = None  # if known: no other of the keys is ever looked at
    managed: tuple[tuple[str, Callable[[int], Any]], ...] = ()  # keys computed from the steps left
    inert: bool = False  # whether `build` gives an object with the keys as attributes, and runs no user code
    unseen: frozenset[str] = frozenset()  # keys that only `build` looks at, or that are only handed on
    indexed: frozenset[str] = frozenset()  # keys for which a `LazyCopy` will do
    tails: Mapping[str, Callable[[list[Stored]], list[Stored]]] = {}  # the only end of a list that is seen


class Action(msgspec.Struct, frozen=True):
    """A user's function. It has a sync form, an async form or both."""

    name: str
    call: Callable[..., Any] | None
    acall: Callable[..., Awaitable[Any]] | None
    view: View
    inject: Callable[[Any], dict[str, Any]] | None = None  # keyword arguments, from the task's context


class Router(msgspec.Struct, frozen=True):
    action: Action
    suffix: str  # to its task's id, for what it records
    paths: Mapping[Any, str] | None = None


class Join(msgspec.Struct, frozen=True, eq=False):
    id: str  # `target:number`
    sources: frozenset[str]
    order: tuple[str, ...]  # the sources as they were listed
    target: str
    any: bool = False


class Node(msgspec.Struct):
    name: str
    action: Action | None = None  # None for START
    edges: tuple[str, ...] = ()
    routers: tuple[Router, ...] = ()
    routed_by: frozenset[str] = frozenset()  # the keys with reducers that its routers may look at
    race: Join | None = None  # the any-of join that it is a source of
    retry: tuple[RetryPolicy, ...] = ()
    timeout: TimeoutPolicy | None = None
    cache: CachePolicy | None = None
    handler: "Node | None" = None
    defer: bool = False
    compensates: bool = False
    subgraph: "Plan | None" = None
    source: Any = None  # the function or graph, as it was given
    metadata: Mapping[str, Any] = {}


Breakpoints = Mapping[str, Callable[[Any], Any] | None]
"""Nodes to stop at: always, or when a predicate gives something true, which the interrupt carries."""


class Declaration(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """Tells a search whether a graph has a state key, and whether it indexes it."""

    graph: str
    search: tuple[str, ...]
    keys: tuple[str, ...]


@dataclass(slots=True)
class Plan:
    name: str
    nodes: dict[str, Node]  # also under their former names
    keys: dict[str, Key]
    input: View
    state: View
    output: View
    shape: dict[str, Any]  # nodes and edges as plain data, for diagrams
    joins: tuple[Join, ...] = ()
    bare: str | None = None  # the key whose value callers are shown in place of the whole state
    keeps_objects: bool = False  # whether a value that cannot be stored stays in the process; see handles.py
    search: tuple[str, ...] = ()  # the state keys to index
    declared_version: int = 0
    migrations: Mapping[int, Callable[[Any], Any]] = field(default_factory=dict)  # by their target version

    # The rest is worked out from the above.
    version: str = field(init=False)  # a digest of `shape`
    declaration: Declaration = field(init=False)
    places: dict[str, int] = field(init=False)  # of the nodes, in the order in which they were added
    is_sync: bool = field(init=False)  # no node or router, here or in a subgraph, has an async form
    has_holds: bool = field(init=False)  # joins or deferred nodes
    has_races: bool = field(init=False)  # any-of joins
    may_reach: dict[Join, set[str]] = field(init=False)  # the nodes from which a branch may come to each
    must_reach: dict[Join, set[str]] = field(init=False)  # likewise, by plain edges
    whole: View = field(init=False)  # the private keys too
    reducers: dict[str, Callable[[Any, Any], Any]] = field(init=False)
    reducer_kinds: dict[str, str | None] = field(init=False)
    has_users_reducers: bool = field(init=False)
    aliases: dict[str, str] = field(init=False)  # today's key for each former name
    has_aliases: bool = field(init=False)  # here or in a subgraph
    evolving: frozenset[str] = field(init=False)  # keys with aliases or upgrades
    unwritten: dict[str, Callable[[], Any]] = field(init=False)  # what a key reads as until it is written
    initials: dict[str, Callable[[], Any]] = field(init=False)  # those that are logged when a run starts
    ephemeral: tuple[str, ...] = field(init=False)
    untracked: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.version = hashed(msgspec.json.encode(self.shape))[:12]
        self.declaration = Declaration(self.name, self.search, tuple(sorted(self.keys)))
        self._analyse_nodes()
        self._analyse_keys()

    def _analyse_nodes(self) -> None:
        nodes, races = self.nodes.values(), [join for join in self.joins if join.any]
        self.places = {name: place for place, name in enumerate(self.nodes)}
        entries = {id(node.action) for node in nodes if node.subgraph}
        self.is_sync = all(node.subgraph.is_sync for node in nodes if node.subgraph) and not any(
            action.acall for action in self._own_actions() if id(action) not in entries
        )
        self.has_holds = bool(self.joins) or any(node.defer for node in nodes)
        self.has_races = bool(races)
        drawn = [(edge["source"], edge["target"]) for edge in self.shape.get("edges", ())]
        drawn += [(name, "") for name in self.nodes.keys() - {source for source, _ in drawn}]  # by a goto
        plain = [(node.name, target) for node in nodes for target in node.edges]
        self.may_reach = {join: _upstream(join, drawn) for join in races}
        self.must_reach = {join: _upstream(join, plain) for join in races}

    def _analyse_keys(self) -> None:
        keys = self.keys.items()
        self.whole = View(tuple(self.keys))
        self.reducers = {name: key.reducer for name, key in keys if key.reducer is not None}
        self.reducer_kinds = {name: reducer_kind(reducer) for name, reducer in self.reducers.items()}
        self.has_users_reducers = not all(map(is_known, self.reducers.values()))
        self.aliases = {old: name for name, key in keys for old in key.aliases if old not in self.keys}
        inner = (node.subgraph for node in self.nodes.values() if node.subgraph)
        self.has_aliases = bool(self.aliases) or any(plan.has_aliases for plan in inner)
        self.evolving = frozenset(name for name, key in keys if key.aliases or key.upgrade)
        self.unwritten = {name: make for name, key in keys if (make := key.default or key.initial)}
        self.initials = {
            n: key.initial for n, key in keys if key.initial and not (key.default or key.aliases)
        }
        self.ephemeral = tuple(name for name, key in keys if key.ephemeral)
        self.untracked = tuple(name for name, key in keys if key.untracked)

    def _own_actions(self) -> Iterator[Action]:
        for node in self.nodes.values():
            yield from filter(None, (node.action, node.handler and node.handler.action))
            yield from (router.action for router in node.routers)

    def actions(self) -> Iterator[Action]:
        yield from self._own_actions()
        for node in self.nodes.values():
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
        index = None if thread.owner else thread.step_index  # it is brought up to date at a release
        if index and not self._lacks(index.nodes.items()):
            return []
        scopes = [(path, scope) for path, scope in thread.scopes.items() if scope.tasks]
        return self._lacks([(path, nodes_needed(scope, scope.tasks.values())) for path, scope in scopes])

    def _lacks(self, needed: Iterable[tuple[str, Iterable[str]]]) -> list[str]:
        absent: set[str] = set()
        for path, names in needed:
            if plan := self.at(path) if path else self:
                for name in names:
                    if name not in plan.nodes and name != START:
                        absent.add("/".join([*nodes_along(path), name]))
        return sorted(absent)


def _upstream(join: Join, edges: list[tuple[str, str]]) -> set[str]:
    """The sources, and what leads to them but not through the target. An edge to "" may lead anywhere."""
    before: dict[str, list[str]] = {}
    for source, target in edges:
        before.setdefault(target, []).append(source)
    found: set[str] = set()
    todo = [*join.sources, *before.get("", ())]
    while todo:
        if (name := todo.pop()) not in found and name != join.target:
            found.add(name)
            todo += before.get(name, ())
    return found
