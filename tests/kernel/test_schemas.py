"""How a graph reads its state schema, also when the stored state is older than the schema."""

import enum
import operator
import sys
from dataclasses import dataclass, field
from importlib import import_module
from typing import Annotated, Literal, NotRequired, TypeVar

import msgspec
import pydantic
import pytest
from flows import chain, thread
from typing_extensions import ReadOnly, TypeAliasType, TypedDict

from foldline import (
    START,
    Command,
    InvalidAnswer,
    InvalidGraph,
    Send,
    StateGraph,
    UnavailableValue,
    Unloaded,
    interrupt,
)
from foldline.kernel.plan import schema_losses
from foldline.kernel.values import freeze

T = TypeVar("T")
Log = TypeAliasType("Log", Annotated[list, operator.add])
Listed = TypeAliasType("Listed", Annotated[list[T], operator.add], type_params=(T,))


def graph_of(schema, log, *nodes):
    builder, previous = StateGraph(schema), START
    for place, node in enumerate(nodes):
        builder.add_node(f"n{place}", node).add_edge(previous, f"n{place}")
        previous = f"n{place}"
    return builder.compile(log)


class Incomplete(pydantic.BaseModel):
    seen: "Annotated[list[Later], operator.add]" = []


class Later(pydantic.BaseModel):
    pass


HINTS = [
    "Annotated[list, operator.add]",
    "Annotated[list[Undefined], operator.add]",
    ReadOnly[Annotated[list, operator.add]],
    NotRequired[ReadOnly["Log"]],
    Annotated[ReadOnly[list], operator.add],
    Annotated[Log, "a note"],
    Log,
    Listed[int],
]


@pytest.mark.parametrize("schema", [Incomplete, *(TypedDict("State", {"seen": hint}) for hint in HINTS)])
def test_a_reducer_applies_however_it_is_annotated(schema):
    item = Later()
    graph = graph_of(schema, None, lambda state: {"seen": [item]}, lambda state: {"seen": [item]})
    assert graph.invoke({})["seen"] == [item, item]


def test_an_annotation_may_be_imported_only_for_typing(tmp_path, monkeypatch):
    future = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    (tmp_path / "typed_aliases.py").write_text(
        "import operator, typing\nLog = typing.Annotated[list, operator.add]"
    )
    (tmp_path / "typed_flow.py").write_text(f"""{future}
from typing import TYPE_CHECKING, TypedDict
if TYPE_CHECKING:
    from decimal import Decimal
    from _typeshed import StrPath
    from typed_aliases import Log
class State(TypedDict):
    seen: Log
    price: Decimal | None
    path: StrPath
def node(state: State, rate: Decimal = 1) -> dict[str, Decimal]:
    return {{"seen": [2]}}
""")
    monkeypatch.syspath_prepend(tmp_path)
    flow = import_module("typed_flow")
    assert graph_of(flow.State, None, flow.node).invoke({"seen": [1], "path": "a"}) == {
        "seen": [1, 2],
        "path": "a",
    }


@pytest.mark.parametrize("hint", ["Nowhere", "Annotated[list, nowhere]"])
def test_an_undefined_name_that_may_hide_a_reducer_is_refused(hint):
    with pytest.raises(InvalidGraph, match=r"(?i)'nowhere' is not defined"):
        graph_of(TypedDict("State", {"seen": hint}), None, lambda state: None)


@dataclass
class DataBudget:
    budget: Annotated[int, operator.add] = 10
    notes: Annotated[list, operator.add] = field(default_factory=lambda: ["opened"])


class ModelBudget(pydantic.BaseModel):
    budget: Annotated[int, operator.add] = 10
    notes: Annotated[list, operator.add] = ["opened"]


class StructBudget(msgspec.Struct):
    budget: Annotated[int, operator.add] = 10
    notes: Annotated[list, operator.add] = msgspec.field(default_factory=lambda: ["opened"])


@pytest.mark.parametrize("schema", [DataBudget, ModelBudget, StructBudget])
@pytest.mark.parametrize("logged", [True, False])
def test_a_reducer_starts_from_the_default_unless_the_input_gives_a_value(memory, schema, logged):
    graph = graph_of(
        schema, memory if logged else None, lambda state: {"budget": -3, "notes": [state.budget]}
    )
    assert graph.invoke({}, thread("a")) == {"budget": 7, "notes": ["opened", 10]}
    assert graph.invoke(schema(), thread("b")) == {"budget": 7, "notes": ["opened", 10]}
    assert graph.invoke({"budget": 5, "notes": []}, thread("c")) == {"budget": 2, "notes": [5]}
    if logged:
        assert graph.invoke({}, thread("a"))["budget"] == memory.thread("a").values["budget"] == 4


