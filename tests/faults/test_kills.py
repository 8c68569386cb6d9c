"""SIGKILL at a chosen moment, and what the next process makes of it."""

import asyncio
import subprocess
import sys
import textwrap

import pytest
from flows import State, chain, thread, types_of

import foldline
from faults.processes import die, until
from foldline import NOT_DONE, START, EffectConflict, EffectInDoubt, StateGraph, effect, effect_key


def dies_once(provider, where="here"):
    if provider.do(f"reached {where}").endswith("-1"):
        die()


def test_a_kill_after_the_charge_leaves_a_doubt_and_one_charge(shared, provider, fork):
    @effect
    def charge(order):
        provider.do("charge", order, effect_key())
        die()

    def pay(state):
        return {"value": charge("o1")}

    graph = chain(shared, pay)
    assert fork(graph.invoke, {}, thread()).was_killed()
    doubt = fork(graph.invoke, None, thread()).outcome()
    assert isinstance(doubt, EffectInDoubt)
    assert shared.thread("t").status == "in_doubt"
    shared.resolve(doubt.key, provider.find(doubt.key), actor="li")
    assert graph.invoke(None, thread())["value"] == "charge-1"
    assert provider.done("charge") == ["o1"]


def test_reconcile_finds_the_charge_of_a_killed_process(shared, provider, fork):
    @effect(timeout=60, reconcile=lambda order: provider.find(effect_key()) or NOT_DONE)
    def charge(order):
        receipt = provider.do("charge", order, effect_key())
        dies_once(provider)
        return receipt

    def pay(state):
        return {"value": charge("o1")}

    graph = chain(shared, pay)
    assert fork(graph.invoke, {}, thread()).was_killed()
    assert graph.invoke(None, thread())["value"] == "charge-1"
    assert provider.done("charge") == ["o1"]


def test_a_charge_that_lands_after_not_found_is_the_only_one(shared, provider, fork):
    def find(order):
        provider.do("query")
        return provider.find(effect_key()) or NOT_DONE

    @effect(key=lambda order: order, timeout=60, reconcile=find)
    def charge(order):
        dies_once(provider)
        return provider.do("charge", order, effect_key())

    def pay(state):
        return {"value": charge("o1")}

    graph = chain(shared, pay)
    assert fork(graph.invoke, {}, thread()).was_killed()
    with pytest.raises(EffectInDoubt):
        graph.invoke(None, thread())
    assert provider.done("query")
    provider.do("charge", "o1", "o1")  # the dead process's request was still on its way
    assert graph.invoke(None, thread())["value"] == "charge-1"
    assert provider.done("charge") == ["o1"]


def test_two_equal_charges_are_two_after_a_kill_at_every_point(shared, provider, fork):
    charge = effect(lambda amount: provider.do("charge", amount), name="charge")

    def pay(state):
        first = charge(5)
        dies_once(provider, "between")
        second = charge(5)
        dies_once(provider, "after")
        return {"value": [first, second]}

    graph = chain(shared, pay)
    assert fork(graph.invoke, {}, thread()).was_killed()
    assert fork(graph.invoke, None, thread()).was_killed()
    assert graph.invoke(None, thread())["value"] == ["charge-1", "charge-2"]
    assert provider.done("charge") == [5, 5]


def test_gathered_effects_that_come_in_another_order_after_a_kill_get_their_own_results(
    shared, provider, fork
):
    order = "abc"

    @effect
    async def fetch(name):
        provider.do("fetch", name)
        return name.upper()

    async def in_turn(name, finished):
        while len(finished) != order.index(name):
            await asyncio.sleep(0.001)
        if name == "c":
            dies_once(provider)
        finished.append(result := await fetch(name))
        return result

    async def collect(state):
        finished = []
        return {"value": await asyncio.gather(*(in_turn(name, finished) for name in "abc"))}

    graph = chain(shared, collect)
    assert fork(lambda: asyncio.run(graph.ainvoke({}, thread()))).was_killed()
    order = "bac"
    assert asyncio.run(graph.ainvoke(None, thread()))["value"] == ["A", "B", "C"]
    assert provider.done("fetch") == ["a", "b", "c"]


def test_other_arguments_after_a_kill_are_a_conflict(shared, provider, fork):
    charge = effect(lambda price: provider.do("charge", price), name="charge")

    def pay(state):
        receipt = charge(provider.do("price"))
        dies_once(provider)
        return {"value": receipt}

    graph = chain(shared, pay)
    assert fork(graph.invoke, {}, thread()).was_killed()
    with pytest.raises(EffectConflict, match="other arguments"):
        graph.invoke(None, thread())
    assert provider.done("charge") == ["price-1"]
    assert "value" not in shared.thread("t").values


