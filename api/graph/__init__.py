"""Building graphs, under LangGraph's module name."""

from foldline.graph.message import MessageGraph, MessagesState, add_messages
from foldline.graph.state import StateGraph
from foldline.kernel.model import END, START

__all__ = ["END", "START", "MessageGraph", "MessagesState", "StateGraph", "add_messages"]
