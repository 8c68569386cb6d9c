"""Operations, checked and put in the store's own terms before any of a batch is carried out."""

from collections.abc import Mapping
from typing import Any, Final

from msgspec import Struct

from foldline.kernel.errors import InvalidArgument
from foldline.kernel.values import Stored, freeze
from foldline.store._fields import check_fields
from foldline.store._filters import Test, compile_filter
from foldline.store._terms import Lookup, lookups_for
from foldline.store._versions import name_of
from foldline.store.base import (
    GetOp,
    InvalidNamespaceError,
    ListNamespacesOp,
    MatchCondition,
    Namespace,
    Op,
    PutOp,
    SearchOp,
)

_MAX_MINUTES: Final = 1000 * 366 * 24 * 60


class Get(Struct, frozen=True, gc=False):
    namespace: Namespace
    key: str
    name: bytes
    refresh: bool


class Delete(Struct, frozen=True):
    name: bytes


class Put(Struct):
    name: bytes
    value: Stored
    fields: list[str] | None  # None leaves the choice to the store's index
    lifetime: int
    vectors: list[bytes] = []


class Search(Struct):
    namespace: Namespace
    test: Test | None
    lookups: list[Lookup]
    query: str | None
    start: int
    stop: int
    refresh: bool
    vector: bytes = b""  # of the query


class Listing(Struct, frozen=True):
    conditions: list[MatchCondition]
    depth: int | None
    start: int
    stop: int


Request = Get | Delete | Put | Search | Listing


def parse(op: Op) -> Request:
    if isinstance(op, GetOp):
        namespace, key = _namespace(op.namespace), str(op.key)
        return Get(namespace, key, name_of(namespace, key), op.refresh_ttl)
    if isinstance(op, PutOp):
        return _write(op)
    if isinstance(op, SearchOp):
        if not isinstance(op.query, str | None):
            raise InvalidArgument(f"a query is text, not a {type(op.query).__name__}")
        test = compile_filter(op.filter) if op.filter else None
        query = op.query if op.query and op.query.strip() else None
        lookups = lookups_for(op.filter) if op.filter else []
        return Search(_namespace(op.namespace_prefix), test, lookups, query, *_page(op), op.refresh_ttl)
    if isinstance(op, ListNamespacesOp):
        conditions = [MatchCondition(end, _namespace(path)) for end, path in op.match_conditions or ()]
        if any(condition.match_type not in ("prefix", "suffix") for condition in conditions):
            raise InvalidArgument("a match_type is 'prefix' or 'suffix'")
        return Listing(
            conditions, None if op.max_depth is None else _count("max_depth", op.max_depth), *_page(op)
        )
    raise InvalidArgument(
        f"a batch holds GetOp, PutOp, SearchOp or ListNamespacesOp, not {type(op).__name__}"
    )


def _write(op: PutOp) -> Put | Delete:
    name = name_of(_namespace(op.namespace), str(op.key))
    if op.value is None:
        return Delete(name)
    if not op.namespace:
        raise InvalidNamespaceError("an item needs a namespace of at least one label, such as ('users',)")
    if not isinstance(op.value, (dict, Mapping)):  # the first is quicker to tell
        raise InvalidArgument(f"an item's value is a dict, not a {type(op.value).__name__}: wrap it in one")
    fields = None if op.index is None else [] if op.index is False else check_fields(op.index)
    return Put(name, freeze(dict(op.value)), fields, 0 if op.ttl is None else microseconds("ttl", op.ttl))


def microseconds(setting: str, minutes: Any) -> int:
    if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not 0 < minutes <= _MAX_MINUTES:
        raise InvalidArgument(f"{setting} is a positive number of minutes, or None; not {minutes!r}")
    return max(round(minutes * 60e6), 1)


def _namespace(labels: Any) -> Namespace:
    if isinstance(labels, (tuple, list)):
        for label in labels:
            if not (isinstance(label, str) and label):
                break
        else:
            return tuple(labels)
    raise InvalidNamespaceError(
        f"a namespace is a tuple of non-empty strings, such as ('users', '1'), not {labels!r:.200}"
    )


def _page(op: SearchOp | ListNamespacesOp) -> tuple[int, int]:
    start = _count("offset", op.offset)
    return start, start + _count("limit", op.limit)


def _count(setting: str, number: Any) -> int:
    if not isinstance(number, int) or number < 0:
        raise InvalidArgument(f"{setting} is a whole number from 0, not {number!r}")
    return min(number, 2**60)
