"""Foldline: workflows that pause for people, survive crashes and never repeat a call."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from foldline.checkpoint.memory import InMemorySaver as InMemorySaver
from foldline.config import get_config as get_config
from foldline.config import get_store as get_store
from foldline.config import get_stream_writer as get_stream_writer
from foldline.effects import effect as effect
from foldline.effects import effect_key as effect_key
from foldline.graph import MessagesState as MessagesState
from foldline.graph import StateGraph as StateGraph
from foldline.graph import add_messages as add_messages
from foldline.graph.compiled import CompiledStateGraph as CompiledStateGraph
from foldline.graph.snapshots import StateSnapshot as StateSnapshot
from foldline.kernel.control import NOT_DONE as NOT_DONE
from foldline.kernel.control import CachePolicy as CachePolicy
from foldline.kernel.control import Command as Command
from foldline.kernel.control import Interrupt as Interrupt
from foldline.kernel.control import NodeError as NodeError
from foldline.kernel.control import Overwrite as Overwrite
from foldline.kernel.control import RetryPolicy as RetryPolicy
from foldline.kernel.control import RunControl as RunControl
from foldline.kernel.control import Send as Send
from foldline.kernel.control import TimeoutPolicy as TimeoutPolicy
from foldline.kernel.errors import *  # noqa: F403
from foldline.kernel.names import END as END
from foldline.kernel.names import START as START
from foldline.kernel.values import Unloaded as Unloaded
from foldline.log import Log as Log
from foldline.log import connect as connect
from foldline.pauses import interrupt as interrupt
from foldline.pauses import now as now
from foldline.pauses import sleep as sleep
from foldline.pauses import uuid4 as uuid4
from foldline.runtime import Runtime as Runtime
from foldline.runtime import get_runtime as get_runtime

__version__ = "0.1.0"

if TYPE_CHECKING:
    from foldline.skills import Skills as Skills
    # further lazy names, for type checkers

_LAZY = {
    "Skills": "foldline.skills",
    # further lazy names
}
"""Names whose modules load on first use, so that importing the package stays quick."""


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'foldline' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
