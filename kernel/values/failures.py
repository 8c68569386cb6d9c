"""Exceptions in the log, so that a replay raises what the first run raised."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Final

from foldline.kernel.errors import RecordedFailure
from foldline.kernel.values.form import Stored, encode, readable
from foldline.kernel.values.freezing import freeze
from foldline.kernel.values.layouts import slots_of
from foldline.kernel.values.thawing import thaw

_MAX_MESSAGE: Final = 2**16
_MAX_DETAILS: Final = 2**20  # bytes of arguments and attributes: an error may hold a whole response
_MAX_GROUP_DEPTH: Final = 8


def freeze_error(error: BaseException) -> Stored:
    """A dict with the class's bare name as `type`, the `message`, and what else can be stored."""
    return _freeze_error(error, _MAX_GROUP_DEPTH)


def _freeze_error(error: BaseException, depth: int) -> Stored:
    cls = type(error)
    stored: dict[str, Stored] = {"type": cls.__name__, "message": _text(error), "class": _full_name(cls)}
    room = _MAX_DETAILS

    def detail(value: object) -> Stored:
        nonlocal room
        frozen = freeze(value)
        if (size := len(encode(frozen))) > room:
            raise ValueError("no room")
        room -= size
        return frozen

    with suppress(Exception):
        if isinstance(error, BaseExceptionGroup) and depth:
            stored["group"] = [_text(error.message), [_freeze_error(e, depth - 1) for e in error.exceptions]]
        stored["args"] = args = []
        for arg in error.args:
            try:
                args.append(detail(arg))
            except Exception:
                args.append(_text(arg))
        stored["attributes"] = attributes = {}
        for name in [*slots_of(cls), *vars(error)]:
            with suppress(Exception):
                value = getattr(error, name)
                # Built-in errors read None from a slot that is empty, and print it once it is set.
                if (value is not None or name in vars(error)) and not _is_context(error, name):
                    attributes[readable(name)] = detail(value)
    return stored


def _is_context(error: BaseException, name: str) -> bool:
    """Whether the interpreter put it there: the object that lacked an attribute may be the whole state."""
    return name == "obj" and isinstance(error, AttributeError)


def _text(value: object) -> str:
    try:
        return readable(str(value)[:_MAX_MESSAGE])
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _full_name(cls: type) -> str:
    return readable(f"{cls.__module__}:{cls.__qualname__}")


def thaw_error(stored: Stored, known: Iterable[type] = ()) -> Exception:
    """The exception again, made without its `__init__`; a RecordedFailure if its class is not loaded."""
    known = tuple(known)
    with suppress(Exception):
        if cls := _find(stored, known):
            error = _rebuild(cls, stored, known)
            try:
                str(error)
            except Exception:  # it prints an attribute that could not be stored
                body = {"__str__": lambda _: stored["message"], "__module__": cls.__module__}
                stand_in = type(cls.__name__, (cls,), {**body, "__qualname__": cls.__qualname__})
                return _rebuild(stand_in, stored, known)
            return error
    return RecordedFailure(f"{stored['type']}: {stored['message']}")


def _family(roots: Iterable[type]) -> Iterator[type]:
    """The classes and all below them; among siblings, the one defined last comes first."""
    for cls in roots:
        yield cls
        yield from _family(reversed(type.__subclasses__(cls)))


def _find(stored: Stored, known: tuple[type, ...]) -> type[Exception] | None:
    name, full = stored["type"], stored.get("class", "")
    expected, loaded = (
        [cls for cls in _family(roots) if cls.__name__ == name and issubclass(cls, Exception)]
        for roots in (known, [Exception])
    )
    exact = [cls for cls in (*expected, *loaded) if _full_name(cls) == full]
    # A script's classes live in `__main__` when it is run, and in its own module when it is imported.
    moved = [cls for cls in loaded if "__main__" in (cls.__module__, full.partition(":")[0])]
    return next(iter(exact or expected or (moved if len(set(moved)) == 1 else ())), None)


def _rebuild(cls: type[Exception], stored: Stored, known: tuple[type, ...]) -> Exception:
    native = next(owner for owner in cls.__mro__ if type(vars(owner).get("__new__")) is type(len))
    allocate: Callable[..., Exception] = native.__new__
    if "group" in stored:
        message, members = stored["group"]
        error = allocate(cls, message, [thaw_error(member, known) for member in members])
    else:
        error = allocate(cls)
        error.args = tuple(thaw(stored.get("args", [stored["message"]])))
    slots = slots_of(cls)
    for name, value in thaw(stored.get("attributes", {})).items():
        if name not in slots:
            vars(error)[name] = value
        else:
            with suppress(AttributeError):  # read-only, and set by `__new__`
                object.__setattr__(error, name, value)
    return error
