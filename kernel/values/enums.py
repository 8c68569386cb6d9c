"""Values that were stored as text or numbers, where today's annotation names an enum."""

import enum
from collections.abc import Callable, Mapping
from typing import Any, Final, get_args, get_origin

from typing_extensions import is_typeddict

from foldline.kernel.values.hints import alternatives, hints_of

OnMismatch = Callable[[Any, type[enum.Enum]], None]
Upgrade = Callable[[Any, OnMismatch | None], Any]
"""Gives the value with members in place of plain values, or the very same object if it has none."""

_MAX_DEPTH: Final = 4  # annotations may be recursive


def upgrade_for(hint: Any, depth: int = 0) -> Upgrade | None:
    """None if the annotation has no enum, or allows something else beside it, such as `str`."""
    kinds = [kind for kind in alternatives(hint) if kind is not type(None)]
    if len(kinds) != 1 or depth > _MAX_DEPTH:
        return None
    kind, origin, parts = kinds[0], get_origin(kinds[0]), get_args(kinds[0])
    if isinstance(kind, enum.EnumType):
        return lambda value, on_mismatch: _member(kind, value, on_mismatch)
    if is_typeddict(kind):
        by_key = {k: up for k, h in hints_of(kind).items() if (up := upgrade_for(h, depth + 1))}
        return _of_dict(None, by_key.get) if by_key else None
    if not isinstance(origin, type):
        return None
    if issubclass(origin, Mapping) and len(parts) == 2:
        of_key, of_value = (upgrade_for(part, depth + 1) for part in parts)
        return _of_dict(of_key, lambda _: of_value) if of_key or of_value else None
    if parts and parts[1:] in ((), (...,)) and (of_item := upgrade_for(parts[0], depth + 1)):
        return _of_items(of_item)
    return None


def _member(kind: Any, value: Any, on_mismatch: OnMismatch | None) -> Any:
    if type(value) not in (str, int):
        return value
    for member in kind:
        if type(member._value_) is type(value) and member._value_ == value:
            return member
    if value in kind.__members__:
        return kind[value]
    if on_mismatch:
        on_mismatch(value, kind)
    return value


def _of_items(of_item: Upgrade) -> Upgrade:
    def upgrade(value: Any, on_mismatch: OnMismatch | None) -> Any:
        if type(value) not in (list, tuple, set, frozenset):
            return value
        items = [of_item(item, on_mismatch) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)

    return upgrade


def _of_dict(of_key: Upgrade | None, for_value: Callable[[Any], Upgrade | None]) -> Upgrade:
    def upgrade(value: Any, on_mismatch: OnMismatch | None) -> Any:
        if type(value) is not dict:
            return value
        new, changed = {}, False
        for key, item in value.items():
            new_key = of_key(key, on_mismatch) if of_key else key
            new[new_key] = of_value(item, on_mismatch) if (of_value := for_value(key)) else item
            changed = changed or new_key is not key or new[new_key] is not item
        return new if changed else value

    return upgrade
