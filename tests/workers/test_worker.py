import asyncio
import sqlite3
import sys
import threading
from collections import Counter
from contextlib import closing
from unittest.mock import Mock

import pytest
from faults.processes import until
from flows import State, chain, thread, types_of

import foldline
from foldline import NOT_DONE, EffectInDoubt, InvalidArgument, effect, interrupt
from foldline.worker import Worker


def count(state):
    return {"n": state.get("n", 0) + 1}


def ask(state):
    return {"value": interrupt("go?")}


def statuses(log):
    return Counter(each.status for each in log.threads())


def test_a_worker_runs_what_is_started_answered_due_and_scheduled(log):
    def nap(state):
        foldline.sleep(0.05)

    graph = chain(log, ask, nap, count)
    ticks = chain(log, count, name="ticks")
    with Worker(graph, ticks):
        graph.start({"n": 1}, thread())
        (question,) = until(lambda: log.thread("t").interrupts)
        log.answer("t", question.id, "yes")
        ticks.schedule("soon", {}, every=0.05)
        until(lambda: log.thread("t").status == "done" and list(log.threads("done", graph="ticks")))
    assert log.thread("t").values == {"n": 2, "value": "yes", "seen": []}
    assert log.verify().ok


def test_a_run_gets_the_config_and_context_that_it_was_started_with(memory):
    def look(state, config, runtime):
        return {"value": (config["configurable"]["user"], runtime.context)}

    graph = chain(memory, look)
    graph.start({}, thread(user="li"), context={"region": "eu"})
    assert Worker(graph).run_due() == 1
    assert memory.thread("t").values["value"] == ("li", {"region": "eu"})


def test_a_worker_leaves_other_graphs_failures_and_breakpoints_alone(memory):
    def fail(state):
        calls.append(1)
        raise ValueError("no stock")

    calls = []
    failing, other = chain(memory, fail), chain(memory, count, name="other")
    stopping = foldline.StateGraph(State).add_node(count).add_edge(foldline.START, "count")
    stopping = stopping.compile(checkpointer=memory, interrupt_before=["count"], name="stopping")
    for name, graph in {"failing": failing, "other": other, "stopping": stopping}.items():
        graph.start({}, thread(name))
    worker = Worker(failing, stopping)
    assert (worker.run_due(), worker.run_due()) == (2, 0)
    assert statuses(memory) == {"failed": 1, "ready": 1, "waiting": 1}
    assert "no stock" in memory.thread("failing").error
    memory.retry("failing")
    assert (worker.run_due(), calls) == (1, [1, 1])


def test_a_stop_ends_one_run_of_a_worker_even_if_it_comes_first(memory):
    graph = chain(memory, count)
    worker = Worker(graph)
    worker.stop()
    worker.run()
    with worker:
        pass
    graph.start({}, thread())
    again = threading.Thread(target=worker.run, daemon=True)
    again.start()
    until(lambda: memory.thread("t").status == "done" or not again.is_alive())
    assert (worker.stop(), memory.thread("t").status) == (True, "done")


def test_concurrency_is_reached_and_never_passed(memory):
    inside, most, three = [], [], threading.Barrier(3)

    def work(state):
        inside.append(1)
        most.append(len(inside))
        three.wait(30)
        inside.pop()

    graph = chain(memory, work)
    for n in range(90):
        graph.start({}, thread(n))
    Worker(graph, concurrency=3).run_due()
    assert (max(most), statuses(memory)) == (3, {"done": 90})


def test_one_slot_takes_threads_in_order_and_graphs_in_turn(memory, clock):
    def note(state):
        order.append(state["value"])

    order, graphs = [], {name: chain(memory, note, name=name) for name in "ab"}
    for name in ("a3", "a2", "a1", "b1"):
        graphs[name[0]].start({"value": name}, thread(name))
        clock.advance(1)
    Worker(*graphs.values(), concurrency=1).run_due()
    assert order == ["a3", "b1", "a2", "a1"]


def test_many_workers_run_each_thread_once(durable_url):
    def note(state):
        ran.append(state["n"])

    ran, logs = [], [foldline.connect(durable_url) for _ in range(3)]
    graphs = [chain(log, note) for log in logs]
    for n in range(30):
        graphs[0].start({"n": n}, thread(n))
    with logs[0], logs[1], logs[2], Worker(graphs[0]), Worker(graphs[1]), Worker(graphs[2]):
        until(lambda: logs[0].counts()["done"] == 30)
    assert sorted(ran) == list(range(30))


