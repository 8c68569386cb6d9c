"""The running task's config, store and stream writer, for code that is not handed them."""

from typing import TYPE_CHECKING, Any

from foldline.kernel.driver import Context
from foldline.kernel.model import Task
from foldline.kernel.plan import Node, triggers
from foldline.runtime import StreamWriter, running, writer_of

if TYPE_CHECKING:
    from foldline.store.base import BaseStore

__all__ = ["get_config", "get_store", "get_stream_writer"]

_OF_THE_CALL = frozenset({"run_id", "run_name", "checkpoint_id", "checkpoint_ns", "checkpoint_map"})
"""What a node must not hand on to the models and graphs that it calls."""


def task_path(task: Task) -> tuple[Any, ...]:
    if task.sent is None:
        return ("__pregel_pull", task.node)
    return ("__pregel_push", int(task.id.rpartition(".")[2]), False)


def config_of(context: Context) -> dict[str, Any]:
    loop, task = context.loop, context.task
    settings, scope = loop.settings, context.thread.scopes.get(loop.path)
    node = loop.plan.nodes.get(task.node) or Node(task.node)
    config = {key: value for key, value in settings.config.items() if key not in _OF_THE_CALL}
    configurable = {k: v for k, v in (config.get("configurable") or {}).items() if k not in _OF_THE_CALL}
    metadata = {
        **({"thread_id": configurable["thread_id"]} if "thread_id" in configurable else {}),
        **(config.get("metadata") or {}),
        **node.metadata,
        "langgraph_step": scope.step + 1 if scope else 0,
        "langgraph_node": context.routine or (node.handler if node.handler and context.error else node).name,
        "langgraph_triggers": triggers(loop.plan, node, task),
        "langgraph_path": task_path(task),
        "langgraph_checkpoint_ns": task.id,
    }
    return config | {
        "tags": list(config.get("tags") or ()),
        "callbacks": config.get("callbacks"),
        "recursion_limit": settings.recursion_limit,
        "configurable": configurable,
        "metadata": metadata,
    }


def get_config() -> dict[str, Any]:
    return config_of(running("get_config()"))


def get_store() -> "BaseStore":
    store: BaseStore = running("get_store()").loop.settings.store
    return store


def get_stream_writer() -> StreamWriter:
    return writer_of(running("get_stream_writer()"))
