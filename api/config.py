"""The running task's config, store and stream writer, for code that is not handed them."""

from typing import TYPE_CHECKING, Any

from foldline.kernel.run.context import Context
from foldline.runtime import StreamWriter, running, writer_of

if TYPE_CHECKING:
    from foldline.store.base import BaseStore

__all__ = ["get_config", "get_store", "get_stream_writer"]


def config_of(context: Context) -> dict[str, Any]:
    settings = context.loop.settings
    config = settings.config
    metadata = {"langgraph_node": context.task.node, "langgraph_step": context.loop.scope.step + 1}
    return {
        **config,
        "recursion_limit": settings.recursion_limit,
        "configurable": dict(config.get("configurable") or {}),
        "metadata": {**(config.get("metadata") or {}), **metadata},
    }


def get_config() -> dict[str, Any]:
    return config_of(running("get_config()"))


def get_store() -> "BaseStore":
    store: BaseStore = running("get_store()").loop.settings.store
    return store


def get_stream_writer() -> StreamWriter:
    return writer_of(running("get_stream_writer()"))
