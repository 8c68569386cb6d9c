"""A result reaches only the call that produced it, and no call is made twice."""

import asyncio
import concurrent.futures
import copy
import gc
import threading
from contextlib import suppress

import pytest
from flows import Declined, State, chain, thread
from identity.apps import App, receipts
from pydantic import create_model

from foldline import (
    NOT_DONE,
    START,
    Command,
    EffectInDoubt,
    FoldlineError,
    RetryPolicy,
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
    checkpointer = {"unlogged subgraph": False, "stateful subgraph": True}.get(through)
    graph = app.subgraph(in_node, checkpointer=checkpointer, name=name)

    async def by_subgraph(row):
        return (await app.invoke(graph, {"value": row}))["value"]

    async def by_subgraph_of_object(row):
        return await by_subgraph(row.id)

    return {
        "direct": app.pay,
        "subgraph": by_subgraph,
        "unlogged subgraph": by_subgraph,
        "stateful subgraph": by_subgraph,
        "task": app.task(of_id, name=name),
        "task of an object": lambda row: app.task(of_object, name=name)(Row(row)),
        "subgraph in a task": lambda row: app.task(by_subgraph_of_object, name=name)(Row(row)),
    }[through]


WAYS = ["direct", "subgraph", "unlogged subgraph", "task", "task of an object", "subgraph in a task"]


def before(graph, node):
    return next(past for past in graph.get_state_history(thread()) if past.next == (node,)).config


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
    app.run(graph, None, before(graph, "pay_all"))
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
    flat.run(graph, None, graph.update_state(before(graph, "load"), {"value": list(later)}))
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
    *[("subgraph", "stateful subgraph"), ("stateful subgraph", "subgraph")],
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


@pytest.mark.parametrize("kept_before", [False, True])
@pytest.mark.parametrize("forked", [False, True])
def test_a_deploy_that_only_changes_whether_a_subgraph_keeps_state_pays_once(flat, kept_before, forked):
    old, new = ("stateful subgraph", "subgraph")[:: 1 if kept_before else -1]
    flat.run(batch(flat, payer(flat, old), "A"), {})
    graph = batch(flat, payer(flat, new), "A")
    flat.answer(graph if not forked else batch(flat, payer(flat, old), "A"), "close?")
    if forked:
        flat.run(graph, None, before(graph, "pay_all"))
        flat.answer(graph, "close?")
    flat.assert_done(receipts("A"), "A")


@pytest.mark.parametrize("through", ["subgraph", "stateful subgraph", "task"])
def test_going_back_again_and_again_in_either_way_is_no_conflict(flat, through):
    pay = payer(flat, through)

    async def load(state):
        return None

    async def pay_all(state):
        return {"value": [await pay(row) for row in "AAB"]}

    graph = flat.graph(load, pay_all)
    flat.run(graph, {})
    first = before(graph, "pay_all")
    for way in ["edit", "fork", "edit", "edit", "fork"]:
        flat.run(graph, None, first if way == "fork" else graph.update_state(thread(), {}, "load"))
        flat.assert_done([f"receipt of {row}" for row in "AAB"], "AAB")


def test_a_stateful_subgraph_whose_paused_call_another_row_displaces_pays_once(flat):
    async def settle(state):
        receipt = await flat.pay(state["value"]) if state["value"] == "A" else None
        interrupt(f"book {state['value']}?")
        return {"value": receipt}

    inner, rows = flat.subgraph(settle, checkpointer=True), ["A"]

    async def pay(row):
        return (await flat.invoke(inner, {"value": row}))["value"]

    graph = batch(flat, pay, rows)
    flat.run(graph, {})
    rows.insert(0, "free")
    while flat.asked:
        flat.answer(graph, flat.asked[0])
    flat.assert_done_or_conflict({"free": None} | receipts("A"), "A", paid_before="A")


def test_check_ends_on_a_node_that_fails_under_a_retry_policy_and_reports_it(memory):
    def deploy(broken):
        def review(state):
            if broken:
                raise ConnectionError("down")
            interrupt("close?")

        return chain(memory, review, retry_policy=RetryPolicy())

    deploy(broken=False).invoke({}, thread())
    [stranded] = check(deploy(broken=True)).stranded
    assert stranded.problems == ["node review would fail with ConnectionError: down"]


def test_check_reports_a_conflict_that_has_already_failed_the_thread(flat):
    rows = ["A"]
    graph = batch(flat, flat.pay, rows)
    flat.run(graph, {})
    rows[:] = "B"
    flat.answer(graph, "close?")
    assert flat.conflicted and not check(graph).ok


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


def test_an_edit_as_an_earlier_node_does_not_run_what_follows_a_finished_branch_twice(flat):
    async def quote(state):
        return {"n": 1}

    async def reserve(state):
        return None

    async def approve(state):
        interrupt("go?")

    async def settle(state):
        return {"value": await flat.pay("A")}

    builder = StateGraph(State)
    for node in quote, reserve, approve, settle:
        builder.add_node(flat.native(node))
    for branch in "reserve", "approve":
        builder.add_edge("quote", branch).add_edge(branch, "settle")
    graph = builder.add_edge(START, "quote").compile(flat.log)
    flat.run(graph, {})
    graph.update_state(thread(), {"n": 2}, as_node="quote")
    assert graph.get_state(thread()).next == ("reserve", "approve")
    flat.run(graph)
    flat.answer(graph, "go?")
    flat.assert_done("receipt of A", "A")


def test_going_back_twice_pays_no_send_again_that_has_finished_in_between(flat):
    async def load(state):
        return None

    async def settle(row):
        await flat.pay(row["row"])
        interrupt(f"close {row['row']}?")

    def go_back(n):
        graph.update_state(thread(), {"n": n}, as_node="load")
        flat.run(graph)

    builder = StateGraph(State).add_node(flat.native(load)).add_node(flat.native(settle))
    builder.add_conditional_edges(
        "load", lambda state: [Send("settle", {"row": row, **state}) for row in "AB"]
    )
    graph = builder.add_edge(START, "load").compile(flat.log)
    flat.run(graph, {"n": 0})
    flat.answer(graph, "close A?")
    flat.answer(graph, "close B?")
    go_back(1)
    flat.answer(graph, "close B?")
    go_back(2)
    assert sorted(flat.paid) == ["A", "B"]


def test_a_payment_that_two_deploys_move_out_of_a_task_and_into_it_again_is_made_once(memory):
    paid = []
    charge = effect(lambda row: paid.append(row), name="charge")
    inner = task(lambda: charge("A"), name="inner")

    def deploy(pay):
        def node(state):
            pay()
            interrupt("close?")

        return StateGraph(State).add_node(node).add_edge(START, "node").compile(memory)

    first = deploy(lambda: task(lambda: inner().result(), name="outer")().result())
    first.invoke({}, thread())
    start = next(state.config for state in first.get_state_history(thread()) if state.next == ("node",))
    deploy(lambda: charge("A")).invoke(None, thread())
    last = deploy(lambda: task(lambda: charge("A"), name="outer")().result())
    last.invoke(Command(resume=True), thread())
    last.invoke(None, start)
    assert paid == ["A"]


def test_a_stateful_subgraph_whose_task_failed_can_be_called_for_the_next_row(memory):
    paid = []

    @task
    def settle(row):
        if row == "A":
            raise Declined
        paid.append(row)

    inner = StateGraph(State).add_node("settle", lambda state: settle(state["value"]).result())
    inner = inner.add_edge(START, "settle").compile(True)

    def pay_all(state):
        for row in "AB":
            with suppress(Declined):
                inner.invoke({"value": row})

    StateGraph(State).add_node(pay_all).add_edge(START, "pay_all").compile(memory).invoke({}, thread())
    assert paid == ["B"]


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


def test_a_call_that_was_given_up_at_the_end_of_its_run_is_made_by_a_fork(memory):
    rows, sent = ["A"], []

    @effect
    def charge(row):
        sent.append(row)
        if len(sent) == 1:
            raise ConnectionResetError

    def pay_all(state):
        for row in rows:
            charge(row)

    graph = chain(memory, pay_all)
    with pytest.raises(EffectInDoubt) as doubt:
        graph.invoke({}, thread())
    memory.resolve(doubt.value.key, NOT_DONE)
    rows.clear()
    graph.invoke(None, thread())
    rows.append("A")
    graph.invoke(None, before(graph, "pay_all"))
    assert sent == ["A", "A"]


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("base", [Exception, LookupError])
def test_a_caught_failure_whose_class_a_deploy_renames_is_not_tried_again(app, base, moved):
    tried = []

    def deploy(name, base=Exception, in_task=False):
        refused = type(name, (base,), {})

        async def first_provider():
            tried.append(name)
            raise refused("no funds")

        first = app.effect(first_provider, fails_on=refused)

        async def pay():
            try:
                return await first()
            except refused:
                return await app.pay("B")

        async def settle(state):
            retry = RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)
            receipt = await (app.task(pay, retry_policy=retry) if in_task else pay)()
            interrupt("close?")
            return {"value": receipt}

        return app.graph(settle)

    app.run(deploy("CardDeclined"), {})
    gc.collect()  # the new program does not have the old class
    graph = deploy("PaymentRefused", base, moved)
    for go_on in (lambda: app.answer(graph, "close?"), lambda: app.run(graph), lambda: app.run(graph)):
        try:
            go_on()
        except Exception:
            assert app.thread.status == "failed"
    assert (tried, app.paid) == (["CardDeclined"], ["B"])


