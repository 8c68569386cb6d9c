"""Exceptions in the log, so that a replay raises what the first run raised.

A stored error is a dict. Every one has `type`, the class's bare name, and `message`. Where they
apply it has `class`, `bases` and `siblings` to find the class by; `args`, `attributes`, `lost`,
`group` and `errors` to rebuild the instance; and `traceback` and `cause` for people.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Final, NoReturn

from foldline.kernel.errors import FoldlineError, RecordedFailure
from foldline.kernel.values import classes
from foldline.kernel.values.error_classes import find_error_class, names_of
from foldline.kernel.values.form import (
    ATOMS,
    ENCLOSING_ERRORS,
    Refused,
    Stored,
    encode,
    holds_secret,
    readable,
)
from foldline.kernel.values.freezing import freeze
from foldline.kernel.values.layouts import Converted, Layout, slots_of
from foldline.kernel.values.libraries import urllib_errors
from foldline.kernel.values.redacting import redact, redact_stored
from foldline.kernel.values.thawing import thaw, thaw_strictly

_MAX_MESSAGE: Final = 2**16
_MAX_DETAILS: Final = 2**20  # bytes of arguments and attributes: an error may hold a whole response
_MAX_DEPTH: Final = 8  # of causes and groups
_MAX_NESTING: Final = 4  # of errors in the attributes of errors
_MAX_FRAMES: Final = 20
_MAX_TRACES: Final = 50  # errors of a group that get a traceback and a cause
_KEPT_OF_LOST: Final = ("status", "status_code", "code", "reason", "text")
_OWN_CODE: Final = ("foldline.kernel.", "foldline.graph.", "foldline.effects", "foldline.func.")


def freeze_error(error: BaseException) -> Stored:
    """The stored form of an exception, with the credentials that it is known to carry masked."""
    return _Freezer().whole(error, _MAX_DEPTH)


def describe_error(error: BaseException) -> str:
    """`Type: message`, masked as in the stored form."""
    return f"{type(error).__name__}: {_Freezer().instance(error, 0)['message']}"


class Lost:
    """Stands for an attribute that could not be stored. It keeps what tells of a response's status."""

    def __init__(self, kind: str, kept: dict[str, Any]) -> None:
        vars(self).update(kept, _kind=kind)

    def __repr__(self) -> str:
        return f"<{self._kind}>"

    def __getattr__(self, attribute: str) -> NoReturn:
        raise AttributeError(
            f"cannot read .{attribute}: the logged exception held a {vars(self).get('_kind')}, which cannot "
            "be stored. Give the exception plain attributes, or call register_type() for that class"
        )


