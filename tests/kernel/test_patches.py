from collections import deque
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.msgpack import Ext, decode, encode

from foldline.kernel.errors import LogDamaged
from foldline.kernel.patches import (
    MISSING,
    Append,
    Inside,
    Merge,
    Overwrite,
    Patch,
    Set,
    Slide,
    Splice,
    apply,
    diff,
)
from foldline.kernel.values import freeze

LONG = "x" * 70
atoms = st.sampled_from([None, 0, 1, True, 1.0, 0.0, -0.0, float("nan"), "", "a", LONG, LONG + "y", b"a"])
keys = st.sampled_from("abcd")
values = st.recursive(
    atoms,
    lambda inner: st.lists(inner) | st.dictionaries(keys, inner) | st.lists(inner).map(lambda v: (LONG, *v)),
    max_leaves=12,
)


def edited(draw, value):
    if isinstance(value, list | tuple):
        items = [edited(draw, item) if draw(st.integers(0, 4)) == 4 else item for item in value]
        start, stop = sorted(draw(st.integers(0, len(items))) for _ in range(2))
        items[start:stop] = draw(st.lists(atoms, max_size=1))
        return type(value)(items + draw(st.lists(atoms, max_size=1)))
    if isinstance(value, dict):
        order = draw(st.just(list(value)) | st.permutations(list(value)))[draw(st.integers(0, 1)) :]
        return {key: edited(draw, value[key]) for key in order} | draw(
            st.dictionaries(keys, atoms, max_size=1)
        )
    return draw(atoms)


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(values, st.data())
def test_a_logged_patch_gives_exactly_the_new_value(value, data):
    other = edited(data.draw, value) if data.draw(st.integers(0, 3)) < 3 else data.draw(values)
    old, new = freeze(value), freeze(other)
    before = encode(old)
    assert encode(apply(old, decode(encode(diff(old, new)), type=Patch))) == encode(new)
    assert encode(old) == before
    assert diff(MISSING, new) == Set(new)


@dataclass
class Cart:
    owner: str
    items: list


ROWS = [{"n": n, "text": f"row {n}"} for n in range(1000)]
TABLE = {str(n): n for n in range(1000)}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (ROWS, ROWS),
        (TABLE, TABLE),
        (tuple(ROWS), tuple(ROWS)),
        (LONG * 99, LONG * 99),
        (LONG * 99, LONG * 99 + "more"),
        (ROWS, [*ROWS, 1]),
        (ROWS, [1, *ROWS]),
        (ROWS, [*ROWS[1:], 1]),
        (ROWS, [*ROWS[900:], 1]),
        (ROWS, ROWS[:400] + ROWS[401:]),
        (ROWS, [*ROWS[:400], 1, *ROWS[401:]]),
        (TABLE, {**TABLE, "5": True, "new": 1}),
        (TABLE, {key: n for key, n in TABLE.items() if n != 7}),
        ({"a": {"rows": ROWS}}, {"a": {"rows": [*ROWS, 1]}}),
        (Cart("li", ROWS), Cart("li", [*ROWS, 1])),
        (tuple(ROWS), (*ROWS, 1)),
        (set(range(1000)), {*range(1000), -5}),
        (deque(ROWS, 1000), deque([*ROWS, 1], 1000)),
        (dict.fromkeys(range(1000)), dict.fromkeys(range(1001))),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_small_change_to_a_large_value_gives_a_small_patch(old, new):
    old, new = freeze(old), freeze(new)
    patch = diff(old, new)
    assert len(encode(patch)) < 40
    assert encode(apply(old, patch)) == encode(new)


def test_the_encoding_is_stable():
    patch = Merge(
        {"a": Set(1), "b": Overwrite(2), "c": Append([3]), "d": Splice(0, 1, []), "e": Inside(Slide(1, [4]))},
        ("f",),
    )
    changes = {"a": ["=", 1], "b": ["!", 2], "c": ["+", [3]], "d": ["/", 0, 1, []], "e": ["@", ["<", 1, [4]]]}
    assert decode(encode(patch)) == ["&", changes, ["f"]]
    assert apply([1], Overwrite(2)) == 2


@pytest.mark.parametrize(
    ("old", "patch"),
    [
        (MISSING, Append([1])),
        (MISSING, Merge({})),
        (1, Append(1)),
        ("a", Append([1])),
        ([1], Splice(0, 2, [])),
        ([1], Splice(-1, 1, [])),
        ([1], Slide(2, [])),
        ([1], Merge({"a": Set(1)})),
        ({}, Merge({}, ("a",))),
        ({}, Merge({"a": Append([1])})),
        ([1], Inside(Set(1))),
        (Ext(2, b"\x92\x01"), Inside(Append([1]))),
    ],
)
def test_a_patch_that_does_not_fit_is_damage(old, patch):
    with pytest.raises(LogDamaged):
        apply(old, patch)
