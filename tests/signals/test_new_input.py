"""New input must not lose track of a child, nor take the place of the run that a parent has spawned."""

import operator
from typing import Annotated, TypedDict

import pytest
from faults.marks import in_memory
from flows import State, chain, thread
from pydantic import BaseModel, Field

from foldline import START, StateGraph, ThreadBlocked, Worker, effect, interrupt, spawn

pytestmark = in_memory


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pays(paid):
    pay = effect(lambda n: paid.append(n), name="pay", compensate=lambda _, n: paid.append(-n))
    return lambda state: pay(state["n"])


def family(log, child_node, parent_node):
    child = chain(log, child_node, name="child")
    parent = chain(log, lambda state: parent_node(child), name="parent")
    parent.start({}, thread())
    (worker := Worker(parent, child)).run_due()
    return parent, child, worker


@pytest.mark.parametrize("on_cancel", ["cancel", "keep"])
def test_a_parent_whose_child_has_paid_takes_none_until_it_is_cancelled(log, paid, pays, on_cancel):
    def order(child):
        spawn(child, {"n": 1}, on_cancel=on_cancel).result()
        interrupt("ship?")

    parent, _, worker = family(log, pays, order)
    with pytest.raises(ThreadBlocked, match="child"):
        parent.invoke({}, thread())
    log.cancel("t")
    worker.run_due()
    assert paid == ([1, -1] if on_cancel == "cancel" else [1])
    assert parent.start({}, thread()) == "t"


def test_an_unfinished_child_takes_none(log):
    _, child, _ = family(log, lambda _: interrupt("?"), lambda c: spawn(c, {}, thread_id="k").result())
    with pytest.raises(ThreadBlocked, match="its parent t waits"):
        child.invoke({"n": 2}, thread("k"))


def test_a_done_child_takes_none_while_its_parent_may_undo_its_payment(log, paid, pays):
    _, child, worker = family(log, pays, lambda c: spawn(c, {"n": 1}, thread_id="k").result())
    with pytest.raises(ThreadBlocked, match="its parent t may have to undo the effect pay"):
        child.invoke({"n": 2}, thread("k"))
    log.cancel("t")
    worker.run_due()
    child.invoke({"n": 2}, thread("k"))
    assert paid == [1, -1, 2]


@pytest.mark.parametrize(("first", "on_cancel"), [(0, "cancel"), (1, "keep")])
def test_a_parents_cancel_spares_a_later_run_of_its_child(log, paid, pays, first, on_cancel):
    _, child, worker = family(
        log,
        lambda state: pays(state) if state["n"] else None,
        lambda c: spawn(c, {"n": first}, thread_id="k", on_cancel=on_cancel).result(),
    )
    child.invoke({"n": 2}, thread("k"))
    log.cancel("t")
    worker.run_due()
    assert (paid[first:], log.thread("k").status, log.thread("t").status) == ([2], "done", "cancelled")


def test_a_child_gives_the_output_of_the_code_that_ended_it(log):
    def release(schema):
        builder = StateGraph(schema).add_node("ship", lambda state: {"value": "T1"}).add_edge(START, "ship")
        child = builder.compile(log, name="child")
        return chain(log, lambda state: spawn(child, {"n": 1}).result(), name="parent"), child

    release(TypedDict("Before", {"n": int}))[0].invoke({}, thread())
    Worker(*release(State)).run_due()
    assert (log.result("t", 0)["n"], log.result("t", 0)["value"]) == (1, "T1")
    assert log.verify().ok


def test_a_child_gives_keys_that_were_renamed_or_never_written_as_its_graph_reads_them(log):
    class Before(BaseModel):
        amount: int = 0
        value: str = ""

    class After(BaseModel):
        total: int = Field(0, alias="amount")
        notes: Annotated[list, operator.add] = ["new"]
        value: str = ""

    def release(schema):
        builder = StateGraph(schema).add_node("ship", lambda state: {"value": interrupt("Which?")})
        child = builder.add_edge(START, "ship").compile(log, name="child")

        def wait(state):
            return {"value": spawn(child, {"amount": 7}, thread_id="k").result()}

        return chain(log, wait, name="parent"), child

    parent, child = release(Before)
    parent.invoke({}, thread())
    Worker(child).run_due()
    log.answer("k", child.get_state(thread("k")).interrupts[0].id, "T1")
    _, child = release(After)
    Worker(parent, child).run_due()
    output = {"total": 7, "notes": ["new"], "value": "T1"}
    assert log.result("t", 0)["value"] == child.get_state(thread("k")).values == output
    assert log.verify().ok
