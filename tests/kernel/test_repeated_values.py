"""The ways of freezing and thawing many values at once give what one at a time gives."""

import copy
import dataclasses
import enum
import math
from collections import OrderedDict
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any, NamedTuple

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


@dataclasses.dataclass
class Box:
    cell: Any


class Pair(NamedTuple):
    cell: Any
    words: list[Word]


LOOKALIKES = [
    *(Decimal("1.0"), {Word.A: 1, "b": 2}, {"a": True, "b": 2}, {1}, frozenset({1}), {True}),
    *(
        Row(cell=1),
        Row(cell=True),
        Box(1),
        Box(1.0),
        datetime(2026, 1, 1, 1, tzinfo=timezone(timedelta(hours=1))),
    ),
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
    "nested instances": (lambda cell: Row(cell=[Box({"cell": cell})]), lambda row: row.cell[0].cell),
    "wide dicts": (lambda cell: {str(n): [n] for n in range(40)} | {"cell": cell}, lambda row: row),
}


def by_letter(rows):
    return dict(zip("abcdefghij", rows, strict=True))


@pytest.mark.parametrize(("whole", "rows"), [*((list, rows) for rows in ROWS), (by_letter, "dicts")])
def test_a_rewritten_value_keeps_each_change_of_type(whole, rows):
    make, cells_of = ROWS[rows]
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


def test_changes_at_both_ends_leave_the_items_between_alone():
    stored, copies = freeze([Row(cell=Decimal(n)) for n in range(10)]), CopyCache()
    for step in range(4):
        before, value = stored, copies.thaw("key", stored)
        value[0].cell = value[-1].cell = step
        stored = apply(stored, diff(stored, copies.freeze("key", value)))
    assert [n for n in range(10) if stored[n] is not before[n]] == [0, 9]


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


@pytest.mark.parametrize("key", ["z", Word.A, 1, "\ud800"])
def test_a_rewritten_dict_keeps_a_change_of_its_keys(key):
    copies, value = read_often(by_letter([{"n": n} for n in range(10)]))
    for renamed in ({key if old == "a" else old: row for old, row in value.items()}, value | {key: [1]}):
        assert encode(copies.freeze("key", renamed)) == encode(freeze(renamed))


def mutable_parts(value):
    if isinstance(value, Row):
        yield from (value, value.model_fields_set, value.model_extra, *mutable_parts(vars(value)))
    elif isinstance(value, Box):
        yield from (value, *mutable_parts(vars(value)))
    elif isinstance(value, list | dict | tuple):
        yield from () if isinstance(value, tuple) else (value,)
        for part in value.values() if isinstance(value, dict) else value:
            yield from mutable_parts(part)
    elif isinstance(value, set | bytearray | np.ndarray):
        yield value


CELLS = st.recursive(
    st.sampled_from(LOOKALIKES),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.dictionaries(st.sampled_from("abc"), inner),
        inner.map(lambda cell: {str(n): cell if n == 7 else [n] for n in range(40)}),
        inner.map(lambda cell: Row(cell=cell)),
        inner.map(Box),
        st.builds(Pair, inner, st.sampled_from([[Word.A], ["a"]])),
    ),
    max_leaves=5,
)


@settings(quick, max_examples=25)
@given(st.lists(CELLS, min_size=1, max_size=3), st.lists(st.tuples(st.integers(0, 31), CELLS), max_size=4))
def test_copies_of_any_records_are_exact_and_share_nothing(cells, edits):
    stored = freeze([{"text": "x" * 500, "cell": cells[n % len(cells)]} for n in range(30)])
    copies, earlier = CopyCache(), []
    for place, cell in [(0, cells[0])] * 3 + edits:
        first, second = copies.thaw("key", stored), copies.thaw("key", stored)
        assert encode(freeze(first)) == encode(freeze(second)) == encode(stored)
        earlier += (*mutable_parts(first), *mutable_parts(second))
        assert len(set(map(id, earlier))) == len(earlier)
        first[place : place + 1] = [{"cell": cell}]
        stored = copies.freeze("key", first)
        assert encode(stored) == encode(freeze(first))


def test_a_deeply_nested_value_is_copied_too():
    value = ["x" * 10**5]
    for _ in range(195):
        value = [value]
    copies, rows = read_often([value] * 10)
    assert encode(copies.freeze("key", rows)) == encode(freeze([value] * 10))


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
