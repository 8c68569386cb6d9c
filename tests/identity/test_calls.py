"""A result reaches only the call that produced it, and no call is made twice."""

import asyncio
import concurrent.futures
import gc
import threading

import pytest
from flows import State, chain, thread
from identity.apps import App, receipts
from pydantic import create_model

from foldline import (
    START,
    Command,
    FoldlineError,
    Send,
    StateGraph,
    check,
    effect,
    interrupt,
    task,
)


class Row:
    """Like a row of an ORM, it cannot be logged."""

    def __init__(self, id):
        self.id, self.session = id, threading.Lock()


def payer(app, through, name="settle"):
    """A coroutine function that pays one row and gives its receipt."""

    async def in_node(state):
        return {"value": await app.pay(state["value"])}

    async def of_object(row):
        return await app.pay(row.id)

    async def of_id(row):
        return await app.pay(row)

    in_node.__name__ = name
    graph = app.subgraph(in_node, checkpointer=False if through == "unlogged subgraph" else None, name=name)

    async def by_subgraph(row):
        return (await app.invoke(graph, {"value": row}))["value"]

    async def by_subgraph_of_object(row):
        return await by_subgraph(row.id)

    return {
        "direct": app.pay,
        "subgraph": by_subgraph,
        "unlogged subgraph": by_subgraph,
        "task": app.task(of_id, name=name),
        "task of an object": lambda row: app.task(of_object, name=name)(Row(row)),
        "subgraph in a task": lambda row: app.task(by_subgraph_of_object, name=name)(Row(row)),
    }[through]


WAYS = ["direct", "subgraph", "unlogged subgraph", "task", "task of an object", "subgraph in a task"]


def batch(app, pay, rows):
    async def pay_all(state):
        paid = {row: await pay(row) for row in list(rows)}
        interrupt("close?")
        return {"value": paid}

    return app.graph(pay_all)


@pytest.mark.parametrize("later", ["XAB", "BA", "B"])
@pytest.mark.parametrize("through", WAYS)
def test_rows_that_change_during_a_pause_get_their_own_receipts_or_a_conflict(app, through, later):
    rows = ["A", "B"]
    graph = batch(app, payer(app, through), rows)
    app.run(graph, {})
    rows[:] = later
    app.answer(graph, "close?")
    app.assert_done_or_conflict(receipts(*later), {*"AB", *later}, paid_before="AB")


@pytest.mark.parametrize("later", ["AB", "ABX"])
@pytest.mark.parametrize("through", WAYS)
def test_the_same_rows_and_rows_added_at_the_end_are_no_conflict(app, through, later):
    rows = ["A", "B"]
    graph = batch(app, payer(app, through), rows)
    app.run(graph, {})
    rows[:] = later
    app.answer(graph, "close?")
    app.assert_done(receipts(*later), later)


@pytest.mark.parametrize("through", WAYS)
def test_equal_rows_are_each_paid_once(flat, through):
    graph = batch(flat, payer(flat, through), "AAB")
    flat.run(graph, {})
    flat.answer(graph, "close?")
    flat.assert_done(receipts(*"AB"), "AAB")


@pytest.mark.parametrize("through", WAYS)
def test_a_conflict_ends_when_the_rows_are_put_back(flat, through):
    rows = ["A", "B"]
    graph = batch(flat, payer(flat, through), rows)
    flat.run(graph, {})
    rows.insert(0, "X")
    flat.answer(graph, "close?")
    if flat.conflicted:
        rows[:] = "ABX"
        flat.run(graph)
    flat.assert_done(receipts(*"ABX"), "ABX")


@pytest.mark.parametrize("through", WAYS)
def test_a_conflict_holds_however_often_the_thread_is_retried(flat, through):
    rows = ["A for 10"]
    graph = batch(flat, payer(flat, through), rows)
    flat.run(graph, {})
    rows[:] = ["A for 11"]
    flat.answer(graph, "close?")
    for _ in range(2):
        flat.run(graph)
    assert (flat.conflicted, flat.paid) == (True, ["A for 10"])


