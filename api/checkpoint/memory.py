"""LangGraph's names for `connect("memory:")`."""

from foldline.log import Log, connect


class InMemorySaver(Log):
    def __init__(self) -> None:
        super().__init__(connect("memory:").book)


MemorySaver = InMemorySaver
