"""Reading a state schema: its keys, their reducers, and how a node is given them."""

import collections.abc
import copy
import dataclasses
import functools
import inspect
import sys
import typing
from collections.abc import Callable
from contextlib import suppress
from types import GenericAlias
from typing import Any, get_args, get_origin

import msgspec

from foldline._inputs import answer_schemas as answers
from foldline.graph._annotations import keys_of
from foldline.kernel.errors import InvalidGraph
from foldline.kernel.plan import WHOLE, Key, View
from foldline.kernel.values import (
    REQUIRED,
    annotations_of,
    declare,
    hints_of,
    layout_of,
    signature_of,
    unwrapped,
    upgrade_for,
)
from foldline.managed import Managed

_CONCRETE: dict[Any, type] = {
    collections.abc.Sequence: list,
    collections.abc.MutableSequence: list,
    collections.abc.Set: set,
    collections.abc.MutableSet: set,
    collections.abc.Mapping: dict,
    collections.abc.MutableMapping: dict,
}
_MOST_HINTS = 2000  # a recursive alias may unfold for ever
_HOOKS = {
    "__new__",
    "__init__",
    "__post_init__",
    "__setattr__",
    "__getattribute__",
    "__del__",
    "model_validate",
}


class Schema(msgspec.Struct, frozen=True):
    keys: dict[str, Key]
    view: View


def is_model(kind: Any) -> bool:
    """Whether a node is given an instance of it, and not a dict."""
    return isinstance(kind, type) and (
        dataclasses.is_dataclass(kind)
        or issubclass(kind, msgspec.Struct)
        or hasattr(kind, "__pydantic_fields__")
    )


def is_schema(kind: Any) -> bool:
    """A TypedDict, a model, or any other class that names keys by annotations."""
    if not isinstance(kind, type) or isinstance(kind, GenericAlias):
        return False
    return hasattr(kind, "__total__") or is_model(kind) or any(map(annotations_of, kind.__mro__))


def schema_of(kind: Any) -> Schema:
    """A type without keys, such as `dict` or `Annotated[list, reducer]`, makes a state that is one value."""
    inner, notes = unwrapped(kind)
    origin = get_origin(inner)
    if not notes and is_schema(origin or inner):
        return _keyed(origin or inner)
    if not notes and origin is None and not isinstance(inner, type):
        raise InvalidGraph(f"a schema is a TypedDict, a dataclass, a model or another type, not {kind!r:.80}")
    _declare([kind])
    return Schema({WHOLE: _key("the state", kind)}, View((WHOLE,), lambda values: values.get(WHOLE)))


@functools.lru_cache(maxsize=512)
def _keyed(kind: type) -> Schema:
    keys: dict[str, Key] = {}
    managed = []
    hints = keys_of(kind)
    _declare([kind, *hints.values()])
    for name, hint in hints.items():
        notes = unwrapped(hint)[1]
        if found := next((note for note in notes if isinstance(note, Managed)), None):
            managed.append((name, found.compute))
        else:
            keys[name] = _completed(_key(name, hint), name, hint, kind)
    build, inert = (_builder(kind), _is_inert(kind)) if is_model(kind) else (None, False)
    return Schema(keys, View(tuple(keys), build, None, tuple(managed), inert))


def _declare(hints: list[Any]) -> None:
    """Stored values find their classes by the schema if those have moved, or were defined in a function."""
    todo = list(hints)
    seen: dict[int, Any] = {}
    while todo and len(seen) < _MOST_HINTS:
        given = todo.pop()
        if id(given) in seen:
            continue
        seen[id(given)] = given
        hint = unwrapped(given)[0]
        todo += get_args(hint)
        if isinstance(kind := get_origin(hint) or hint, type):
            todo += _parts_of(kind)


@functools.lru_cache(maxsize=512)
def _parts_of(kind: type) -> list[Any]:
    with suppress(Exception):  # an annotation may be any expression
        if declare(kind) or hasattr(kind, "__total__"):
            return list(hints_of(kind).values())
    return []