@pytest.mark.parametrize("kept", [None, True])
@pytest.mark.parametrize("skips", ["the call", "the node"])
def test_a_row_that_pays_nothing_does_not_hide_the_payment_whose_place_it_takes(app, skips, kept):
    async def review(state):
        return Command(goto=() if state["value"] == "free" and skips == "the node" else "settle")

    async def settle(state):
        return {"value": "free" if state["value"] == "free" else await app.pay(state["value"])}

    builder = StateGraph(State).add_node(app.native(review)).add_node(app.native(settle))
    inner, rows = builder.add_edge(START, "review").compile(kept), ["A"]

    async def pay(row):
        receipt = (await app.invoke(inner, {"value": row}))["value"]
        return interrupt("go on?") if row == "free" else receipt

    graph = batch(app, pay, rows)
    app.run(graph, {})
    app.answer(graph, "close?")
    rows.insert(0, "free")
    app.run(graph, None, next(x for x in graph.get_state_history(thread()) if x.next == ("pay_all",)).config)
    while app.asked:
        app.answer(graph, app.asked[0])
    app.assert_done_or_conflict({"free": True} | receipts("A"), "A", paid_before="A")


def fan_out(app, through):
    pay = payer(app, through)

    async def one(state):
        return {"seen": [(state["value"], await pay(state["value"]))]}

    async def total(state):
        return {"value": dict(state["seen"])}

    builder = StateGraph(State).add_node("load", lambda state: None).add_edge(START, "load")
    builder.add_node("one", app.native(one)).add_node("total", app.native(total)).add_edge("one", "total")
    builder.add_conditional_edges("load", lambda state: [Send("one", {"value": x}) for x in state["value"]])
    return builder.compile(app.log)


@pytest.mark.parametrize("later", ["XAB", "BA", "B", "AB"])
@pytest.mark.parametrize("through", ["direct", "subgraph", "task of an object"])
def test_a_fan_out_that_is_forked_with_other_rows_pays_each_once(flat, through, later):
    graph = fan_out(flat, through)
    flat.run(graph, {"value": ["A", "B"]})
    before = next(past for past in graph.get_state_history(thread()) if past.next == ("load",))
    flat.run(graph, None, graph.update_state(before.config, {"value": list(later)}))
    flat.assert_done_or_conflict(receipts(*later), {*"AB", *later}, paid_before="AB")
    assert not (later == "AB" and flat.conflicted)


def test_objects_that_call_one_task_method_in_another_order_keep_their_results(app):
    class Account:
        def __init__(self, name):
            self.name, self.lock = name, threading.Lock()

        async def balance(self, currency):
            return f"{currency} of {self.name}"

        balance = task(app.native(balance))

    names = ["A", "B"]

    async def report(state):
        found = {name: await app.result(Account(name).balance("EUR")) for name in list(names)}
        interrupt("close?")
        return {"value": found}

    graph = app.graph(report)
    try:
        app.run(graph, {})
        names.reverse()
        app.answer(graph, "close?")
    except FoldlineError:
        pass
    if app.thread.status == "failed":
        assert "balance" in app.thread.error
    else:
        app.assert_done({"A": "EUR of A", "B": "EUR of B"}, [])


MOVES = [
    *[(way, way) for way in ("task", "task of an object", "subgraph")],
    *[("direct", "task"), ("task", "direct"), ("direct", "subgraph"), ("subgraph", "direct")],
    *[("task", "subgraph"), ("subgraph", "subgraph in a task")],
]


