"""Registered classes, and those of well-known libraries."""

import asyncio
import dataclasses
import json
import threading
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pydantic
import pytest
from dateutil import tz
from msgspec.msgpack import Ext, decode, encode

from foldline import InvalidArgument, UnavailableValue, UnstorableValue
from foldline.kernel.values import digest, freeze, plain, register_type, same, thaw, thaw_strictly


def restarted(value):
    stored = decode(encode(freeze(value)))
    json.dumps(plain(stored), allow_nan=False)
    back = thaw_strictly(stored)
    assert same(freeze(back), stored)
    assert digest(freeze(back)) == digest(stored)
    return back


def test_a_registered_class_is_stored_under_its_name():
    class Money:
        def __init__(self, amount):
            self.amount = amount

    with pytest.raises(UnstorableValue, match="register_type"):
        freeze(Money(1))
    register_type(Money, lambda money: money.amount, Money, name="money")
    back = restarted([Money(Decimal("1.50"))] * 20)
    assert [(type(money), money.amount) for money in back] == [(Money, Decimal("1.50"))] * 20
    assert plain(freeze(Money(2))) == {"$type": "money", "value": 2}
    with pytest.raises(InvalidArgument, match="in use"):
        register_type(threading.Event, str, str, name="money")
    with pytest.raises(InvalidArgument, match="storable already"):
        register_type(Decimal, str, Decimal)


def test_a_failing_encoder_or_decoder_is_named():
    class Odd:
        pass

    register_type(Odd, lambda odd: odd.n, lambda n: 1 / n)
    with pytest.raises(UnstorableValue, match=r"Odd whose encoding raised AttributeError.*at value\[0\]"):
        freeze([Odd()])
    odd = Odd()
    odd.n = 0
    with pytest.raises(UnavailableValue, match="decoding raised ZeroDivisionError"):
        thaw_strictly(freeze(odd))
    assert same(freeze(thaw(freeze(odd))), freeze(odd))


def test_a_data_class_opens_from_before_it_was_registered_and_never_by_its_defaults():
    @dataclasses.dataclass
    class Size:
        n: int = 0

    before = freeze(Size(3))
    with pytest.raises(UnavailableValue, match="register_type"):
        thaw_strictly(Ext(1, encode({"$type": decode(before.data)["$type"], "$value": 3})))
    register_type(Size, lambda size: size.n, Size)
    assert thaw_strictly(before) == restarted(Size(3)) == Size(3)


ARRAYS = [
    np.arange(6, dtype=">i2").reshape(2, 3).T,
    np.linspace(0, 1, 1000, dtype="f4")[::2],
    np.array([np.nan, -0.0, np.inf]),
    np.array([2**64 - 1], dtype="u8"),
    np.array(1j),
    np.zeros((0, 3)),
    np.array(["a", "ééé"]),
    np.array(["a", "ééé"], dtype="T"),
    np.array([b"a"]),
    np.array(["2026-01-01", "NaT"], dtype="M8[ns]"),
    np.array([(1, [2.0, 3.0])], dtype=[("n", "i4"), ("at", "f8", (2,))]),
    np.array([[1], [2, 3], None, Decimal(1)], dtype=object),
]


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: str(array.dtype))
def test_numpy_arrays_and_their_items_come_back(array):
    back = restarted(array)
    assert (type(back), back.dtype, back.shape, repr(back)) == (
        np.ndarray,
        array.dtype,
        array.shape,
        repr(array),
    )
    assert back.flags.writeable
    for item in array.flat[:2]:
        assert (type(restarted(item)), repr(restarted(item))) == (type(item), repr(item))


def test_an_array_of_a_subclass_is_refused():
    with pytest.raises(UnstorableValue, match="MaskedArray"):
        freeze(np.ma.array([1], mask=[True]))


