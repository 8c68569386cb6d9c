"""Calls that run side by side find their records in any order, and `check` foresees their conflicts."""

import asyncio
import time
from contextlib import suppress

import pytest
from flows import chain, thread
from identity.apps import App, receipts

from foldline import NOT_DONE, Command, EffectInDoubt, check, effect, interrupt, task


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr("foldline.kernel.driver.delivery.GRACE", 0.2)


def gathering(app, *works):
    async def pay_all(state):
        paid = await asyncio.gather(*(work() for work in works))
        interrupt("close?")
        return {"value": paid}

    return app.graph(pay_all)


def late(work, *args, seconds=0.03):
    async def run():
        await asyncio.sleep(seconds)
        return await work(*args)

    return run


def test_check_sees_a_conflict_that_comes_after_a_siblings_new_call(memory, short_grace):
    app = App(memory, "async")
    app.run(gathering(app, late(app.pay, "A")), {})
    notify = effect(app.native(late(app.pay, "never called")), name="notify")
    [stranded] = check(gathering(app, notify, late(app.pay, "B"))).stranded
    assert "calls charge with other arguments" in stranded.problems[0]
    assert check(gathering(app, notify, late(app.pay, "A"))).ok
    assert app.paid == ["A"]


def test_check_sees_a_conflict_that_comes_after_a_siblings_call_in_doubt(memory, short_grace):
    app = App(memory, "async")

    @effect
    async def notify():
        await asyncio.sleep(0.02)
        raise ConnectionResetError

    with pytest.raises(EffectInDoubt):
        app.run(gathering(app, notify, lambda: app.pay("A")), {})
    assert check(gathering(app, notify, late(app.pay, "A"))).ok
    [stranded] = check(gathering(app, notify, late(app.pay, "B"))).stranded
    assert "calls charge with other arguments" in stranded.problems[0]


@pytest.mark.parametrize("first", ["A", "B"])
def test_a_new_call_waits_while_a_renamed_task_comes_to_its_record(memory, first):
    paid = []
    charge = effect(lambda row: paid.append(row), name="charge")

    def deploy(name, rows):
        @task(name=name)
        def settle(row):
            time.sleep(0.02 if row == first else 0.06)
            charge(row)

        def pay_all(state):
            for future in [settle(row) for row in rows]:
                future.result()
            interrupt("close?")

        return chain(memory, pay_all)

    deploy("settle", "A").invoke({}, thread())
    graph = deploy("settle_row", "BA")
    assert check(graph).ok
    graph.invoke(Command(resume=True), thread())
    assert paid == ["A", "B"]


def test_a_new_call_outwaits_a_gathered_one_that_waits_to_take_over_the_record(memory, short_grace):
    app = App(memory, "async")
    app.run(gathering(app, late(app.task(app.pay, name="settle"), "A")), {})
    renamed = app.task(app.pay, name="settle_row")
    app.answer(gathering(app, late(renamed, "A", seconds=0.1), lambda: renamed("B")), "close?")
    app.assert_done([*receipts("A", "B").values()], "AB")


def test_a_new_call_pauses_with_a_sibling_that_asks_before_it_comes_to_its_record(memory):
    paid = []
    charge = effect(lambda row: paid.append(row), name="charge")

    def deploy(name):
        settle = task(lambda row: interrupt(row) and charge(row), name=name)

        def pay_all(state):
            for future in [settle(row) for row in "BA"]:
                future.exception()

        return chain(memory, pay_all)

    def answer(graph, row):
        [id] = [asked.id for asked in memory.thread("t").interrupts if asked.value == row]
        graph.invoke(Command(resume={id: True}), thread())

    deploy("settle").invoke({}, thread())
    answer(deploy("settle"), "A")
    graph = deploy("settle_row")
    graph.invoke(None, thread())
    answer(graph, "B")
    assert paid == ["A"]
    answer(graph, "A")
    assert (paid, memory.thread("t").status) == (["A", "B"], "done")


@pytest.mark.parametrize("happened", [True, False])
def test_a_call_in_doubt_that_a_deploy_moves_stays_in_doubt_until_it_is_resolved(flat, happened):
    sent = []

    async def send(row):
        sent.append(row)
        if len(sent) == 1:
            raise ConnectionResetError
        return "sent again"

    def deploy(call):
        async def notify(state):
            return {"value": await call("A")}

        return flat.graph(notify)

    direct = flat.effect(send)
    with suppress(EffectInDoubt):
        flat.run(deploy(direct), {})
    moved = deploy(flat.task(direct))
    assert check(moved).ok
    with pytest.raises(EffectInDoubt) as doubt:
        flat.run(moved)
    flat.log.resolve(doubt.value.key, "sent" if happened else NOT_DONE)
    flat.run(moved)
    flat.assert_done("sent" if happened else "sent again", [])
    assert len(sent) == 2 - happened


def test_check_sees_a_conflict_inside_a_task_whose_sibling_has_paused(memory):
    paid = []
    charge = effect(lambda row: paid.append(row), name="charge")

    def deploy(row):
        @task
        def settle():
            time.sleep(0.03)
            charge(row)
            interrupt("close?")

        def pay_all(state):
            for future in [settle(), task(lambda: interrupt("also?"), name="ask")()]:
                future.exception()

        return chain(memory, pay_all)

    deploy("A").invoke({}, thread())
    assert check(deploy("A")).ok
    [stranded] = check(deploy("B")).stranded
    assert "calls charge with other arguments" in stranded.problems[0]
    assert paid == ["A"]
