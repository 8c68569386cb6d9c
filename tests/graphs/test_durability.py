"""With durability="exit", plain steps share a commit, and the log ends up with the same events."""

import pytest
from flows import State, thread, types_of

from foldline import END, NOT_DONE, START, Command, RunCancelled, StateGraph, effect, interrupt
from foldline.testing import Fault, Sandbox


def counter(log, steps, work=lambda n: None):
    def count(state):
        work(state["n"])
        return {"n": state["n"] + 1, "seen": [f"{state['n']:0100}"]}

    builder = StateGraph(State).add_node(count).add_edge(START, "count")
    return builder.add_conditional_edges("count", lambda s: "count" if s["n"] < steps else END).compile(log)


def test_every_step_is_logged_in_fewer_commits(log):
    graph = counter(log, 60)
    assert graph.invoke({"n": 0}, thread("exit"), durability="exit") == graph.invoke({"n": 0}, thread("sync"))
    assert types_of(log, "exit") == types_of(log, "sync")
    assert len([*graph.get_state_history(thread("exit"))]) == len([*graph.get_state_history(thread("sync"))])
    assert log.thread("exit").position < log.thread("sync").position / 4
    assert log.verify().ok


def test_the_steps_before_an_effect_or_a_pause_are_stored_first(memory):
    stored = []
    charge = effect(lambda: stored.append(memory.thread("t").values["n"]), name="charge")

    def work(n):
        if n == 3:
            charge()
        if n == 6:
            interrupt("go on?")

    graph = counter(memory, 9, work)
    graph.invoke({"n": 0}, thread(), durability="exit")
    assert (stored, memory.thread("t").values["n"]) == ([3], 6)
    assert graph.invoke(Command(resume=True), thread(), durability="exit")["n"] == 9


def test_a_cancel_meanwhile_keeps_the_steps_and_stops_the_next_call(memory):
    calls = []
    charge = effect(lambda: calls.append(1), name="charge")
    graph = counter(memory, 9, lambda n: memory.cancel("t") if n == 2 else n == 5 and charge())
    with pytest.raises(RunCancelled):
        graph.invoke({"n": 0}, thread(), durability="exit")
    assert (memory.thread("t").status, memory.thread("t").values["n"], calls) == ("cancelled", 5, [])
    assert memory.verify().ok


def test_the_steps_before_a_failure_are_kept(memory):
    with pytest.raises(ZeroDivisionError):
        counter(memory, 9, lambda n: 1 / (n - 4)).invoke({"n": 0}, thread(), durability="exit")
    assert memory.thread("t").values["n"] == 4


@pytest.mark.parametrize("kind", ["crash", "outage", "ctrl_c"])
def test_a_fault_at_any_point_repeats_no_call(kind):
    def run(sandbox: Sandbox):
        calls = {}

        def find(n):
            return calls.get(n, NOT_DONE)

        @effect(timeout=5, reconcile=find)
        def charge(n):
            assert n not in calls
            return calls.setdefault(n, "paid")

        graph = counter(sandbox.log, 9, lambda n: n % 4 == 3 and charge(n))
        output = sandbox.invoke(graph, {"n": 0}, thread(), durability="exit")
        assert (output["n"], len(output["seen"]), list(calls)) == (9, 9, [3, 7])

    run(clean := Sandbox())
    for at in range(len(clean.points)):
        run(Sandbox([Fault(at, kind)]))


def test_the_search_index_follows_waiting_steps_after_another_writer_got_in(memory):
    builder = StateGraph(State).add_node("pay", lambda state: {"value": "paid"})
    builder.add_node("ship", lambda state: memory.signal("t", "ping") and None)
    graph = builder.add_edge(START, "pay").add_edge("pay", "ship").compile(memory, search=["value"])
    graph.invoke({"value": "new"}, thread(), durability="exit")
    assert [len([*memory.threads(where={"value": value})]) for value in ("new", "paid")] == [0, 1]
    assert memory.verify().ok
