"""How an instance of each sort of data class is taken apart, and rebuilt without running its code.

The parts are a dict: the class's name under `$type`, the fields, and then whatever else the
instance holds under other `$` keys. Constructors and validators ran when the value was made;
running them again could change it.
"""

import dataclasses
import enum
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, cached_property
from itertools import repeat
from operator import attrgetter, itemgetter
from types import MemberDescriptorType
from typing import Any, Final

import msgspec

from foldline.kernel.values.enums import Upgrade, upgrade_for
from foldline.kernel.values.form import TYPE, Refused
from foldline.kernel.values.hints import hints_of
from foldline.kernel.values.libraries import converter_for, package_of
from foldline.kernel.values.placeholders import without_locks

Parts = dict[str, Any]

REQUIRED: Final = object()
"""The default of a field that has none."""

ATTRIBUTES: Final = "$attrs"
FIELDS_SET: Final = "$set"
EXTRAS: Final = "$extra"
PRIVATE: Final = "$private"
CONVERTED: Final = "$value"
AS_WRITTEN: Final = "$raw"
"""Marks an instance that held a plain value where its class already named an enum. It keeps that value."""

_SLOTS: Final = ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
_run: Final = deque[object](maxlen=0).extend
_extras, _private = attrgetter("__pydantic_extra__"), attrgetter("__pydantic_private__")
_fields_set = attrgetter("__pydantic_fields_set__")


class Unfit(Exception):
    """The class has changed so much that the parts make no instance of it. The message says how."""


def split_parts(parts: Parts) -> tuple[Parts, Parts]:
    """The fields, and the `$` parts other than the class's name."""
    fields = {key: part for key, part in parts.items() if key == CONVERTED or not key.startswith("$")}
    return fields, {key: part for key, part in parts.items() if key not in fields and key != TYPE}


def slots_of(cls: type) -> list[str]:
    return [
        name
        for owner in cls.__mro__
        for name, member in vars(owner).items()
        if type(member) is MemberDescriptorType and not name.startswith("__")
    ]


