"""Sending and receiving signals, on every log."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from faults.marks import in_memory
from flows import Declined, State, chain, side_by_side, thread, types_of

import foldline
from foldline import (
    END,
    START,
    Command,
    InterruptTimeout,
    InvalidAnswer,
    InvalidArgument,
    LimitExceeded,
    NotFound,
    OutsideRun,
    RetryPolicy,
    StateConflict,
    StateGraph,
    ThreadErased,
    Worker,
    interrupt,
    receive,
    task,
)
from foldline.testing import Sandbox


def paid(state):
    return {"seen": [receive("paid").value]}


def again(state):
    return paid(state)


def asks(state):
    interrupt("go on?")


def waiting(log, thread_id="t"):
    return [signal.value for signal in log.thread(thread_id).signals]


def looping(log, node):
    """Runs the node until it has seen None."""
    builder = StateGraph(State).add_node("node", node).add_edge(START, "node")
    builder.add_conditional_edges("node", lambda state: END if state["value"] is None else "node")
    return builder.compile(checkpointer=log)


def test_a_signal_wakes_a_thread_for_a_worker(log):
    graph = chain(log, lambda state: {"value": receive("paid", "cancelled")})
    assert graph.invoke({}, thread())["__interrupt__"][0].value == {"signals": ["cancelled", "paid"]}
    assert log.thread("t").awaits[0].signals == ["cancelled", "paid"]
    log.signal("t", "other", 0)
    assert (log.thread("t").status, Worker(graph).run_due()) == ("waiting", 0)
    assert log.signal("t", "paid", {"ref": (1, 2)}, id="evt-1", actor="psp")
    assert (log.thread("t").status, Worker(graph).run_due()) == ("ready", 1)
    got = log.result("t", timeout=0)["value"]
    assert (got.name, got.value, got.id, got.actor) == ("paid", {"ref": (1, 2)}, "evt-1", "psp")
    assert got.at == next(event.at for event in log.audit("t") if event.actor == "psp")
    assert waiting(log) == [0]
    assert log.verify().ok


def test_signals_that_come_before_the_thread_are_kept_in_order(log):
    for number in range(3):
        log.signal("t", "paid", number)
    assert [(each.thread_id, each.status) for each in log.threads()] == [("t", "waiting")]
    assert chain(log, paid, again).invoke({}, thread())["seen"] == [0, 1]
    assert waiting(log) == [2]


def test_a_repeated_id_changes_nothing_even_after_the_end(log):
    graph = chain(log, paid, again)
    assert [log.signal("t", "paid", n, id="a") for n in (1, 2)] == [True, False]
    graph.invoke({}, thread())
    assert not log.signal("t", "paid", 3, id="a")
    assert log.signal("other", "paid", 4, id="a")
    log.signal("t", "paid", 5, id="b")
    assert graph.invoke(None, thread())["seen"] == [1, 5]
    assert not log.signal("t", "paid", 6, id="b")


def test_senders_who_race_lose_nothing_and_repeat_nothing(durable_url, race):
    def send():
        with foldline.connect(durable_url) as log:
            return sum(log.signal("t", "paid", n, id=n) for n in range(8))

    with foldline.connect(durable_url) as log:
        assert sum(race(send, send)) == 8
        assert waiting(log) == [*range(8)]


def test_a_signal_that_comes_while_the_node_runs_is_not_missed(log):
    sent = []

    def late(state):
        if not sent:
            sent.append(log.signal("t", "paid", 1))
        return paid(state)

    assert chain(log, late).invoke({}, thread())["seen"] == [1]


def test_a_poll_sees_what_came_during_the_node_and_never_pauses(log):
    runs = []

    def polls(state):
        runs.append(receive("paid", timeout=0, default=None))
        log.signal("t", "paid", 1)
        return {"value": receive("paid", timeout=0, default=None).value}

    assert (chain(log, polls).invoke({}, thread())["value"], runs) == (1, [None])


@in_memory
def test_an_empty_poll_stays_empty_when_the_node_runs_again(log):
    def polls(state):
        first = receive("paid", timeout=0, default="none")
        return {"seen": [first, receive("paid").value]}

    graph = chain(log, polls)
    graph.invoke({}, thread())
    log.signal("t", "paid", 1)
    assert graph.invoke(None, thread())["seen"] == ["none", 1]


@pytest.mark.parametrize(("sent_after", "seen", "left"), [(59, [1], []), (61, ["late"], [1])])
def test_a_signal_and_a_deadline_have_one_winner_however_late_the_worker(sent_after, seen, left):
    def waits(state):
        signal = receive("paid", timeout=60, default=None)
        return {"seen": [signal.value if signal else "late"]}

    sandbox = Sandbox()
    graph = chain(sandbox.log, waits)
    sandbox.invoke(graph, {}, thread())
    sandbox.clock.advance(sent_after)
    sandbox.log.signal("t", "paid", 1)
    sandbox.clock.advance(100)
    sandbox.advance(0, graph)
    assert (sandbox.log.result("t", 0)["seen"], waiting(sandbox.log)) == (seen, left)


@in_memory
def test_without_a_default_the_deadline_raises(log):
    with pytest.raises(InterruptTimeout, match="no signal paid came to node"):
        chain(log, lambda state: receive("paid", timeout=0)).invoke({}, thread())


@in_memory
def test_two_nodes_never_get_the_same_signal(log):
    graph = side_by_side(log, paid, again)
    graph.invoke({}, thread())
    log.signal("t", "paid", 1)
    Worker(graph).run_due()
    assert (log.thread("t").status, len(log.thread("t").awaits)) == ("waiting", 1)
    log.signal("t", "paid", 2)
    assert sorted(graph.invoke(None, thread())["seen"]) == [1, 2]


@in_memory
@pytest.mark.parametrize("in_task", [False, True])
def test_a_retry_gets_the_same_signal(log, in_task):
    seen, policy = [], RetryPolicy(initial_interval=0, jitter=False, retry_on=Declined)

    def flaky(state):
        seen.append(receive("paid").value)
        if len(seen) < 3:
            raise Declined

    subtask = task(flaky, retry_policy=policy)
    for number in (1, 2):
        log.signal("t", "paid", number)
    node = (lambda state: subtask({}).result()) if in_task else flaky
    chain(log, node, retry_policy=policy).invoke({}, thread())
    assert (seen, waiting(log)) == ([1, 1, 1], [2])


@in_memory
def test_a_fork_receives_again_what_was_consumed_after_its_checkpoint(log):
    def third(state):
        return paid(state)

    graph = chain(log, paid, again, third)
    for number in (1, 2):
        log.signal("t", "paid", number)
        graph.invoke({} if number == 1 else None, thread())
    log.signal("t", "paid", 3)
    graph.invoke(None, thread())
    before = next(state for state in graph.get_state_history(thread()) if state.next == ("again",))
    assert graph.invoke(None, before.config)["seen"] == [1, 2, 3]
    assert waiting(log) == []
    assert log.verify().ok


def receives_then_asks(state):
    signal = receive("paid")
    interrupt("sure?")
    return {"seen": [signal.value]}


@task
def receives_in_a_task():
    return receive("paid").value


@in_memory
@pytest.mark.parametrize(
    ("changed", "seen", "left"),
    [
        (lambda state: None, [], [1, 2]),
        (lambda state: {"seen": [receive("paid", "refused").value]}, [1], [2]),
        (lambda state: {"seen": [receives_in_a_task().result(), receive("paid").value]}, [2, 1], []),
        (lambda state: {"seen": [receives_in_a_task().result(), receives_in_a_task().result()]}, [2, 1], []),
    ],
)
def test_a_changed_node_loses_no_signal(log, changed, seen, left):
    def graph_of(node):
        return StateGraph(State).add_node("node", node).add_edge(START, "node").compile(checkpointer=log)

    for number in (1, 2):
        log.signal("t", "paid", number)
    graph_of(receives_then_asks).invoke({}, thread())
    assert graph_of(changed).invoke(Command(resume=True), thread())["seen"] == seen
    assert waiting(log) == left


@in_memory
@pytest.mark.parametrize("in_subgraph", [False, True])
def test_the_loser_of_a_race_gives_its_signal_back(log, in_subgraph):
    taken = threading.Event()

    def slow(state):
        receive("paid")
        taken.set()
        interrupt("sure?")

    def tells(state):
        taken.set()
        interrupt("sure?")

    builder = StateGraph(State).add_node("slow", chain(None, paid, tells) if in_subgraph else slow)
    builder.add_node("quick", lambda state: {"n": int(taken.wait(5))}).add_node(again)
    builder.add_edge(START, "slow").add_edge(START, "quick").add_edge(["slow", "quick"], "again", any=True)
    log.signal("t", "paid", 1)
    assert builder.compile(checkpointer=log).invoke({}, thread()) == {"n": 1, "seen": [1]}


@in_memory
@pytest.mark.parametrize("drop", ["input", "edit", "cancel"])
def test_a_step_that_is_dropped_gives_its_signal_back(log, drop):
    graph = chain(log, receives_then_asks, asks)
    log.signal("t", "paid", 1)
    graph.invoke({}, thread())
    assert waiting(log) == []
    if drop == "input":
        graph.start({}, thread())
    elif drop == "edit":
        graph.update_state(thread(), {"n": 1}, as_node="receives_then_asks")
    else:
        log.cancel("t")
    assert waiting(log) == [1]


@in_memory
def test_a_subgraph_receives_across_its_steps(log):
    graph = StateGraph(State).add_node("inner", chain(None, paid, again)).add_edge(START, "inner")
    graph = graph.compile(checkpointer=log)
    graph.invoke({}, thread())
    for number in (1, 2):
        log.signal("t", "paid", number)
        assert Worker(graph).run_due() == 1
    assert (log.result("t", 0)["seen"], waiting(log)) == ([1, 2], [])


def test_the_async_forms(log):
    async def node(state):
        return paid(state)

    async def main():
        graph = chain(log, node)
        await graph.astart({}, thread())
        async with Worker(graph):
            result = asyncio.create_task(log.aresult("t", timeout=20))
            await log.asignal("t", "paid", 1)
            return await result

    assert asyncio.run(main()) == {"seen": [1]}


@in_memory
def test_what_a_thread_keeps_does_not_grow_with_its_signals_and_deadlines(log):
    def node(state):
        receive("nothing", timeout=0, default=None)
        return {"value": receive("tick").value}

    def size_after(numbers):
        for number in numbers:
            log.signal("t", "tick", 0, id=number)
        graph.invoke(None, thread())
        return len(log.event_store.envelope.snapshot(log.event_store.load("t").thread))

    graph = looping(log, node)
    graph.invoke({}, thread())
    assert size_after(range(300)) + 8 > size_after(range(300, 900))
    assert not log.signal("t", "tick", 0, id=7)


@in_memory
def test_a_signal_that_nothing_could_receive_is_refused(log):
    graph = chain(log, paid)
    for id in ("done", "cancelled", "erased"):
        graph.start({}, thread(id))
    log.signal("done", "paid")
    graph.invoke(None, thread("done"))
    log.cancel("cancelled")
    log.erase("erased")
    for id in ("done", "cancelled"):
        with pytest.raises(StateConflict, match=f"thread {id} is {id}, so nothing can receive"):
            log.signal(id, "paid")
    with pytest.raises(ThreadErased):
        log.signal("erased", "paid")
    with pytest.raises(NotFound, match="no thread typo"):
        log.signal("typo", "paid", create=False)
    assert log.counts()["waiting"] == 0


@in_memory
def test_the_inbox_is_bounded_and_a_refused_signal_can_be_sent_again(log):
    for number in range(1000):
        log.signal("t", "paid", number)
    with pytest.raises(LimitExceeded, match="1,000 signals that it has not received"):
        log.signal("t", "paid", "more", id="more")
    chain(log, paid, asks).invoke({}, thread())
    assert log.signal("t", "paid", "more", id="more")
    with pytest.raises(LimitExceeded, match="bytes"):
        log.signal("u", "paid", "x" * 2**20)


@in_memory
def test_mistakes_are_named(log):
    with pytest.raises(OutsideRun, match="only be used in a node"):
        receive("paid")
    with pytest.raises(OutsideRun, match="needs a log"):
        chain(None, paid).invoke({})
    for call, message in [
        (lambda: receive(), "at least one signal"),
        (lambda: receive(["a", "b"]), "must be text"),
        (lambda: receive("a", default=1), "needs a timeout"),
        (lambda: receive("a", timeout=-1), "timeout"),
        (lambda: log.signal("t", ""), "cannot be empty"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            chain(log, lambda state, call=call: call()).invoke({}, thread())
    id = chain(log, paid).invoke({}, thread("u"))["__interrupt__"][0].id
    with pytest.raises(InvalidAnswer, match="waits for a signal"):
        log.answer("u", id, 1)


def test_a_signal_commits_or_rolls_back_with_the_applications_transaction(tmp_path):
    with foldline.connect(f"sqlite:///{tmp_path}/log.db") as log:
        chain(log, paid).invoke({}, thread())
        db = sqlite3.connect(tmp_path / "log.db")
        for value, end in ((1, db.rollback), (2, db.commit)):
            db.execute("BEGIN")
            assert log.signal("t", "paid", value, id="same", tx=db)
            end()
        db.close()
        assert (waiting(log), log.thread("t").status) == ([2], "ready")


@in_memory
def test_the_audit_shows_who_sent_it_and_which_node_took_it(log):
    graph = chain(log, paid)
    graph.invoke({}, thread())
    log.signal("t", "paid", {"ref": 1}, actor="psp")
    graph.invoke(None, thread())
    sent, received = (event for event in log.audit("t") if event.type.startswith("Signal"))
    assert (sent.actor, sent.data["value"], received.node) == ("psp", {"ref": 1}, "paid")
    assert types_of(log)[-1] == "RunCompleted"


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_one_transaction_starts_a_thread_and_signals_it_twice(fresh_url, kind):
    url = fresh_url(kind)
    with foldline.connect(url) as log:
        graph = chain(log, paid, again)
        db = sqlite3.connect(url.removeprefix("sqlite:///")) if kind == "sqlite" else psycopg.connect(url)
        for values, end in (("ab", db.rollback), ("cd", db.commit)):
            db.execute("BEGIN" if kind == "sqlite" else "SELECT 1")
            graph.start({}, thread(), tx=db)
            for number, value in enumerate(values):
                assert log.signal("t", "paid", value, id=number, tx=db)
            end()
        db.close()
        assert graph.invoke(None, thread())["seen"] == ["c", "d"]
        assert log.verify().ok


@in_memory
def test_a_stream_of_signals_does_not_use_up_the_recursion_limit(log):
    for value in [*range(30), None]:
        log.signal("t", "tick", value)
    graph = looping(log, lambda state: {"value": receive("tick").value, "seen": [0]})
    assert len(graph.invoke({}, thread() | {"recursion_limit": 5})["seen"]) == 31
    polls = looping(log, lambda state: {"value": receive("tick", timeout=0, default=0)})
    with pytest.raises(foldline.GraphRecursionError):
        polls.invoke({}, thread("u") | {"recursion_limit": 5})


def test_a_node_is_never_given_a_signal_whose_commit_then_fails(fresh_url, monkeypatch):
    """The sender shares the running thread's session, whose fold is ahead of the log during a commit."""
    running, writing, looked = threading.Event(), threading.Event(), threading.Event()

    def node(state):
        receive("first")
        running.set()
        assert writing.wait(10)
        try:
            return paid(state)
        finally:
            looked.set()

    def refusing(appends):
        monkeypatch.undo()
        writing.set()
        assert looked.wait(10)
        raise foldline.LogError("the disk is full")

    with foldline.connect(fresh_url("sqlite")) as log, ThreadPoolExecutor() as pool:
        log.signal("t", "first")
        result = pool.submit(chain(log, node).invoke, {}, thread())
        assert running.wait(10)
        monkeypatch.setattr(log.event_store.backend, "append", refusing)
        with pytest.raises(foldline.LogError, match="disk is full"):
            log.signal("t", "paid", 1)
        assert result.result()["__interrupt__"][0].value == {"signals": ["paid"]}


@pytest.mark.parametrize("others", [0, 3, 40])
@pytest.mark.parametrize("replaced", [False, True])
def test_a_sender_to_a_large_thread_takes_in_what_others_did_meanwhile(durable_url, others, replaced):
    large = "x" * 50_000
    with foldline.connect(durable_url) as log, foldline.connect(durable_url) as other:
        log.signal("t", "paid", large, id="first")
        if replaced:
            other.delete_thread("t")
        for n in range(others):
            other.signal("t", "paid", n, id=n)
        assert log.signal("t", "paid", 0, id=0) is (others == 0)
        assert log.signal("t", "paid", "last", id="last")
        assert waiting(other) == [large] * (not replaced) + [*range(others or 1), "last"]
        assert log.verify().ok
