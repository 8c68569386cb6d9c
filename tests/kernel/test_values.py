import dataclasses
import enum
import ipaddress
import json
import math
import os
import pathlib
import re
import subprocess
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import uuid4
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from msgspec.msgpack import Ext, decode, encode

from foldline.kernel.errors import (
    InvalidArgument,
    LimitExceeded,
    LogDamaged,
    UnstorableValue,
)
from foldline.kernel.values import (
    Unloaded,
    digest,
    freeze,
    plain,
    register,
    same,
    thaw,
)

quick = settings(derandomize=True, deadline=None, database=None, max_examples=150)
T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"
    ODD = object()


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: Any
    y: Any = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Line:
    item: Any


class Parcel(msgspec.Struct, frozen=True, kw_only=True):
    item: Any


class Order(pydantic.BaseModel, extra="allow"):
    item: Any
    count: int = 1


class Box(pydantic.BaseModel, Generic[T]):
    item: T


class Numbers(pydantic.RootModel[list[int]]):
    pass


zones = st.sampled_from([None, UTC, ZoneInfo("Europe/Berlin"), timezone(timedelta(hours=-3), "BRT")])
texts = st.text(st.characters() | st.sampled_from("\0\ud800\udfff"), max_size=6)
hashables = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(-(2**70), 2**70)
    | st.floats(allow_nan=False)
    | texts
    | st.binary(max_size=4)
    | st.decimals(allow_nan=False)
    | st.uuids()
    | st.dates()
    | st.datetimes(timezones=zones)
    | st.times(timezones=zones)
    | st.timedeltas()
    | st.fractions()
    | st.complex_numbers(allow_nan=False)
    | st.ip_addresses()
    | st.sampled_from([*Colour, Access(0), Access(3), Access(8)]),
    lambda inner: st.lists(inner, max_size=3).map(tuple) | st.frozensets(inner, max_size=3) | inner.map(Line),
    max_leaves=4,
)
values = st.recursive(
    hashables | st.floats(),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner, min_size=1, max_size=2).map(lambda items: items * 12)
        | st.dictionaries(texts, inner).map(lambda row: [row] * 12)
        | st.dictionaries(texts, inner)
        | st.dictionaries(hashables, inner, max_size=3)
        | st.dictionaries(hashables, inner, max_size=3).map(OrderedDict)
        | st.sets(hashables, max_size=3)
        | st.lists(inner, max_size=3).map(deque)
        | inner.map(Point)
        | inner.map(lambda item: Parcel(item=item))
        | inner.map(lambda item: Order(item=item, note=item))
    ),
    max_leaves=6,
)


def described(value):
    """Everything that tells two values apart, worked out without the code under test."""
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(described(item)) for item in value)
    if isinstance(value, dict):
        return type(value), [described(pair) for pair in value.items()], getattr(value, "default_factory", 0)
    if isinstance(value, list | tuple | deque):
        return type(value), [described(item) for item in value], getattr(value, "maxlen", 0)
    if isinstance(value, Line | Parcel):
        return type(value), described(value.item)
    if isinstance(value, pydantic.BaseModel):
        return type(value), described(dict(value)), value.model_fields_set
    return type(value), repr(value)


def restarted(value):
    return thaw(decode(encode(freeze(value))))


def instance(name, /, **fields):
    return Ext(1, encode({"$type": name, **fields}))


@quick
@given(values)
def test_a_value_comes_back_as_itself_and_reads_as_json(value):
    stored = freeze(value)
    logged = decode(encode(stored))
    assert described(thaw(stored)) == described(thaw(logged)) == described(value)
    assert same(stored, logged)
    assert same(stored, freeze(thaw(logged)))
    assert digest(stored) == digest(logged)
    assert json.loads(json.dumps(plain(logged), allow_nan=False, ensure_ascii=False).encode()) == plain(
        stored
    )


