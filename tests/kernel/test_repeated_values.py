"""The ways of freezing and thawing many values at once give what one at a time gives."""

import copy
import enum
import math
from collections import OrderedDict
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any

import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.msgpack import encode

from foldline import LimitExceeded, UnstorableValue
from foldline.kernel.patches import apply, diff
from foldline.kernel.values import CopyCache, LazyCopy, freeze, thaw

quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)


class Word(enum.StrEnum):
    A = "a"


class Row(pydantic.BaseModel, extra="allow"):
    cell: Any
    word: Word = Word.A


class OtherRow(Row):
    pass


LOOKALIKES = [
    *(Decimal("1.0"), {Word.A: 1, "b": 2}, {"a": True, "b": 2}, {1}, frozenset({1}), {True}),
    *(Row(cell=1), Row(cell=True), datetime(2026, 1, 1, 1, tzinfo=timezone(timedelta(hours=1)))),
    *(1, True, 1.0, Decimal(1), np.float64(1), np.array([1]), np.array([1, 1]), 0.0, -0.0, math.nan),
    *("a", Word.A, np.str_("a"), b"a", bytearray(b"a"), np.bytes_(b"a"), [1], (1,), [True]),
    *({"a": 1, "b": 2}, {"b": 2, "a": 1}, OrderedDict(a=1, b=2), datetime(2026, 1, 1, tzinfo=UTC)),
]


def read_often(value):
    """A cache that has settled on the value, and its latest copy."""
    copies, stored = CopyCache(), freeze(value)
    return copies, [copies.thaw("key", stored) for _ in range(5)][-1]


ROWS = {
    "dicts": (lambda cell: {"cell": cell}, lambda row: row),
    "nested": (lambda cell: [{"cell": cell}], lambda row: row[0]),
    "models": (lambda cell: Row(cell=cell), vars),
}


@pytest.mark.parametrize("whole", [list, lambda rows: dict(zip("abcdefghij", rows, strict=True))])
@pytest.mark.parametrize(("make", "cells_of"), ROWS.values(), ids=ROWS)
def test_a_rewritten_value_keeps_each_change_of_type(whole, make, cells_of):
    for before in LOOKALIKES:
        copies, value = read_often(whole([make(before if n == 5 else n) for n in range(10)]))
        for after in LOOKALIKES:
            cells_of(value[5 if whole is list else "f"])["cell"] = after
            assert encode(copies.freeze("key", value)) == encode(freeze(value))


@pytest.mark.parametrize("make", [make for make, _ in ROWS.values()], ids=ROWS)
def test_unchanged_items_keep_their_stored_form(make):
    copies, value = read_often([make([n, Decimal(n), Word.A]) for n in range(10)])
    before = copies.freeze("key", value)
    value[3] = make(0)
    after = copies.freeze("key", [*value, make(1)])
    assert [n for n in range(10) if after[n] is not before[n]] == [3]


@pytest.mark.parametrize(
    "change",
    [
        lambda row: row.model_fields_set.add("word"),
        lambda row: setattr(row, "note", 1),
        lambda row: setattr(row, "__class__", OtherRow),
        lambda row: vars(row).update(cell=vars(row).pop("cell")),
        lambda row: vars(row).update(word="a"),
    ],
)
def test_a_rewritten_model_keeps_a_change_beside_its_fields(change):
    copies, value = read_often([Row(cell=n) for n in range(10)])
    change(value[5])
    assert encode(copies.freeze("key", value)) == encode(freeze(value))


def test_a_rewritten_value_is_refused_as_any_other():
    copies, rows = read_often([{"n": n} for n in range(100)])
    rows[70]["n"] = print
    with pytest.raises(UnstorableValue, match=r"at value\[70\]\['n'\]"):
        copies.freeze("key", rows)
    rows[70]["n"] = rows[71]["n"] = rows
    with pytest.raises(UnstorableValue, match="contains itself"):
        copies.freeze("key", rows)
    copies, rows = read_often([{"n": "x" * 2**25 if n == 0 else n} for n in range(100)])
    for large in (rows[0]["n"], [rows[0]] * 10**5):
        rows[70]["n"] = large
        with pytest.raises(LimitExceeded, match="64 MiB"):
            copies.freeze("key", rows)