class Layout(ABC):
    excluded: frozenset[str] = frozenset()  # fields that are not stored

    def __init__(self, cls: Any, fields: Iterable[str]) -> None:
        self.cls = cls
        self.name = f"{cls.__module__}:{cls.__qualname__}"
        self.fields = tuple(fields)
        self.field_set = frozenset(self.fields)
        self._has_private = any(name.startswith("_") for name in self.fields)
        if declared := getattr(cls, "__pydantic_fields__", None):
            self.excluded = frozenset(name for name, field in declared.items() if field.exclude is True)
        self._slots = [name for name in slots_of(cls) if name not in self.field_set]
        caches = {n for owner in cls.__mro__ for n, v in vars(owner).items() if type(v) is cached_property}
        self._not_attributes = self.field_set | caches | {"__orig_class__"}

    @cached_property
    def upgrades(self) -> dict[str, Upgrade]:
        """For the fields whose annotations name enums."""
        if getattr(self.cls, "model_config", {}).get("use_enum_values"):
            return {}
        try:
            hints = hints_of(self.cls)
            return {name: up for name in self.fields if (up := upgrade_for(hints.get(name)))}
        except Exception:  # an annotation may be any expression
            return {}

    def split(self, value: Any) -> Parts:
        parts = {TYPE: self.name}
        for name in self.fields:
            try:
                if name not in self.excluded:
                    parts[name] = getattr(value, name)
            except AttributeError:
                raise Refused(f"a {self.cls.__name__} whose field {name} is not set") from None
        return self._marked(
            self._with_attributes(without_locks(parts) if self._has_private else parts, value)
        )

    def columns(self, values: list[Any]) -> dict[str, list[Any]] | None:
        """What `split` gives for each value, by key, if that is just the fields for all of them."""
        return None

    def _marked(self, parts: Parts) -> Parts:
        if self.upgrades and self._upgraded(parts):
            parts[AS_WRITTEN] = True
        return parts

    def _upgraded(self, fields: Parts) -> Parts:
        """Those fields that hold plain values in the place of an enum's members, with the members."""
        new = {name: up(fields[name], None) for name, up in self.upgrades.items() if name in fields}
        return {name: value for name, value in new.items() if value is not fields[name]}

    def _with_attributes(self, parts: Parts, value: Any) -> Parts:
        held = {k: v for k, v in getattr(value, "__dict__", {}).items() if k not in self._not_attributes}
        for name in self._slots:
            with suppress(AttributeError):
                held[name] = object.__getattribute__(value, name)
        if held:
            parts[ATTRIBUTES] = without_locks(held)
        return parts

    def build(self, fields: Parts, rest: Parts) -> Any:
        """An instance from exactly this class's fields, and the `$` parts."""
        value = self.create(fields if AS_WRITTEN in rest else fields | self._upgraded(fields))
        for name, held in rest.get(ATTRIBUTES, {}).items():
            if name in self._slots:
                object.__setattr__(value, name, held)
            elif hasattr(value, "__dict__") and name not in self.field_set:
                vars(value)[name] = held
        return value

    def is_usual(self, parts: Parts) -> bool:
        """Whether the parts are just today's fields, so that `create` can take them as they are."""
        return parts.keys() == self.field_set and not (self.upgrades and self._upgraded(parts))

    def adapt(self, stored: Parts) -> Parts:
        """Today's fields from those of an earlier version of the class."""
        if CONVERTED in stored and CONVERTED not in self.field_set:
            raise Unfit("it was stored through register_type(), which this program has not called for it")
        fields: Parts = {}
        for name in self.fields:
            source = self._source(name, stored)
            fields[name] = self.default(name, fields) if source is None else stored[source]
            if fields[name] is REQUIRED:
                del fields[name]
                if name not in self.excluded:
                    raise Unfit(f"its class has a new field, {name!r}, with no default")
        return fields

    def dropped(self, stored: Parts) -> list[str]:
        """The stored fields that `adapt` has no place for."""
        kept = {self._source(name, stored) for name in self.fields}
        return [name for name in stored if name not in kept]

    def _source(self, name: str, stored: Parts) -> str | None:
        if name in stored:
            return name
        return next((old for old in self.aliases(name) if old in stored and old not in self.field_set), None)

    def aliases(self, name: str) -> list[str]:
        """The other names under which the class accepts a field."""
        field = getattr(self.cls, "__pydantic_fields__", {}).get(name)
        if field is None:
            return []
        alias = field.validation_alias
        paths = [getattr(c, "path", [c]) for c in (*getattr(alias, "choices", [alias]), field.alias)]
        return [*dict.fromkeys(p[0] for p in paths if len(p) == 1 and p[0] not in (None, name))]

    @abstractmethod
    def create(self, fields: Parts) -> Any: ...

    def default(self, name: str, earlier: Parts) -> Any:
        return REQUIRED


def _default_of(field: Any, absent: object) -> Any:
    if field.default_factory is not absent:
        return field.default_factory()
    return REQUIRED if field.default is absent else field.default


def _pydantic_default(field: Any, earlier: Parts) -> Any:
    if field.is_required():
        return REQUIRED
    if getattr(field, "default_factory_takes_validated_data", False):
        return field.default_factory(earlier)
    return field.get_default(call_default_factory=True)


class _Dataclass(Layout):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls, (field.name for field in dataclasses.fields(cls)))

    def create(self, fields: Parts) -> Any:
        value = object.__new__(self.cls)
        for name, held in fields.items():
            object.__setattr__(value, name, held)
        return value

    def default(self, name: str, earlier: Parts) -> Any:
        if hasattr(self.cls, "__pydantic_fields__"):
            return _pydantic_default(self.cls.__pydantic_fields__[name], earlier)
        return _default_of(self.cls.__dataclass_fields__[name], dataclasses.MISSING)


class _WithoutHooks:
    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass

    def __post_init__(self) -> None:
        pass


