"""Old and new code on one log: rolling deploys, rollbacks, patches and migrations of the state."""

import operator
import sqlite3
from typing import Annotated, TypedDict

import pytest
from faults.processes import Child, until
from flows import thread

import foldline
from foldline import START, Command, Queue, StateGraph, ThreadBlocked, Worker, effect, interrupt, patched
from foldline.testing import VirtualClock


class Order(TypedDict, total=False):
    path: Annotated[list[str], operator.add]
    pauses: bool


def release(log, *nodes, **options):
    def node(name):
        def run(state):
            if name == "approve" and state.get("pauses"):
                interrupt("Approve?")
            return {"path": [name]}

        return name, run

    builder = StateGraph(Order).add_sequence([node(name) for name in nodes])
    return builder.add_edge(START, nodes[0]).compile(log, name="orders", **options)


OLD, NEW = ("approve", "pay"), ("approve", "fraud", "pay")


def path(log, name):
    return tuple(log.thread(name).values.get("path", ()))


def approve(log, name):
    log.answer(name, log.thread(name).interrupts[0].id, True)


@pytest.fixture
def memory():
    with foldline.connect("memory:") as log:
        log.event_store.clock = VirtualClock()
        yield log


@pytest.mark.parametrize("queue", [None, Queue("jobs", concurrency=2)])
def test_an_old_worker_leaves_the_runs_of_a_newer_shape(log, queue):
    old, new = release(log, *OLD), release(log, *NEW)
    old.start({}, thread("before"), queue=queue)
    old.start({"pauses": True}, thread("paused"), queue=queue)
    new.start({}, thread("after"), queue=queue)
    assert Worker(old).run_due() == 2
    assert [run.thread_id for run in log.left_runs()] == ["after"]
    assert [(each.threads, each.left) for each in log.versions()] == [(1, 0), (1, 1)]
    assert log.verify().ok
    approve(log, "paused")
    assert Worker(new).run_due() == 2
    assert [path(log, name) for name in ("before", "paused", "after")] == [OLD, NEW, NEW]
    assert not list(log.left_runs()) and not log.versions()


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_no_order_skips_a_new_check_between_old_and_new_processes(fresh_url, kind):
    url = fresh_url(kind)

    def work(nodes):
        Worker(release(foldline.connect(url), *nodes)).run()

    foldline.connect(url).close()
    workers = [Child(work, OLD)]
    try:
        with foldline.connect(url) as log:
            release(log, *OLD).start({}, thread("first"))
            until(lambda: log.counts()["done"] == 1)
            new = release(log, *NEW)
            for number in range(10):
                new.start({}, thread(f"o{number}"))
            until(lambda: len(list(log.left_runs())) == 10)
        workers.append(Child(work, NEW))
        with foldline.connect(url) as log:
            new = release(log, *NEW)
            for number in range(10, 30):
                new.start({}, thread(f"o{number}"))
            until(lambda: log.counts()["done"] == 31)
            assert {path(log, f"o{number}") for number in range(30)} == {NEW}
    finally:
        for worker in workers:
            worker.kill()


def test_a_run_started_in_the_applications_transaction_is_left_too(fresh_url):
    url = fresh_url("sqlite")
    with foldline.connect(url) as log:
        old = Worker(release(log, *OLD))
        release(log, *OLD).invoke({}, thread("before"))
        db = sqlite3.connect(url.removeprefix("sqlite:///"))
        with db:
            db.execute("BEGIN")
            release(log, *NEW).start({}, thread("t"), db)
        db.close()
        assert old.run_due() == 0
        Worker(release(log, *NEW)).run_due()
        assert path(log, "t") == NEW


def test_a_graph_whose_parts_come_in_another_order_is_the_same_code(memory):
    def built(names):
        builder = StateGraph(Order)
        for name in names:
            builder.add_node(name, lambda state: None).add_edge(START, name)
        return builder.compile(memory)

    first = Worker(built("ab"))
    built("ab").invoke({}, thread("before"))
    built("ba").start({}, thread("t"))
    assert first.run_due() == 1


