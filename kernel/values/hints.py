"""Reading annotations, of which some may name what is imported only for type checkers."""

import inspect
import sys
import typing
from collections.abc import Callable
from types import UnionType
from typing import Annotated, Any, ForwardRef, get_args, get_origin

from typing_extensions import NotRequired, ReadOnly, Required  # noqa: UP035 - `typing` lacks ReadOnly in 3.11

if sys.version_info >= (3, 14):
    from annotationlib import Format

    _READING, _SIGNING = {"format": Format.FORWARDREF}, {"annotation_format": Format.FORWARDREF}
else:
    _READING: dict[str, Any] = {}
    _SIGNING: dict[str, Any] = {}


class Unknown(type):
    """The class of what stands for an undefined name. It survives whatever an annotation does with it."""

    def __getitem__(cls, _: object) -> "Unknown":
        return cls

    def __call__(cls, *_: object, **__: object) -> "Unknown":
        return cls

    def __getattr__(cls, attribute: str) -> "Unknown":
        if attribute.startswith("_") or attribute == "as_key":
            raise AttributeError(attribute)
        return cls


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, which from Python 3.14 would raise NameError for an undefined annotation."""
    return inspect.signature(function, **_SIGNING)


def annotations_of(owner: Any) -> dict[str, Any]:
    """Those of a function, or a class's own. Undefined names stay forward references."""
    return inspect.get_annotations(owner, **_READING)


def resolved(annotation: Any, namespace: dict[str, Any], known: dict[str, Any] | None = None) -> Any:
    """The annotation with its forward references evaluated, and an `Unknown` for each undefined name."""
    if isinstance(annotation, type):
        return annotation
    holder, names = type("Holder", (), {"__annotations__": {"hint": annotation}}), dict(known or {})
    while True:
        try:
            return typing.get_type_hints(holder, namespace, names, include_extras=True)["hint"]
        except NameError as error:
            if not error.name or error.name in names:
                raise
            names[error.name] = Unknown(error.name, (), {})


def hints_of(cls: type, known: dict[str, Any] | None = None) -> dict[str, Any]:
    """The resolved annotations of a class and its ancestors. Pydantic's own are taken where it has them."""
    fields = getattr(cls, "__pydantic_fields__", None)
    if fields is not None and getattr(cls, "__pydantic_complete__", True):
        return {
            n: Annotated[f.annotation, *f.metadata] if f.metadata else f.annotation for n, f in fields.items()
        }
    hints = {}
    for owner in reversed(cls.__mro__):
        module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        nested = {name: member for name, member in vars(owner).items() if isinstance(member, type)}
        parameters = {parameter.__name__: parameter for parameter in getattr(owner, "__type_params__", ())}
        names = {k: v for k, v in {owner.__name__: owner, **nested}.items() if k not in module}
        for name, annotation in annotations_of(owner).items():
            if fields is None or name in fields:
                hints[name] = resolved(annotation, module, names | parameters | (known or {}))
    return hints


def unwrapped(hint: Any) -> tuple[Any, list[Any]]:
    """The type inside all qualifiers, aliases and `Annotated`; and the metadata, innermost first."""
    notes: list[Any] = []
    aliases = set()
    while True:
        origin = get_origin(hint)
        if origin is Annotated:
            hint, notes = hint.__origin__, [*hint.__metadata__, *notes]
        elif origin in (Required, NotRequired, ReadOnly, typing.Final):
            hint = get_args(hint)[0]
        elif type(alias := origin or hint).__name__ == "TypeAliasType" and alias not in aliases:
            aliases.add(alias)
            hint = _value_of(alias)
        else:
            return (Unknown(hint.__forward_arg__, (), {}) if isinstance(hint, ForwardRef) else hint), notes


def _value_of(alias: Any) -> Any:
    try:
        return resolved(alias.__value__, getattr(sys.modules.get(alias.__module__), "__dict__", {}))
    except NameError as error:  # `type X = ...` is evaluated only now
        return Unknown(error.name or alias.__name__, (), {})


def alternatives(hint: Any) -> list[Any]:
    """The members of a union, or the one type."""
    hint = unwrapped(hint)[0]
    if get_origin(hint) in (typing.Union, UnionType):
        return [unwrapped(part)[0] for part in get_args(hint)]
    return [hint]
