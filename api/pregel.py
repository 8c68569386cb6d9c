"""LangGraph's name for the class of every compiled graph, for annotations and `isinstance`."""

from foldline.graph._compiled import CompiledStateGraph as Pregel

__all__ = ["Pregel"]