@pytest.mark.parametrize("through", ["task", "subgraph", "stateful subgraph", "subgraph in a task"])
class TestADeclineThatLeavesATaskOrASubgraph:
    @pytest.fixture
    def first_provider(self, app, through):
        """It declines once, so a second try would pay."""
        tried = []

        async def charge_first(row):
            tried.append(row)
            if len(tried) == 1:
                raise Declined
            app.paid.append(row)
            return f"receipt of {row}"

        first = copy.copy(app)
        first.pay = app.effect(charge_first, fails_on=Declined)
        return payer(first, through)

    def test_is_not_tried_again_once_the_node_has_caught_it_and_paid_otherwise(self, app, first_provider):
        async def pay(row):
            try:
                return await first_provider(row)
            except Declined:
                return await app.pay(row)

        graph = batch(app, pay, "A")
        app.run(graph, {})
        app.answer(graph, "close?")
        app.assert_done(receipts("A"), "A")
        app.run(graph, None, before(graph, "pay_all"))
        app.answer(graph, "close?")
        app.assert_done(receipts("A"), "A")

    def test_is_tried_again_if_it_failed_the_thread(self, app, first_provider):
        graph = batch(app, first_provider, "A")
        with suppress(Declined):
            app.run(graph, {})
        assert app.thread.status == "failed"
        app.run(graph)
        app.answer(graph, "close?")
        app.assert_done(receipts("A"), "A")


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


def test_a_fork_into_a_subgraph_call_whose_place_another_call_has_since_paid_in(memory):
    rows, paid = ["A"], []
    charge = effect(lambda row: paid.append(row), name="charge")

    def work(state):
        if interrupt(state["value"]):
            charge(state["value"])

    def pay_all(state):
        for row in rows:
            inner.invoke({"value": row})

    def finish(config, approved):
        out = graph.invoke(None, config)
        while asked := out.get("__interrupt__"):
            out = graph.invoke(Command(resume=asked[0].value in approved), thread())

    inner, graph = chain(None, work), chain(memory, pay_all)
    graph.invoke({"seen": []}, thread())
    start, asking_a = before(graph, "pay_all"), graph.update_state(thread(), {"seen": ["edited"]})
    rows[:] = "B"
    finish(start, "B")
    rows[:] = "AB"
    finish(asking_a, "B")
    assert paid == ["B"]