@pytest.mark.parametrize(
    "odd",
    [
        Row(cell=1),
        Row(cell=Decimal(2), note=1),
        Row(cell=1, word="a"),
        Row.model_construct(cell=1, word="a"),
        1,
    ],
)
def test_a_list_of_models_is_stored_as_its_items_are(odd):
    for cell in LOOKALIKES:
        rows = [*(Row(cell=cell) for _ in range(15)), odd]
        assert encode(freeze(rows)) == encode([*map(freeze, rows)])
    with pytest.raises(UnstorableValue, match=r"at value\[15\]\.cell:"):
        freeze([*rows[:15], Row(cell=print)])
    rows[0].cell = rows[1].cell = rows
    with pytest.raises(UnstorableValue, match="contains itself"):
        freeze(rows)


def test_one_large_model_many_times_over_is_refused():
    with pytest.raises(LimitExceeded, match="64 MiB"):
        freeze([Row(cell="x" * 2**20)] * 10**5)


@pytest.mark.parametrize(
    "make", [lambda n: {"cell": [n]}, lambda n: Row(cell=[n]), lambda n: (Row(cell=[n]), [n])[n % 2]]
)
@quick
@given(st.lists(st.tuples(st.integers(0, 110), st.integers(0, 2), st.integers(0, 2)), min_size=6, max_size=9))
def test_each_step_reads_what_the_last_one_wrote(make, edits):
    expected = [*map(make, range(100))]
    stored, copies = freeze(expected), CopyCache()
    for step, (place, removed, added) in enumerate(edits):
        value = copies.thaw("key", stored)
        assert value == expected
        value[place : place + removed] = [make(-step)] * added
        expected[place : place + removed] = [make(-step)] * added
        stored = apply(stored, diff(stored, copies.freeze("key", value)))
        for row in value:  # no later reader sees this
            (row.cell if isinstance(row, Row) else row["cell"] if isinstance(row, dict) else row).append(
                "spoiled"
            )
    assert thaw(stored) == expected


PLACES = st.integers(-5, 5) | st.slices(5) | st.sampled_from(["a", "b", "new", Word.A, True])
ACTS = {
    "read": lambda value, place, cell: encode(freeze(value[place])),
    "assign": lambda value, place, cell: value.__setitem__(place, [cell]),
    "alias": lambda value, place, cell: value.__setitem__(place, value[0]),
    "change": lambda value, place, cell: value[place].__setitem__(0, cell),
    "append": lambda value, place, cell: value.append([cell]),
    "measure": lambda value, place, cell: len(value),
}


@pytest.mark.parametrize("whole", [list, lambda rows: dict(zip("abcd", rows, strict=True))])
@settings(quick, max_examples=150)
@given(st.lists(st.tuples(st.sampled_from([*ACTS]), PLACES, st.sampled_from(LOOKALIKES)), max_size=6))
def test_a_lazy_copy_does_what_a_real_one_does(whole, acts):
    def outcome(act, *arguments):
        try:
            return ACTS[act](*arguments)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            return repr(error)

    stored = freeze(whole([[1], [0.0], [{"a": 1, "b": 2}], [Decimal(1)]]))
    before, real, lazy = encode(stored), thaw(stored), LazyCopy(stored)
    for act, place, cell in acts:
        place = place if whole is list or type(place) is not slice else "c"  # no key that can be stored
        assert outcome(act, lazy, place, copy.deepcopy(cell)) == outcome(
            act, real, place, copy.deepcopy(cell)
        )
    assert encode(lazy.frozen()) == encode(freeze(real)) == encode(freeze(lazy.whole()))
    assert encode(stored) == before


def test_plain_rows_are_stored_as_each_of_them_is():
    for cell in LOOKALIKES:
        for odd in (cell, {"cell": cell}):
            rows = [*({"a": n, "b": [n]} for n in range(15)), odd]
            assert encode(freeze(rows)) == encode([*map(freeze, rows)])
