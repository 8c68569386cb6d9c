"""LangGraph's module name for the two ends of a graph, and for tags that streams obey."""

from typing import Final

from foldline.kernel.control import Interrupt, Send
from foldline.kernel.model import END, START

__all__ = ["CONF", "END", "START", "TAG_HIDDEN", "TAG_NOSTREAM", "Interrupt", "Send"]

CONF: Final = "configurable"

TAG_NOSTREAM: Final = "nostream"
"""Keeps a chat model's replies out of the stream mode "messages"."""

TAG_HIDDEN: Final = "langsmith:hidden"
"""Hides a LangChain runnable in LangSmith."""
