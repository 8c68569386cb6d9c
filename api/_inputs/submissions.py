"""Input that arrives as JSON, from a command or a request."""

import uuid
from typing import Any

from foldline.func.entrypoints import Workflow
from foldline.graph._compiled import CompiledStateGraph
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.model import checked_thread_id
from foldline.kernel.plan import WHOLE


def config_for(
    graph: CompiledStateGraph, input: dict[str, Any], thread_id: str | None, request_id: str | None
) -> dict[str, Any]:
    """The config to start it with. A key that the graph would drop is refused: it is likely misspelt."""
    keys = graph.plan.input.keys
    takes_any = isinstance(graph, Workflow) or WHOLE in keys
    if not takes_any and (unknown := [key for key in input if key not in keys and key != "request_id"]):
        raise InvalidArgument(
            f"graph {graph.name} takes no {', '.join(unknown):.200}; its input has {', '.join(keys)}"
        )
    request = input.get("request_id") if request_id is None else request_id
    thread = next(id for id in (thread_id, request, uuid.uuid4()) if id is not None)
    return {"configurable": {"thread_id": checked_thread_id(thread), "request_id": request}}
