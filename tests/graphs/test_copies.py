"""Each node gets a copy of the state that is its own, however the run saves on copying."""

import dataclasses
import enum
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, NamedTuple, TypedDict

import msgspec
import pydantic
import pytest
from flows import State, thread
from langchain_core.messages import AIMessage, HumanMessage

from foldline import END, START, StateGraph

STEPS = 8


class Colour(enum.Enum):
    RED = "red"


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclasses.dataclass
class Line:
    tags: list
    price: Decimal


class Item(pydantic.BaseModel, extra="allow"):
    tags: list
    at: datetime
    colour: Colour = Colour.RED


NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
ITEMS = {
    "flat rows": lambda n: {"n": n},
    "nested rows": lambda n: {
        "n": n,
        "tags": [[], {"deep": [n]}],
        "price": Decimal(n),
        "bytes": bytearray(b"x"),
    },
    "dataclasses": lambda n: Line([n], Decimal("1.10")),
    "models": lambda n: Item(tags=[n], at=NOON),
    "models with extras": lambda n: Item(tags=[n], at=NOON, extra=[n]),
    "tuples": lambda n: (Pair([n], {n}), {n: [n]}),
    "messages": lambda n: (
        AIMessage("a", id=f"m{n}", tool_calls=[{"name": "f", "args": {"n": [n]}, "id": "c"}])
        if n % 2
        else HumanMessage("b", id=f"m{n}")
    ),
}


def spoil(value):
    """Changes everything in it that can be changed."""
    if isinstance(value, pydantic.BaseModel):
        for part in (vars(value), value.__pydantic_extra__, value.__pydantic_fields_set__):
            spoil(part)
    elif isinstance(value, Line):
        spoil(vars(value))
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            spoil(part)
    if isinstance(value, dict):
        value["spoiled"] = True
    elif isinstance(value, set):
        value.add("spoiled")
    elif isinstance(value, list | bytearray):
        value.append(0)


def looping(log, schema, node, again):
    builder = StateGraph(schema).add_node("node", node).add_edge(START, "node")
    return builder.add_conditional_edges("node", again, {True: "node", False: END}).compile(log)


@pytest.mark.parametrize("item", ITEMS.values(), ids=ITEMS)
@pytest.mark.parametrize("change", ["none", "append", "replace one", "slide", "within a dict"])
def test_what_a_node_or_router_does_to_its_copy_reaches_nobody(memory, item, change):
    def at(n):
        numbers = {
            "append": range(12 + n),
            "replace one": [*range(9), 100 + n, 10, 11],
            "slide": range(n, 12 + n),
        }.get(change, range(12))
        return {"items": [*map(item, numbers)]} if change == "within a dict" else [*map(item, numbers)]

    def look(state):
        assert (state["value"], repr(state["value"])) == (at(state["n"]), repr(at(state["n"])))
        spoil(state["value"])
        return state["n"] < STEPS

    def node(state):
        look(state)
        n = state["n"] + 1
        return {"n": n} if change in ("none", "within a dict") else {"n": n, "value": at(n)}

    output = looping(memory, State, node, look).invoke({"n": 0, "value": at(0)}, thread())
    assert (output["n"], output["value"]) == (STEPS, at(STEPS))


@dataclasses.dataclass
class Plain:
    n: int
    items: list

    @property
    def size(self):
        self.items.append("spoiled")
        return len(self.items) - 1


@dataclasses.dataclass
class PostInit(Plain):
    def __post_init__(self):
        self.n += self.items.pop() - 1


class Struct(msgspec.Struct):
    n: int
    items: list

    def __post_init__(self):
        self.n += self.items.pop() - 1


class Validated(pydantic.BaseModel):
    n: int
    items: Any

    @pydantic.model_validator(mode="after")
    def take_one(self):
        self.n += self.items.pop() - 1
        return self


@pytest.mark.parametrize("schema", [Plain, PostInit, Struct, Validated])
def test_a_schemas_own_code_gets_a_copy_of_keys_that_the_node_does_not_read(memory, schema):
    graph = looping(memory, schema, lambda state: {"n": state.n + 1}, lambda state: state.n < STEPS)
    assert graph.invoke({"n": 0, "items": [5, 1]}, thread()) == {"n": STEPS, "items": [5, 1]}


def test_a_property_sees_every_key(memory):
    graph = looping(memory, Plain, lambda state: {"n": state.n + state.size}, lambda state: state.n < 10)
    assert graph.invoke({"n": 0, "items": [1, 1]}, thread())["n"] == 10
    assert len(list(graph.get_state_history(thread()))) == 5 + 2


def test_a_key_that_no_node_reads_is_still_validated(memory):
    class Typed(pydantic.BaseModel):
        n: int
        items: list[int]

    def node(state):
        return {"n": state.n + 1, "items": [1] if state.n < 5 else ["one"]}

    with pytest.raises(pydantic.ValidationError, match="items"):
        looping(memory, Typed, node, lambda state: state.n < STEPS).invoke({"n": 0, "items": []}, thread())


@pytest.mark.parametrize(
    ("reducer", "write", "expected"),
    [
        (lambda a, b: a + b, lambda n: [n], [0, 1, 2]),
        (lambda a, b: [*a, *b], lambda n: (n,), [0, 1, 2]),
        (lambda a, b: b + a, lambda n: [n], [2, 1, 0]),
        (lambda a, b: (a + b)[-2:], lambda n: [n], [1, 2]),
        (lambda a, b: {**a, **b}, lambda n: {"k": n}, {"k": 2}),
        (lambda a, b: {**b, **a}, lambda n: {"k": n}, {"k": 0}),
        (lambda a, b: b | a, lambda n: {"k": n}, {"k": 0}),
    ],
)
def test_a_reducer_that_only_looks_like_a_known_one_is_run(memory, reducer, write, expected):
    class Reduced(TypedDict):
        n: int
        value: Annotated[type(expected), reducer]

    def node(state):
        return {"n": state["n"] + 1, "value": write(state["n"])}

    graph = looping(memory, Reduced, node, lambda state: state["n"] < 3)
    assert graph.invoke({"n": 0}, thread())["value"] == expected