def _builder(kind: Any) -> Callable[[dict[str, Any]], Any]:
    if hasattr(kind, "model_validate"):
        return functools.partial(kind.model_validate, by_name=True)
    return lambda values: kind(**values)


def _is_inert(kind: Any) -> bool:
    """Whether making an instance, and reading its fields, runs none of the user's code."""
    owners = [
        c
        for c in kind.__mro__[:-1]
        if c.__module__.partition(".")[0] not in ("msgspec", "pydantic", "typing")
    ]
    members = [(name, member) for owner in owners for name, member in vars(owner).items()]
    reached = _HOOKS | keys_of(kind).keys()
    if any(name in reached and _is_users_code(member) for name, member in members):
        return False
    return not _calls_back(getattr(kind, "__pydantic_core_schema__", {}))


def _is_users_code(member: Any) -> bool:
    if inspect.isfunction(member):
        return member.__code__.co_filename != "<string>"  # else `dataclass` wrote it
    return hasattr(member, "__get__") and not inspect.ismemberdescriptor(member)


def _calls_back(schema: Any) -> bool:
    """Whether a part of a pydantic schema has a validator that is written in Python."""
    if isinstance(schema, list | tuple):
        return any(map(_calls_back, schema))
    if not isinstance(schema, dict):
        return type(schema).__name__ == "MockCoreSchema"  # its class is not yet complete
    hooked = schema.get("post_init") or schema.get("custom_init") or schema.get("default_factory_takes_data")
    calls = str(schema.get("type")).startswith("function") or callable(schema.get("discriminator"))
    return bool(hooked or calls) or any(map(_calls_back, schema.values()))


def _key(name: str, hint: Any) -> Key:
    inner, notes = unwrapped(hint)
    for note in notes:
        if hasattr(note, "as_key"):  # one of foldline.channels
            channel = note() if isinstance(note, type) else note
            return typing.cast(Key, channel.as_key(_initial(inner)))
        if (note if isinstance(note, type) else type(note)).__module__.startswith("langgraph."):
            raise InvalidGraph(
                f"{name!r} uses a channel or managed value of LangGraph; use a reducer, or foldline.managed"
            )
    reducer = next((note for note in reversed(notes) if callable(note) and not isinstance(note, type)), None)
    if reducer is None:
        return Key()
    try:
        signature_of(reducer).bind(None, None)
    except TypeError:
        raise InvalidGraph(f"the reducer of {name!r} must take two values, the old and the new") from None
    except ValueError:  # a builtin, such as max, has no signature
        pass
    return Key(reducer, _initial(inner), getattr(reducer, "prepare_write", None))


def _completed(key: Key, name: str, hint: Any, kind: type) -> Key:
    """With what the schema's class says of the key beside its annotation: aliases and a default."""
    layout = layout_of(kind) if is_model(kind) else None
    if key.untracked:
        return key
    if layout and name in layout.field_set:
        key = dataclasses.replace(key, aliases=tuple(layout.aliases(name)))
        default = functools.partial(layout.default, name, {})
        with suppress(Exception):  # a factory may need other fields, and a default may have no truth value
            if key.reducer and default() not in (None, REQUIRED, key.initial and key.initial()):
                key = dataclasses.replace(key, default=default)
    if key.reducer is None and not hasattr(kind, "model_validate"):  # pydantic converts by itself
        with suppress(Exception):  # an annotation may be any expression
            key = dataclasses.replace(key, upgrade=upgrade_for(hint))
    return key


def _initial(hint: Any) -> Callable[[], Any] | None:
    """A key with a reducer starts as its type's empty value, if the type has one."""
    kind = get_origin(hint) or hint
    kind = _CONCRETE.get(kind, kind)
    try:
        kind()
    except Exception:
        return None
    return typing.cast(Callable[[], Any], kind)


def json_schema_of(kind: Any) -> dict[str, Any]:
    """Pydantic describes what it can, if the program uses it: it also knows messages and models."""
    if pydantic := sys.modules.get("pydantic"):
        with suppress(pydantic.PydanticUserError):
            return dict(pydantic.TypeAdapter(kind).json_schema())
    return copy.deepcopy(answers.json_schema(kind))