@pytest.mark.parametrize(("old", "new"), MOVES)
def test_a_payment_that_a_deploy_renames_or_moves_is_made_once_and_check_tells_of_a_conflict(app, old, new):
    app.run(batch(app, payer(app, old, "settle"), "A"), {})
    graph = batch(app, payer(app, new, "settle_row"), "A")
    reported = [each.thread_id for each in check(graph).stranded]
    assert app.paid == ["A"]
    try:
        app.answer(graph, "close?")
    except FoldlineError:
        assert app.conflicted
    app.assert_done_or_conflict(receipts("A"), "A", paid_before="A")
    assert reported == (["t"] if app.conflicted else [])


def test_a_graph_that_a_node_invokes_under_its_own_thread_id_pays_once(app):
    async def settle(state):
        return {"value": await app.pay("A")}

    inner = app.subgraph(settle, checkpointer=app.log, name="inner")

    async def order(state):
        paid = await app.invoke(inner, {}, thread("payment-1"))
        interrupt("close?")
        return {"value": paid["value"]}

    graph = app.graph(order)
    app.run(graph, {})
    app.answer(graph, "close?")
    app.assert_done("receipt of A", "A")


def test_two_calls_of_a_graph_under_one_thread_id_are_two_runs_each_made_once(flat):
    async def settle(state):
        return {"value": await flat.pay(state["value"])}

    inner = flat.subgraph(settle, checkpointer=flat.log, name="inner")

    async def pay(row):
        return (await flat.invoke(inner, {"value": row}, thread("payments")))["value"]

    graph = batch(flat, pay, "AAB")
    flat.run(graph, {})
    flat.answer(graph, "close?")
    flat.assert_done(receipts(*"AB"), "AAB")


@pytest.mark.parametrize("finished", [False, True])
def test_an_edit_as_an_earlier_node_reuses_the_payment(app, finished):
    async def quote(state):
        return {"n": 1}

    async def settle(state):
        return {"value": await app.pay("A")}

    async def close(state):
        interrupt("close?")

    graph = app.graph(quote, settle, close)
    app.run(graph, {})
    if finished:
        app.answer(graph, "close?")
    graph.update_state(thread(), {"n": 2}, as_node="quote")
    app.run(graph)
    app.answer(graph, "close?")
    app.assert_done("receipt of A", "A")


def test_a_loop_pays_on_each_visit_also_after_an_edit_in_between(flat):
    async def settle(state):
        return {"n": state["n"] + 1, "value": await flat.pay("A")}

    async def more(state):
        return Command(goto="settle" if interrupt(f"more after {state['n']}?") else ())

    builder = StateGraph(State).add_node(flat.native(settle)).add_node(flat.native(more))
    graph = builder.add_edge(START, "settle").add_edge("settle", "more").compile(flat.log)
    flat.run(graph, {"n": 0})
    graph.update_state(thread(), {"value": "a note"})
    flat.answer(graph, "more after 1?")
    flat.answer(graph, "more after 2?", False)
    flat.assert_done("receipt of A", "AA")


@pytest.mark.parametrize("winner", ["A", "B"])
@pytest.mark.parametrize("way", ["wait", "as_completed"])
@pytest.mark.parametrize("place", ["node", "task", "subgraph"])
def test_the_first_of_several_async_tasks_is_the_same_after_a_pause(memory, place, way, winner):
    app, winners = App(memory, "async"), []
    app.place = place

    async def race(state):
        decided = asyncio.Event()

        @task
        async def quote(name):
            if name != winner:
                await decided.wait()
            return name

        futures = [quote("A"), quote("B")]
        if way == "wait":
            done, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            winners.append(sorted(future.result() for future in done))
        else:
            winners.append([await next(iter(asyncio.as_completed(futures)))])
        decided.set()
        await asyncio.gather(*futures)
        interrupt("close?")

    graph = app.graph(race)
    app.run(graph, {})
    app.answer(graph, "close?")
    assert winners == [[winner], [winner]]


