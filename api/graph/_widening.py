"""Giving every function the whole state, where what `_reads` found in its bytecode no longer holds."""

from copy import copy
from types import CodeType, FunctionType, MethodType
from typing import Any

from msgspec.structs import replace

from foldline.graph._drafts import Draft
from foldline.kernel.plan import Action, Node, Plan

CodeRead = tuple[tuple[FunctionType, CodeType], ...]
"""A graph's functions, each with the code that it had when the graph was compiled."""


def code_of(draft: Draft) -> CodeRead:
    functions = [draft.defaults.error_handler, *(branch.router for branch in draft.branches)]
    for node in draft.nodes.values():
        functions += node.action, node.policies.error_handler
    plain = (each.__func__ if type(each) is MethodType else each for each in functions)
    return tuple({each: each.__code__ for each in plain if type(each) is FunctionType}.items())


def current_plan(graph: Any) -> Plan:
    """A reloader, such as IPython's `%autoreload`, replaces a function's code under a compiled graph."""
    for function, code in graph._code_read:
        if function.__code__ is not code:
            graph.plan, graph._code_read = widened(graph.plan), ()
            break
    plan: Plan = graph.plan
    return plan


def widened(plan: Plan) -> Plan:
    def whole(action: Action) -> Action:
        view = replace(action.view, reads=None, unseen=frozenset(), indexed=frozenset(), tails={})
        return replace(action, view=view)

    def whole_node(node: Node) -> Node:
        read = (key for router in node.routers for key in router.action.view.keys if key in plan.reducers)
        return replace(
            node,
            action=node.action and whole(node.action),
            routers=tuple(replace(router, action=whole(router.action)) for router in node.routers),
            routed_by=frozenset(read),
            handler=node.handler and whole_node(node.handler),
        )

    new, nodes = copy(plan), {node.name: whole_node(node) for node in plan.nodes.values()}
    new.nodes = {name: nodes[node.name] for name, node in plan.nodes.items()}
    return new