class _Struct(Layout):
    """msgspec allocates only in the constructor, so a subclass without the hook stands in for it."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls, cls.__struct_fields__)
        hooked = hasattr(cls, "__post_init__")
        body = {"__post_init__": _WithoutHooks.__post_init__}
        self._construct = type(cls)(f"_Thawing{cls.__name__}", (_WithoutHooks, cls), body) if hooked else cls

    def create(self, fields: Parts) -> Any:
        value = self._construct(**fields)
        if self._construct is not self.cls:
            vars(object)["__class__"].__set__(value, self.cls)
        return value

    def aliases(self, name: str) -> list[str]:
        encoded = self.cls.__struct_encode_fields__[self.fields.index(name)]
        return [] if encoded == name else [encoded]

    def default(self, name: str, earlier: Parts) -> Any:
        # `msgspec.structs.fields` would evaluate annotations, which fails for local classes.
        defaults = dict(zip(reversed(self.fields), reversed(self.cls.__struct_defaults__), strict=False))
        default = defaults.get(name, msgspec.NODEFAULT)
        if type(default).__module__ == "msgspec._core" and hasattr(default, "factory"):
            return default.factory()
        return REQUIRED if default is msgspec.NODEFAULT else default


class _NamedTuple(Layout):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls, cls._fields)

    def create(self, fields: Parts) -> Any:
        return tuple.__new__(self.cls, map(fields.__getitem__, self.fields))

    def default(self, name: str, earlier: Parts) -> Any:
        return self.cls._field_defaults.get(name, REQUIRED)


class _Enum(Layout):
    """A member is found by its name, or by its value once it has been renamed."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls, ("name", "value"))

    def split(self, value: Any) -> Parts:
        if not isinstance(value, enum.Flag) and self.cls.__members__.get(value._name_) is not value:
            raise Refused(f"a {self.cls.__name__} that is none of its members")
        simple = type(value._value_) in (str, int, float, bool, bytes)
        return {TYPE: self.name, "name": value._name_, "value": value._value_ if simple else None}

    def create(self, fields: Parts) -> Any:
        name, value = fields["name"], fields["value"]
        if (member := self.cls.__members__.get(name)) is not None:
            return member
        if issubclass(self.cls, enum.Flag):
            with suppress(ValueError):
                return self.cls(value)
        for member in self.cls:
            if value is not None and member._value_ == value:
                return member
        raise Unfit(f"the enum no longer has the member {name}")


@cache
def _setters() -> tuple[Callable[[Any, Any], None], ...]:
    """Those of a model's slots, which pass by its `__setattr__`."""
    return tuple(vars(sys.modules["pydantic.main"].BaseModel)[slot].__set__ for slot in _SLOTS)


class Model(Layout):
    """A pydantic model. Chats hold thousands, so the usual case takes no loop over the fields."""

    slots_of = staticmethod(attrgetter("__class__", *_SLOTS))

    def __init__(self, cls: Any) -> None:
        super().__init__(cls, cls.model_fields)
        self.no_extras: Parts | None = {} if cls.model_config.get("extra") == "allow" else None
        self._private = cls.__private_attributes__
        # The keys of its parts, if they can be taken as they are.
        self.usual = None if self._private or self.excluded or self._slots else (*self.fields, FIELDS_SET)

    def split(self, value: Any) -> Parts:
        held = value.__dict__
        usual = tuple(held) == self.fields and not (self._slots or self.excluded or self.upgrades)
        parts = {TYPE: self.name, **held} if usual else super().split(value)
        given = value.__pydantic_fields_set__
        parts[FIELDS_SET] = sorted(given - self.excluded if self.excluded else given)
        if value.__pydantic_extra__:
            parts[EXTRAS] = value.__pydantic_extra__
        if value.__pydantic_private__:
            parts[PRIVATE] = without_locks(value.__pydantic_private__)
        return parts

    def columns(self, values: list[Any]) -> dict[str, list[Any]] | None:
        held = [*map(vars, values)]
        has_more = any(map(_extras, values)) or any(map(_private, values))
        if has_more or self._slots or self.excluded or not {self.fields}.issuperset(map(tuple, held)):
            return None
        columns = {name: [*map(itemgetter(name), held)] for name in self.fields}
        for name, upgrade in self.upgrades.items():
            if any(upgrade(cell, None) is not cell for cell in columns[name]):
                return None
        return columns | {FIELDS_SET: [*map(sorted, map(_fields_set, values))]}

    def is_usual(self, parts: Parts) -> bool:
        return tuple(parts) == self.usual and not (self.upgrades and self._upgraded(parts))

    def template(self, parts: Parts) -> tuple[Any, ...]:
        """What `slots_of` gives for the model that `create` would make of these parts."""
        return self.cls, parts, frozenset(parts.pop(FIELDS_SET)), self.no_extras, None

    @staticmethod
    def create_all(
        classes: Iterable[Any], rows: list[Parts], given: Iterable[Any], extras: Iterable[Any]
    ) -> list[Any]:
        """Models from columns like those of their templates, so that the loops run in C."""
        set_dict, set_fields_set, set_extras, set_private = _setters()
        values = [*map(object.__new__, classes)]
        _run(map(set_fields_set, values, map(set, given)))
        _run(map(set_dict, values, rows))
        _run(map(set_extras, values, [None if none is None else {} for none in extras]))
        _run(map(set_private, values, repeat(None)))
        return values

    def create(self, fields: Parts) -> Any:
        set_dict, set_fields_set, set_extras, set_private = _setters()
        value = object.__new__(self.cls)
        set_fields_set(value, set(fields.pop(FIELDS_SET, ())))
        set_dict(value, fields)
        set_extras(value, None if self.no_extras is None else {})
        set_private(value, None)
        return value

    def build(self, fields: Parts, rest: Parts) -> Any:
        _, set_fields_set, set_extras, set_private = _setters()
        value = super().build(fields, rest)
        extras = {k: v for k, v in rest.get(EXTRAS, {}).items() if k not in self.field_set}
        if extras:
            set_extras(value, extras)
        given = dict.fromkeys(rest.get(FIELDS_SET, fields))
        set_fields_set(value, {n for n in fields if self._source(n, given)} | (given.keys() & extras))
        if self._private:
            set_private(value, self._private_values(rest.get(PRIVATE, {})))
        return value

    def _private_values(self, stored: Parts) -> Parts:
        undefined = sys.modules["pydantic_core"].PydanticUndefined
        values = {}
        for name, attribute in self._private.items():
            if name in stored:
                values[name] = stored[name]
            elif attribute.default_factory is not None:
                values[name] = attribute.default_factory()
            elif attribute.default is not undefined:
                values[name] = attribute.get_default()
        return values

    def default(self, name: str, earlier: Parts) -> Any:
        return _pydantic_default(self.cls.model_fields[name], earlier)