def test_deadlines_sleeps_and_reconciliation_wait_for_their_time(memory, clock):
    @effect(timeout=5, settle=600, reconcile=lambda: NOT_DONE)
    def charge():
        calls.append(clock.time)
        if len(calls) == 1:
            raise ConnectionError

    def approve(state):
        return {"value": interrupt("ok?", timeout=3600, default="nobody")}

    def wait(state):
        foldline.sleep(60)

    def pay(state):
        charge()

    calls, graph = [], chain(memory, approve, wait, pay)
    graph.start({}, thread())
    seen = []
    for seconds in (0, 3599, 1, 59, 1, 604, 1):
        clock.advance(seconds)
        Worker(graph).run_due()
        seen.append((*memory.thread("t").next, memory.thread("t").status))
    waits = [("approve", "waiting")] * 2 + [("wait", "waiting")] * 2 + [("pay", "in_doubt")] * 2
    assert seen == [*waits, ("done",)]
    assert (memory.thread("t").values["value"], len(calls)) == ("nobody", 2)


def test_a_doubt_is_left_to_a_person_and_then_continued(memory):
    @effect
    def charge():
        raise ConnectionError

    def pay(state):
        return {"value": charge()}

    graph = chain(memory, pay)
    with pytest.raises(EffectInDoubt) as doubt:
        graph.invoke({}, thread())
    assert Worker(graph).run_due() == 0
    memory.resolve(doubt.value.key, "receipt")
    Worker(graph).run_due()
    assert memory.thread("t").values["value"] == "receipt"


def test_async_nodes_run_and_async_with_puts_them_on_the_callers_loop(memory):
    async def look(state):
        await asyncio.sleep(0)
        loops.append(asyncio.get_running_loop())

    async def serve():
        async with Worker(graph):
            graph.start({}, thread("inside"))
            await asyncio.to_thread(until, lambda: memory.thread("inside").status == "done")
        return asyncio.get_running_loop()

    loops, graph = [], chain(memory, look, count)
    graph.start({}, thread())
    Worker(graph).run_due()
    assert asyncio.run(serve()) is loops[1]
    assert statuses(memory) == {"done": 2}


def test_stopping_ends_the_step_and_leaves_the_rest_to_the_next_worker(memory):
    entered, release = threading.Event(), threading.Event()

    def hold(state):
        entered.set()
        release.wait(30)

    graph = chain(memory, hold, count)
    graph.start({}, thread())
    worker = Worker(graph)
    with worker:
        entered.wait(30)
        with pytest.raises(InvalidArgument, match="running already"):
            worker.run_due()
        assert worker.stop(timeout=0.01) is False
        release.set()
    assert (memory.thread("t").status, memory.thread("t").next) == ("ready", ("count",))
    with worker:
        until(lambda: memory.thread("t").status == "done")


def test_a_node_can_stop_its_worker_and_an_early_stop_holds(memory):
    def quit(state):
        worker.stop()

    graph = chain(memory, quit)
    graph.start({}, thread())
    worker = Worker(graph)
    worker.run()
    assert memory.thread("t").status == "done"
    worker = Worker(graph)
    worker.stop()
    worker.run()


def test_a_thread_at_an_unknown_node_is_failed_with_the_cause(memory):
    old = chain(memory, ask, count)
    memory.answer("t", old.invoke({}, thread())["__interrupt__"][0].id, "yes")
    Worker(chain(memory, count)).run_due()
    assert memory.thread("t").status == "failed"
    assert "stands at ask" in memory.thread("t").error
    memory.retry("t")
    Worker(old).run_due()
    assert memory.thread("t").values["value"] == "yes"


@pytest.mark.parametrize("lease, then", [(0.2, "failed"), (60, "ready")])
def test_an_unknown_node_is_left_to_other_workers_for_one_lease(lease, then):
    with foldline.connect("memory:", lease=lease) as log:
        log.answer("t", chain(log, ask).invoke({}, thread())["__interrupt__"][0].id, "yes")
        graph = chain(log, count)
        with Worker(graph, concurrency=1):
            graph.start({}, thread("behind"))
            until(lambda: log.thread("behind").status == "done" and log.thread("t").status == then)
        assert log.thread("t").status == then


