"""Which class a stored exception stands for, also after a deploy has moved or renamed it."""

import sys
from collections.abc import Iterable, Iterator
from typing import Final
from weakref import WeakKeyDictionary, WeakValueDictionary

from foldline.kernel.values.form import Stored, readable
from foldline.kernel.values.names import loaded_class

_MAX_SIBLINGS: Final = 64

_names: WeakKeyDictionary[type, dict[str, Stored]] = WeakKeyDictionary()
_frozen: WeakValueDictionary[str, type] = WeakValueDictionary()  # no module holds a function's own class


def names_of(cls: type) -> dict[str, Stored]:
    """Its full name; its ancestors; and the others of its module with the same bases, which it is not."""
    if cls.__bases__[0].__qualname__ == cls.__qualname__ and cls.__bases__[0].__module__ == cls.__module__:
        cls = cls.__bases__[0]  # it is the subclass that only carries a stored message
    if (names := _names.get(cls)) is None:
        names = {"class": readable(f"{cls.__module__}:{cls.__qualname__}")}
        if cls.__module__ != "builtins":
            names["bases"] = _bases(cls)
            kin: list[type] = type.__subclasses__(cls.__bases__[0])
            siblings = {c.__name__ for c in kin if c.__module__ == cls.__module__} - {cls.__name__}
            if len(siblings) <= _MAX_SIBLINGS:
                names["siblings"] = sorted(siblings)
        _names[cls] = names
    _frozen[names["class"]] = cls
    return names


def _bases(cls: type) -> list[str]:
    ancestors = (base.__name__ for base in cls.__mro__[1:] if base not in (BaseException, object))
    return [name for name in ancestors if name != cls.__name__]


def _family(roots: Iterable[type]) -> Iterator[type]:
    """The classes and all below them; among siblings, the one defined last comes first."""
    for cls in roots:
        yield cls
        yield from _family(reversed(type.__subclasses__(cls)))


def find_error_class(stored: Stored, known: tuple[type, ...]) -> type | None:
    return next((cls for cls in _candidates(stored, known) if cls and issubclass(cls, Exception)), None)


def _candidates(stored: Stored, known: tuple[type, ...]) -> Iterator[type | None]:
    """From the surest to the least sure. The first ones take no search."""
    name, full = stored["type"], stored.get("class", "")
    exact = [cls for cls in (_frozen.get(full), loaded_class(full)) if cls]
    yield from (cls for cls in exact if not known or issubclass(cls, known))
    expected = list(dict.fromkeys(_family(known)))
    namesakes = [cls for cls in expected if cls.__name__ == name]
    yield from sorted(namesakes, key=lambda cls: f"{cls.__module__}:{cls.__qualname__}" != full)
    yield loaded_class(full)
    yield _renamed(stored, expected if "bases" in stored else list(known))
    yield from exact
    loaded = {cls: None for cls in _family([Exception]) if cls.__name__ == name}
    yield from (cls for cls in loaded if f"{cls.__module__}:{cls.__qualname__}" == full)
    # A script's classes live in `__main__` when it is run, and in its own module when it is imported.
    module = full.partition(":")[0]
    moved = [
        cls for cls in loaded if "__main__" in (cls.__module__, module) or module.startswith("foldline.")
    ]
    yield moved[0] if len(moved) == 1 else None
    for base in stored.get("bases", ())[:-1]:  # not Exception itself, for which there is RecordedFailure
        body = {"__module__": module, "__qualname__": full.partition(":")[2]}
        yield from (type(name, (cls,), body) for cls in expected if cls.__name__ == base)


def _renamed(stored: Stored, expected: list[type]) -> type | None:
    """The one class that is new in the place of the stored one: in its module, and with its bases."""
    module = stored.get("class", "").partition(":")[0]
    if "bases" in stored:
        if "siblings" not in stored:
            return None
        expected = [
            c for c in expected if _bases(c) == stored["bases"] and c.__name__ not in stored["siblings"]
        ]
    beside = [cls for cls in expected if cls.__module__ == module]
    if not beside and (module == "__main__" or module not in sys.modules):  # its module was renamed too
        beside = [cls for cls in expected if cls.__module__.partition(".")[0] not in sys.stdlib_module_names]
    return beside[0] if len(beside) == 1 else None
