"""Running the tools that a chat model asks for."""

from foldline.kernel.errors import MissingExtra

try:
    from langchain_core.tools import InjectedToolCallId
except ImportError as error:
    raise MissingExtra("langchain", "foldline.prebuilt") from error

from foldline.prebuilt._injection import InjectedState, InjectedStore, ToolRuntime
from foldline.prebuilt.chat_agent_executor import create_react_agent
from foldline.prebuilt.tool_node import ToolNode, tools_condition

__all__ = [
    "InjectedState",
    "InjectedStore",
    "InjectedToolCallId",
    "ToolNode",
    "ToolRuntime",
    "create_react_agent",
    "tools_condition",
]
