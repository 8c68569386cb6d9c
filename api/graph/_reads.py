"""Which parts of the state a function can possibly look at.

Each node gets a private copy of the state, and copying what it never reads would be the main cost of a
large state. So its bytecode is read. Any use of the parameter but these means that all of it is copied:

- `state["key"]`, `state.get("key", simple)` and `state["key"] = ...`; on a model, `state.key`.
- `return state` and `return {**state, ...}`, which hand on the other keys unseen.

The value of a key is followed further, also through variables. If it is only used as `value[-n]` or
`value[-n:]`, or measured, just the end of the list is copied. If it is also indexed, appended to or
returned under a key, each item is copied when it is asked for.

A library may also find a variable by name in its caller's frame, as pandas does in `query("id in @ids")`.
Bytecode does not show that, so a variable is whole if anything suggests it.
"""

import functools
import re
from collections.abc import Callable, Mapping
from operator import itemgetter
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from foldline.graph._bytecode import Bytecode
from foldline.kernel.plan import View

F = TypeVar("F", bound=Callable[..., Any])
Tail = Callable[[list[Any]], list[Any]]
"""Gives the end of a stored list."""

_REFLECTION = frozenset(
    {"locals", "vars", "eval", "exec", "breakpoint", "set_trace", "_getframe", "currentframe", "f_locals"}
)
_EVALUATORS = frozenset({"query", "evaluate", "sql"})  # of pandas, numexpr and DuckDB
# How much of a value is needed: a number of last items, or one of these.
_LENGTH, _BY_INDEX, _ALL = 0, 2**62, 2**63


class Reads(Struct, frozen=True):
    keys: frozenset[str]
    tails: Mapping[str, Tail] = {}
    indexed: frozenset[str] = frozenset()
    hands_on: bool = False  # whether the function may return the state

    def narrow(self, view: View) -> View:
        """The view of a dict, for a reader who looks at no more of it than this."""
        if self.hands_on:
            unseen = frozenset(view.keys) - self.keys
            return replace(view, unseen=unseen, indexed=self.indexed.union(self.tails))
        reads = tuple(key for key in view.keys if key in self.keys)
        return replace(view, reads=reads, indexed=self.indexed, tails=self.tails)


_declared: dict[CodeType, Reads] = {}


def reading(**tails: Tail) -> Callable[[F], F]:
    """Declares what one of Foldline's own routers reads, where its bytecode does not show it."""

    def declare(function: F) -> F:
        _declared[function.__code__] = Reads(frozenset(tails), tails)
        return function

    return declare


def last(count: int) -> Tail:
    return itemgetter(slice(-count, None))


def _last_in_place(count: int, items: list[Any]) -> list[Any]:
    """A list of the same length, with None for each item before the last few."""
    start = max(len(items) - count, 0)
    return [None] * start + items[start:]


def reads_of(function: Any, *, as_attributes: bool = False) -> Reads | None:
    """What the function reads from its first argument, or None if that cannot be proved."""
    function, place = (function.__func__, 1) if type(function) is MethodType else (function, 0)
    if type(function) is not FunctionType:
        return None
    code, own_len = function.__code__, "len" in function.__globals__
    return _declared.get(code) or _reads_of(code, place, as_attributes, own_len)


@functools.lru_cache(maxsize=4096)
def _reads_of(code: CodeType, place: int, as_attributes: bool, own_len: bool) -> Reads | None:
    if code.co_argcount <= place or _REFLECTION & set(code.co_names):
        return None
    if (state := code.co_varnames[place]) in code.co_cellvars:
        return None
    flow, needs, hands_on = _Flow(code, own_len), dict[str, set[int]](), False
    if not as_attributes and flow.may_be_looked_up(state):  # a model has all its fields in any case
        return None
    for load in flow.mentions(state):
        name, argument = flow.at(load + 1)[0]
        if flow.ops[load].name != "LOAD_FAST" or (as_attributes and name != "LOAD_ATTR"):
            return None
        if as_attributes:
            needs[argument] = {_ALL}
        elif found := flow.key_of(load):
            needs.setdefault(found[0], set()).update(found[1])
        elif flow.is_returned(load):
            hands_on = True
        elif [name for name, _ in flow.at(load + 1)[:2]] != ["LOAD_CONST", "STORE_SUBSCR"]:
            return None
    tails = {
        key: functools.partial(_last_in_place, max(need)) if _LENGTH in need else last(max(need))
        for key, need in needs.items()
        if max(need) < _BY_INDEX
    }
    # A dict has no end to copy, so one that is measured is copied by index.
    indexed = (key for key, need in needs.items() if _ALL not in need and need & {_LENGTH, _BY_INDEX})
    return Reads(frozenset(needs), tails, frozenset(indexed), hands_on)