@pytest.mark.parametrize("queue", [None, Queue("jobs")])
@pytest.mark.parametrize("versions", [({}, {}), ({"version": 1}, {"version": 2})])
def test_a_rollback_is_reported_until_the_runs_are_handed_back(memory, versions, queue):
    old, new = release(memory, *OLD, **versions[0]), release(memory, *NEW, **versions[1])
    old.invoke({}, thread("before"))
    new.start({}, thread("ready"), queue=queue)
    new.invoke({"pauses": True}, thread("waiting"))
    alerts = foldline.Alerts(memory, lambda alert: None)
    assert Worker(old).run_due() == 0 and not alerts.check()
    memory.event_store.clock.advance(61)
    assert [(alert.rule, alert.thread_id) for alert in alerts.check()] == [("left", "ready")]
    assert not alerts.check()
    report = foldline.check(old)
    assert {each.thread_id for each in report.stranded} == {"ready", "waiting"}
    assert all("hand-back" in each.problems[-1] for each in report.stranded)

    assert sorted(foldline.hand_back(old, actor="ops").changed) == ["ready", "waiting"]
    assert foldline.check(old).ok and not list(memory.left_runs()) and memory.verify().ok
    approve(memory, "waiting")
    assert Worker(old).run_due() == 2
    assert path(memory, "ready") == path(memory, "waiting") == OLD
    assert [each.actor for each in memory.audit("ready") if each.type == "HandedBack"] == ["ops"]


def test_a_lower_version_never_advances_a_run(memory):
    old, new = release(memory, *OLD, version=1), release(memory, *OLD, version=2)
    new.invoke({"pauses": True}, thread("t"))
    position = memory.thread("t").position
    for attempt in (
        lambda: old.invoke(Command(resume=True), thread("t")),
        lambda: old.invoke(None, thread("t")),
        lambda: old.update_state(thread("t"), {"pauses": False}),
        lambda: release(memory, *OLD).invoke(Command(resume=True), thread("t")),
    ):
        with pytest.raises(ThreadBlocked, match="version 2"):
            attempt()
    assert memory.thread("t").position == position
    new.invoke(Command(resume=True), thread("t"))
    assert old.invoke({"pauses": False}, thread("t"))["path"] == [*OLD, *OLD]  # a new run is anybody's


def test_a_run_that_newer_code_advances_just_before_the_claim_is_not_failed(memory, monkeypatch):
    old, new = release(memory, *OLD, version=1), release(memory, *OLD, version=2)
    old.start({"pauses": True}, thread("t"))
    resumption = old.resumption

    def overtaken(*args):
        monkeypatch.undo()
        run = resumption(*args)
        new.invoke(None, thread("t"))
        approve(memory, "t")
        return run

    monkeypatch.setattr(old, "resumption", overtaken)
    Worker(old).run_due()
    assert memory.thread("t").status == "ready" and [run.thread_id for run in memory.left_runs()] == ["t"]


def test_a_higher_version_may_go_back_to_an_older_shape(memory):
    release(memory, *OLD, version=1).invoke({}, thread("first"))
    release(memory, *NEW, version=2).start({}, thread("t"))
    assert Worker(release(memory, *OLD, version=3)).run_due() == 1


@pytest.mark.parametrize(
    "options", [{"version": 0}, {"version": "2"}, {"version": 1, "migrations": {2: dict}}]
)
def test_bad_versions_are_refused(memory, options):
    with pytest.raises(foldline.InvalidGraph, match="version"):
        release(memory, *OLD, **options)


def test_patched_is_false_only_where_older_code_has_passed(memory):
    calls = []

    @effect
    def pay(how):
        calls.append(how)

    def build(node):
        def later(state):
            return {"path": [f"later {patched('fees')}"]} if node is new else None

        builder = StateGraph(Order).add_sequence([("pay", node), later])
        return builder.add_edge(START, "pay").compile(memory)

    def old(state):
        interrupt("first")
        pay("plain")
        interrupt("second")

    def new(state):
        interrupt("first")
        pay("with fees" if patched("fees") else "plain")
        interrupt("second")
        return {"path": [f"again {patched('fees')}"]}

    for name in ("passed", "before"):
        build(old).invoke({}, thread(name))
    build(old).invoke(Command(resume=1), thread("passed"))
    assert foldline.check(build(new)).ok
    build(new).invoke(Command(resume=1), thread("before"))
    for name in ("passed", "before"):
        build(new).invoke(Command(resume=2), thread(name))
        assert foldline.replay(build(new), name).ok
    assert calls == ["plain", "with fees"]
    assert path(memory, "passed") == ("again False", "later False")
    assert path(memory, "before") == ("again True", "later True")


class Dollars(TypedDict, total=False):
    amount: float
    notes: Annotated[list[str], operator.add]


class Cents(TypedDict, total=False):
    cents: int
    notes: Annotated[list[str], operator.add]


def to_cents(state):
    amount = state.pop("amount")
    return state | {"cents": round(amount * 100)}


