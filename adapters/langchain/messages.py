"""Merging chats by message id, on message objects and on their stored form."""

from collections.abc import Sequence
from itertools import compress, count
from operator import is_
from typing import Any, Final, TypeVar
from uuid import uuid4

import msgspec

from foldline.kernel.errors import InvalidArgument, MissingExtra
from foldline.kernel.patches import MISSING
from foldline.kernel.values import LazyCopy, Stored, Unloaded, carried_over, freeze, register, thaw

try:
    import langchain_core.messages as lc
except ImportError as error:
    raise MissingExtra("langchain", "add_messages") from error

# LangChain imports these on demand, and a stored chat opens only as classes that are loaded.
_CLASSES: Final = (
    lc.AIMessage,
    lc.ChatMessage,
    lc.FunctionMessage,
    lc.HumanMessage,
    lc.SystemMessage,
    lc.ToolMessage,
)
register([*_CLASSES, lc.RemoveMessage])

REMOVE_ALL_MESSAGES: Final = "__remove_all__"

_ROLES: Final = ("user", "human", "assistant", "ai", "system", "developer", "tool")
_FIELDS: Final = {"role", *lc.AIMessage.model_fields, *lc.ToolMessage.model_fields}

T = TypeVar("T")
Head = tuple[str, bool]
"""All that a merge needs of a message: its id, and whether it is a `RemoveMessage`."""

_RESET: Final = (REMOVE_ALL_MESSAGES, True)


def prepare_write(value: Any) -> Any:
    """A message, or a list of them, as message objects that all have an id."""
    if type(value) is LazyCopy:
        if type(value.stored) is list and only_adds(value.stored, []):  # the others are complete
            value.convert(_complete)
            return value
        value = value.whole()
    return list(map(_complete, value)) if isinstance(value, list) else _complete(value)


def with_ids(write: Any) -> Any:
    """For a key that may hold anything: gives ids to whatever in the write is plainly a message."""
    write = write.whole() if type(write) is LazyCopy else write
    if isinstance(write, list):
        return list(map(with_ids, write))
    as_dict = (
        isinstance(write, dict) and "content" in write and write.get("role", write.get("type")) in _ROLES
    )
    if as_dict and write.keys() <= _FIELDS:
        return _complete(write)
    if isinstance(write, lc.BaseMessage) and write.id is None:
        write.id = f"lc_{uuid4()}"
    return write


def _complete(message: Any) -> Any:
    if message is None:
        raise InvalidArgument("None is not a message: leave the key out, or write [], to add nothing")
    if isinstance(message, Unloaded) and message.fields.get("id") is not None:
        return message
    if isinstance(message, lc.BaseMessageChunk) or not isinstance(message, lc.BaseMessage):
        message = lc.message_chunk_to_message(lc.convert_to_messages([message])[0])
    if message.id is None:
        # Digests ignore ids of this form, so a caller who sends this object again sends equal input.
        message.id = f"lc_{uuid4()}"
    return message


def _head(message: Any) -> Head:
    is_removal = isinstance(message, lc.RemoveMessage)
    return message.fields["id"] if isinstance(message, Unloaded) else message.id, is_removal


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _merge(chat: list[T], ids: Sequence[str], written: Sequence[Head], items: list[T]) -> list[T]:
    """The chat after the `written` messages, for which `items` stand in the result."""
    new = dict(written)
    if len(new) == len(written) and not any(new.values()) and new.keys().isdisjoint(ids):
        return chat + items
    if _RESET in written:
        rest = len(written) - written[::-1].index(_RESET)
        return _merge([], [], written[rest:], items[rest:])
    chat, ids = list(chat), list(ids)
    places = {ids[place]: place for place in compress(count(), map(new.__contains__, ids))}
    removed = set()
    for (id_, removal), item in zip(written, items, strict=True):
        if removal and id_ not in places:
            raise InvalidArgument(f"cannot remove message {id_!r}: no message of the chat has that id")
        if removal:
            removed.add(id_)
        elif id_ in places:
            removed.discard(id_)
            chat[places[id_]] = item
        else:
            places[id_] = len(chat)
            chat.append(item)
            ids.append(id_)
    return [item for item, id_ in zip(chat, ids, strict=True) if id_ not in removed] if removed else chat


def merge_messages(left: Any, right: Any) -> list[Any]:
    chat, written = prepare_write(_listed(left)), prepare_write(_listed(right))
    return _merge(chat, [_head(message)[0] for message in chat], [*map(_head, written)], written)


