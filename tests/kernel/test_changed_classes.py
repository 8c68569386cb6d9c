"""Stored values under the classes of a later deploy."""

import itertools
import sys
import types

import pytest
from msgspec.msgpack import Ext, decode, encode

import foldline
from foldline import END, START, StateGraph, UnavailableValue, Unloaded
from foldline.kernel.values import CopyCache, digest, freeze, losses, thaw, thaw_strictly
from foldline.types import GraphOutput, PregelTask, StateUpdate

IMPORTS = """
import dataclasses, enum, msgspec, pydantic
from typing import *
from pydantic import AliasChoices, BaseModel, Field
"""
CLASSES = ["@dataclasses.dataclass\nclass {}:", "class {}(msgspec.Struct):", "class {}(BaseModel):"]
numbers = itertools.count()


@pytest.fixture
def deploy(monkeypatch):
    """Runs source as the module `shop`. The classes of the deploy before are gone, as in a new process."""
    shop = types.ModuleType(f"shop{next(numbers)}")
    monkeypatch.setitem(sys.modules, shop.__name__, shop)

    def run(source):
        exec(IMPORTS + source, vars(shop))
        return shop

    return run


def instance(name, /, **fields):
    return Ext(1, encode({"$type": name, **fields}))


def compiled(state):
    return (
        StateGraph(state).add_node("n", lambda state: None).add_edge(START, "n").add_edge("n", END).compile()
    )


def test_a_class_that_moved_is_found_by_the_schema(deploy):
    stored = instance("gone.risks:Hazard", name="BLOCKED", value="blocked")
    shop = deploy(
        "class Hazard(enum.Enum):\n BLOCKED = 'blocked'\n"
        "class Row(BaseModel):\n hazards: dict[str, Hazard | None]\n"
        "class State(TypedDict):\n rows: list[Row]"
    )
    with pytest.raises(UnavailableValue, match=r"gone\.risks:Hazard.*connect\(types="):
        thaw_strictly(stored)
    compiled(shop.State)
    assert thaw_strictly(stored) is shop.Hazard.BLOCKED
    assert losses(stored) == []


def test_a_namesake_in_a_module_that_is_only_not_imported_is_not_taken(deploy, tmp_path, monkeypatch):
    (tmp_path / "carriers").mkdir()
    for name in ("__init__.py", "models.py"):
        (tmp_path / "carriers" / name).write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    compiled(deploy("class Leg(enum.Enum):\n OPEN = 1\nclass State(TypedDict):\n leg: Leg").State)
    assert isinstance(thaw(instance("carriers.models:Leg", name="OPEN", value=1)), Unloaded)


@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: [v] * 20, lambda v: {"k": (v,)}, lambda v: {v: 1}])
def test_user_code_is_never_given_an_unloaded_instance(wrap):
    value = wrap(Unloaded("gone:Verdict", {"name": "NO", "value": 0}))
    stored, copies = freeze(value), CopyCache()
    assert thaw(stored) == copies.spare("key", stored) == value
    for read in [thaw_strictly] + [lambda stored: copies.thaw("key", stored)] * 6:
        with pytest.raises(UnavailableValue, match="gone:Verdict"):
            read(stored)


@pytest.mark.parametrize(
    "argument", ["Hit", "list[Hit]", "Optional[Hit]", "dict[str, Hit | None]", "Literal['a']"]
)
def test_a_generic_model_opens_in_a_process_that_has_not_made_it(deploy, argument):
    source = "T = TypeVar('T')\nclass Hit(BaseModel):\n n: int\n"
    source += "class Page(BaseModel, Generic[T]):\n items: list[T]"
    stored = freeze(deploy(f"{source}\npage = Page[{argument}](items=[])").page)
    shop = deploy(source)
    assert type(thaw_strictly(stored)) is eval(f"Page[{argument}]", vars(shop))


