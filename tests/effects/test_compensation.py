"""Undoing a run."""

import pytest
from flows import Declined, chain, thread

import foldline
from foldline import NOT_DONE, Abort, Command, EffectInDoubt, effect, effect_key, interrupt


class Shop:
    def __init__(self):
        self.undone, self.refuse = [], None

        def refund(result, item):
            if self.refuse:
                raise self.refuse
            self.undone.append((result, item, effect_key()))

        @effect(key=lambda item: item, compensate=refund, fails_on=Declined)
        def buy(item):
            return item.upper()

        def order(state):
            return {"value": [buy(f"a{state['n']}"), buy(f"b{state['n']}")]}

        self.order = order


def confirm(state):
    if not interrupt("keep it?"):
        raise Abort("not wanted")


def test_abort_undoes_only_its_own_run_newest_first(log):
    shop = Shop()
    graph = chain(log, shop.order, confirm)
    graph.invoke({"n": 1}, thread())
    graph.invoke(Command(resume=True), thread())
    graph.invoke({"n": 2}, thread())
    with pytest.raises(Abort, match="not wanted"):
        graph.invoke(Command(resume=False), thread())
    assert shop.undone == [("B2", "b2", "b2:undo"), ("A2", "a2", "a2:undo")]
    assert log.thread("t").status == "cancelled"
    with pytest.raises(foldline.EffectConflict, match="compensated"):
        graph.invoke({"n": 2}, thread("other"))


def test_only_a_node_that_asks_for_it_is_compensated_when_it_fails(log):
    def notify(state):
        raise ValueError("no address")

    shop = Shop()
    with pytest.raises(ValueError, match="no address"):
        chain(log, shop.order, notify).invoke({"n": 1}, thread("kept"))
    assert (log.thread("kept").status, shop.undone) == ("failed", [])
    with pytest.raises(ValueError, match="no address"):
        chain(log, shop.order, notify, on_failure="compensate").invoke({"n": 2}, thread("undone"))
    assert (log.thread("undone").status, len(shop.undone)) == ("cancelled", 2)


def test_a_finished_run_is_cancelled_and_a_failed_compensation_is_continued(log):
    shop = Shop()
    graph = chain(log, shop.order)
    graph.invoke({"n": 1}, thread())
    log.cancel("t", actor="li")
    assert log.thread("t").status == "compensating"
    shop.refuse = Declined("closed")
    with pytest.raises(foldline.CompensationFailed, match="closed"):
        graph.invoke(None, thread())
    assert log.thread("t").status == "failed"
    shop.refuse = None
    graph.invoke(None, thread())
    assert [item for _, item, _ in shop.undone] == ["b1", "a1"]
    assert log.thread("t").status == "cancelled"


def test_a_result_that_another_run_reused_is_left_to_a_person(log):
    shop = Shop()
    graph = chain(log, shop.order)
    graph.invoke({"n": 1}, thread())
    graph.invoke({"n": 1}, thread("other"))
    log.cancel("t")
    with pytest.raises(EffectInDoubt, match="thread other reused"):
        graph.invoke(None, thread())
    log.resolve("b1:undo", NOT_DONE)
    with pytest.raises(EffectInDoubt):
        graph.invoke(None, thread())
    log.resolve("a1:undo", "kept")
    graph.invoke(None, thread())
    assert [item for _, item, _ in shop.undone] == ["b1"]
    assert log.thread("t").status == "cancelled"