def in_openai_format(chat: list[Any]) -> list[Any]:
    return lc.convert_to_messages(lc.convert_to_openai_messages(chat, include_id=True))


class _Index(msgspec.Struct):
    """The ids of a stored chat, so that a merge opens only the messages that the last one did not see."""

    chat: list[Stored] = []  # each message as an object with an id
    ids: list[str] = []
    known: set[str] = set()

    def follow(self, chat: list[Stored]) -> list[Stored]:
        """Makes it the index of this chat, and gives the messages that it had to open."""
        start = len(self.chat)
        self.chat += chat[start:]
        if self.chat == chat:  # which compares only addresses, as long as those are the same
            places: Sequence[int] = range(start, len(chat))
            self.ids += [""] * len(places)
        else:
            places, self.ids = carried_over(chat, self.chat[:start], self.ids)
            self.chat, self.known = chat.copy(), set()
        for place in places:
            (self.ids[place], _), self.chat[place] = _open(chat[place])
        self.known.update(self.ids[start:] if self.known else self.ids)
        return [*map(self.chat.__getitem__, places)]


class _Indexes:
    """Those of the latest chats, by the address of their first message. Each has one user at a time."""

    MAX_BYTES: Final = 32 * 2**20
    _OVERHEAD: Final = 200  # bytes, for each message

    def __init__(self) -> None:
        self._unused: dict[int, _Index] = {}
        self._size = 0

    def take(self, chat: list[Stored]) -> _Index:
        index = self._unused.pop(id(chat[0]), None) if chat else None
        for item in (index := index or _Index()).follow(chat):
            self._size += len(item.data) + self._OVERHEAD
        return index

    def put_back(self, index: _Index) -> None:
        if self._size > self.MAX_BYTES:
            self._unused, self._size = {}, 0
        if index.chat:
            self._unused[id(index.chat[0])] = index


_indexes: Final = _Indexes()


class _Label(msgspec.Struct):
    kind: str = msgspec.field(name="$type")
    id: str


_decode_label: Final = msgspec.msgpack.Decoder(_Label).decode
_USUAL: Final = {f"{cls.__module__}:{cls.__qualname__}" for cls in _CLASSES}
_ANSWER: Final = f"{lc.AIMessage.__module__}:AIMessage"


def _label_of(item: Stored) -> _Label | None:
    """The class and id of a stored message, without the rest of it."""
    try:
        return _decode_label(item.data)
    except (AttributeError, msgspec.DecodeError):
        return None


def _open(item: Stored) -> tuple[Head, Stored]:
    """A message's head, and its stored form: the item itself unless something was missing."""
    if (label := _label_of(item)) and label.kind in _USUAL:
        return (label.id, False), item
    value = thaw(item)
    had_id = isinstance(value, Unloaded) or getattr(value, "id", None) is not None
    message = _complete(value)
    if message is not value or not had_id:
        item = freeze(message)
    return _head(message), item


def merge_stored(old: Stored, write: Stored) -> Stored:
    """`merge_messages` on stored forms. It opens only the write, and messages it has never seen."""
    index = _indexes.take([] if old is MISSING else _listed(old))
    chat, written = index.chat, _listed(write)
    if len(written) >= len(chat) and all(map(is_, chat, written)):  # the chat itself, and then new messages
        written = written[len(chat) :]
    opened = [*map(_open, written)]
    merged = _merge(chat, index.ids, [head for head, _ in opened], [item for _, item in opened])
    _indexes.put_back(index)
    return merged


def only_adds(chat: list[Stored], written: list[Stored]) -> bool:
    """Whether `merge_stored` would give just `chat + written`. It opens no message of the chat twice."""
    new = {label.id for label in map(_label_of, written) if label and label.kind in _USUAL}
    if len(new) < len(written):
        return False
    try:
        index = _indexes.take(chat)
    except Exception:  # an overwrite may have put anything there, which a merge reports
        return False
    adds = index.known.isdisjoint(new) and index.chat == chat
    _indexes.put_back(index)
    return adds


def since_last_answer(chat: list[Stored]) -> list[Stored]:
    """The end of a stored chat from its last `AIMessage`; all of it if there is none."""
    for place in reversed(range(len(chat))):
        if (label := _label_of(chat[place])) and label.kind == _ANSWER:
            return chat[place:]
    return chat


def joined_writes(writes: list[Stored]) -> Stored | None:
    """One write that does what these do in turn; None if one removes, since then their order matters."""
    items = [item for write in writes for item in _listed(write)]
    return None if any(isinstance(thaw(item), lc.RemoveMessage) for item in items) else items