def test_input_may_use_an_alias():
    class State(pydantic.BaseModel):
        user_name: str = pydantic.Field("nobody", alias="userName")
        greeting: str = ""

    graph = graph_of(State, None, lambda state: {"greeting": f"hi {state.user_name}"})
    for name in ("userName", "user_name"):
        assert graph.invoke({name: "li"}) == {"user_name": "li", "greeting": "hi li"}


def pause(state):
    interrupt("go on?")


def test_a_key_renamed_with_an_alias_keeps_its_value(memory):
    class Before(pydantic.BaseModel):
        amount: int = 0
        log: Annotated[list, operator.add] = []

    class After(pydantic.BaseModel):
        total: int = pydantic.Field(0, alias="amount")
        notes: Annotated[list, operator.add] = pydantic.Field([], alias="log")

    graph_of(Before, memory, pause, lambda state: None).invoke({"amount": 7, "log": ["old"]}, thread())
    after = graph_of(After, memory, pause, lambda state: {"notes": [state.total, len(state.notes)]})
    assert after.invoke(Command(resume=1), thread()) == {"total": 7, "notes": ["old", 7, 1]}
    assert schema_losses(after.plan, {"amount": 7, "fee": 1}) == [
        "the state no longer has the key 'fee', so its value would be dropped"
    ]


class Risk(enum.Enum):
    BLOCKED = "blocked"


def test_a_key_that_became_an_enum_gives_the_member_and_new_text_stays_text(memory):
    before, after = (TypedDict("State", {"risk": kind, "seen": list}) for kind in (str, Risk | None))
    graph_of(before, memory, pause, lambda state: None).invoke({"risk": "blocked"}, thread())
    graph = graph_of(after, memory, pause, lambda state: {"seen": [state["risk"]]})
    assert graph.invoke(Command(resume=1), thread())["seen"] == [Risk.BLOCKED]
    graph.invoke({"risk": "blocked"}, thread("new"))
    assert graph.invoke(Command(resume=1), thread("new"))["seen"] == ["blocked"]
    assert memory.thread("new", json=True).values["risk"] == "blocked"
    assert schema_losses(graph.plan, {"risk": "odd"}) == ["state['risk']: 'odd' is no Risk"]


GONE = Unloaded("gone:Severity", {"name": "BLOCKED", "value": 1})


@pytest.mark.parametrize("by", ["state", "send", "answer"])
def test_a_node_fails_before_it_is_given_an_instance_without_a_class(memory, by):
    got = []

    def pay(state):
        got.append(interrupt("risk?") if by == "answer" else state["value"])

    def route(state):
        return Command(goto=Send("pay", {"value": GONE}) if by == "send" else "pay")

    builder = StateGraph(TypedDict("State", {"value": object})).add_node(route).add_node(pay)
    graph = builder.add_edge(START, "route").compile(memory)
    with pytest.raises(UnavailableValue, match="gone:Severity"):
        graph.invoke({"value": GONE if by == "state" else 0}, thread())
        graph.invoke(Command(resume=GONE), thread())
    assert got == []
    if by == "state":
        assert graph.get_state(thread()).values == {"value": GONE}
        assert "gone:Severity" in schema_losses(graph.plan, {"value": freeze(GONE)})[0]
        graph.update_state(thread(), {"value": Risk.BLOCKED}, as_node="__start__")
        graph.invoke(None, thread())
        assert got == [Risk.BLOCKED]


@dataclass
class Approve:
    note: str = ""


@dataclass
class Edit:
    amount: int


class Accept(pydantic.BaseModel):
    type: Literal["accept"]


class Reject(TypedDict):
    type: Literal["reject"]


@pytest.mark.parametrize(
    ("schema", "given", "expected"),
    [
        (Approve | Edit, {"amount": 3}, Edit(3)),
        (Approve | Edit | None, {"note": "ok"}, Approve("ok")),
        (int | list[Edit], [{"amount": 3}], [Edit(3)]),
        (Accept | None, {"type": "accept"}, Accept(type="accept")),
        (
            Annotated[Accept | Reject, pydantic.Field(discriminator="type")],
            {"type": "reject"},
            {"type": "reject"},
        ),
    ],
)
def test_an_answer_may_be_of_a_union(memory, schema, given, expected):
    def ask(state):
        return {"value": interrupt("what?", response_schema=schema)}

    graph = chain(memory, ask)
    graph.invoke({}, thread())
    with pytest.raises(InvalidAnswer):
        graph.invoke(Command(resume="neither"), thread())
    assert graph.invoke(Command(resume=given), thread())["value"] == expected
