"""Checking a draft, and making the kernel's plan of it."""

import difflib
from collections.abc import Iterable
from typing import Any, Literal, get_args, get_origin

from foldline.graph.actions import action_of, hint_of, input_schema_of, is_runnable, name_of
from foldline.graph.drafts import Branch, Draft, NodeDraft
from foldline.graph.schemas import schema_of
from foldline.kernel.control import Command, RetryPolicy
from foldline.kernel.errors import InvalidGraph
from foldline.kernel.names import END, START
from foldline.kernel.plan import Action, Join, Key, Node, Plan, Router, View


def plan_of(draft: Draft, name: str) -> Plan:
    return _Planner(draft).plan(name)


def require_node(name: Any, known: Iterable[str], who: str) -> None:
    known = list(known)
    if name not in known:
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
        self._schemas: dict[str, type] = {START: draft.state}
        self._drawn: list[dict[str, Any]] = []

    def plan(self, name: str) -> Plan:
        draft, nodes = self._draft, self._nodes
        state, input, output = self._view(draft.state), self._view(draft.input), self._view(draft.output)
        for node_name, node in draft.nodes.items():
            self._add_node(node_name, node)
        for sources, target in draft.edges:
            self._add_edge(sources, target)
        for branch in draft.branches:
            self._add_branch(branch)
        if not any(edge["source"] == START for edge in self._drawn):
            raise InvalidGraph("nothing leads from START; add an entry: add_edge(START, 'first_node')")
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
        return Plan(name, nodes, self._keys, input, state, View(output.keys), shape)

    def _outline(self, node: Node) -> dict[str, Any]:
        return {"name": node.name, "defer": node.defer, "subgraph": node.subgraph and node.subgraph.shape}

    def _view(self, kind: type) -> View:
        """Each schema adds its keys to the state."""
        schema = schema_of(kind)
        for name, key in schema.keys.items():
            known = self._keys.setdefault(name, key)
            if known.reducer is None:
                self._keys[name] = key
            elif key.reducer is not None and _code(key.reducer) != _code(known.reducer):
                raise InvalidGraph(f"{kind.__name__} gives {name!r} another reducer than the state does")
        return schema.view

    def _action(self, function: Any, default: type, what: str) -> Action:
        return action_of(function, self._view(input_schema_of(function) or default), what)

    def _require(self, name: Any, who: str) -> None:
        if name not in self._names:
            require_node(name, self._names, who)

    def _draw(self, source: str, target: str, kind: str, label: Any = None) -> None:
        label = None if label is None or label == target else str(label)
        self._drawn.append({"source": source, "target": target, "kind": kind, "label": label})

    def _add_node(self, name: str, node: NodeDraft) -> None:
        schema = self._schemas[name] = node.input or input_schema_of(node.action) or self._draft.state
        retry = (node.retry,) if isinstance(node.retry, RetryPolicy) else tuple(node.retry or ())
        if not all(isinstance(policy, RetryPolicy) for policy in retry):
            raise InvalidGraph(f"retry_policy of node {name} must be a RetryPolicy or a list of them")
        self._nodes[name] = Node(
            name,
            action_of(node.action, self._view(schema), f"node {name}"),
            retry=retry,
            timeout=node.timeout,
            cache=node.cache,
            handler=self._action(node.handler, schema, f"the error handler of {name}")
            if node.handler
            else None,
            defer=node.defer,
            compensates=node.compensates,
            subgraph=getattr(node.action, "plan", None),
            metadata=node.metadata,
        )
        hinted = [] if is_runnable(node.action) else _gotos(hint_of(node.action, "return"))
        for target in node.destinations or hinted:
            if node.destinations or target in self._names:  # else it may be a node of the parent
                self._require(target, f"a destination of node {name}")
                self._draw(name, target, "goto")

    def _add_edge(self, sources: tuple[str, ...], target: str) -> None:
        for name in (*sources, target):
            self._require(name, f"the edge from {', '.join(sources)} to {target}")
        earlier = (
            {join.id for node in self._nodes.values() for join in node.joins} if len(sources) > 1 else set()
        )
        join = Join(
            f"{target}:{sum(id.startswith(f'{target}:') for id in earlier)}", frozenset(sources), target
        )
        for source in dict.fromkeys(sources):
            node = self._nodes[source]
            self._draw(source, target, "edge" if len(sources) == 1 else "join")
            if target != END and len(sources) == 1:
                node.edges += (target,)
            elif target != END:
                node.joins += (join,)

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
        self._nodes[source].routers += (Router(action, branch.paths),)


def _code(reducer: Any) -> Any:
    """Equal lambdas that are written out in two schemas count as one reducer."""
    code = getattr(reducer, "__code__", None)
    return (code.co_code, code.co_consts, code.co_names) if code else reducer