FRAME = pd.DataFrame(
    {
        "n": [1, 2],
        "text": ["a", None],
        "objects": pd.Series(["a", "b"], dtype=object),
        "mixed": [Decimal(1), [2]],
        "nullable": pd.array([1, None], "Int32"),
        "string": pd.array(["a", None], "string"),
        "grade": pd.Categorical(["b", None], ["b", "a"], ordered=True),
        "at": pd.to_datetime(["2026-01-01", None]),
        "local": pd.date_range("2026-10-25 02:00", periods=2, freq="h", tz="UTC").tz_convert("Europe/Berlin"),
        "span": pd.to_timedelta([1, None], "s"),
        "month": pd.period_range("2026-01", periods=2, freq="M"),
        "bin": pd.cut([1, 5], 2),
        7: pd.interval_range(0, 2),
    }
)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.iloc[:0],
        FRAME[[]],
        FRAME[["n", "n"]].set_axis([5, 5]),
        FRAME.set_index(["n", "grade"]),
        FRAME.set_index("month"),
        FRAME.set_index("objects"),
        FRAME.set_axis(pd.date_range("2026-01-01", periods=2, name="day")),
        pd.DataFrame(),
    ],
)
def test_pandas_frames_come_back(frame):
    pd.testing.assert_frame_equal(restarted(frame), frame, check_index_type=True, check_column_type=True)
    for _, column in frame.items():
        pd.testing.assert_series_equal(restarted(column), column)


def test_pandas_scalars_come_back():
    moment = pd.Timestamp("2026-10-25 01:30:00.000000001", tz="UTC")
    for value in [
        moment,
        moment.tz_convert("Europe/Berlin"),
        pd.Timestamp("2026"),
        pd.Timedelta(1),
        pd.NaT,
        pd.NA,
    ]:
        assert (type(restarted(value)), repr(restarted(value))) == (type(value), repr(value))


def test_a_dateutil_zone_comes_back_as_the_standard_one():
    berlin = tz.gettz("Europe/Berlin")
    assert restarted(berlin) is ZoneInfo("Europe/Berlin")
    twice, never = datetime(2026, 10, 25, 2, 30, fold=1), datetime(2026, 3, 29, 2, 30)
    for zone in (berlin, tz.tzstr("EST5EDT"), tz.tzlocal(), tz.UTC, tz.tzoffset(None, 3600)):
        for moment in (twice.replace(tzinfo=zone), never.replace(tzinfo=zone)):
            assert restarted(moment).isoformat() == moment.isoformat()
    summer = restarted(datetime(2026, 7, 1, tzinfo=berlin))
    assert (summer + timedelta(days=180)).astimezone(UTC).hour == 23


class Sku(str):
    def __new__(cls, text, *, shelf):
        sku = super().__new__(cls, f"sku-{text}")
        sku.shelf = shelf
        return sku

    def __str__(self):
        return "hidden"


class Cents(int):
    pass


def test_a_subclass_of_a_scalar_comes_back_with_its_attributes():
    ((sku, cents),) = restarted({Sku("1", shelf=4): Cents(5)}).items()
    assert (type(sku), sku, sku.shelf, type(cents), cents) == (Sku, "sku-1", 4, Cents, 5)


def test_a_private_lock_comes_back_new():
    class Counter(pydantic.BaseModel):
        _lock = pydantic.PrivateAttr(default_factory=threading.Lock)

    @dataclasses.dataclass
    class Queue:
        _lock: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)

        def __post_init__(self):
            self._other = threading.RLock()

    counter = Counter()
    with counter._lock:
        assert not restarted(counter)._lock.locked()
    queue = restarted(Queue())
    assert (type(queue._lock), type(queue._other)) == (asyncio.Lock, type(threading.RLock()))
    with pytest.raises(UnstorableValue, match="lock"):
        freeze({"_lock": threading.Lock()})


@pytest.mark.parametrize("count", [1, 20])
def test_an_excluded_field_is_not_stored(count):
    class Login(pydantic.BaseModel):
        user: str
        password: str = pydantic.Field(exclude=True)
        client: object = pydantic.Field(None, exclude=True)

    logins = [Login(user="li", password="hunter2", client=print)] * count
    assert b"hunter2" not in encode(freeze(logins))
    back = restarted(logins)[-1]
    assert (back.user, back.client, back.model_dump()) == ("li", None, {"user": "li"})
    with pytest.raises(AttributeError, match="password"):
        _ = back.password


def test_numbers_too_long_for_text_are_shown():
    huge = 10**4400
    assert plain(freeze([Fraction(huge, 3), range(huge)])) == [[hex(huge), 3], [0, hex(huge), 1]]
    assert plain(freeze(Fraction(10**4299, 3))) == f"{10**4299}/3"
