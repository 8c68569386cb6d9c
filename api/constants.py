"""LangGraph's module name for the two ends of a graph."""

from foldline.kernel.names import END, START

__all__ = ["END", "START"]
