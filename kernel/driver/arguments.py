"""Telling apart arguments that cannot be logged, such as the rows of an ORM or the `self` of a method.

Such an object is known by its traits: short digests of its type and of its plain attributes. Those of an
object with a `close` method, such as a client, only settle which of several recorded calls is meant.
"""

import enum
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from datetime import date
from decimal import Decimal
from itertools import islice
from types import FunctionType, MethodType
from typing import Any
from uuid import UUID

from foldline.kernel.errors import UnstorableValue
from foldline.kernel.model.ids import hashed
from foldline.kernel.values import digest, freeze

Traits = dict[str, str]
"""By the path to each, such as `0.id`. The paths of a client's traits begin with a tilde."""

_IDENTIFYING = (str, bytes, int, Decimal, UUID, date, enum.Enum)
_DEEPEST, _WIDEST = 4, 1000


def digest_if_storable(value: Any) -> str:
    with suppress(UnstorableValue):
        return digest(freeze(value))[:16]
    return ""


def traits_of(arguments: Mapping[Any, Any]) -> Traits:
    return dict(trait for name, value in arguments.items() for trait in _traits(str(name), value, _DEEPEST))


def _traits(path: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    if whole := digest_if_storable(value):
        yield path, whole[:8]
        return
    yield path, hashed(getattr(value, "__name__", "") if callable(value) else "", type(value).__name__)[:8]
    if hasattr(type(value), "close") or hasattr(type(value), "aclose"):
        path, depth = "~" + path.removeprefix("~"), min(depth, 1)
    for name, part in islice(_parts(value), _WIDEST) if depth else ():
        yield from _traits(f"{path}.{name}", part, depth - 1)


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return [(key, part) for key, part in value.items() if isinstance(key, _IDENTIFYING)]
    if isinstance(value, Sequence):
        return enumerate(value)
    if isinstance(value, functools.partial):
        return [("function", value.func), *enumerate(value.args), *value.keywords.items()]
    if isinstance(value, MethodType):
        return [("self", value.__self__)]
    attributes = attributes_of(value)
    public = {name: part for name, part in attributes.items() if not name.startswith("_")} or attributes
    plain = [
        (n, part) for n, part in public.items() if isinstance(part, _IDENTIFYING) and type(part) is not bool
    ]
    # Lists and sets on an object are more often logs and caches than what it stands for.
    return plain or [(name, part) for name, part in public.items() if not isinstance(part, list | Set)]


def attributes_of(value: Any) -> dict[str, Any]:
    """Those of an instance, or the variables that a function closes over."""
    found: dict[str, Any] = {}
    if isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet assigned
                found[name] = cell.cell_contents
        return found | {str(place): default for place, default in enumerate(value.__defaults__ or ())}
    for cls in type(value).__mro__:
        slots = vars(cls).get("__slots__", ())
        for name in (slots,) if isinstance(slots, str) else slots:
            with suppress(AttributeError):
                if not name.startswith("__"):
                    found[name] = object.__getattribute__(value, name)
    with suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    return found


def unchanged(before: Traits, arguments: Mapping[Any, Any]) -> Traits:
    """What the call itself has changed, such as a counter, cannot identify it when it is not made again."""
    after = traits_of(arguments)
    return {path: trait for path, trait in before.items() if after.get(path) == trait}


def fits(logged: Traits, given: Traits, *, strictly: bool = True) -> bool:
    """A trait that one of them lacks, as after a deploy, does not count."""
    shared = (path for path in logged.keys() & given.keys() if strictly or not path.startswith("~"))
    return all(logged[path] == given[path] for path in shared)
