"""The link to LangChain. It is made only in a program that has imported LangChain itself."""

import functools
import sys
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

from foldline.config import config_of
from foldline.kernel.driver import CURRENT

_NOTHING = nullcontext()


@functools.cache
def adapter() -> Any:
    return import_module("foldline.adapters.langchain.callbacks")


def inherited() -> dict[str, Any]:
    return adapter().inherited() if "langchain_core" in sys.modules else {}


def config_in_reach() -> AbstractContextManager[object]:
    """Within this, a model or tool that a node calls finds the node's config without being handed it."""
    return adapter().Ambient(_task_config) if "langchain_core" in sys.modules else _NOTHING


def around_run(kind: str, name: str, subject: Any) -> AbstractContextManager[object]:
    return config_in_reach() if kind == "graph" else _NOTHING


def _task_config() -> dict[str, Any]:
    context = CURRENT.get()
    if context is None:
        return {}
    if context.config is None:  # LangChain looks several times for each call, and copies what it takes
        context.config = config_of(context)
    return context.config