class _Freezer:
    """Freezes one error, with its causes and members, within one budget of bytes."""

    def __init__(self, traces: int = _MAX_TRACES) -> None:
        self._room, self._traces = _MAX_DETAILS, traces
        self._seen: set[int] = set()

    def whole(self, error: BaseException, depth: int) -> dict[str, Stored]:
        cause = error.__cause__ if error.__suppress_context__ else error.__context__
        self._seen.add(id(error))
        self._traces -= 1
        is_traced, is_new = self._traces >= 0, id(cause) not in self._seen
        self._seen.add(id(cause))
        stored = {**self.instance(error, depth), **names_of(type(error))}
        if is_traced and (frames := _frames(error)):
            stored["traceback"] = frames
        if is_traced and cause is not None and is_new and depth:
            stored["cause"] = below = self.whole(cause, depth - 1)
            if cause is not error.__cause__:  # it was only being handled: it is shown, and never rebuilt
                shown = ("type", "message", "traceback", "cause")
                stored["cause"] = {key: below[key] for key in shown if key in below}
        return stored

    def instance(self, error: BaseException, depth: int) -> dict[str, Stored]:
        stored: dict[str, Stored] = {"type": type(error).__name__, "message": _text(error)}
        token = ENCLOSING_ERRORS.set((*ENCLOSING_ERRORS.get(), id(error)))
        try:
            with suppress(Exception):
                self._add_details(stored, error, depth)
        finally:
            ENCLOSING_ERRORS.reset(token)
        return stored

    def _add_details(self, stored: dict[str, Stored], error: BaseException, depth: int) -> None:
        if isinstance(error, BaseExceptionGroup):
            members = [self.whole(member, depth - 1) for member in error.exceptions] if depth else []
            stored["group"] = [_text(error.message), members]
        elif _is_validation_error(type(error)):
            stored["errors"] = self._validation_errors(error)
            stored["message"] = _text(_validation_error(type(error), *thaw(stored["errors"])))
        else:
            stored["args"] = args = [self._or_type_name(arg) for arg in error.args]
            if not ATOMS.issuperset(map(type, error.args)) and _prints_args(error):
                stored["message"] = _text(BaseException(*thaw(args)))  # else it shows what `args` leaves out
        stored["attributes"] = attributes = {}
        for name, value in _attributes(error):
            try:
                attributes[name] = self._detail(value, name)
            except Exception:
                with suppress(Exception):
                    stored.setdefault("lost", {})[name] = self._remains(value)

    def _detail(self, value: object, name: str = "") -> Stored:
        frozen = freeze(value)
        if len(data := encode(frozen)) > self._room or holds_secret(data):
            raise Refused
        self._room -= len(data)
        return redact_stored(frozen, name)

    def _or_type_name(self, value: object) -> Stored:
        try:
            return self._detail(value)
        except Exception:
            return _text(value) if type(value) is str else f"<{type(value).__name__}>"

    def _remains(self, value: object) -> Stored:
        if isinstance(value, Lost):
            kind, held = vars(value)["_kind"], {k: v for k, v in vars(value).items() if k != "_kind"}
        else:
            kind, held = type(value).__name__, {name: getattr(value, name, None) for name in _KEPT_OF_LOST}
        return [kind, {k: self._or_type_name(v) for k, v in held.items() if type(v) in (int, str)}]

    def _validation_errors(self, error: Any) -> Stored:
        hides_input = "input_value=" not in str(error)
        lines = []
        for line in error.errors(include_url=False):
            stored = {key: self._or_type_name(line[key]) for key in ("type", "loc", "msg")}
            place = str(line["loc"][-1]) if line["loc"] else ""
            stored["input"] = None if hides_input else redact_stored(self._or_type_name(line["input"]), place)
            if "ctx" in line:
                stored["ctx"] = {key: self._or_type_name(value) for key, value in line["ctx"].items()}
            lines.append(stored)
        return [_text(error.title), lines, hides_input]


def _attributes(error: BaseException) -> Iterable[tuple[str, Any]]:
    # Built-in errors read None from a slot that is empty, and print it once it is set.
    slots = {name: getattr(error, name, None) for name in slots_of(type(error))}
    own = urllib_errors.attributes_of(error) if urllib_errors.is_http_error(error) else vars(error)
    held = {name: value for name, value in slots.items() if value is not None} | own
    if isinstance(error, AttributeError):
        held.pop("obj", None)  # the object that lacked the attribute may be the whole state
    if isinstance(error, BaseExceptionGroup):
        del held["message"], held["exceptions"]
    return [(readable(name), value) for name, value in held.items()]


def _frames(error: BaseException) -> list[list[Stored]]:
    """The innermost frames, without those through which Foldline called the user's code."""
    from traceback import walk_tb

    frames: deque[list[Stored]] = deque(maxlen=_MAX_FRAMES)
    for frame, line in walk_tb(error.__traceback__):
        if not str(frame.f_globals.get("__name__")).startswith(_OWN_CODE):
            frames.append([readable(frame.f_code.co_filename[-300:]), line, frame.f_code.co_name[:100]])
    return list(frames)


