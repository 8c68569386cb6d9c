"""Which compiled graphs run inside a node: the node itself, or those that its function names."""

import inspect
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

from foldline.kernel.model import START, nodes_along
from foldline.kernel.plan import Node, Plan


def is_graph(value: Any) -> bool:
    return isinstance(inspect.getattr_static(value, "plan", None), Plan)


def graphs_in(node: Node) -> list[Any]:
    """The node's subgraphs, except those with `checkpointer=False` or called through another function."""
    found = [node.source] if node.subgraph else filter(is_graph, _named_by(node.source))
    return [graph for graph in found if getattr(graph, "checkpointer", None) is not False]


def _named_by(function: Any) -> list[Any]:
    if isinstance(function, partial):
        return [*function.args, *function.keywords.values(), *_named_by(function.func)]
    owner = getattr(function, "__self__", function)
    source = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(source):
        source = getattr(type(function), "__call__", None)  # noqa: B004 - its code is wanted
    if not inspect.isfunction(source):
        return []
    spaces = (source.__globals__, getattr(owner, "__dict__", {}))
    values = [space[name] for name in source.__code__.co_names for space in spaces if name in space]
    for cell in source.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            values.append(cell.cell_contents)
    return [*values, *(source.__defaults__ or ())]


def plan_at(plan: Plan, path: str, nodes: Collection[str] = ()) -> Plan | None:
    """The graph at a path. `nodes` are some that it is known to have, which tells candidates apart."""
    plans = [plan]
    for name in nodes_along(path):
        inner = (graph.plan for p in plans if name in p.nodes for graph in graphs_in(p.nodes[name]))
        plans = list({id(found): found for found in inner}.values())
    if path:
        plans = [found for found in plans if found.nodes.keys() >= {*nodes, START}]
    return plans[0] if len(plans) == 1 else None
