"""The stored form of a value: a tree that MessagePack gives back unchanged.

It holds atoms, lists, dicts with text keys, and an `Ext` for everything else, whose payload is
another such tree, encoded. Nothing changes a stored tree, so folds share them freely.
"""

import enum
from contextvars import ContextVar
from functools import partial
from typing import Any, Final, TypeAlias

import msgspec
from msgspec.msgpack import Ext

from foldline.kernel.errors import LogDamaged

Stored: TypeAlias = Any

ATOMS: Final[frozenset[type]] = frozenset({type(None), bool, int, float, str, bytes})
"""The stored values of these types thaw to themselves."""

MAX_SIZE: Final = 64 * 2**20
MAX_DEPTH: Final = 200

TYPE: Final = "$type"
"""The key of an instance's class name. Keys that begin with `$` are never fields."""


SECRET_MARK: Final = b"\xc1\xfffoldline secret\xfe\xc1"
"""Precedes each stored secret. It is not UTF-8, so no text can contain it."""

ENCLOSING_ERRORS: Final = ContextVar[tuple[int, ...]]("enclosing_errors", default=())
"""The ids of the exceptions whose details are being frozen."""


class Code(enum.IntEnum):
    """Extension codes. They are part of the stored format: add to them, never renumber."""

    INSTANCE = 1
    TUPLE = 2
    SET = 3
    FROZENSET = 4
    DICT = 5
    ORDERED_DICT = 6
    DEFAULT_DICT = 7
    COUNTER = 8
    DEQUE = 9
    INT = 10
    TEXT = 11
    BYTEARRAY = 12
    DECIMAL = 13
    FRACTION = 14
    COMPLEX = 15
    RANGE = 16
    UUID = 17
    DATE = 18
    TIME = 19
    DATETIME = 20
    TIMEDELTA = 21
    ZONE = 22
    PATH = 23
    ADDRESS = 24
    PATTERN = 25
    UNSET = 26
    SECRET = 27
    WITHHELD = 28
    LOCK = 29
    AS_WRITTEN = 30


encode: Final = msgspec.msgpack.Encoder().encode
_decode: Final = msgspec.msgpack.Decoder().decode

copy_plain: Final = partial(msgspec.to_builtins, builtin_types=(bytes,))
"""A deep copy of lists, dicts and atoms, made in C. It raises TypeError at an `Ext`."""


class Refused(Exception):
    """Why a part of a value cannot be stored. `freeze` adds where the part is."""


def damaged(cause: Exception) -> LogDamaged:
    return LogDamaged(f"a stored value cannot be read ({type(cause).__name__}: {cause})")


def unpack(ext: Ext) -> Stored:
    """The payload of an extension, still in stored form."""
    try:
        return _decode(ext.data)
    except (ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
        raise damaged(error) from error


def pack(code: int, payload: Stored) -> Ext:
    return Ext(int(code), encode(payload))


def holds_secret(encoded: bytes) -> bool:
    """Whether there is a `SecretStr` or its like anywhere in this MessagePack."""
    return SECRET_MARK in encoded


def readable(text: str) -> str:
    """The text with its lone surrogates spelled out, so that it can be encoded."""
    return text.encode(errors="backslashreplace").decode()


def bare_name(name: str) -> str:
    """`Order` for `shop.models:make.<locals>.Order[int]`."""
    return name.partition(":")[2].partition("[")[0].rpartition(".")[2] or name
