"""A `where`, as conditions on the terms of indexed keys. The operators are those of the store's filters."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any

from foldline.kernel.errors import InvalidArgument, UnstorableValue
from foldline.kernel.log import search
from foldline.kernel.values import MAX_DEPTH, Stored, freeze, terms
from foldline.store._filters import is_operation, operation

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([T ].+)?")
_KINDS = {
    terms.NUMBER: "numbers, such as 1000.5",
    terms.INSTANT: "dates, such as 2027-03-01",
    terms.SPAN: "timedeltas",
}
_NONE = terms.term_of(None)


@dataclass
class Condition:
    """All that a `where` asks of one key."""

    key: str
    wanted: list[set[bytes]] = field(default_factory=list)  # the key must have a term of each set
    unwanted: set[bytes] = field(default_factory=set)
    bounds: list[tuple[str, Any, bytes]] = field(default_factory=list)  # operator, operand, and its term

    def add(self, name: str, operand: Any) -> None:
        operation(name, operand)  # refuses what the store refuses
        if name in ("$eq", "$ne", "$in", "$nin"):
            values = operand if name in ("$in", "$nin") else [operand]
            found = {term for value in values for term in self._readings(value)}
            if name in ("$eq", "$in"):
                self.wanted.append(found)
            else:
                self.unwanted |= found
        elif (term := self._readings(operand)[-1]).startswith((*terms.ORDERED, terms.TEXT)):
            text = term[1:].decode(errors="surrogatepass") if term.startswith(terms.TEXT) else operand
            self.bounds.append((name, text, term))
        else:
            raise InvalidArgument(f"{name} on {self.key} takes a number, a date or text, not {operand!r:.80}")

    def _readings(self, operand: Any) -> list[bytes]:
        """Text also stands for the number or date that it spells, since JSON and shells have only text."""
        try:
            term, *items = terms.terms_of(freeze(operand))
        except UnstorableValue:
            term, items = terms.OPAQUE, []
        if terms.OPAQUE in (term, *items):
            raise InvalidArgument(
                f"cannot search {self.key} for this {type(operand).__name__}: give text, a number, a date, "
                "a bool, None, an enum or a list of those"
            )
        return [term, *_spelled(operand)] if isinstance(operand, str) else [term]


def _spelled(text: str) -> list[bytes]:
    if _NUMBER.fullmatch(text):
        return [terms.term_of(freeze(Decimal(text)))]
    if _DATE.fullmatch(text):
        with suppress(ValueError):
            return [terms.term_of(freeze(datetime.fromisoformat(text)))]
    return []


def conditions_of(where: Mapping[str, Any]) -> list[Condition]:
    if not isinstance(where, Mapping):
        raise InvalidArgument(f"where is a dict of state keys and their values, not {where!r:.80}")
    found: dict[str, Condition] = {}
    for key, operations in _flattened(where, "", 0):
        for name, operand in operations.items():
            found.setdefault(key, Condition(key)).add(name, operand)
    return list(found.values())


def _flattened(where: Mapping[str, Any], path: str, depth: int) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for name, wanted in where.items():
        if not isinstance(name, str) or not name.isprintable() or name.startswith("$") or depth > MAX_DEPTH:
            raise InvalidArgument(f"where names state keys, such as 'customer'; {name!r:.80} is none")
        if not isinstance(wanted, Mapping):
            yield path + name, {"$eq": wanted}
        elif not wanted:
            raise InvalidArgument(f"where gives no value and no operator for {path}{name}")
        elif is_operation(wanted):
            yield path + name, wanted
        else:
            yield from _flattened(wanted, f"{path}{name}.", depth + 1)


class Matcher:
    """A condition, in the terms that the index has for one graph."""

    def __init__(self, condition: Condition, graph: str, secret: bytes) -> None:
        if secret and condition.bounds:
            raise InvalidArgument(
                f"an encrypted log indexes hashes, so it cannot search {condition.key} with "
                f"{condition.bounds[0][0]}. Use $eq, $ne, $in or $nin"
            )
        self._condition, self._field = condition, search.field_of(graph, condition.key, secret)
        self._none = search.as_indexed(_NONE, self._field, secret)
        self._unwanted, *self._wanted = (
            {search.as_indexed(term, self._field, secret) for term in each}
            for each in (condition.unwanted, *condition.wanted)
        )
        self._tests = [(term[:1], operation(name, term)) for name, _, term in condition.bounds]

    @property
    def is_equality(self) -> bool:
        """Whether every thread under one of its `prefixes` matches."""
        return len(self._wanted) == 1 and not (self._unwanted or self._tests)

    def prefixes(self) -> list[bytes] | None:
        """Every match has an entry under one of these, in the order of `since`. None if that is not so."""
        sets = [each for each in self._wanted if self._none not in each]
        return [search.ENTRIES + self._field + term for term in min(sets, key=len)] if sets else None

    def ranges(self) -> list[tuple[bytes, bytes, bytes | None]] | None:
        """The same for bounds, as arguments of a scan. The entries come in the order of their terms."""
        if not (bounds := self._condition.bounds):
            return None
        prefix, kind = search.ENTRIES + self._field, bounds[0][2][:1]
        low = max((prefix + term for name, _, term in bounds if name.startswith("$gt")), default=b"")
        high = min(
            (prefix + term + b"\xff" for name, _, term in bounds if name.startswith("$lt")), default=None
        )
        return [(prefix + terms.TEXT, b"", None), *([(prefix + kind, low, high)] * (kind != terms.TEXT))]

    def require_comparable(self, has_entries: Callable[[bytes], bool]) -> None:
        """A bound such as "1,000" compares with no number, and would match nothing without a word."""
        prefix = search.ENTRIES + self._field
        for name, operand, term in self._condition.bounds:
            if not any(has_entries(prefix + kind) for kind in dict.fromkeys((term[:1], terms.TEXT))):
                for kind in (kind for kind in _KINDS if has_entries(prefix + kind)):
                    raise InvalidArgument(
                        f"{self._condition.key} holds {_KINDS[kind]}; {name} cannot compare those "
                        f"with {operand!r:.80}"
                    )

    def matches(self, fields: dict[bytes, list[bytes]], state: Callable[[], dict[str, Stored]]) -> bool:
        """Text is indexed by its hash, so comparing it with a bound takes the thread's `state`."""
        found = fields.get(self._field) or [self._none]
        if not self._unwanted.isdisjoint(found) or any(each.isdisjoint(found) for each in self._wanted):
            return False
        if not self._tests or any(
            all(term.startswith(kind) and test(term) for kind, test in self._tests) for term in found
        ):
            return True
        if not any(term.startswith(terms.TEXT) for term in found):
            return False
        values = search.values_at(state(), self._condition.key)
        raw = (term for value in values for term in terms.terms_of(value))
        texts = (term[1:].decode(errors="surrogatepass") for term in raw if term.startswith(terms.TEXT))
        return any(map(self._is_within_bounds, texts))

    def _is_within_bounds(self, text: str) -> bool:
        (spelled,) = _spelled(text) or [b""]
        return all(
            operation(name, term)(spelled) if spelled[:1] == term[:1] else operation(name, operand)(text)
            for name, operand, term in self._condition.bounds
        )
