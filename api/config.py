"""The running task's config, store and stream writer, for code that is not handed them."""

from typing import TYPE_CHECKING, Any

from foldline._task_config import RUNTIME, callbacks_of, library_entries, runnable_config
from foldline.kernel.driver import CURRENT, Context
from foldline.kernel.model import Task
from foldline.kernel.plan import Node, triggers
from foldline.projections.checkpoints import checkpoint_id
from foldline.runtime import StreamWriter, running, writer_of

if TYPE_CHECKING:
    from foldline.store.base import BaseStore

__all__ = ["get_config", "get_store", "get_stream_writer"]

_OF_THE_CALL = frozenset({"run_id", "run_name"})
"""What a node must not hand on to the models and graphs that it calls."""


def task_path(task: Task) -> tuple[Any, ...]:
    if task.sent is None:
        return ("__pregel_pull", task.node)
    return ("__pregel_push", task.index, False)


def _checkpoint_map(context: Context) -> dict[str, str]:
    """The checkpoint at which the task's graph stands, and each graph around it, by namespace."""
    outer = _checkpoint_map(context.loop.parent) if context.loop.parent else {}
    scope = context.thread.scopes.get(context.loop.path)
    return outer | {context.loop.path: checkpoint_id(scope.checkpoint)} if scope else outer


def config_of(context: Context) -> dict[str, Any]:
    loop, task = context.loop, context.task
    settings, scope = loop.settings, context.thread.scopes.get(loop.path)
    node = loop.plan.nodes.get(task.node) or Node(task.node)
    config = {key: value for key, value in settings.config.items() if key not in _OF_THE_CALL}
    given = config.get("configurable") or {}
    configurable = {
        **{k: v for k, v in given.items() if k not in _OF_THE_CALL and not str(k).startswith("__pregel_")},
        "checkpoint_ns": task.id,
        "checkpoint_id": None,  # as in LangGraph, where the map has it
        "checkpoint_map": _checkpoint_map(context),
        **library_entries(context),
    }
    metadata = {
        **({"thread_id": configurable["thread_id"]} if "thread_id" in configurable else {}),
        **(config.get("metadata") or {}),
        **node.metadata,
        "langgraph_step": scope.step + 1 if scope else 0,
        "langgraph_node": context.routine or (node.handler if node.handler and context.error else node).name,
        "langgraph_triggers": triggers(loop.plan, node, task),
        "langgraph_path": task_path(task),
        "langgraph_checkpoint_ns": task.id,
        **({"checkpoint_ns": task.id.partition("|")[0]} if loop.path else {}),
    }
    return config | {
        "tags": list(config.get("tags") or ()),
        "callbacks": callbacks_of(context),
        "recursion_limit": settings.recursion_limit,
        "configurable": configurable,
        "metadata": metadata,
    }


def get_config() -> dict[str, Any]:
    """The config of the running node, or of the LangChain tool or runnable in which this is called."""
    return runnable_config() or config_of(running("get_config()"))


def get_store() -> "BaseStore":
    """The store that the running node's graph was compiled with."""
    # A library may have carried a node's config to a thread of its own.
    carried = CURRENT.get() is None and (runnable_config() or {}).get("configurable", {}).get(RUNTIME)
    store: BaseStore = (carried or running("get_store()").loop.settings).store
    return store


def get_stream_writer() -> StreamWriter:
    """A function that sends its argument to readers of `stream_mode="custom"`."""
    return writer_of(running("get_stream_writer()"))