def in_dollars(log, sibling=None):
    builder = StateGraph(Dollars).add_node("ask", lambda state: {"notes": [interrupt("Pay?")]})
    builder.add_node("side", lambda state: sibling).add_edge(START, "side")
    return builder.add_edge(START, "ask").compile(log)


def in_cents(log, migration=to_cents):
    builder = StateGraph(Cents).add_node("ask", lambda state: {"notes": [interrupt("Pay?")]})
    builder.add_node("side", lambda state: None).add_edge(START, "side")
    return builder.add_edge(START, "ask").compile(log, version=2, migrations={2: migration})


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(
    ("sibling", "expected"),
    [
        (None, {"cents": 150, "notes": ["a", "yes"]}),
        ({"notes": ["side"]}, {"cents": 150, "notes": ["a", "yes", "side"]}),
        ({"amount": 2.0}, {"cents": 200, "notes": ["a", "yes"]}),
    ],
)
def test_a_waiting_thread_is_migrated_once_and_keeps_its_question(memory, eager, sibling, expected):
    in_dollars(memory, sibling).invoke({"amount": 1.5, "notes": ["a"]}, thread("t"))
    new, (question,) = in_cents(memory), memory.thread("t").interrupts
    assert foldline.check(new).ok
    if eager:
        assert [foldline.migrate_state(new).changed for _ in range(2)] == [["t"], []]
        assert (memory.thread("t").status, memory.thread("t").values["cents"]) == (
            "waiting",
            expected["cents"],
        )
    memory.answer("t", question.id, "yes")
    Worker(new).run_due()
    assert memory.thread("t").values == expected
    comments = [each.comment for each in memory.audit("t") if each.type == "StateUpdated"]
    assert comments == ["migrated from version 0 to 2"] and memory.verify().ok


def test_queued_input_finished_threads_and_forks_are_migrated_and_new_threads_are_not(memory):
    old, new = in_dollars(memory), in_cents(memory)
    old.start({"amount": 1.0}, thread("queued"), queue=Queue("jobs"))
    old.invoke({"amount": 2.0}, thread("done"))
    earlier = old.get_state(thread("done")).config
    old.invoke(Command(resume="yes"), thread("done"))
    new.start({"cents": 3}, thread("new"))
    Worker(new).run_due()
    assert [memory.thread(name).values["cents"] for name in ("queued", "new")] == [100, 3]
    assert new.invoke({"notes": ["more"]}, thread("done"))["cents"] == 200
    assert new.invoke(None, earlier)["cents"] == 200


@pytest.mark.parametrize("sibling", [None, {"notes": ["side"]}, {"amount": 2.0}])
@pytest.mark.parametrize("edit", [False, True])
def test_a_fork_from_any_checkpoint_is_migrated_exactly_once(memory, sibling, edit):
    def times_100(state):
        return {**state, "cents": round(state.get("amount", 0) * 100), "amount": 0}

    in_dollars(memory, sibling).invoke({"amount": 2.0}, thread("t"))
    new = in_cents(memory, times_100)
    new.invoke(Command(resume="yes"), thread("t"))
    history = list(new.get_state_history(thread("t")))
    assert [state.metadata["source"] for state in history] == ["loop", "update", "loop", "input"]
    for state in history[1:]:
        start = new.update_state(state.config, {"notes": ["edited"]}) if edit else state.config
        assert new.invoke(None, start)["cents"] == 200


def test_a_migration_that_fails_changes_nothing(memory):
    in_dollars(memory).invoke({"amount": 1.5}, thread("t"))
    broken = in_cents(memory, lambda state: None)
    assert "must return the whole state" in foldline.check(broken).stranded[0].problems[0]
    assert "must return the whole state" in foldline.migrate_state(broken).failed["t"]
    approve(memory, "t")
    Worker(broken).run_due()
    assert (memory.thread("t").status, memory.thread("t").values["amount"]) == ("failed", 1.5)
    memory.retry("t")
    Worker(in_cents(memory)).run_due()
    assert memory.thread("t").values["cents"] == 150


def test_older_code_gives_no_input_to_a_migrated_state_until_it_is_handed_back(memory):
    old, new = in_dollars(memory), in_cents(memory)
    new.invoke({"cents": 500}, thread("t"))
    new.invoke(Command(resume="yes"), thread("t"))
    with pytest.raises(ThreadBlocked, match="schema of version 2"):
        old.start({"amount": 7.0}, thread("t"))
    memory.hand_back("t")
    assert old.invoke({"amount": 7.0}, thread("t"))["amount"] == 7.0
