"""State that holds a chat. LangChain is imported when a graph first uses it."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any, Final, Literal, TypedDict

from foldline.graph.state import StateGraph
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.values import Stored

if TYPE_CHECKING:
    from langchain_core.messages import AnyMessage
else:
    AnyMessage = Any

__all__ = ["REMOVE_ALL_MESSAGES", "MessageGraph", "MessagesState", "add_messages"]

REMOVE_ALL_MESSAGES: Final = "__remove_all__"

Format = Literal["langchain-openai"] | None


@functools.cache
def _adapter() -> Any:
    return import_module("foldline.adapters.langchain.messages")


class _AddMessages:
    """A reducer that appends messages, replaces those whose id it has, and obeys `RemoveMessage`.

    It takes message objects, `(role, text)` pairs, dicts and text. Called without messages, as in
    `add_messages(format="langchain-openai")`, it gives a reducer with that option.
    """

    __name__ = "add_messages"

    def __init__(self, format: Format = None) -> None:
        if format not in (None, "langchain-openai"):
            raise InvalidArgument(f"the format of add_messages is 'langchain-openai' or None, not {format!r}")
        self._format = format

    def __call__(self, left: Any = None, right: Any = None, *, format: Format = None) -> Any:
        if format is not None and format != self._format:
            return _AddMessages(format)(left, right)
        if left is None and right is None:
            return self
        chat = _adapter().merge_messages(left, right)
        return chat if self._format is None else _adapter().in_openai_format(chat)

    # Compiling a graph reads these, which loads the message classes before any stored chat is opened.

    @property
    def prepare_write(self) -> Callable[[Any], Any]:
        """Gives a write its ids before it is logged, so that the log, routers and state agree."""
        return _adapter().prepare_write  # type: ignore[no-any-return]

    @property
    def stored_reducer(self) -> Callable[[Stored, Stored], Stored] | None:
        """The same reducer on stored forms. A format rewrites the whole chat, and so has none."""
        return None if self._format else _adapter().merge_stored

    @property
    def only_adds(self) -> Callable[[list[Stored], list[Stored]], bool] | None:
        """Tells that a stored write is just appended, so that the chat need not be merged and compared."""
        return None if self._format else _adapter().only_adds

    @property
    def joins_writes(self) -> Callable[[list[Stored]], Stored | None]:
        """Lets a fan-out's writes be merged in one pass over the chat."""
        return _adapter().joined_writes  # type: ignore[no-any-return]


add_messages: Final = _AddMessages()


class MessagesState(TypedDict):
    """A state with one key, `messages`, which `add_messages` reduces."""

    messages: Annotated[list[AnyMessage], add_messages]


class MessageGraph(StateGraph[Any, Any, Any, Any]):
    """LangGraph's former builder of a graph whose whole state is one chat."""

    def __init__(self) -> None:
        schema: Any = Annotated[list[AnyMessage], add_messages]
        super().__init__(schema)
