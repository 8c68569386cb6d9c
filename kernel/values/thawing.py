"""From the stored form to a fresh value."""

from operator import attrgetter
from typing import Any, Final

import msgspec
from msgspec.msgpack import Ext

from foldline.kernel.errors import LogDamaged, UnavailableValue
from foldline.kernel.values.classes import TOLERANT, build_instance, build_instances
from foldline.kernel.values.form import ATOMS, Code, Stored, copy_plain, damaged, encode
from foldline.kernel.values.standard import BY_CODE

_BULK: Final = 8  # from this length, a trip through the codec beats a loop
_INSTANCE: Final = int(Code.INSTANCE)
_only_atoms: Final = ATOMS.issuperset
_only_extensions: Final = frozenset({Ext}).issuperset
_only_instances: Final = frozenset({_INSTANCE}).issuperset
_code, _data = attrgetter("code"), attrgetter("data")


def thaw(stored: Stored) -> Any:
    """The value that was frozen, for a reader: an instance whose class is missing opens as `Unloaded`."""
    try:
        return thaw_strictly(stored)
    except UnavailableValue:
        token = TOLERANT.set(True)
        try:
            return thaw_strictly(stored)
        finally:
            TOLERANT.reset(token)


def thaw_strictly(stored: Stored) -> Any:
    """The value for user code to act on, or UnavailableValue. It shares nothing mutable with `stored`."""
    cls = type(stored)
    if cls in ATOMS:
        return stored
    if cls is Ext:
        return build(stored.code, stored.data)
    if cls is not list and cls is not dict:
        raise LogDamaged(f"a stored value holds a {cls.__name__}, which is never written")
    if _only_atoms(map(type, stored if cls is list else stored.values())):
        return stored.copy()
    if cls is list and _only_extensions(map(type, stored)):
        if len(stored) > 1 and _only_instances(map(_code, stored)):
            return _build_all(stored)
    else:
        try:
            return copy_plain(stored)
        except TypeError:
            pass
    if len(stored) >= _BULK:
        return _decode(encode(stored))
    value = stored.copy()
    for key, item in enumerate(stored) if cls is list else stored.items():
        if type(item) not in ATOMS:
            value[key] = thaw_strictly(item)
    return value


def build(code: int, data: Any) -> Any:
    """The value of an extension."""
    try:
        payload = _decode(data)
        if code == _INSTANCE:
            return build_instance(payload)
        kind = BY_CODE[code]
        if type(payload) is not kind.shape:
            raise TypeError(f"extension {code} holds a {type(payload).__name__}")
        return kind.build(payload)
    except (LogDamaged, UnavailableValue):
        raise
    except Exception as error:
        raise damaged(error) from error


def _build_all(instances: list[Ext]) -> list[Any]:
    try:
        return build_instances([*map(_decode, map(_data, instances))])
    except (LogDamaged, UnavailableValue):
        raise
    except Exception as error:
        raise damaged(error) from error


_decode: Final = msgspec.msgpack.Decoder(ext_hook=build).decode
