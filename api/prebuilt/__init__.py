"""Running the tools that a chat model asks for."""

from typing import Any, NoReturn

from foldline.kernel.errors import InvalidArgument, MissingExtra

try:
    from langchain_core.tools import InjectedToolCallId
except ImportError as error:
    raise MissingExtra("langchain", "foldline.prebuilt") from error

from foldline.prebuilt._injection import InjectedState, InjectedStore, ToolRuntime
from foldline.prebuilt.tool_node import ToolNode, tools_condition

__all__ = [
    "InjectedState",
    "InjectedStore",
    "InjectedToolCallId",
    "ToolNode",
    "ToolRuntime",
    "tools_condition",
]


def create_react_agent(*args: Any, **options: Any) -> NoReturn:
    raise InvalidArgument(
        "create_react_agent is deprecated in LangGraph, and Foldline does not support it. "
        "Build the loop from a model node, ToolNode and tools_condition, as docs/agents.md shows"
    )