def _prints_args(error: BaseException) -> bool:
    return str(error) == BaseException.__str__(error) or type(error).__str__ is KeyError.__str__


def _is_validation_error(cls: type) -> bool:
    """Pydantic's, which keeps its content in native code."""
    return issubclass(cls, getattr(sys.modules.get("pydantic_core"), "ValidationError", ()))


def _text(value: object) -> str:
    try:
        return redact(readable(str(value)[:_MAX_MESSAGE]))
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def thaw_error(stored: Stored, known: Iterable[type] = ()) -> Exception:
    """The exception again, made without its `__init__`; a RecordedFailure if its class cannot be found.

    `known` are the classes that it is expected to be an instance of, even if its own was renamed.
    """
    with suppress(Exception):
        if cls := find_error_class(stored, tuple(known)):
            error: Exception = _rebuild(cls, stored)
            if "class" in stored.get("cause", ()):
                error.__cause__ = thaw_error(stored["cause"])
            return error
    return RecordedFailure(f"{stored['type']}: {stored['message']}")


def _rebuild(cls: Any, stored: Stored) -> Any:
    error = _allocate(cls, stored)
    try:
        str(error)
    except Exception:  # it prints an attribute that could not be stored
        body = {"__str__": lambda _: stored["message"], "__module__": cls.__module__}
        return _allocate(type(cls.__name__, (cls,), {**body, "__qualname__": cls.__qualname__}), stored)
    return error


def _allocate(cls: Any, stored: Stored) -> Any:
    owner = cls
    while type(vars(owner).get("__new__")) is not type(len):
        owner = owner.__base__
    allocate: Callable[..., Exception] = owner.__new__
    if "errors" in stored:
        error = _validation_error(cls, *thaw(stored["errors"]))
    elif "group" in stored:
        message, members = stored["group"]
        error = allocate(cls, message, list(map(thaw_error, members)))
    else:
        error = allocate(cls)
        error.args = tuple(map(_detail, stored.get("args", [stored["message"]])))
    attributes = {name: Lost(kind, kept) for name, (kind, kept) in stored.get("lost", {}).items()}
    attributes |= {name: _detail(value) for name, value in stored.get("attributes", {}).items()}
    slots = slots_of(cls)
    for name, value in attributes.items():
        if name not in slots:
            vars(error)[name] = value
        else:
            with suppress(AttributeError, TypeError):  # read-only and set by `__new__`, or of a native type
                object.__setattr__(error, name, value)
    if urllib_errors.is_http_error(error):
        urllib_errors.reopen(error)
    return error


def _detail(stored: Stored) -> Any:
    try:
        return thaw_strictly(stored)
    except FoldlineError:
        return Lost("value of a class that is not loaded", {})


def _validation_error(cls: Any, title: str, lines: list[dict[str, Any]], hides_input: bool) -> Any:
    def described(line: dict[str, Any]) -> dict[str, Any]:
        with suppress(KeyError, TypeError):
            if cls.from_exception_data(title, [line]).errors()[0]["msg"] == line["msg"]:
                return line
        custom = sys.modules["pydantic_core"].PydanticCustomError(line["type"], line["msg"], line.get("ctx"))
        return {**line, "type": custom}

    return cls.from_exception_data(title, list(map(described, lines)), hide_input=hides_input)


def _as_value(cls: type) -> Layout | None:
    """An exception inside a value. It has no traceback, which would change the value's digest."""
    if not issubclass(cls, BaseException):
        return None

    def split(error: BaseException) -> Any:
        if id(error) in (outer := ENCLOSING_ERRORS.get()) or len(outer) >= _MAX_NESTING:
            raise Refused("exceptions that hold each other")
        return thaw(_Freezer(traces=0).instance(error, _MAX_DEPTH))

    return Converted(cls, split, lambda parts: _rebuild(cls, freeze(parts)))


classes.LAYOUT_MAKERS.append(_as_value)
