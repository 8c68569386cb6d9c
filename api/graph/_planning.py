"""Validates a builder's draft and compiles it to the kernel's plan."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal, get_args, get_origin

from foldline.graph._actions import action_of, hint_of, input_schema_of, is_runnable, name_of
from foldline.graph._drafts import Branch, Draft, Edge, NodeDraft
from foldline.graph._nesting import is_graph
from foldline.graph._schemas import schema_of
from foldline.graph._side_writes import collecting
from foldline.kernel.control import Command
from foldline.kernel.errors import InvalidGraph
from foldline.kernel.model import END, START
from foldline.kernel.plan import WHOLE, Action, Join, Key, Node, Plan, Router, View


def plan_of(draft: Draft, name: str) -> Plan:
    return _Planner(draft).plan(name)


def require_node(name: Any, known: Collection[str], who: str) -> None:
    if not isinstance(name, str) or name not in known:
        import difflib

        close = difflib.get_close_matches(str(name), known, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise InvalidGraph(f"{who} names {name!r}, which is not a node.{hint}")


def _literals(hint: Any) -> list[str]:
    """The names in `Literal[...]`, also inside a Command or a union."""
    if get_origin(hint) is Literal:
        return [name for name in get_args(hint) if isinstance(name, str)]
    return [name for part in get_args(hint) for name in _literals(part)]


def _gotos(hint: Any) -> list[str]:
    return (
        _literals(hint)
        if get_origin(hint) is Command
        else [n for part in get_args(hint) for n in _gotos(part)]
    )


class _Planner:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._keys: dict[str, Key] = {}
        self._nodes = {START: Node(START)}
        self._names = {START, END, *draft.nodes}
        self._schemas: dict[str, Any] = {START: draft.state}
        self._whole = WHOLE in schema_of(draft.state).keys
        self._joins: list[Join] = []
        self._joins_to: Counter[str] = Counter()
        self._drawn: list[dict[str, Any]] = []

    def plan(self, name: str) -> Plan:
        draft, nodes = self._draft, self._nodes
        state, input, output = self._view(draft.state), self._view(draft.input), self._view(draft.output)
        for node_name, node in draft.nodes.items():
            self._add_node(node_name, node)
        for edge in draft.edges:
            self._add_edge(edge)
        self._require_clear_races()
        for branch in draft.branches:
            self._add_branch(branch)
        for routing in nodes.values():  # only now, since any schema may give a key its reducer
            views = (router.action.view for router in routing.routers)
            read = (key for view in views for key in (view.keys if view.reads is None else view.reads))
            routing.routed_by = frozenset(key for key in read if self._keys[key].reducer)
        if not any(edge["source"] == START for edge in self._drawn):
            raise InvalidGraph("nothing leads from START; add an entry: add_edge(START, 'first_node')")
        bare = WHOLE if self._whole else None
        shape = {
            "nodes": [self._outline(node) for node in nodes.values() if node.action],
            "edges": self._drawn,
        }
        for node_name, node in draft.nodes.items():
            for former in node.former_names:
                if nodes.setdefault(former, nodes[node_name]) is not nodes[node_name]:
                    raise InvalidGraph(
                        f"node {node_name} cannot be renamed_from {former!r}: that name is in use"
                    )
        return Plan(name, nodes, self._keys, input, state, output, shape, (*self._joins,), bare)

    def _outline(self, node: Node) -> dict[str, Any]:
        return {"name": node.name, "defer": node.defer, "subgraph": node.subgraph and node.subgraph.shape}

    def _view(self, kind: Any) -> View:
        """Each schema adds its keys to the state."""
        schema = schema_of(kind)
        if (WHOLE in schema.keys) != self._whole:
            raise InvalidGraph(f"of the schemas {self._draft.state} and {kind}, only one has keys")
        for name, key in schema.keys.items():
            known = self._keys.setdefault(name, key)
            if known == Key():
                self._keys[name] = key
            elif key.reducer is not None and _code(key.reducer) != _code(known.reducer):
                raise InvalidGraph(f"{kind} gives {name!r} another reducer than the state does")
            if known is not key and (known.aliases or key.aliases or known.upgrade):
                aliases = (*dict.fromkeys(known.aliases + key.aliases),)
                upgrade = None if self._keys[name].reducer else known.upgrade
                self._keys[name] = replace(self._keys[name], aliases=aliases, upgrade=upgrade)
        return schema.view

    def _schema_for(self, function: Any, default: Any) -> Any:
        return (None if self._whole else input_schema_of(function)) or default

    def _action(self, function: Any, default: Any, what: str) -> Action:
        return action_of(function, self._view(self._schema_for(function, default)), what)

    def _require(self, name: Any, who: str) -> None:
        require_node(name, self._names, who)

    def _draw(self, source: str, target: str, kind: str, label: Any = None) -> None:
        label = None if label is None or label == target else str(label)
        self._drawn.append({"source": source, "target": target, "kind": kind, "label": label})

    def _add_node(self, name: str, node: NodeDraft) -> None:
        policies = node.policies.over(self._draft.defaults)
        schema = self._schemas[name] = node.input_schema or self._schema_for(node.action, self._draft.state)
        view = self._view(schema)
        action = action_of(node.action, view, f"node {name}", whole_view=bool(policies.cache_policy))
        self._nodes[name] = Node(
            name,
            collecting(action),
            retry=policies.retry_policy or (),
            timeout=policies.timeout,
            cache=policies.cache_policy,
            handler=self._handler(name, node, schema),
            defer=node.defer,
            compensates=node.compensates,
            subgraph=node.action.plan if is_graph(node.action) else None,
            source=node.action,
            metadata=node.metadata,
        )
        hinted = [] if is_runnable(node.action) else _gotos(hint_of(node.action, "return"))
        for target, label in (node.destinations or dict.fromkeys(hinted)).items():
            if node.destinations or target in self._names:  # else it may be a node of the parent
                self._require(target, f"a destination of node {name}")
                self._draw(name, target, "goto", label)

    def _handler(self, name: str, node: NodeDraft, schema: Any) -> Node | None:
        """The node's error handler, as a node. It gets the graph's default retry policy and timeout."""
        own, defaults = node.policies.error_handler, self._draft.defaults
        if (function := own or defaults.error_handler) is None:
            return None
        return Node(
            f"__error_handler__{name}" if own else "__default_error_handler__",
            self._action(function, schema, f"the error handler of {name}"),
            retry=defaults.retry_policy or (),
            timeout=defaults.timeout,
        )

    def _add_edge(self, edge: Edge) -> None:
        sources, target = tuple(dict.fromkeys(edge.sources)), edge.target
        who = f"the edge from {', '.join(sources)} to {target}"
        for name in (*sources, target):
            self._require(name, who)
        for source in sources:
            self._draw(source, target, "any" if edge.any else "join" if len(sources) > 1 else "edge")
        if edge.any or (len(sources) > 1 and target != END):
            home = START if target == END else target  # an id begins with the name of a node
            self._joins.append(
                Join(f"{home}:{self._joins_to[home]}", frozenset(sources), sources, target, edge.any)
            )
            self._joins_to[home] += 1
        elif target != END:
            self._nodes[sources[0]].edges += (target,)

    def _require_clear_races(self) -> None:
        """A node that loses a race is skipped, so no join that needs other nodes may wait for it."""
        for join in sorted(self._joins, key=lambda join: not join.any):
            for node in (self._nodes[source] for source in join.order):
                if node.race is None:
                    node.race = join if join.any else None
                elif not join.any or node.race.sources != join.sources:
                    raise InvalidGraph(
                        f"node {node.name} is skipped when it loses the any-of join to {node.race.target}, "
                        f"so it cannot also be a source of the join to {join.target}"
                    )

    def _add_branch(self, branch: Branch) -> None:
        source, who = branch.source, f"router {name_of(branch.router)} after {branch.source}"
        require_node(source, self._nodes, who)
        action = self._action(branch.router, self._schemas[source], who)
        hinted = {name: name for name in _literals(hint_of(branch.router, "return"))}
        paths = hinted if branch.paths is None else branch.paths
        for label, target in paths.items():
            self._require(target, who)
            self._draw(source, target, "route", label)
        if not paths:
            self._draw(source, "", "route")  # it may lead anywhere
        node = self._nodes[source]
        node.routers += (Router(action, f"/route{len(node.routers) or ''}", branch.paths),)


def _code(reducer: Any) -> Any:
    """Equal lambdas that are written out in two schemas count as one reducer."""
    code = getattr(reducer, "__code__", None)
    return (code.co_code, code.co_consts, code.co_names) if code else reducer
