"""Following a value through a function's bytecode, to the instruction that uses it."""

import dis
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

from msgspec import Struct

_SYNONYMS = {  # between versions of Python
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_METHOD": "LOAD_ATTR",
}
_NOISE = frozenset({"PRECALL", "EXTENDED_ARG", "NOP", "NOT_TAKEN"})
_LOADS = frozenset({"LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL"})


class Op(Struct, frozen=True):
    name: str
    argument: Any
    effect: int  # on the height of the stack
    jump: tuple[int, int] | None = None  # the offset that it may go to, and its effect then


class Bytecode:
    """Instructions by their place in a list, under the same names in all versions of Python."""

    def __init__(self, code: CodeType) -> None:
        self.ops: list[Op] = []
        self._places: dict[int, int] = {}  # by offset
        self.targets: set[int] = set()  # the places that a jump leads to
        for op in dis.get_instructions(code):
            self._places[op.offset] = len(self.ops)
            if op.is_jump_target:
                self.targets.add(len(self.ops))
            self.ops += _normalized(op)

    def at(self, place: int) -> list[tuple[str, Any]]:
        """The names and arguments of a few instructions from here on."""
        return [(op.name, op.argument) for op in self.ops[place : place + 4]]

    def mentions(self, variable: str) -> list[int]:
        return [place for place, op in enumerate(self.ops) if "FAST" in op.name and op.argument == variable]

    def is_in_loop(self, place: int) -> bool:
        return any(op.jump and self._places[op.jump[0]] <= place for op in self.ops[place:])

    def consumers(self, place: int) -> set[tuple[int, int]]:
        """On each path, the first instruction to touch this one's result, and how many values lie on it."""
        todo, seen, found = [(place + 1, 0)], set(), set()
        while todo:
            place, height = todo.pop()
            if place in seen:
                continue
            seen.add(place)
            op = self.ops[place]
            if _reaches(op, height):
                found.add((place, height))
                continue
            if not op.name.startswith(("JUMP_FORWARD", "JUMP_BACKWARD")):
                todo.append((place + 1, height + op.effect))
            if op.jump:
                todo.append((self._places[op.jump[0]], height + op.jump[1]))
        return found


def _normalized(op: dis.Instruction) -> Iterator[Op]:
    name = _SYNONYMS.get(op.opname, op.opname)
    if "FAST" in name and type(op.argval) is tuple:  # two instructions in one
        for name, variable in zip(re.findall("(?:LOAD|STORE)_FAST", op.opname), op.argval, strict=True):
            yield Op(name, variable, 1 if name == "LOAD_FAST" else -1)
    elif name == "CALL":  # Python 3.11 counts the arguments against the PRECALL before it
        yield Op(name, op.argval, -op.argval - 1)
    elif name == "BINARY_OP" and op.argrepr == "[]":
        yield Op("BINARY_SUBSCR", None, -1)
    elif name not in _NOISE:
        jump = (
            (op.argval, dis.stack_effect(op.opcode, op.arg, jump=True)) if op.opcode in dis.hasjrel else None
        )
        yield Op(name, op.argval, dis.stack_effect(op.opcode, op.arg, jump=False), jump)


def _reaches(op: Op, height: int) -> bool:
    """Whether it touches the value that lies under this many others. In doubt, it does."""
    if op.name in ("COPY", "SWAP"):
        return bool(op.argument > height)
    if op.name.startswith(("RETURN", "RAISE", "RERAISE")):
        return True
    if not height:
        return not (op.name in _LOADS or (op.name.startswith("BUILD_") and op.effect == 1))
    # An instruction that takes the value, and all above it, leaves at most one result.
    return height + op.effect < (0 if op.name.startswith("POP_JUMP") else 1)
