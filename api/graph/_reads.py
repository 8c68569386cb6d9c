"""Which keys of the state a function can possibly look at.

Each node gets a private copy of the state, and copying what it never reads would be the main cost
of a large state. So its bytecode is read: if the parameter is only ever used as `state["key"]` or
`state.get("key", simple)`, no other key can be seen; likewise
`state.key` on a model. Any other use means that all of it is copied.
"""

import dis
import functools
from types import CodeType, FunctionType

_REFLECTION = frozenset(
    {"locals", "vars", "eval", "exec", "breakpoint", "set_trace", "_getframe", "currentframe"}
)
_LOADS = frozenset({"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"})
_NOISE = frozenset({"PRECALL", "EXTENDED_ARG", "NOP"})


def keys_read(function: object, *, as_attributes: bool = False) -> frozenset[str] | None:
    """The keys that the function reads from its first parameter, or None if that cannot be proved."""
    return _keys_read(function.__code__, as_attributes) if type(function) is FunctionType else None


@functools.lru_cache(maxsize=4096)
def _keys_read(code: CodeType, as_attributes: bool) -> frozenset[str] | None:
    if not code.co_argcount or code.co_varnames[0] in code.co_cellvars or _REFLECTION & set(code.co_names):
        return None
    state = code.co_varnames[0]
    ops = [op for op in dis.get_instructions(code) if op.opname not in _NOISE]
    keys = set()
    for index, op in enumerate(ops):
        names = op.argval if isinstance(op.argval, tuple) else (op.argval,)
        if "FAST" in op.opname and state in names:
            use = ops[index + 1 : index + 5]
            key = (_attribute(use) if as_attributes else _key(use)) if op.opname in _LOADS else None
            if key is None:
                return None
            keys.add(key)
    return frozenset(keys)


def _attribute(ops: list[dis.Instruction]) -> str | None:
    return ops[0].argval if ops[0].opname == "LOAD_ATTR" else None


def _key(ops: list[dis.Instruction]) -> str | None:
    match [(op.opname, op.argval if op.opname != "BINARY_OP" else op.argrepr) for op in ops]:
        case [("LOAD_CONST", str(key)), ("BINARY_SUBSCR", _) | ("BINARY_OP", "[]"), *_]:
            return key
        case [("LOAD_METHOD" | "LOAD_ATTR", "get"), ("LOAD_CONST", str(key)), ("CALL", 1), *_]:
            return key
        case [
            ("LOAD_METHOD" | "LOAD_ATTR", "get"),
            ("LOAD_CONST", str(key)),
            ("LOAD_CONST" | "LOAD_SMALL_INT", _) | ("BUILD_LIST" | "BUILD_MAP", 0),
            ("CALL", 2),
        ]:
            return key
    return None
