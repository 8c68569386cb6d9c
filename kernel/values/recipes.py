"""Copying a stored value without decoding it again, and finding the copies that came back unchanged.

A recipe holds a template: the decoded value, which no user code ever sees. Copies share the template's
immutable parts, and get new ones for the rest.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from itertools import compress, count, repeat
from operator import attrgetter, call, itemgetter, ne
from typing import Any, Final

from msgspec.msgpack import Ext

from foldline.kernel.values.classes import find_layout
from foldline.kernel.values.form import ATOMS, TYPE, Code, Stored, encode, unpack
from foldline.kernel.values.layouts import CONVERTED, FIELDS_SET, Layout, Model
from foldline.kernel.values.standard import IMMUTABLE
from foldline.kernel.values.thawing import thaw_strictly

Copier = Callable[[], Any]
Recipe = tuple[Copier, Sequence[tuple[Any, Copier]], Layout | None, Any]
"""How to copy the template, the parts to replace in it, its class, and what an unchanged copy equals."""

_INCOMPARABLE: Final = object()
_COMPARABLE: Final = ATOMS - {bytes}  # a bytearray would pass for bytes
_INSTANCE: Final = int(Code.INSTANCE)
_all_comparable: Final = _COMPARABLE.issuperset
_slots_of_model: Final = attrgetter(
    "__dict__", "__class__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__"
)


@cache
def _exact_packer() -> Callable[[Any], bytes]:
    """Its bytes tell apart what `==` does not: 1 and True, 0.0 and -0.0, the order of keys.

    Anything that is not exactly a list, a dict or an atom is packed as its id, so it matches only an object
    that the template shares. msgspec would pack an enum as its value, and a subclass as its base.
    """
    import ormsgpack as pack  # most programs never need it

    exact = pack.OPT_PASSTHROUGH_SUBCLASS | pack.OPT_PASSTHROUGH_ENUM | pack.OPT_PASSTHROUGH_TUPLE
    exact |= pack.OPT_PASSTHROUGH_DATACLASS | pack.OPT_PASSTHROUGH_DATETIME | pack.OPT_PASSTHROUGH_UUID
    return partial(pack.packb, default=id, option=exact)


def recipe_of(stored: Stored) -> Recipe:
    cls = type(stored)
    if cls is dict or cls is list:
        return _of_container(stored)
    if cls in _COMPARABLE or (cls is Ext and stored.code in IMMUTABLE):
        return _of_shared(thaw_strictly(stored))
    if cls is Ext and stored.code == _INSTANCE:
        with suppress(Exception):  # then thawing adapts it to its class, or says what is wrong
            if recipe := _of_instance(unpack(stored)):
                return recipe
    return partial(thaw_strictly, stored), (), None, _INCOMPARABLE


def _of_shared(value: Any) -> Recipe:
    return repeat(value).__next__, (), None, value


def _of_instance(parts: dict[str, Stored]) -> Recipe | None:
    if CONVERTED in parts or (layout := find_layout(parts.pop(TYPE))) is None:
        return None
    shallow, nested, _, template = _of_container(parts)
    if nested and nested[-1][0] == FIELDS_SET:  # a model makes a set of its own from that list
        nested = nested[:-1]
    if not layout.is_usual(copier_of((shallow, nested, None, None))() if layout.upgrades else parts):
        return None
    if issubclass(layout.cls, Enum):
        return _of_shared(layout.create(parts))
    is_comparable = type(layout) is Model and template is not _INCOMPARABLE
    return (
        shallow,
        nested,
        layout,
        _slots_of_model(layout.create(shallow())) if is_comparable else _INCOMPARABLE,
    )


def _of_container(stored: Any) -> Recipe:
    template, nested, is_comparable = stored, [], True
    for key, item in stored.items() if type(stored) is dict else enumerate(stored):
        cls = type(item)
        if cls in _COMPARABLE:
            continue
        if cls is bytes:
            is_comparable = False
            continue
        is_container = cls is list or cls is dict
        if is_container and (not item or _all_comparable(map(type, item if cls is list else item.values()))):
            nested.append((key, item.copy))
            continue
        if template is stored:
            template = stored.copy()
        if cls is Ext and item.code in IMMUTABLE:
            template[key] = thaw_strictly(item)
            continue
        recipe = _, _, layout, part = recipe_of(item)
        template[key] = part
        if not isinstance(part, Enum):
            nested.append((key, copier_of(recipe)))
            is_comparable = is_comparable and layout is None and part is not _INCOMPARABLE
    return template.copy, nested or (), None, template if is_comparable else _INCOMPARABLE


def copier_of(recipe: Recipe) -> Copier:
    shallow, nested, layout, _ = recipe

    def copy() -> Any:
        value = shallow()
        for key, copier in nested:
            value[key] = copier()
        return value if layout is None else layout.create(value)

    return copy if nested or layout else shallow


class Recipes:
    """Those of a list's items, by column, so that most loops over them run in C."""

    __slots__ = ("_columns", "_kinds", "size")

    def __init__(self, changed: list[Stored], before: "Recipes | None" = None, head: int = 0, tail: int = 0):
        """The items are `changed`, between the first `head` and the last `tail` items of `before`."""
        new = [*map(list, zip(*map(recipe_of, changed), strict=True))] or [[], [], [], []]
        if before is not None:
            new = [
                old[:head] + mid + old[len(old) - tail :]
                for old, mid in zip(before._columns, new, strict=True)
            ]
        self._columns: list[list[Any]] = new
        self._kinds = set(map(type, set(new[2])))
        self.size: int = len(encode(changed)) + (before.size if before else 0)  # at least that of the items

    def copy(self) -> list[Any]:
        shallows, parts, layouts, _ = self._columns
        rows = [*map(call, shallows)]
        for row, nested in zip(rows, parts, strict=True) if any(parts) else ():
            for key, copier in nested:
                row[key] = copier()
        if self._kinds == {Model}:
            return Model.build_usual(layouts, rows)
        if self._kinds == {type(None)}:
            return rows
        return [layout.create(row) if layout else row for row, layout in zip(rows, layouts, strict=True)]

    def changed(self, items: list[Any]) -> list[int] | None:
        """The places where `items` may differ from a fresh copy.

        None if most of them do, or if it cannot tell which. Places past the end of either do not count.
        """
        expected, of_models = self._columns[3][: len(items)], self._kinds == {Model}
        given = items[: len(expected)]
        try:
            given = [*map(_slots_of_model, given)] if of_models else given
            places = [*compress(count(), map(ne, given, expected))]
            if 2 * len(places) > len(given):
                return None
            for place in places:  # what is left equals a template, and so is neither cyclic nor huge
                given[place] = expected[place] = (None,)
            if of_models:
                given, expected = [*map(itemgetter(0), given)], [*map(itemgetter(0), expected)]
            pack = _exact_packer()
            return places if pack(given) == pack(expected) else None
        except Exception:  # `!=` runs users' code, and an array's gives no truth value
            return None
