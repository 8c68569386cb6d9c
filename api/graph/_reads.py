"""Which parts of the state a function can possibly look at.

Each node gets a private copy of the state, and copying what it never reads would be the main cost of a
large state. So its bytecode is read. These uses of the parameter are understood, and any other means that
all of the state is copied:

- `state["key"]`, `state.get("key", simple)` and `state["key"] = ...`; on a model, `state.key`.
- `[-n]` or `[-n:]` of such a value, also through a variable. Only the end of that list is copied.
- `return state` and `return {**state, ...}`, which hand on the other keys unseen.
"""

import dis
import functools
import re
from collections.abc import Callable, Iterator
from operator import itemgetter
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar

from msgspec import Struct

F = TypeVar("F", bound=Callable[..., Any])
Tail = Callable[[list[Any]], list[Any]]
"""Gives the end of a stored list."""
_Op = tuple[str, Any, int]
"""An instruction's name, argument and offset."""

_REFLECTION = frozenset(
    {"locals", "vars", "eval", "exec", "breakpoint", "set_trace", "_getframe", "currentframe"}
)
_ALL = float("inf")
_NOISE = frozenset({"PRECALL", "EXTENDED_ARG", "NOP"})
_SYNONYMS = {  # between versions of Python
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_METHOD": "LOAD_ATTR",
}
_PUSHES = frozenset({"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL", "BUILD_MAP"})


class Reads(Struct, frozen=True):
    keys: dict[str, Tail | None]  # None for the whole value
    hands_on: bool = False  # whether the function may return the other keys


_declared: dict[CodeType, Reads] = {}


def reading(**keys: Tail) -> Callable[[F], F]:
    """Declares what one of Foldline's own routers reads, where its bytecode does not show it."""

    def declare(function: F) -> F:
        _declared[function.__code__] = Reads(dict(keys))
        return function

    return declare


def last(count: int) -> Tail:
    return itemgetter(slice(-count, None))


def reads_of(function: Any, *, as_attributes: bool = False) -> Reads | None:
    """What the function reads from its first argument, or None if that cannot be proved."""
    function, place = (function.__func__, 1) if type(function) is MethodType else (function, 0)
    if type(function) is not FunctionType:
        return None
    return _declared.get(function.__code__) or _reads_of(function.__code__, place, as_attributes)


@functools.lru_cache(maxsize=4096)
def _reads_of(code: CodeType, place: int, as_attributes: bool) -> Reads | None:
    if code.co_argcount <= place or _REFLECTION & set(code.co_names):
        return None
    if (state := code.co_varnames[place]) in code.co_cellvars:
        return None
    ops, counts, hands_on = [*_ops(code)], dict[str, float](), False
    for name, after in _uses(ops, state):
        if name != "LOAD_FAST" or (as_attributes and after[0][0] != "LOAD_ATTR"):
            return None
        if as_attributes:
            counts[after[0][1]] = _ALL
        elif found := _key(after):
            key, rest = found
            counts[key] = max(counts.get(key, 0), _items_used(ops, rest))
        elif _is_returned(code, after[0]):
            hands_on = True
        elif [op[0] for op in after[:2]] != ["LOAD_CONST", "STORE_SUBSCR"]:
            return None
    return Reads(
        {key: None if hands_on or n == _ALL else last(int(n)) for key, n in counts.items()}, hands_on
    )


def _ops(code: CodeType) -> Iterator[_Op]:
    for op in dis.get_instructions(code):
        if "FAST" in op.opname and type(op.argval) is tuple:  # two instructions in one
            for name, variable in zip(re.findall("(?:LOAD|STORE)_FAST", op.opname), op.argval, strict=True):
                yield name, variable, op.offset
        elif op.opname == "BINARY_OP" and op.argrepr == "[]":
            yield "BINARY_SUBSCR", None, op.offset
        elif op.opname not in _NOISE:
            yield _SYNONYMS.get(op.opname, op.opname), op.argval, op.offset


def _uses(ops: list[_Op], variable: str) -> Iterator[tuple[str, list[_Op]]]:
    """Each instruction that names the variable, with the next few."""
    for index, (name, argument, _) in enumerate(ops):
        if "FAST" in name and argument == variable:
            yield name, ops[index + 1 : index + 10]


def _key(ops: list[_Op]) -> tuple[str, list[_Op]] | None:
    """The key that these instructions look up, and those that follow. `+=` leaves none that would match."""
    match ops:
        case [("LOAD_CONST", str(key), _), ("BINARY_SUBSCR", *_), *rest]:
            return key, rest
        case [("LOAD_CONST", str(key), _), ("COPY", 2, _), ("COPY", 2, _), ("BINARY_SUBSCR", *_), *_]:
            return key, []
        case [("LOAD_ATTR", "get", _), ("LOAD_CONST", str(key), _), ("CALL", 1, _), *rest]:
            return key, rest
        case [
            ("LOAD_ATTR", "get", _),
            ("LOAD_CONST", str(key), _),
            ("LOAD_CONST", *_) | ("BUILD_LIST" | "BUILD_MAP", 0, _),
            ("CALL", 2, _),
            *rest,
        ]:
            return key, rest
    return None


def _items_used(ops: list[_Op], after: list[_Op]) -> float:
    """How many of a list's last items the instructions after it can see."""
    match after:
        case [("STORE_FAST", variable, _), *_]:
            uses = (_at_end(rest) for name, rest in _uses(ops, variable) if name != "STORE_FAST")
            return max(uses, default=1)
    return _at_end(after)


def _at_end(ops: list[_Op]) -> float:
    match [op[:2] for op in ops]:
        case (
            [
                ("LOAD_CONST", int(start) | slice(start=int(start), stop=None, step=None)),
                ("BINARY_SUBSCR", _),
                *_,
            ]
            | [("LOAD_CONST", int(start)), ("LOAD_CONST", None), ("BINARY_SLICE", _), *_]
            | [("LOAD_CONST", int(start)), ("LOAD_CONST", None), ("BUILD_SLICE", 2), ("BINARY_SUBSCR", _), *_]
        ) if start < 0:
            return -start
        case [(name, _), *_] if name.startswith(("POP_JUMP", "TO_BOOL", "UNARY_NOT")):
            return 1
    return _ALL


def _is_returned(code: CodeType, use: _Op) -> bool:
    """Whether this instruction returns the state, or adds it to a dict display that is returned at once."""
    if use[:2] != ("DICT_UPDATE", 1):
        return use[0] == "RETURN_VALUE"
    ops = [*dis.get_instructions(code)]
    places = {op.offset: place for place, op in enumerate(ops)}
    todo, seen = [(places[use[2]] + 1, 0)], set()
    while todo:  # along every path, with the number of values above that dict on the stack
        place, height = todo.pop()
        op = ops[place]
        if place in seen or (not height and op.opname == "RETURN_VALUE"):
            continue
        seen.add(place)
        if not (height or op.opname in _PUSHES or op.opname.startswith("LOAD_FAST")):
            return False
        paths = [] if op.opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD")) else [(place + 1, False)]
        if op.opcode in dis.hasjrel:
            paths.append((places[op.argval], True))
        for target, jump in paths:
            above = height + dis.stack_effect(op.opcode, op.arg, jump=jump)
            if above < 0 or not (above or op.opname in ("DICT_UPDATE", "MAP_ADD")) or target == len(ops):
                return False
            todo.append((target, above))
    return True
