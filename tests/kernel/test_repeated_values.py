"""The ways of freezing and thawing many values at once give what one at a time gives."""

import enum
import math
from collections import OrderedDict
from datetime import UTC, datetime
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
from foldline.kernel.values import CopyCache, Refreezer, freeze, thaw

quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)


class Word(enum.StrEnum):
    A = "a"


class Row(pydantic.BaseModel, extra="allow"):
    cell: Any
    word: Word = Word.A


LOOKALIKES = [
    *(1, True, 1.0, Decimal(1), np.float64(1), np.array([1]), np.array([1, 1]), 0.0, -0.0, math.nan),
    *("a", Word.A, np.str_("a"), b"a", bytearray(b"a"), np.bytes_(b"a"), [1], (1,), [True]),
    *({"a": 1, "b": 2}, {"b": 2, "a": 1}, OrderedDict(a=1, b=2), datetime(2026, 1, 1, tzinfo=UTC)),
]


@pytest.mark.parametrize("whole", [list, lambda rows: {str(n): row for n, row in enumerate(rows)}])
def test_a_rewritten_value_keeps_each_change_of_type(whole):
    def rows(cell):
        return whole([{"cell": cell if n == 50 else n} for n in range(100)])

    refreezer = Refreezer()
    for before in LOOKALIKES:
        old = refreezer.freeze(rows(before), freeze(rows(before)))
        for after in LOOKALIKES:
            assert encode(refreezer.freeze(rows(after), old)) == encode(freeze(rows(after)))


def test_a_rewritten_value_is_refused_as_any_other():
    rows, refreezer = [{"n": n} for n in range(100)], Refreezer()
    old = freeze(rows)
    rows[70]["n"] = print
    with pytest.raises(UnstorableValue, match=r"at value\[70\]\['n'\]"):
        refreezer.freeze(rows, old)
    rows[70]["n"] = rows[71]["n"] = rows
    with pytest.raises(UnstorableValue, match="contains itself"):
        refreezer.freeze(rows, old)
    rows[0]["n"] = rows[70]["n"] = rows[71]["n"] = "x" * 2**25
    with pytest.raises(LimitExceeded, match="64 MiB"):
        refreezer.freeze(rows, old)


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
    stored, copies, refreezer = freeze(expected), CopyCache(), Refreezer()
    for step, (place, removed, added) in enumerate(edits):
        value = copies.thaw("key", stored)
        assert value == expected
        value[place : place + removed] = [make(-step)] * added
        expected[place : place + removed] = [make(-step)] * added
        stored = apply(stored, diff(stored, refreezer.freeze(value, stored)))
        for row in value:  # no later reader sees this
            (row.cell if isinstance(row, Row) else row["cell"] if isinstance(row, dict) else row).append(
                "spoiled"
            )
    assert thaw(stored) == expected