def test_a_node_that_exits_is_failed_and_not_run_again(memory):
    def leave(state):
        calls.append(1)
        sys.exit(3)

    calls, graph = [], chain(memory, leave)
    graph.start({}, thread())
    with Worker(graph):
        until(lambda: memory.thread("t").status == "failed")
    assert "SystemExit" in memory.thread("t").error
    assert calls == [1]


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE foldline_commits SET body = x'0100' WHERE thread_id = 't' AND position = 1",
        "DELETE FROM foldline_commits WHERE thread_id = 't' AND position = 2",
    ],
)
def test_a_damaged_thread_is_failed_and_the_others_run(tmp_path, caplog, damage):
    with foldline.connect(f"sqlite:///{tmp_path}/log.db") as log, foldline.connect(log.url) as caller:
        graph = chain(log, ask)
        caller.answer("t", chain(caller, ask).invoke({}, thread())["__interrupt__"][0].id, "yes")
        graph.start({}, thread("sound"))
        with closing(sqlite3.connect(tmp_path / "log.db")) as database, database:
            for (name,) in database.execute(
                "SELECT name FROM sqlite_master WHERE type = 'trigger'"
            ).fetchall():
                database.execute(f"DROP TRIGGER {name}")
            assert database.execute(damage).rowcount == 1
        assert (Worker(graph).run_due(), Worker(graph).run_due()) == (2, 0)
        assert statuses(log) == {"failed": 1, "waiting": 1}
        assert "thread t is parked" in caplog.text and "foldline verify" in caplog.text
        assert not log.verify().ok


def test_a_run_that_this_process_started_takes_no_load_and_one_commit_for_its_claim(memory, monkeypatch):
    def first(state):
        return {"seen": ["a"]}

    graph = chain(memory, first, lambda state: {"seen": ["b"]})
    graph.start({}, thread())
    monkeypatch.setattr(memory.event_store.backend, "tail", None)
    assert Worker(graph).run_due() == 1
    monkeypatch.undo()
    assert memory.thread("t").values == {"seen": ["a", "b"]}
    assert memory.event_store.head("t").position == 4  # the start, the claim with the input, and two nodes


@pytest.mark.parametrize("queue", [None, foldline.Queue("jobs")])
def test_a_worker_runs_under_the_config_that_another_process_has_logged_since(fresh_url, queue):
    def node(state, config):
        return {"seen": [config["configurable"]["tenant"]]}

    with foldline.connect(fresh_url("sqlite")) as log, foldline.connect(log.url) as other:
        graph = chain(log, node)
        graph.invoke({}, {"configurable": {"thread_id": "t", "tenant": "first"}})
        chain(other, node).start({}, {"configurable": {"thread_id": "t", "tenant": "second"}}, queue=queue)
        assert Worker(graph).run_due() == 1
        assert log.thread("t").values == {"seen": ["first", "second"]}


def test_an_idle_pass_reads_no_thread(memory, monkeypatch):
    graph = chain(memory, ask)
    for n in range(50):
        graph.invoke({}, thread(n))
    backend, expected = (
        memory.event_store.backend,
        {"due": 1, "heads": 2, "head": 1, "tail": 0, "read": 0, "counts": 0},
    )
    for name in expected:
        monkeypatch.setattr(backend, name, Mock(wraps=getattr(backend, name)))
    assert Worker(graph).run_due() == 0
    assert {name: getattr(backend, name).call_count for name in expected} == expected


def test_alerts_are_checked_and_their_faults_stop_nothing(memory):
    class Broken:
        checks = 0

        def check(self):
            self.checks += 1
            raise ConnectionError

    alerts, graph = Broken(), chain(memory, count)
    with Worker(graph, alerts=alerts):
        until(lambda: alerts.checks == 2)
        graph.start({}, thread())
        until(lambda: "RunCompleted" in types_of(memory))


def test_work_goes_on_after_the_database_was_away(postgres_server, caplog):
    entered, release = threading.Event(), threading.Event()

    def hold(state):
        entered.set()
        release.wait(30)

    with foldline.connect(postgres_server.fresh_url()) as log:
        log.event_store.retry_seconds = 0.1  # the outage outlasts it
        graph = chain(log, hold, count)
        graph.start({}, thread())
        with Worker(graph):
            entered.wait(30)
            postgres_server.stop()
            try:
                release.set()
                until(lambda: "cannot be read" in caplog.text and "left for later" in caplog.text)
            finally:
                postgres_server.start()
            log.event_store.retry_seconds = 30
            graph.start({}, thread("later"))
            until(lambda: log.counts()["done"] == 2)


def test_what_cannot_be_served_is_refused(memory):
    graph = chain(memory, count)
    for graphs, options, message in [
        ((), {}, "at least one"),
        ((memory,), {}, "compiled graphs"),
        ((chain(None, count),), {}, "no log"),
        ((graph, chain(memory, ask)), {}, "two graphs"),
        ((graph,), {"concurrency": 0}, "concurrency"),
        ((graph,), {"alerts": print}, "check"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            Worker(*graphs, **options)


def test_a_failure_is_reported_from_the_applications_own_frame_on(caplog):
    def ship(state):
        raise RuntimeError("closed")

    with foldline.connect("memory:") as log:
        graph = chain(log, ship)
        graph.start({}, thread())
        Worker(graph).run_due()
    (frame,) = (line for line in caplog.text.splitlines() if line.startswith("  File"))
    assert frame.endswith("in ship")
