"""A search's `filter`, as a test of a value."""

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Final

from foldline.kernel.errors import InvalidArgument

Test = Callable[[Any], bool]


def _ordered(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], bool]:
    def test(value: Any, bound: Any) -> bool:
        if isinstance(value, str) or isinstance(bound, str):
            with suppress(TypeError, ValueError, OverflowError):  # numbers written as text compare as numbers
                value, bound = float(value), float(bound)
        try:
            return bool(compare(value, bound))
        except (TypeError, ArithmeticError):  # the field is missing, or holds something else
            return False

    return test


_OPERATORS: Final[Mapping[str, Callable[[Any, Any], bool]]] = {
    "$eq": operator.eq,
    "$ne": operator.ne,
    "$gt": _ordered(operator.gt),
    "$gte": _ordered(operator.ge),
    "$lt": _ordered(operator.lt),
    "$lte": _ordered(operator.le),
    "$in": lambda value, choices: value in choices,
    "$nin": lambda value, choices: value not in choices,
}


def compile_filter(fields: Mapping[str, Any]) -> Test:
    """Every named field must match. A missing field counts as None."""
    if not isinstance(fields, Mapping):
        raise InvalidArgument(f"a filter is a dict of fields, not {fields!r:.80}")
    tests = [(name, _compile(wanted)) for name, wanted in fields.items()]

    def matches(value: Any) -> bool:
        if type(value) is not dict and not isinstance(value, Mapping):
            return False
        for name, test in tests:  # noqa: SIM110 - twice as fast as all(), and it runs for every item
            if not test(value.get(name)):
                return False
        return True

    return matches


def _compile(wanted: Any) -> Test:
    if isinstance(wanted, list | tuple):
        tests = list(map(_compile, wanted))
        return lambda value: (
            isinstance(value, list | tuple)
            and len(value) == len(tests)
            and all(map(operator.call, tests, value))
        )
    if not isinstance(wanted, Mapping):
        return partial(operator.eq, wanted)
    if not is_operation(wanted):
        return compile_filter(wanted)
    tests = [operation(name, operand) for name, operand in wanted.items()]
    return tests[0] if len(tests) == 1 else lambda value: all(test(value) for test in tests)


def is_operation(wanted: Mapping[Any, Any]) -> bool:
    """Whether it holds operators, and not the fields of a nested value."""
    return any(str(name).startswith("$") for name in wanted)


def operation(name: str, operand: Any) -> Test:
    if name not in _OPERATORS:
        raise InvalidArgument(
            f"a filter has no operator {name!r}. The operators are: {', '.join(_OPERATORS)}"
        )
    if name in ("$in", "$nin"):
        if not isinstance(operand, list | tuple | set | frozenset):
            raise InvalidArgument(f"{name} takes a list, not {operand!r:.80}")
        operand = list(operand)
    return lambda value: _OPERATORS[name](value, operand)