@pytest.mark.parametrize(
    "renamed",
    [
        "class Bill(BaseModel):\n total: int = Field(0, alias='amount')",
        "class Bill(BaseModel):\n total: int = Field(validation_alias=AliasChoices('total', 'amount'))",
        "@pydantic.dataclasses.dataclass\nclass Bill:\n total: int = Field(0, alias='amount')",
        "class Bill(msgspec.Struct):\n total: int = msgspec.field(default=0, name='amount')",
    ],
)
def test_a_field_renamed_with_an_alias_keeps_its_value(deploy, renamed):
    stored = freeze(deploy("class Bill(BaseModel):\n amount: int").Bill(amount=7))
    deploy(renamed)
    bill = thaw_strictly(stored)
    assert (bill.total, getattr(bill, "model_fields_set", {"total"}), losses(stored)) == (7, {"total"}, [])


LEVEL = "class Level(enum.Enum):\n LOW = 'low'\n"


@pytest.mark.parametrize("header", CLASSES)
@pytest.mark.parametrize("count", [1, 20])
def test_text_that_became_an_enum_opens_as_its_member(deploy, header, count):
    fields = header.format("Rating") + "\n level: {0} | None\n past: dict[str, list[{0}]]"
    old = deploy(fields.format("str")).Rating(level="low", past={"may": ["low", "odd"]})
    stored, copies = freeze([old] * count), CopyCache()
    low = deploy(LEVEL + fields.format("Level")).Level.LOW
    for rating in (copies.thaw("key", stored)[-1] for _ in range(6)):
        assert (rating.level, rating.past) == (low, {"may": [low, "odd"]})
    assert losses(stored, "ratings") == ["ratings[0].past: 'odd' is no Level"]


@pytest.mark.parametrize("header", [*CLASSES, "class {}(BaseModel, use_enum_values=True):"])
def test_text_that_was_written_in_spite_of_the_annotation_stays_text(deploy, header):
    shop = deploy(LEVEL + header.format("Rating") + "\n level: Level")
    rating = shop.Rating(level=shop.Level.LOW)
    rating.level = "low"
    assert thaw(freeze(rating)).level == "low"
    assert digest(freeze(rating)) == digest(instance("old:Rating", level="low"))


def test_losses_name_what_would_be_dropped_or_cannot_be_opened(deploy):
    before = "class Tier(enum.Enum):\n GOLD = 1\n{0}\n amount: int\n{1}\n n: int\n"
    headers = CLASSES[2].format("Bill"), CLASSES[0].format("Seat")
    shop = deploy(before.format(*headers))
    stored = freeze({"bills": [shop.Bill(amount=7)] * 3, "rest": (shop.Tier.GOLD, shop.Seat(1))})
    assert losses(stored) == []
    deploy(
        before.replace("GOLD = 1", "IRON = 2").replace("amount: int", "total: int = 0").format(*headers)
        + " row: int"
    )
    dropped, member, field = losses(stored, "state")
    assert dropped.startswith("state['bills'][0]: Bill no longer has the field 'amount'")
    assert member.endswith("Tier cannot be opened: the enum no longer has the member GOLD")
    assert field.endswith("Seat cannot be opened: its class has a new field, 'row', with no default")


def test_own_classes_that_version_0_2_stored_from_other_modules_come_back():
    task = PregelTask("id", "node", ())
    for module, value in [
        ("graph.snapshots", task),
        ("graph.snapshots", foldline.StateSnapshot({}, (), {}, None, None, None, (task,), ())),
        ("graph.parts", GraphOutput({"n": 1}, ())),
        ("kernel.run.updating", StateUpdate({"n": 1}, "node")),
        ("upkeep.reports", foldline.Problem("file", "cut short")),
        ("upkeep.reports", foldline.Verification()),
    ]:
        parts = decode(freeze(value).data) | {"$type": f"foldline.{module}:{type(value).__name__}"}
        stored = Ext(1, encode(parts))
        assert (type(thaw_strictly(stored)), thaw_strictly(stored)) == (type(value), value)
