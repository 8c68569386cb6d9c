"""A deploy changes the schema while a write waits for the end of its step, or an effect may be undone."""

import operator
from typing import Annotated, TypedDict

import pydantic
import pytest
from flows import chain, thread

from foldline import END, START, Command, InvalidUpdateError, StateGraph, Worker, check, effect, interrupt
from foldline.deploys import migrate_state


class Amount(TypedDict, total=False):
    amount: Annotated[int, operator.add]


class Cents(TypedDict, total=False):
    cents: Annotated[int, operator.add]


class Replaced(TypedDict, total=False):
    rows: list


class Appended(TypedDict, total=False):
    rows: Annotated[list, operator.add]


TO_CENTS = {"version": 2, "migrations": {2: lambda state: {"cents": state["amount"] * 100}}}


class Total(pydantic.BaseModel):
    total: Annotated[int, operator.add] = pydantic.Field(0, alias="amount")


def asks(state):
    interrupt("?")


def two(log, schema, first=lambda state: None, second=lambda state: None, **options):
    builder = StateGraph(schema).add_node("first", first).add_node("second", second)
    return builder.add_edge(START, "first").add_edge(START, "second").compile(log, **options)


RENAMED = pytest.mark.parametrize(
    ("schema", "options", "expected"), [(Cents, TO_CENTS, {"cents": 500}), (Total, {}, {"total": 5})]
)


@RENAMED
def test_a_finished_siblings_write_to_a_renamed_key_is_reduced(memory, schema, options, expected):
    two(memory, Amount, asks, lambda state: {"amount": 2}).invoke({"amount": 3}, thread())
    new = two(memory, schema, asks, **options)
    assert check(new).ok
    assert new.invoke(Command(resume=1), thread()) == expected


@RENAMED
def test_waiting_input_to_a_renamed_key_is_reduced(memory, schema, options, expected):
    old = two(memory, Amount)
    old.invoke({"amount": 3}, thread())
    old.start({"amount": 2}, thread())
    assert two(memory, schema, **options).invoke(None, thread()) == expected


def test_a_migration_does_not_guess_how_a_write_was_to_be_reduced(memory):
    def routed(schema, **options):
        builder = StateGraph(schema).add_node("only", lambda state: None)
        return builder.add_conditional_edges(START, lambda state: interrupt("?")).compile(memory, **options)

    routed(Amount).invoke({"amount": 3}, thread())
    with pytest.raises(InvalidUpdateError, match="whether that key had a reducer"):
        routed(Cents, **TO_CENTS).invoke(Command(resume=END), thread())
    assert routed(Amount).invoke(Command(resume=END), thread()) == {"amount": 3}


@pytest.mark.parametrize(("old", "write", "new"), [(Replaced, [1, 2], Appended), (Appended, [2], Replaced)])
def test_a_changed_reducer_is_reported_and_a_migration_keeps_the_writes_meaning(memory, old, write, new):
    two(memory, old, asks, lambda state: {"rows": write}).invoke({"rows": [1]}, thread())
    assert "whose reducer has changed" in check(two(memory, new, asks)).stranded[0].problems[0]
    migrating = two(memory, new, asks, version=2, migrations={2: lambda state: state})
    assert check(migrating).ok
    assert migrating.invoke(Command(resume=1), thread()) == {"rows": [1, 2]}


def test_a_migration_does_not_send_a_handled_task_along_its_edges(memory):
    def build(schema, **options):
        builder = StateGraph(schema).add_node(asks).add_node("ship", lambda state: {"cents": 1})
        builder.add_node("pay", lambda state: 1 / 0, error_handler=lambda state: {"amount": 2})
        builder.add_edge(START, "asks").add_edge(START, "pay").add_edge("pay", "ship")
        return builder.compile(memory, **options)

    build(Amount).invoke({"amount": 3}, thread())
    assert build(Cents, **TO_CENTS).invoke(Command(resume=1), thread()) == {"cents": 500}


FIRST = lambda order, amount: None, lambda _, order, amount: None


@pytest.mark.parametrize(
    ("charge", "refund"),
    [
        (lambda amount, order: None, lambda _, amount, order: (order, amount)),
        (lambda order, unit="EUR", amount=0: None, lambda _, order, unit="EUR", amount=0: (order, amount)),
        (lambda id, cents: None, lambda _, id, cents: (id, cents)),
    ],
    ids=["moved", "inserted", "renamed"],
)
def test_a_refund_gets_its_arguments_after_the_parameters_have_changed(memory, charge, refund):
    old = effect(FIRST[0], name="charge", compensate=FIRST[1])
    chain(memory, lambda state: old(order="o-1", amount=5)).invoke({}, thread())
    memory.cancel("t")
    new = effect(charge, name="charge", compensate=effect(refund, name="refund"))
    Worker(chain(memory, lambda state: new("unused", 0))).run_due()
    assert [each.result for each in memory.thread("t").effects if each.name == "refund"] == [("o-1", 5)]


@RENAMED
@pytest.mark.parametrize("eagerly", [False, True])
def test_a_routers_question_stays_open_when_its_nodes_write_is_migrated(
    memory, schema, options, expected, eagerly
):
    def build(schema, write, **options):
        builder = StateGraph(schema).add_node("only", lambda state: write).add_edge(START, "only")
        return builder.add_conditional_edges("only", lambda state: interrupt("?")).compile(memory, **options)

    (question,) = build(Amount, {"amount": 2}).invoke({"amount": 3}, thread())["__interrupt__"]
    new = build(schema, {"amount": 2}, **options)
    if eagerly:
        migrate_state(new)
        assert memory.thread("t").status == "waiting"
        assert [each.id for each in new.get_state(thread()).interrupts] == [question.id]
    assert new.invoke(Command(resume={question.id: END}), thread()) == expected