@pytest.mark.parametrize(
    "value",
    [
        {(1, 2), (3, (4,))},
        datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
        time(1, 2, fold=1, tzinfo=ZoneInfo("Asia/Shanghai")),
        [Decimal("1.10"), Decimal("sNaN"), math.nan, -0.0, 2**64, -(2**63) - 1, 2**64 - 1],
        {"a\0": "\ud83d", "\udc00": 1},
        [*range(20), 2**64, "\ud800"],
        [{"n": 1}] * 20 + [{1: "n"}],
        defaultdict(list, a=[1]),
        defaultdict(None, a=1),
        Counter("abca"),
        [pydantic.HttpUrl("https://example.com/a?b=1"), pydantic.PostgresDsn("postgres://a,b/db")],
        deque([1, 2], maxlen=2),
        [pathlib.Path("a/b"), pathlib.PureWindowsPath("C:/x"), bytearray(b"x"), range(1, 9, 2)],
        [ipaddress.ip_network("10.0.0.0/8"), ipaddress.ip_interface("::1/64"), re.compile(b"a+", re.I)],
        [UTC, ZoneInfo("UTC"), Parcel(item=msgspec.UNSET), Box[int](item=1), Numbers([1])],
        [
            HumanMessage([{"type": "text", "text": "hi"}], mood="good"),
            AIMessage("", tool_calls=[{"name": "f", "args": {"a": (1,)}, "id": "c"}]),
            ToolMessage("ok", tool_call_id="c", artifact={1, 2}),
        ],
    ],
    ids=lambda value: type(value).__name__,
)
def test_awkward_values_come_back(value):
    assert described(restarted(value)) == described(value)


def test_a_datetime_parsed_by_pydantic_keeps_its_offset():
    moment = pydantic.TypeAdapter(datetime).validate_python("2026-01-01T10:00:00+08:00")
    assert restarted(moment).isoformat() == "2026-01-01T10:00:00+08:00"


@pytest.mark.parametrize("length", [1, 40])
@pytest.mark.parametrize("make", [dict, lambda: {"a": []}, lambda: {"a": 1}, lambda: Order(item=[])])
def test_nothing_mutable_is_shared(make, length):
    def spoil(items):
        for item in items:
            held = item if isinstance(item, dict) else vars(item)
            for part in held.values():
                if isinstance(part, list):
                    part.append("spoiled")
            held["spoiled"] = True
        items.clear()

    value = [make() for _ in range(length)]
    stored = freeze(value)
    before = encode(stored)
    spoil(value)
    spoil(thaw(stored))
    assert encode(stored) == before


def test_thawing_runs_no_constructor_or_validator():
    @dataclasses.dataclass
    class Doubled:
        n: int

        def __post_init__(self):
            self.n *= 2
            self.note = f"was {self.n // 2}"

        @cached_property
        def handle(self):
            return object()

    class Tripled(msgspec.Struct):
        n: int

        def __post_init__(self):
            self.n *= 3

    class Halved(pydantic.BaseModel):
        n: int
        _seen: list = pydantic.PrivateAttr(default_factory=list)

        @pydantic.field_validator("n")
        @classmethod
        def halve(cls, n):
            return n // 2

    value = [Doubled(1), Tripled(1), Halved(n=8)]
    assert value[0].handle
    value[2]._seen.append("x")
    back = restarted(value)
    assert back == value
    assert [type(item) for item in back] == [Doubled, Tripled, Halved]
    assert ([item.n for item in back], back[0].note, back[2]._seen) == ([2, 3, 4], "was 1", ["x"])


class Text:
    pass


@dataclasses.dataclass
class Bag(dict):
    label: str = ""


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (object(), "type object, at value:"),
        ({"a": [0, Text()]}, "Text, at value['a'][1]"),
        ([{"key": Text()}] * 20, "Text, at value[0]['key']"),
        ([*range(30), print], "builtin_function_or_method, at value[30]"),
        (Order(item=(1, Line(lambda: 0))), "function, at value.item[1].item"),
        ({(1, 2): Line}, "type type, at value[(1, 2)]"),
        (defaultdict(lambda: 0), "defaultdict whose factory"),
        (Bag(), "Bag"),
        (memoryview(b""), "memoryview"),
        (Ext(2, b"\x90"), "Ext"),
    ],
)
def test_what_would_not_come_back_is_refused_with_its_place(value, named):
    with pytest.raises(UnstorableValue, match=re.escape(named)):
        freeze(value)


def test_a_cycle_is_refused():
    value = {"items": []}
    value["items"].append(Line(value))
    with pytest.raises(UnstorableValue, match=re.escape("contains itself, at value['items'][0].item")):
        freeze(value)


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: {"k": v}, lambda v: (v,), lambda v: {1: v}, Line])
def test_nesting_is_limited_to_200(wrap):
    value = 0
    for _ in range(200):
        value = wrap(value)
    stored = freeze(value)
    assert same(freeze(restarted(value)), stored)
    assert len(digest(stored)) == 32
    assert plain(stored)
    with pytest.raises(LimitExceeded, match="200 deep"):
        freeze(wrap(value))


