"""From a value to its stored form."""

from datetime import tzinfo
from gc import get_referents
from itertools import chain, repeat
from operator import length_hint
from typing import Any, Final

from msgspec.msgpack import Ext

from foldline.kernel.errors import FoldlineError, LimitExceeded, UnstorableValue
from foldline.kernel.values.classes import layout_of
from foldline.kernel.values.form import (
    ATOMS,
    MAX_DEPTH,
    MAX_SIZE,
    TYPE,
    Code,
    Refused,
    Stored,
    copy_plain,
    encode,
)
from foldline.kernel.values.layouts import Layout
from foldline.kernel.values.standard import BY_CODE, BY_TYPE, IMMUTABLE
from foldline.kernel.values.unloaded import Unloaded

_MIN_INT: Final = -(2**63)
_MAX_INT: Final = 2**64 - 1
_MAX_TEXT: Final = MAX_SIZE - 5  # less its header
_BULK: Final = 12  # from this length, checking a container in C beats a loop
_MAX_CELLS: Final = 2**22  # more may be one wide row many times over, which the loop freezes once
_SHORT_TEXT: Final = MAX_SIZE // (4 * _BULK)
# From these sizes, a container or an extension that occurs twice is frozen once.
_SHARED: Final = 48
_SHARED_EXT: Final = 512
_INSTANCE: Final = int(Code.INSTANCE)
_TEXT_ONLY: Final = frozenset({str})
_PLAIN: Final = ATOMS | {list, dict}
# What `message.text` and `StrOutputParser` give. It differs from `str` only in a deprecated `.text()`.
_MESSAGE_TEXT: Final = "langchain_core.messages.base.TextAccessor"


def freeze(value: Any) -> Stored:
    """The stored form of a value. It shares nothing mutable with the value."""
    cls = type(value)
    if cls is str:
        if value.isascii() and len(value) <= _MAX_TEXT:
            return value
    elif cls is int:
        if _MIN_INT <= value <= _MAX_INT:
            return value
    elif value is None or cls is bool or cls is float:
        return value
    elif (cls is list or cls is dict) and len(value) < _BULK and _is_flat(value):
        return value.copy()
    walk = _Walk()
    try:
        stored = walk.freeze(value, 0)
    except (Refused, _TooDeep) as error:
        raise walk.explain(error) from None
    except RecursionError:
        raise LimitExceeded("a value is nested too deeply for what is left of the call stack") from None
    # The walk counts at least a ninth of the true size.
    if walk.size > MAX_SIZE // 9 and (walk.size > MAX_SIZE or len(encode(stored)) > MAX_SIZE):
        raise _too_large()
    return stored


def _is_flat(value: Any) -> bool:
    """Whether a short list or dict needs nothing but a copy, as most writes of a step do."""
    if type(value) is dict:
        for key in value:
            if type(key) is not str or not key.isascii() or len(key) > _SHORT_TEXT:
                return False
        value = value.values()
    for item in value:
        cls = type(item)
        if cls is str:
            if not item.isascii() or len(item) > _SHORT_TEXT:
                return False
        elif cls is int:
            if not _MIN_INT <= item <= _MAX_INT:
                return False
        elif item is not None and cls is not bool and cls is not float:
            return False
    return True


def _too_large() -> LimitExceeded:
    return LimitExceeded(
        f"a value is larger than {MAX_SIZE >> 20} MiB: keep the data elsewhere and store a reference to it"
    )


class _TooDeep(Exception):
    pass