def test_an_error_handler_that_ran_before_a_kill_does_not_run_again(shared, provider, fork):
    def pay(state):
        provider.do("pay")
        raise ValueError("no card")

    def apologise(state):
        provider.do("handler")
        return foldline.Command(update={"value": "sorry"}, goto="close")

    def close(state):
        dies_once(provider)

    builder = StateGraph(State).add_node(pay, error_handler=apologise).add_node(close)
    graph = builder.add_edge(START, "pay").compile(checkpointer=shared)
    assert fork(graph.invoke, {}, thread()).was_killed()
    assert graph.invoke(None, thread())["value"] == "sorry"
    assert (provider.count("pay"), provider.count("handler")) == (1, 1)


def test_a_kill_during_compensation_undoes_each_effect_once(shared, provider, fork):
    def refund(receipt, item):
        provider.do("refund", receipt, effect_key())
        dies_once(provider)

    buy = effect(lambda item: provider.do("buy", item), name="buy", compensate=refund)

    def order(state):
        buy("a"), buy("b")
        raise foldline.Abort("out of stock")

    graph = chain(shared, order)
    assert fork(graph.invoke, {}, thread()).was_killed()
    with pytest.raises(EffectInDoubt) as raised:
        graph.invoke(None, thread())
    shared.resolve(raised.value.key, provider.find(raised.value.key))
    with pytest.raises(foldline.RunCancelled, match="out of stock"):
        graph.invoke(None, thread())
    assert provider.done("refund") == ["buy-2", "buy-1"]
    assert shared.thread("t").status == "cancelled"


def test_a_run_that_waits_for_the_key_of_a_killed_process_does_not_call(shared, provider, fork):
    @effect(key=lambda order: order)
    def charge(order):
        receipt = provider.do("charge", order, effect_key())
        dies_once(provider)
        return receipt

    def pay(state):
        return {"value": charge("o1")}

    graph = chain(shared, pay)
    assert fork(graph.invoke, {}, thread("first")).was_killed()
    with pytest.raises(EffectInDoubt, match="thread first"):
        graph.invoke({}, thread("second"))
    shared.resolve("o1", provider.find("o1"))
    assert graph.invoke(None, thread("second"))["value"] == "charge-1"
    assert "EffectReused" in types_of(shared, "second")
    assert provider.done("charge") == ["o1"]


def test_a_cancel_of_a_thread_whose_owner_was_killed_is_not_lost(shared, provider, fork):
    buy = effect(lambda: "receipt", name="buy", compensate=lambda receipt: provider.do("refund", receipt))

    def order(state):
        buy()
        dies_once(provider)

    graph = chain(shared, order)
    assert fork(graph.invoke, {}, thread()).was_killed()
    shared.cancel("t", actor="li")
    with foldline.Worker(graph):
        until(lambda: shared.thread("t").status == "cancelled")
    assert provider.done("refund") == ["receipt"]
    assert provider.count("reached here") == 1


def test_a_new_interpreter_compensates_from_logged_names_and_arguments(fresh_url, tmp_path):
    (tmp_path / "shop.py").write_text(
        textwrap.dedent("""
        import sys
        from decimal import Decimal
        from typing import TypedDict
        from foldline import START, StateGraph, connect, effect

        def refund(receipt, item, *, price):
            print("refund", receipt, item, repr(price))

        @effect(compensate=refund)
        def buy(item, *, price):
            print("buy", item)
            return item.upper()

        def order(state):
            buy("a", price=Decimal("1.50")), buy("b", price=Decimal(2))

        builder = StateGraph(TypedDict("State", {"n": int})).add_node(order).add_edge(START, "order")
        graph = builder.compile(connect(sys.argv[1]))
        graph.invoke({} if sys.argv[2] == "start" else None, {"configurable": {"thread_id": "t"}})
        """)
    )
    url = fresh_url("sqlite")

    def run(how):
        return subprocess.check_output([sys.executable, tmp_path / "shop.py", url, how], text=True)

    assert run("start") == "buy a\nbuy b\n"
    with foldline.connect(url) as log:
        log.cancel("t")
        assert run("continue") == "refund B b Decimal('2')\nrefund A a Decimal('1.50')\n"
        assert log.thread("t").status == "cancelled"
