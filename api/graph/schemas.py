"""Reading a state schema: its keys, their reducers, and how a node is given them."""

import collections.abc
import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NotRequired, Required, get_args, get_origin

import msgspec

from foldline.kernel.errors import InvalidGraph
from foldline.kernel.plan import Key, View

_CONCRETE: dict[Any, type] = {
    collections.abc.Sequence: list,
    collections.abc.MutableSequence: list,
    collections.abc.Set: set,
    collections.abc.MutableSet: set,
    collections.abc.Mapping: dict,
    collections.abc.MutableMapping: dict,
}


@dataclasses.dataclass(frozen=True)
class Schema:
    keys: dict[str, Key]
    view: View


def _is_typed_dict(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, dict) and hasattr(kind, "__total__")


def _is_model(kind: Any) -> bool:
    return isinstance(kind, type) and (
        dataclasses.is_dataclass(kind)
        or issubclass(kind, msgspec.Struct)
        or hasattr(kind, "__pydantic_fields__")
    )


def is_schema(kind: Any) -> bool:
    return _is_typed_dict(kind) or _is_model(kind)


@functools.lru_cache(maxsize=512)
def schema_of(kind: Any) -> Schema:
    kind = get_origin(kind) or kind
    if not is_schema(kind):
        raise InvalidGraph(
            f"a schema is a TypedDict, a dataclass, a pydantic model or a Struct, not {kind!r}"
        )
    keys = {name: _key(name, hint) for name, hint in _hints(kind).items()}
    return Schema(keys, View(tuple(keys), None if _is_typed_dict(kind) else _builder(kind)))


def _hints(kind: Any) -> dict[str, Any]:
    if (fields := getattr(kind, "__pydantic_fields__", None)) is not None:
        return {
            n: Annotated[f.annotation, *f.metadata] if f.metadata else f.annotation for n, f in fields.items()
        }
    try:
        hints = typing.get_type_hints(kind, include_extras=True)
    except NameError as error:
        raise InvalidGraph(f"the annotations of {kind.__name__} cannot be read: {error}") from None
    return {name: hint for name, hint in hints.items() if ClassVar not in (hint, get_origin(hint))}


def _builder(kind: Any) -> Callable[[dict[str, Any]], Any]:
    if hasattr(kind, "model_validate"):
        return functools.partial(kind.model_validate, by_name=True)
    return lambda values: kind(**values)


def _bare(hint: Any) -> Any:
    while get_origin(hint) in (Required, NotRequired):
        hint = get_args(hint)[0]
    return hint


def _key(name: str, hint: Any) -> Key:
    hint = _bare(hint)
    if get_origin(hint) is not Annotated:
        return Key()
    inner, *notes = get_args(hint)
    reducer = next((note for note in reversed(notes) if callable(note) and not isinstance(note, type)), None)
    if reducer is None:
        return Key()
    try:
        inspect.signature(reducer).bind(None, None)
    except TypeError:
        raise InvalidGraph(f"the reducer of {name!r} must take two values, the old and the new") from None
    except ValueError:  # a builtin, such as max, has no signature
        pass
    return Key(reducer, _initial(_bare(inner)), getattr(reducer, "prepare_write", None))


def _initial(hint: Any) -> Callable[[], Any] | None:
    """A key with a reducer starts as its type's empty value, if the type has one."""
    kind = get_origin(hint) or hint
    kind = _CONCRETE.get(kind, kind)
    try:
        kind()
    except Exception:
        return None
    return typing.cast(Callable[[], Any], kind)
