"""What a task's config holds for libraries: LangChain's callbacks, and entries under LangGraph's names."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

from foldline.kernel.driver import EFFECT_KEY, Context
from foldline.kernel.errors import InvalidGraph

TASK_ID = "__pregel_task_id"
RUNTIME = "__pregel_runtime"

EXTENSIONS: list[Callable[[Context], dict[str, Any]]] = []
"""Each gives more entries for `configurable`. `install_as_langgraph` adds one."""


class Traced(NamedTuple):
    task: object
    callbacks: Any  # makes its runs children of the task's LangChain run


TRACED: ContextVar[Traced | None] = ContextVar("foldline_traced", default=None)


def callbacks_of(context: Context) -> Any:
    traced = TRACED.get()
    if traced is not None and traced.task is context.task:
        return traced.callbacks
    return context.loop.settings.config.get("callbacks")


def runnable_config() -> dict[str, Any] | None:
    """The config of the LangChain runnable or tool in which this is called."""
    module = sys.modules.get("langchain_core.runnables.config")
    config = module and module.var_child_runnable_config.get()
    return config if isinstance(config, dict) else None


def refuse_langgraph(what: str) -> NoReturn:
    raise InvalidGraph(
        f"{what} is a graph of LangGraph itself, whose pauses and finished calls a Foldline thread would "
        "lose. Call foldline.install_as_langgraph() before LangChain is imported, so that it is built on "
        "Foldline; or give it a checkpointer and a thread_id of its own"
    )


class _NoCheckpointer:
    """LangGraph runs a nested graph on the checkpointer that it finds in the config. This one refuses."""

    def __init__(self, where: str) -> None:
        self._where = where

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse_langgraph(f"the graph that is called in {self._where}")


def library_entries(context: Context) -> dict[str, Any]:
    entries: dict[str, Any] = {TASK_ID: context.task.id}
    if "langgraph.pregel.main" in sys.modules and EFFECT_KEY.get() is None:
        entries["__pregel_checkpointer"] = _NoCheckpointer(f"node {context.task.node}")
    for extension in EXTENSIONS:
        entries |= extension(context)
    return entries
