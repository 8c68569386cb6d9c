"""LangGraph's names for `connect("memory:")`."""

from typing import Any

from foldline.checkpoint._saver import Saver

__all__ = ["InMemorySaver", "MemorySaver"]


class InMemorySaver(Saver):
    """A log that ends with its process, as `connect("memory:")` gives."""

    def __init__(self, **unsupported: Any) -> None:
        super().__init__("memory:", **unsupported)


MemorySaver = InMemorySaver