class _Url(Layout):
    """One of pydantic's own URL types, which its models often hold."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls, ("url",))

    def split(self, value: Any) -> Parts:
        return {TYPE: self.name, "url": str(value)}

    def create(self, fields: Parts) -> Any:
        return self.cls(fields["url"])


class _Scalar(Layout):
    """A subclass of `str`, `int`, `float` or `bytes`, with any attributes that it adds."""

    def __init__(self, cls: Any, base: Any) -> None:
        super().__init__(cls, ("value",))
        self._base = base

    def split(self, value: Any) -> Parts:
        (bare,) = self._base.__getnewargs__(value)
        return self._with_attributes({TYPE: self.name, "value": bare}, value)

    def create(self, fields: Parts) -> Any:
        return self._base.__new__(self.cls, fields["value"])


class Converted(Layout):
    """A class that is stored as the data that a function makes of it."""

    def __init__(self, cls: Any, encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> None:
        super().__init__(cls, (CONVERTED,))
        self._encode, self._decode = encode, decode
        self.upgrades = {}

    def split(self, value: Any) -> Parts:
        try:
            return {TYPE: self.name, CONVERTED: self._encode(value)}
        except (Refused, RecursionError):
            raise
        except Exception as error:
            raise Refused(f"a {self.cls.__name__} whose encoding raised {error!r:.200}") from error

    def create(self, fields: Parts) -> Any:
        try:
            return self._decode(fields[CONVERTED])
        except Exception as error:
            raise Unfit(f"its decoding raised {error!r:.200}") from error


def layout_for(cls: type) -> Layout | None:
    """The layout of a data class or a known library's class, or None for any other class."""
    layout: Layout
    model = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    native = _native_bases(cls)
    if converter := converter_for(cls):
        return Converted(cls, *converter)
    if issubclass(cls, enum.Enum):
        layout = _Enum(cls)
    elif len(native) == 1 and native[0] in (str, int, float, bytes) and native[0] is not cls:
        layout = _Scalar(cls, native[0])
    elif issubclass(cls, tuple) and hasattr(cls, "_fields") and hasattr(cls, "_field_defaults"):
        layout = _NamedTuple(cls)
    elif package_of(cls) in ("pydantic", "pydantic_core") and hasattr(cls, "unicode_string"):
        layout = _Url(cls)
    elif native:
        return None
    elif issubclass(cls, msgspec.Struct):
        layout = _Struct(cls)
    elif model is not None and issubclass(cls, model):
        layout = Model(cls)
    elif dataclasses.is_dataclass(cls):
        layout = _Dataclass(cls)
    else:
        return None
    return None if any(name.startswith("$") for name in layout.fields) else layout


def _native_bases(cls: type) -> list[type]:
    """The ancestors, such as dict or Exception, that keep data where no field shows it."""
    return [owner for owner in cls.__mro__[:-1] if type(vars(owner).get("__new__")) is type(object.__new__)]
