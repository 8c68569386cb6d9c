"""Duplicates, conflicts, and what a thread with unfinished business refuses."""

import pytest
from faults.marks import in_memory
from flows import Crash, chain, thread

import foldline
from foldline import Abort, Command, RequestConflict, ThreadBlocked, effect, interrupt


class Orders:
    def __init__(self, log, *later):
        self.charged, self.refunded, self.fault = [], [], None

        @effect(compensate=lambda receipt, n: self.refunded.append(n))
        def charge(n):
            self.charged.append(n)
            if self.fault:
                raise self.fault
            return f"receipt {n}"

        def pay(state):
            return {"value": charge(state["n"])}

        self.graph = chain(log, pay, *later)
        self.invoke = self.graph.invoke


def confirm(state):
    if not interrupt("keep it?"):
        raise Abort("not wanted")


def test_a_duplicate_gets_the_output_of_its_own_run_and_starts_nothing(log):
    orders = Orders(log)
    first = orders.invoke({"request_id": "r1", "n": 1}, thread())
    second = orders.invoke({"n": 2}, thread(request_id="r2"))
    assert orders.invoke({"n": 1, "request_id": "r1"}, thread()) == first
    assert orders.invoke({"n": 2}, thread(request_id="r2")) == second
    assert (orders.charged, log.thread("t").values["value"]) == ([1, 2], "receipt 2")


@pytest.mark.parametrize("other", [2, True, 1.0])
@in_memory
def test_a_request_id_with_other_input_is_a_conflict(log, other):
    orders = Orders(log)
    orders.invoke({"request_id": "r1", "n": 1}, thread())
    with pytest.raises(RequestConflict, match="r1"):
        orders.invoke({"request_id": "r1", "n": other}, thread())
    assert orders.charged == [1]


@in_memory
def test_a_duplicate_of_an_unfinished_run_goes_on_with_it(log):
    orders = Orders(log, confirm)
    asked = [orders.invoke({"request_id": "r1", "n": 1}, thread())["__interrupt__"][0].id for _ in "12"]
    assert asked[0] == asked[1]
    log.answer("t", asked[0], True)
    assert "__interrupt__" not in orders.invoke({"request_id": "r1", "n": 1}, thread())
    assert (orders.charged, log.thread("t").status) == ([1], "done")


@in_memory
def test_a_duplicate_of_an_aborted_run_is_never_told_that_it_succeeded(log):
    orders = Orders(log, confirm)
    orders.invoke({"request_id": "r1", "n": 1}, thread())
    with pytest.raises(Abort):
        orders.invoke(Command(resume=False), thread())
    for later in ({"request_id": "r1", "n": 1}, None):
        with pytest.raises(Abort, match="not wanted"):
            orders.invoke(later, thread())
    orders.invoke({"request_id": "r2", "n": 2}, thread())
    with pytest.raises(Abort, match="not wanted"):
        orders.invoke({"request_id": "r1", "n": 1}, thread())
    assert (orders.charged, orders.refunded) == ([1, 2], [1])


@in_memory
def test_a_duplicate_of_a_run_that_new_input_withdrew_is_never_told_that_it_succeeded(log):
    told = []
    notify = effect(
        lambda n: told.append(n), name="notify"
    )  # a run that has something to undo is not withdrawn
    graph = chain(log, lambda state: notify(state["n"]), confirm)
    graph.invoke({"request_id": "r1", "n": 1}, thread())
    graph.invoke({"request_id": "r2", "n": 2}, thread())
    with pytest.raises(foldline.FoldlineError, match="r1"):
        graph.invoke({"request_id": "r1", "n": 1}, thread())
    assert told == [1, 2]


@in_memory
def test_runs_without_a_request_id_are_never_duplicates(log):
    orders = Orders(log)
    for _ in "12":
        orders.invoke({"n": 1}, thread())
    assert orders.charged == [1, 1]
    assert [event.type for event in log.audit("t")].count("RunCompleted") == 2


def test_a_request_that_spans_threads_has_one_audit(log):
    orders = Orders(log)
    for name in "ab":
        orders.invoke({"request_id": "r1", "n": 1}, thread(name))
    assert [event.thread_id for event in log.audit("r1") if event.type == "RunStarted"] == ["a", "b"]


def test_an_abort_in_the_fifth_run_undoes_only_that_run(log):
    orders = Orders(log, confirm)
    for n in range(1, 5):
        orders.invoke({"n": n}, thread())
        orders.invoke(Command(resume=True), thread())
    orders.invoke({"n": 5}, thread())
    with pytest.raises(Abort):
        orders.invoke(Command(resume=False), thread())
    assert orders.refunded == [5]


def in_doubt(log):
    orders = Orders(log)
    orders.fault = Crash
    with pytest.raises(Crash):
        orders.invoke({"n": 1}, thread())
    return orders.graph


def compensating(log):
    orders = Orders(log)
    orders.invoke({"n": 1}, thread())
    log.cancel("t")
    return orders.graph


def in_a_step_with_an_effect(log):
    charge = effect(lambda: 1, name="charge")

    def pay(state):
        interrupt(charge())

    graph = chain(log, pay)
    graph.invoke({}, thread())
    return graph


@pytest.mark.parametrize("situation", [in_doubt, compensating, in_a_step_with_an_effect])
def test_new_input_a_fork_and_as_node_are_refused_over_unfinished_business(log, situation):
    graph = situation(log)
    events, first = log.audit("t"), list(graph.get_state_history(thread()))[-1]
    for change in (
        lambda: graph.invoke({"n": 2}, thread()),
        lambda: graph.start({"n": 2}, thread()),
        lambda: graph.invoke(None, first.config),
        lambda: graph.update_state(thread(), {"n": 2}, as_node="pay"),
    ):
        with pytest.raises(ThreadBlocked):
            change()
    assert log.audit("t") == events


def test_ids_and_keys_that_nearly_agree_are_distinct(log):
    names = ["order", "Order", "order ", "ordér", "orde\u0301r", "a/b", "..", "../order", "订单", "%", "_"]
    charged = []
    charge = effect(charged.append, name="charge", key=lambda name: name)

    def pay(state):
        charge(state["request_id"])

    graph = chain(log, pay)
    for name in names:
        graph.invoke({"request_id": name}, thread(name))
    assert charged == names
    assert sorted(each.thread_id for each in log.threads()) == sorted(names)
    for name in names:
        assert log.thread(name).values["request_id"] == name
        assert {event.thread_id for event in log.audit(name)} == {name}
