"""Values as LangGraph's default serializer stores them.

A stored value names a class and its arguments. Only data classes are built, so a row cannot call
an arbitrary function, and a value is never replaced by its raw fields: the thread is reported.
"""

import dataclasses
import enum
import sys
from collections.abc import Iterable
from datetime import datetime
from importlib import import_module
from typing import Any, NamedTuple

import msgspec

from foldline.kernel.control import Command, Overwrite, Send, TimeoutPolicy


class NotImportable(Exception):
    """Says why one thread is left out."""


class Blob(NamedTuple):
    encoding: str
    data: bytes


class Question(NamedTuple):
    value: Any
    id: str
    response_schema: Any


def _question(value: Any, id: str = "", response_schema: Any = None, ns: Any = (), **_: Any) -> Question:
    """Before LangGraph 0.6, an interrupt had a namespace in place of an id."""
    return Question(value, id or "|".join(ns), response_schema)


_ONE_ARGUMENT, _ARGUMENTS, _KEYWORDS, _METHOD, _PYDANTIC_1, _PYDANTIC_2, _ARRAY, _DELTA_SNAPSHOT = range(8)
"""The MessagePack extension codes."""

_LANGGRAPH: dict[str, Any] = {
    "Send": lambda node, arg, timeout=None: Send(node, arg, timeout=timeout),
    "Interrupt": _question,
    "Overwrite": lambda value, **_: Overwrite(value),
    "Command": lambda graph, update, goto, **_: Command(graph=graph, update=update, goto=goto),
    "TimeoutPolicy": TimeoutPolicy,
}
_STANDARD = {
    "builtins": ("set", "frozenset"),
    "collections": ("deque",),
    "datetime": ("date", "datetime", "time", "timedelta", "timezone"),
    "decimal": ("Decimal",),
    "ipaddress": tuple(f"IPv{v}{kind}" for v in (4, 6) for kind in ("Address", "Interface", "Network")),
    "pathlib": ("Path", "PosixPath", "WindowsPath"),
    "pydantic.types": ("SecretStr", "SecretBytes"),
    "re": ("compile",),
    "uuid": ("UUID",),
    "zoneinfo": ("ZoneInfo",),
}


class Decoder:
    def __init__(self, types: Iterable[type]) -> None:
        self._types = {cls.__name__: cls for cls in types}
        self._msgpack = msgspec.msgpack.Decoder(ext_hook=self._extension)

    def decode(self, blob: Blob) -> Any:
        if blob.encoding == "null":
            return None
        if blob.encoding in ("bytes", "bytearray"):
            return bytes(blob.data) if blob.encoding == "bytes" else bytearray(blob.data)
        if blob.encoding != "msgpack":
            raise NotImportable(f"it holds a value stored as {blob.encoding}, and only msgpack is read")
        try:
            return self._msgpack.decode(blob.data)
        except NotImportable:
            raise
        except Exception as error:
            raise NotImportable(f"it holds a damaged value: {error}") from None

    def _extension(self, code: int, data: memoryview) -> Any:
        content = self._msgpack.decode(data)
        if code == _DELTA_SNAPSHOT:
            return content
        if code == _ARRAY:
            dtype, shape, order, buffer = content
            return import_module("numpy").frombuffer(buffer, dtype).reshape(shape, order=order).copy()
        if code > _DELTA_SNAPSHOT:
            raise NotImportable(f"it holds a value of the unknown kind {code}")
        module, name, arguments = content[:3]
        cls = self._class(module, name)
        try:
            return _build(code, cls, arguments)
        except Exception as error:
            cause = type(error).__name__  # its text may quote the value
            raise NotImportable(f"a stored {module}.{name} does not fit that class today ({cause})") from None

    def _class(self, module: str, name: str) -> Any:
        module = module.removesuffix("._local")  # pathlib's, on Python 3.13
        if module.startswith("langgraph.") and name in _LANGGRAPH:
            return _LANGGRAPH[name]
        if name in _STANDARD.get(module, ()):
            return getattr(import_module(module), name)
        if module.startswith("langchain_core."):  # it loads its modules on first use
            import_module(module)
        cls = self._types.get(name) or getattr(sys.modules.get(module), name, None)
        if not (isinstance(cls, type) and _is_data_class(cls)):
            raise NotImportable(
                f"it holds a {module}.{name}, which is no data class that the program has loaded: "
                "import its module, or pass the class in types="
            )
        return cls


def _is_data_class(cls: type) -> bool:
    named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    model = hasattr(cls, "model_validate") or hasattr(cls, "parse_obj")
    return named_tuple or model or issubclass(cls, enum.Enum) or dataclasses.is_dataclass(cls)


def _build(code: int, cls: Any, arguments: Any) -> Any:
    if code == _METHOD:
        return datetime.fromisoformat(arguments)
    if code == _ONE_ARGUMENT:
        return cls(arguments)
    if code == _ARGUMENTS:
        return cls(*arguments)
    if hasattr(cls, "model_validate"):
        return cls.model_validate(arguments, by_name=True)
    derived = [f.name for f in dataclasses.fields(cls) if not f.init] if dataclasses.is_dataclass(cls) else []
    value = cls(**{name: argument for name, argument in arguments.items() if name not in derived})
    for name in arguments.keys() & derived:
        object.__setattr__(value, name, arguments[name])
    return value
