"""Gives LangChain calls inside a node that node's config, and streams their tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from uuid import UUID, uuid4

from foldline.kernel.control import Command
from foldline.kernel.errors import MissingExtra
from foldline.kernel.values import LazyCopy

try:
    from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
    from langchain_core.messages import BaseMessage
    from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, LLMResult
    from langchain_core.runnables.config import var_child_runnable_config
except ImportError as error:
    raise MissingExtra("langchain", "the stream mode 'messages'") from error

NOSTREAM = "nostream"
Metadata = dict[str, Any]


class Ambient(Mapping[str, Any]):
    """A proxy in LangChain's config variable, which resolves to the config of the current task.

    So a run sets LangChain's context variable once, and a step that calls no model pays nothing.
    """

    def __init__(self, config_of_task: Callable[[], Mapping[str, Any]]) -> None:
        self._config = config_of_task

    def __enter__(self) -> None:
        self._token = var_child_runnable_config.set(self)  # type: ignore[arg-type]

    def __exit__(self, *details: object) -> None:
        var_child_runnable_config.reset(self._token)

    def __getitem__(self, key: str) -> Any:
        return self._config()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._config())

    def __len__(self) -> int:
        return len(self._config())

    def items(self) -> Any:
        return self._config().items()


def joined(first: Any, second: Any) -> BaseCallbackManager:
    """Merges two `callbacks` values, of which at least one is a callback manager."""
    manager, other = (second, first) if isinstance(second, BaseCallbackManager) else (first, second)
    result: BaseCallbackManager = manager.copy()
    for handler in other.inheritable_handlers if isinstance(other, BaseCallbackManager) else other:
        result.add_handler(handler)
    return result


class Listener(BaseCallbackHandler):
    """Feeds the stream mode "messages". Each message is sent once: as tokens if streamed, or else whole."""

    run_inline = True

    def __init__(
        self, hears: Callable[[Metadata], bool], tell: Callable[[BaseMessage, Metadata], None]
    ) -> None:
        self._hears, self._tell = hears, tell
        self._calls: dict[UUID, Metadata] = {}
        self._known: set[str | None] = set()

    def given(self, input: Any) -> None:
        """Notes the messages in a node's input, so that they are not streamed if it returns them."""
        self._known.update(message.id for message in _messages_in(input) if message.id)

    def produced(self, result: Any, metadata: Callable[[], Metadata]) -> None:
        for message in _messages_in(result):
            if message.id not in self._known:
                self._emit(message, metadata())

    def _emit(self, message: BaseMessage, metadata: Metadata) -> None:
        message.id = message.id or f"lc_{uuid4()}"
        self._known.add(message.id)
        self._tell(message, metadata)

    def on_chat_model_start(
        self,
        serialized: Any,
        messages: Any,
        *,
        run_id: UUID,
        tags: list[str] | None = None,
        metadata: Metadata | None = None,
        **details: Any,
    ) -> None:
        own = [tag for tag in tags or () if not tag.startswith("seq:step:")]
        if metadata and self._hears(metadata) and NOSTREAM not in own:
            self._calls[run_id] = metadata | {"tags": own} if own else metadata

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **details: Any) -> None:
        if isinstance(chunk, ChatGenerationChunk) and run_id in self._calls:
            self._emit(chunk.message, self._calls[run_id])

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **details: Any) -> None:
        metadata = self._calls.pop(run_id, None)
        reply = next((replies[0] for replies in response.generations if replies), None)
        if metadata and isinstance(reply, ChatGeneration) and reply.message.id not in self._known:
            self._emit(reply.message, metadata)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        self._calls.pop(run_id, None)

    # A chat model streams its reply, also within `invoke`, if a handler has these two.

    def tap_output_iter(self, run_id: UUID, output: Any) -> Any:
        return output

    def tap_output_aiter(self, run_id: UUID, output: Any) -> Any:
        return output


def _messages_in(value: Any, depth: int = 4) -> Iterator[BaseMessage]:
    """In a state, an update or Commands: values that are messages, or lists of them."""
    if isinstance(value, BaseMessage):
        yield value
    elif isinstance(value, LazyCopy):
        yield from _messages_in(value.instances(), depth)
    elif isinstance(value, Command):
        yield from _messages_in(value.update)
    elif isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
        for item in value if depth else ():
            if isinstance(item, BaseMessage | Command | list | tuple) or depth == 4:
                yield from _messages_in(item, depth - 1)
    elif depth > 2:
        fields = value if isinstance(value, Mapping) else _fields_of(value)
        for item in fields.values():
            yield from _messages_in(item, 1)


def _fields_of(value: Any) -> Mapping[str, Any]:
    kind = type(value)
    lists = (getattr(kind, f"__{maker}_fields__", ()) for maker in ("pydantic", "dataclass", "struct"))
    return {name: getattr(value, name, None) for names in lists for name in names}