class _Walk:
    """One call of `freeze`. Its defaults are on the class, since most walks never need their own."""

    size = 0  # a lower bound on the encoded size so far
    by_column = True
    bulk_levels = MAX_DEPTH
    shared: dict[tuple[int, int], tuple[Stored, int, object]] | None = None
    layouts: dict[type, Layout] | None = None
    trail: tuple[tuple[object, object], ...] = ()  # the containers and keys that lead to a fault

    def freeze(self, value: Any, depth: int, owner: object = None) -> Stored:
        """`owner` is the value that was split into this list or dict, if any. Its keys are then names."""
        cls = type(value)
        if cls is not list and (cls is not dict or (owner is None and not _has_text_keys(value))):
            return self._freeze_other(value, depth)
        if depth >= MAX_DEPTH:
            raise _TooDeep
        if owner is None and self.shared and (known := self._recall(value, depth)) is not None:
            return known
        start = self.size
        stored = None
        if len(value) >= _BULK and (owner is None or cls is list):
            is_rows = cls is list and type(value[0]) not in _PLAIN
            stored = self._by_column(value, depth) if is_rows else self._copy_in_bulk(value, depth)
        if stored is None:
            stored = value.copy()
            size = len(stored) + (sum(map(len, stored)) if cls is dict and owner is None else 0)
            try:
                for key, item in stored.items() if cls is dict else enumerate(stored):
                    kind = type(item)
                    if kind is str and item.isascii():
                        size += len(item)
                    elif item is None or kind is float or kind is bool:
                        pass
                    elif kind is int and _MIN_INT <= item <= _MAX_INT:
                        continue
                    elif (kind is list or kind is dict) and not item and depth + 1 < MAX_DEPTH:
                        stored[key] = kind()
                    else:
                        stored[key] = self.freeze(item, depth + 1)
            except (Refused, _TooDeep):
                self.trail = ((value if owner is None else owner, key), *self.trail)
                raise
            self.size += size
        if self.size > MAX_SIZE:
            raise _too_large()
        if owner is None and self.size - start > _SHARED:
            self._remember(value, depth, stored, start)
        return stored

    def _copy_in_bulk(self, value: Any, depth: int) -> Stored:
        """A copy of plain data, checked a whole level at a time; None for anything else."""
        items, kinds = [value], {type(value)}
        levels = cells = length = 0
        while not kinds <= ATOMS:
            levels += 1
            dicts = _those(dict, items, kinds)
            containers = dicts + _those(list, items, kinds)
            cells += (width := sum(map(len, containers)))
            fits = cells <= _MAX_CELLS and levels <= self.bulk_levels and depth + levels <= MAX_DEPTH
            # The items of lists and the values of dicts; the keys too, if some are of a subclass of str.
            items = get_referents(*containers) if fits else []
            kinds, keys = set(map(type, items)), set().union(*dicts) if fits else ()
            if not (
                fits and len(items) == width and kinds <= _PLAIN and _TEXT_ONLY.issuperset(map(type, keys))
            ):
                if levels > 2:  # each container inside would go as deep again, only to fail as well
                    self.bulk_levels = 2
                return None
            # One long text may occur a million times: measure before encoding.
            if max(map(len, keys), default=0) * width > MAX_SIZE:
                length += sum(map(len, chain.from_iterable(dicts)))
            if str in kinds or bytes in kinds:
                length += sum(map(len if len(kinds) == 1 else length_hint, items))
            if self.size + length > MAX_SIZE:
                raise _too_large()
        try:
            self.size += len(encode(value))
        except (OverflowError, UnicodeEncodeError):
            return None
        return value.copy() if levels == 1 else copy_plain(value)

    def _by_column(self, items: list[Any], depth: int) -> Stored:
        """Instances of one class, frozen a field at a time so that the loops run in C; else None."""
        cls, start = type(items[0]), self.size
        if not (self.by_column and depth + 2 < MAX_DEPTH and {cls}.issuperset(map(type, items))):
            return None
        try:
            if kind := BY_TYPE.get(cls):
                if kind.code not in IMMUTABLE:
                    return None
                code, payloads = int(kind.code), self.freeze([*map(kind.split, items)], depth)
            elif (layout := layout_of(cls)) and (columns := layout.columns(items)):
                self._layout(cls)
                # A column is as deep as its instances: its cells are their fields.
                cells = [self.freeze(column, depth + 1) for column in columns.values()]
                rows = zip(repeat(layout.name), *cells)
                code, payloads = _INSTANCE, map(dict, map(zip, repeat((TYPE, *columns)), rows))
            else:
                return None
        except (Refused, _TooDeep):  # the loop over the items finds it again, with its place
            self.by_column, self.size, self.trail = False, start, ()
            return None
        encoded = [*map(encode, payloads)]
        self.size = start + sum(map(len, encoded))
        return [*map(Ext, repeat(code), encoded)]

    def _freeze_other(self, value: Any, depth: int) -> Stored:
        cls = type(value)
        if cls in ATOMS and _is_native(value):
            self.size += length_hint(value)
            if self.size > MAX_SIZE:
                raise _too_large()
            return value
        if self.shared and (known := self._recall(value, depth)) is not None:
            return known
        start = self.size
        if layout := self.layouts and self.layouts.get(cls):
            code, parts = _INSTANCE, layout.split(value)
        elif kind := BY_TYPE.get(cls) or (isinstance(value, tzinfo) and BY_CODE[Code.ZONE]):
            code, parts = int(kind.code), kind.split(value)
        elif isinstance(value, str) and f"{cls.__module__}.{cls.__name__}" == _MESSAGE_TEXT:
            return self._freeze_other(str.__str__(value), depth)
        else:
            code, parts = _INSTANCE, (value.parts() if cls is Unloaded else self._layout(cls).split(value))
        payload = self.freeze(parts, depth, value)
        if cls is set or cls is frozenset:
            payload = sorted(payload, key=encode)  # the order of iteration depends on the hash seed
        stored = Ext(code, data := encode(payload))
        self.size = start + len(data)
        if len(data) > _SHARED_EXT:
            self._remember(value, depth, stored, start)
        return stored

    def _layout(self, cls: type) -> Layout:
        layout = layout_of(cls)
        if layout is None:
            raise Refused(f"a value of type {cls.__module__}.{cls.__qualname__}".replace("builtins.", ""))
        if self.layouts is None:
            self.layouts = {}
        for other in self.layouts.values():
            if other.cls is not cls and other.name == layout.name and other.field_set == layout.field_set:
                raise Refused(f"instances of two different classes that are both named {layout.name}")
        self.layouts[cls] = layout
        return layout

    def _remember(self, value: object, depth: int, stored: Stored, start: int) -> None:
        if self.shared is None:
            self.shared = {}
        self.shared[id(value), depth] = stored, self.size - start, value  # held, so its id stays its own

    def _recall(self, value: object, depth: int) -> Stored:
        known = self.shared and self.shared.get((id(value), depth))
        if not known:
            return None
        self.size += known[1]
        if self.size > MAX_SIZE:
            raise _too_large()
        return known[0]

    def explain(self, error: Exception) -> FoldlineError:
        path, seen = "value", set()
        for container, key in self.trail:
            if id(container) in seen:
                return UnstorableValue(f"cannot store a value that contains itself, at {path}")
            seen.add(id(container))
            path += _step(container, key)
        if isinstance(error, _TooDeep):
            return LimitExceeded(f"a value is nested more than {MAX_DEPTH} deep, at {path[:80]}...")
        return UnstorableValue(
            f"cannot store {error}, at {path}: it would not come back as itself. Use plain data, an enum, "
            "a dataclass, a named tuple, a Struct or a pydantic model, or call register_type() for its class"
        )


def _those(kind: type, items: list[Any], kinds: set[type]) -> list[Any]:
    if kind not in kinds:
        return []
    return items if len(kinds) == 1 else [item for item in items if type(item) is kind]


def _has_text_keys(value: dict[Any, Any]) -> bool:
    if not _TEXT_ONLY.issuperset(map(type, value)):
        return False
    return all(map(str.isascii, value)) or all(map(_is_native, value))


def _is_native(atom: Any) -> bool:
    """Whether MessagePack holds this atom as it is."""
    if type(atom) is int:
        return _MIN_INT <= atom <= _MAX_INT
    if type(atom) is str and len(atom) <= MAX_SIZE and not atom.isascii():
        try:
            atom.encode()
        except UnicodeEncodeError:
            return False
    return True


def _step(container: object, key: Any) -> str:
    if isinstance(container, dict):
        key = key if type(key) is str else list(container)[key // 2]
    elif type(key) is str:
        return f".{key}"
    return f"[{key!r:.60}]"