@pytest.mark.parametrize("double", [lambda v: [v, v], lambda v: (v, v), lambda v: {"a": v, "b": v}])
def test_a_small_graph_that_explodes_is_refused(double):
    value = None
    for _ in range(100):
        value = double(value)
    with pytest.raises(LimitExceeded, match="64 MiB"):
        freeze(value)


def test_size_is_limited_to_64_mib():
    mib = "x" * 2**20
    assert len(freeze([mib] * 63)) == 63
    for value in (mib * 64, "é" * 2**25, [mib] * 10**5, [{"k": mib}] * 10**5, [[], *[mib] * 10**5]):
        with pytest.raises(LimitExceeded, match="64 MiB"):
            freeze(value)


@pytest.mark.parametrize("part", [[0] * 400, dict.fromkeys(map(str, range(400)))], ids=["list", "dict"])
def test_one_part_many_times_over_is_refused(part):
    with pytest.raises(LimitExceeded, match="64 MiB"):
        freeze([part] * 10**6)


def test_a_stored_name_imports_and_calls_nothing(monkeypatch, tmp_path):
    (tmp_path / "not_yet_imported.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    lazy, asked = types.ModuleType("lazy"), []
    lazy.__getattr__ = asked.append
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    for name in ["os:system", "not_yet_imported:Order", "lazy:Order", "subprocess:Popen", "os:path.join"]:
        stored = instance(name, command=f"touch {tmp_path}/ran")
        assert thaw(stored) == Unloaded(name, {"command": f"touch {tmp_path}/ran"})
    assert not asked
    assert not (tmp_path / "ran").exists()
    assert "not_yet_imported" not in sys.modules


def test_a_reader_without_the_class_writes_the_value_back_unchanged():
    order = instance("gone:Order", item=freeze((1, 2)), **{"$set": ["item"]})
    stored = Ext(3, encode([order]))
    (unloaded,) = thaw(stored)
    assert (unloaded.name, unloaded.fields) == ("gone:Order", {"item": (1, 2)})
    assert same(freeze({unloaded}), stored)
    with pytest.raises(AttributeError, match="has not loaded that class"):
        _ = unloaded.item


def test_a_registered_class_is_found_after_its_module_moved():
    @dataclasses.dataclass
    class Moved:
        n: int

    stored = instance("__main__:Moved", n=1)
    assert isinstance(thaw(stored), Unloaded)
    register([Moved])
    assert thaw(stored) == Moved(1)
    assert digest(stored) == digest(freeze(Moved(1)))
    with pytest.raises(InvalidArgument, match="dataclasses"):
        register([os.PathLike])


@pytest.mark.parametrize(
    ("header", "empty"),
    [
        ("@dataclasses.dataclass\nclass Cart:", "dataclasses.field(default_factory=list)"),
        ("class Cart(msgspec.Struct):", "[]"),
        ("class Cart(pydantic.BaseModel):", "[]"),
        ("class Cart(NamedTuple):", "[]"),
    ],
)
def test_a_class_whose_fields_changed_still_opens(header, empty, monkeypatch):
    shop = types.ModuleType("shop")
    vars(shop).update(dataclasses=dataclasses, msgspec=msgspec, pydantic=pydantic, NamedTuple=NamedTuple)
    monkeypatch.setitem(sys.modules, "shop", shop)
    exec(f"{header}\n kept: int\n dropped: int", vars(shop))
    stored = freeze(shop.Cart(kept=1, dropped=2))
    exec(f"{header}\n kept: int\n added: int = 5\n tags: list = {empty}", vars(shop))
    assert thaw(stored) == shop.Cart(kept=1)
    assert type(thaw(stored)) is shop.Cart
    exec(f"{header}\n kept: int\n needed: int", vars(shop))
    assert thaw(stored) == Unloaded("shop:Cart", {"kept": 1, "dropped": 2})


def test_an_enum_member_is_found_by_name_and_then_by_value():
    name = f"{__name__}:Colour"
    freeze(Colour.RED)
    assert thaw(instance(name, name="RED", value="old")) is Colour.RED
    assert thaw(instance(name, name="CRIMSON", value="red")) is Colour.RED
    assert isinstance(thaw(instance(name, name="GONE", value="gone")), Unloaded)


def test_classes_that_share_a_name_are_not_mixed_up():
    first, second, twin = (NamedTuple("Row", [(field, int)]) for field in "aba")
    assert [type(row) for row in restarted([first(1), second(2)])] == [first, second]
    with pytest.raises(UnstorableValue, match="two different classes"):
        freeze([first(1), twin(2)])


def test_same_and_digest_tell_types_apart():
    alike = [1, True, 1.0, Decimal(1), "1", b"1", 0.0, -0.0, [1], (1,), {1}, frozenset({1}), Point(1)]
    for wrap in (lambda v: v, lambda v: [v], lambda v: {"k": (v,)}):
        stored = [freeze(wrap(value)) for value in alike]
        assert len(set(map(digest, stored))) == len(alike)
        assert [same(a, b) for a in stored for b in stored] == [a is b for a in stored for b in stored]
        assert same(freeze(wrap(math.nan)), freeze(wrap(-math.nan)))
        assert digest(freeze(wrap(math.nan))) == digest(freeze(wrap(-math.nan)))


def test_order_counts_for_same_and_not_for_digest():
    for a, b in [({"a": 1, "b": 2}, {"b": 2, "a": 1}), ({1: 1, 2: 2}, {2: 2, 1: 1})]:
        assert not same(freeze(a), freeze(b))
        assert digest(freeze(Line(a))) == digest(freeze(Line(b)))
    assert digest(freeze(Order(item=0))) == digest(freeze(Order(item=0, count=1)))


def test_messages_that_are_equal_have_one_digest():
    assert digest(freeze(HumanMessage("hi"))) == digest(freeze(HumanMessage("hi")))
    assert digest(freeze(HumanMessage("hi", id="1"))) != digest(freeze(HumanMessage("hi", id="2")))
    first, second = (RemoveMessage(id=f"lc_{uuid4()}") for _ in range(2))
    assert digest(freeze(first)) != digest(freeze(second))


def test_an_extension_may_hold_a_memoryview():
    stored = freeze((1, "a"))
    view = Ext(stored.code, memoryview(stored.data))
    assert (same(stored, view), digest(view), thaw(view)) == (True, digest(stored), (1, "a"))


def test_a_digest_holds_in_another_process():
    value = "{'tags': {'a', 'b', 'c', ('d', 1)}, 'n': 1}"
    code = f"from foldline.kernel.values import *; print(digest(freeze({value})))"
    env = {**os.environ, "PYTHONHASHSEED": "7"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip() == digest(
        freeze(eval(value))
    )


def test_plain_is_readable():
    value = Order(
        item=[Decimal("1.50"), math.nan, 2**60, {(1, 2): b"\xff"}, Colour.RED, "\ud800"], on=time(9)
    )
    red = {"$type": "Colour", "name": "RED", "value": "red"}
    assert plain(freeze(value)) == {
        "$type": "Order",
        "item": ["1.50", "NaN", str(2**60), {"[1, 2]": "base64:/w=="}, red, "\\ud800"],
        "count": 1,
        "on": "09:00:00",
    }
    assert plain(freeze({1: "a", "1": "b"})) == [[1, "a"], ["1", "b"]]
    assert plain(freeze(2**20_000)) == hex(2**20_000)


@pytest.mark.parametrize(
    "stored",
    [Ext(99, b"\x90"), Ext(2, b"\x92\x01"), Ext(1, b"\x80"), Ext(13, encode("one")), Ext(12, encode(2**50))],
)
def test_a_damaged_extension_is_reported(stored):
    with pytest.raises(LogDamaged):
        thaw([stored] * 20)


payloads = st.recursive(
    st.none() | st.integers(-3, 3) | st.sampled_from(["", "1", "$type", b"1"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["$type", "a"]), inner),
    max_leaves=4,
)


@settings(quick, max_examples=400)
@given(st.integers(0, 31), st.binary(max_size=12) | payloads.map(encode))
def test_any_payload_is_read_or_reported_as_damage(code, data):
    for read in (thaw, plain, digest):
        try:
            read(Ext(code, data))
        except Exception as error:
            assert type(error) is LogDamaged
