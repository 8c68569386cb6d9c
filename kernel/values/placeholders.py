"""Wrappers that mark a value in the log, and what stands for a value that is not in it."""

import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any, Final, NoReturn

from foldline.kernel.errors import UnavailableValue
from foldline.kernel.values.form import Code, Stored, pack, readable

MASK: Final = "**********"


class Secret:
    """The content of a `SecretStr` or its like. It is stored under a mark that a log can look for."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return MASK


LOCKS: Final[dict[str, Callable[[], Any]]] = {
    "Lock": threading.Lock,
    "RLock": threading.RLock,
    "asyncio.Lock": lambda: import_module("asyncio").Lock(),  # asyncio is slow to import
}
_LOCK_NAMES: Final = {"_thread.lock": "Lock", "_thread.RLock": "RLock", "asyncio.locks.Lock": "asyncio.Lock"}


class NewLock:
    """A lock in a private attribute. Each copy of the instance gets a new one."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name


def without_locks(attributes: dict[str, Any]) -> dict[str, Any]:
    locks = {
        name: NewLock(kind)
        for name, held in attributes.items()
        if name[:1] == "_" and (kind := _LOCK_NAMES.get(f"{type(held).__module__}.{type(held).__name__}"))
    }
    return attributes | locks if locks else attributes


class AsWritten:
    """A plain value that was written to a key whose annotation already named an enum. It stays plain."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class Withheld:
    """A config entry or a context that was kept out of the log. Any use of it raises, with the reason."""

    __slots__ = ("_reason", "_replaceable")

    def __init__(self, reason: str, replaceable: bool) -> None:
        self._reason, self._replaceable = reason, replaceable

    def __repr__(self) -> str:
        return f"<{self._reason}>"

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute.startswith("_"):  # libraries look for their protocols on any object
            raise AttributeError(attribute)
        refuse(self)


def withheld(reason: str, *, replaceable: bool = False) -> Stored:
    """The stored form of a `Withheld`. `freeze` refuses one, so that no node passes it on unnoticed."""
    return pack(Code.WITHHELD, [readable(reason), replaceable])


def is_replaceable(value: object) -> bool:
    """Whether it is a `Withheld` for which a worker may use an entry of its own."""
    return type(value) is Withheld and value._replaceable


def refuse(value: Withheld, *_: object, **__: object) -> NoReturn:
    raise UnavailableValue(value._reason)


_ARITHMETIC: Final = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
for _name in (
    *("bool", "str", "format", "bytes", "int", "float", "index", "round", "neg", "abs", "fspath"),
    *("eq", "ne", "lt", "le", "gt", "ge", "hash", "len", "iter", "contains", "getitem", "call"),
    *(side + operation for operation in _ARITHMETIC for side in ("", "r")),
):
    setattr(Withheld, f"__{_name}__", refuse)