@pytest.mark.parametrize("winner", ["A", "B"])
def test_the_first_of_several_sync_tasks_is_the_same_after_a_pause(memory, winner):
    winners, decided = [], threading.Event()

    @task
    def quote(name):
        assert name == winner or decided.wait(10)
        return name

    def race(state):
        futures = [quote("A"), quote("B")]
        done, _ = concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_COMPLETED)
        winners.append(sorted(future.result() for future in done))
        decided.set()
        concurrent.futures.wait(futures)
        interrupt("close?")

    graph = chain(memory, race)
    graph.invoke({}, thread())
    graph.invoke(Command(resume=True), thread())
    assert winners == [[winner], [winner]]


def test_a_pause_that_ends_a_gather_early_is_no_conflict_for_a_task_that_goes_on(memory):
    app, late = App(memory, "async"), set()

    @task
    async def settle(row):
        return interrupt(f"pay {row}?") and await app.pay(row)

    async def one(row):
        await asyncio.sleep(0.02 * (row in late))
        return await settle(row)

    async def pay_all(state):
        return {"value": dict(zip("ABC", await asyncio.gather(*map(one, "ABC")), strict=True))}

    graph = app.graph(pay_all)
    app.run(graph, {})
    app.answer(graph, "pay A?")
    late.add("A")
    app.answer(graph, "pay B?")
    app.answer(graph, "pay C?")
    app.assert_done(receipts(*"ABC"), "ABC")


def test_a_caught_failure_whose_class_a_deploy_renames_is_not_tried_again(app):
    tried = []

    def deploy(name):
        refused = type(name, (Exception,), {})

        async def first_provider():
            tried.append(name)
            raise refused("no funds")

        first = app.effect(first_provider, fails_on=refused)

        async def settle(state):
            try:
                receipt = await first()
            except refused:
                receipt = await app.pay("B")
            interrupt("close?")
            return {"value": receipt}

        return app.graph(settle)

    app.run(deploy("CardDeclined"), {})
    gc.collect()  # the new program does not have the old class
    graph = deploy("PaymentRefused")
    for go_on in (lambda: app.answer(graph, "close?"), lambda: app.run(graph), lambda: app.run(graph)):
        try:
            go_on()
        except FoldlineError:
            assert app.thread.status == "failed"
    assert (tried, app.paid) == (["CardDeclined"], ["B"])


def test_a_model_argument_that_gains_a_field_with_a_default_finds_its_record(app, monkeypatch):
    def deploy(**more):
        model = create_model("Invoice", __module__=__name__, row=(str, ...), **more)
        monkeypatch.setitem(globals(), "Invoice", model)

        async def charge_invoice(invoice):
            app.paid.append(invoice.row)
            return f"receipt of {invoice.row}"

        pay = app.effect(charge_invoice)
        return batch(app, lambda row: pay(model(row=row)), "A")

    app.run(deploy(), {})
    app.answer(deploy(currency=(str, "EUR")), "close?")
    app.assert_done(receipts("A"), "A")


def test_an_effect_may_be_a_method_of_a_client(app):
    class Client:
        def __init__(self):
            self.connection, self.paid = threading.Lock(), app.paid

        async def charge(self, row):
            self.paid.append(row)
            return f"receipt of {row}"

        charge = effect(app.native(charge))

    async def pay(row):
        receipt = Client().charge(row)
        return await receipt if app.driver == "async" else receipt

    graph = batch(app, pay, "AB")
    app.run(graph, {})
    app.answer(graph, "close?")
    app.assert_done(receipts(*"AB"), "AB")


def test_a_task_that_mutates_its_argument_is_no_conflict(app):
    async def add_fee(cart):
        cart.append("fee")
        return len(cart)

    async def settle(cart):
        return await app.pay("A")

    async def order(state):
        cart = ["book"]
        await app.task(add_fee)(cart)
        receipt = await app.task(settle)(cart)
        interrupt("close?")
        return {"value": receipt}

    graph = app.graph(order)
    app.run(graph, {})
    app.answer(graph, "close?")
    app.assert_done("receipt of A", "A")