class _Flow(Bytecode):
    def __init__(self, code: CodeType, own_len: bool) -> None:
        super().__init__(code)
        self._own_len, self._evaluates = own_len, not _EVALUATORS.isdisjoint(code.co_names)

    def may_be_looked_up(self, variable: str) -> bool:
        """Whether the function may hand a library some text that names the variable. Alone, it is a key."""
        texts = (op.argument for op in self.ops if op.name == "LOAD_CONST" and type(op.argument) is str)
        return self._evaluates or any(
            text != variable and variable in re.findall(r"\w+", text) for text in texts
        )

    def key_of(self, load: int) -> tuple[str, set[int]] | None:
        """The key that is looked up in the state loaded here, and how much of its value is needed."""
        match self.at(load + 1):
            case [("LOAD_CONST", str(key)), ("BINARY_SUBSCR", _), *_]:
                return key, self._need(load, load + 2)
            case [("LOAD_CONST", str(key)), ("COPY", 2), ("COPY", 2), ("BINARY_SUBSCR", _)]:  # as in `+=`
                return key, {_ALL}
            case [("LOAD_ATTR", "get"), ("LOAD_CONST", str(key)), ("CALL", 1), *_]:
                return key, self._need(load, load + 3)
            case [
                ("LOAD_ATTR", "get"),
                ("LOAD_CONST", str(key)),
                ("LOAD_CONST", _) | ("BUILD_LIST" | "BUILD_MAP", 0),
                ("CALL", 2),
            ]:
                return key, self._need(load, load + 4)
        return None

    def _need(self, first: int, end: int) -> set[int]:
        """Of the value that the instructions from `first` to `end` give."""
        name, variable = self.at(end + 1)[0]
        if name != "STORE_FAST":
            return {self._need_in_place(first, end)}
        loads = [place for place in self.mentions(variable) if self.ops[place].name != "STORE_FAST"]
        if not loads or self.may_be_looked_up(variable):
            return {_ALL}
        return {self._need_in_place(place, place) for place in loads}

    def _need_in_place(self, first: int, end: int) -> int:
        match self.at(end + 1):
            case (
                [("LOAD_CONST", int(n) | slice(start=int(n), stop=None, step=None)), ("BINARY_SUBSCR", _), *_]
                | [("LOAD_CONST", int(n)), ("LOAD_CONST", None), ("BINARY_SLICE", _), *_]
                | [("LOAD_CONST", int(n)), ("LOAD_CONST", None), ("BUILD_SLICE", 2), ("BINARY_SUBSCR", _)]
            ) if -_BY_INDEX < n < 0:
                return -n
            case [(name, _), *_] if name.startswith(("POP_JUMP", "TO_BOOL", "UNARY_NOT")):
                return 1
            case [("LOAD_ATTR", "append"), *_]:
                return _BY_INDEX
            case [("CALL", 1), *_] if self.at(first - 1)[0] == ("LOAD_GLOBAL", "len") and not self._own_len:
                return _LENGTH if self.targets.isdisjoint(range(first, end + 2)) else _ALL
        return _BY_INDEX if all(self._takes_by_index(*use) for use in self.consumers(end)) else _ALL

    def _takes_by_index(self, place: int, height: int) -> bool:
        match height, self.at(place):
            case (1, [("BINARY_SUBSCR" | "STORE_SUBSCR", _), *_]) | (
                1,
                [("COPY", 2), ("COPY", 2), ("BINARY_SUBSCR", _), _],
            ):
                # A slice or a loop may take most of the items, and those are copied sooner all at once.
                name, index = self.at(place - 1)[0]
                is_slice = name == "BUILD_SLICE" or type(index) is slice
                return not (is_slice or self.is_in_loop(place))
            case _, [("BUILD_MAP" | "BUILD_CONST_KEY_MAP", _), *_]:
                return self.is_returned(place)
        return False

    def is_returned(self, place: int) -> bool:
        """Whether the dict that this instruction gives is only returned, alone or as part of a display."""
        return all(
            self.is_returned(use)
            if self.at(use)[0] == ("DICT_UPDATE", 1)
            else not height and self.ops[use].name == "RETURN_VALUE"
            for use, height in self.consumers(place)
        )
