"""Queues, through `start` and the Worker."""

import threading
import time
from collections import Counter
from typing import TypedDict

import pytest

import foldline
from foldline import START, InvalidArgument, Queue, StateGraph, Worker, interrupt
from foldline.kernel.log import queues

JOBS = Queue("jobs")


class Job(TypedDict, total=False):
    name: str


def graph_of(log, work, name="jobs"):
    def run(state: Job) -> None:
        work(state["name"])

    return StateGraph(Job).add_node(run).add_edge(START, "run").compile(log, name=name)


def start(graph, name, **options):
    return graph.start({"name": name}, {"configurable": {"thread_id": name}}, **options)


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def indexed(log):
    return log.event_store.backend.count_records(queues.QUEUED)


def test_higher_priority_goes_first_and_equals_in_order(log):
    ran = []
    graph = graph_of(log, ran.append)
    for name, priority in [("low", -1), ("a", 0), ("b", 0), ("urgent", 5), ("c", 0)]:
        start(graph, name, queue=JOBS, priority=priority)
    assert log.counts()["ready"] == 5 and {each.wake_at for each in log.threads()} == {None}
    assert log.verify().ok
    assert Worker(graph, concurrency=1).run_due() == 5
    assert ran == ["urgent", "a", "b", "c", "low"]
    assert log.verify().ok and not indexed(log)


def test_priority_holds_across_the_graphs_of_a_queue(memory):
    ran = []
    one, other = graph_of(memory, ran.append, "one"), graph_of(memory, ran.append, "other")
    for priority in range(6):
        start(other if priority in (1, 4, 5) else one, str(priority), queue=JOBS, priority=priority)
    Worker(one, other, concurrency=1).run_due()
    assert ran == list("543210")


def test_keys_take_turns(memory):
    ran = []
    graph = graph_of(memory, ran.append)
    for tenant, runs in {"a": 100, "b": 3, "c": 3}.items():
        for number in range(runs):
            start(graph, f"{tenant}{number}", queue=JOBS, key=tenant)
    Worker(graph, concurrency=1).run_due()
    assert [sorted(ran[at : at + 3]) for at in (0, 3, 6)] == [[f"{t}{n}" for t in "abc"] for n in range(3)]
    assert ran[9:] == [f"a{number}" for number in range(3, 100)]


def test_queues_and_other_threads_take_turns(memory):
    ran = []
    graph = graph_of(memory, ran.append)
    for kind, queue in {"a": Queue("a"), "b": Queue("b"), "n": None}.items():
        for number in range(40):
            start(graph, f"{kind}{number}", queue=queue)
    Worker(graph, concurrency=1).run_due()
    assert min(Counter(name[0] for name in ran[:20])[kind] for kind in "abn") >= 4


def test_a_dequeue_reads_as_much_behind_many_runs_as_behind_few(monkeypatch):
    def rows_read(backlog):
        with foldline.connect("memory:") as log:
            graph, rows = graph_of(log, lambda name: worker.stop()), []
            for number in range(backlog):
                start(graph, f"a{number}", queue=JOBS, key="a")
            start(graph, "b", queue=JOBS, key="b", priority=1)
            backend, worker = log.event_store.backend, Worker(graph, concurrency=1)
            scan = backend.scan_records
            monkeypatch.setattr(backend, "scan_records", lambda *a: rows.extend(page := scan(*a)) or page)
            worker.run_due()
            assert log.thread("b").status == "done"
            return len(rows)

    assert rows_read(1000) == rows_read(100)


def test_rival_workers_keep_to_the_limits(durable_url):
    queue, inside, seen, lock = Queue("jobs", concurrency=3, per_key=2), Counter(), [], threading.Lock()
    full = threading.Event()

    def work(name):
        with lock:
            inside[name[0]] += 1
            seen.append((inside.total(), max(inside.values())))
            if inside.total() == 3:
                full.set()
        full.wait(20)
        with lock:
            inside[name[0]] -= 1

    with foldline.connect(durable_url) as one, foldline.connect(durable_url) as other:
        for name in [f"{tenant}{number}" for tenant in "ab" for number in range(6)]:
            start(graph_of(one, work), name, queue=queue, key=name[0])
        with Worker(graph_of(one, work)), Worker(graph_of(other, work)):
            until(lambda: one.counts()["done"] == 12)
    assert len(seen) == 12 and (max(total for total, _ in seen), max(most for _, most in seen)) == (3, 2)


def test_a_rate_holds_in_every_window(core_url):
    times = []
    with foldline.connect(core_url) as log:
        graph = graph_of(log, lambda name: times.append(time.time()))
        for number in range(7):
            start(graph, str(number), queue=Queue("jobs", rate="4/s"))
        with Worker(graph):
            until(lambda: len(times) == 7)
    assert all(later - earlier > 0.95 for earlier, later in zip(times, times[4:], strict=False))


def test_a_paused_run_holds_no_slot_and_comes_back_through_its_queue(memory):
    queue, entered, leave = Queue("jobs", concurrency=1), threading.Event(), threading.Event()

    def work(name):
        if name == "asks":
            interrupt("Go on?")
        else:
            entered.set()
            leave.wait(20)

    graph = graph_of(memory, work)
    start(graph, "asks", queue=queue)
    start(graph, "blocks", queue=queue)
    with Worker(graph):
        assert entered.wait(20)
        memory.answer("asks", memory.thread("asks").interrupts[0].id, True)
        assert memory.thread("asks").queue.queued_since is not None
        (status,) = memory.queues()
        assert (status.queued, status.running, memory.thread("asks").status) == (1, 1, "ready")
        leave.set()
        until(lambda: memory.counts()["done"] == 2)


@pytest.mark.parametrize("queue", [None, JOBS])
def test_a_delayed_run_waits(queue):
    sandbox, ran = foldline.testing.Sandbox(), []
    graph = graph_of(sandbox.log, ran.append)
    start(graph, "later", queue=queue, delay=60)
    start(graph, "now", queue=queue)
    sandbox.advance(59, graph)
    assert Worker(graph).run_due() == 0 and ran == ["now"]
    sandbox.clock.advance(2)
    assert Worker(graph).run_due() == 1 and ran == ["now", "later"]


@pytest.mark.parametrize("delay", [0, 3600])
@pytest.mark.parametrize("change", ["cancel", "erase", "invoke"])
def test_a_run_that_has_ended_leaves_its_queue(memory, change, delay):
    graph = graph_of(memory, str)
    start(graph, "job", queue=JOBS, delay=delay)
    if change == "invoke":
        graph.invoke(None, {"configurable": {"thread_id": "job"}})
    else:
        getattr(memory, change)("job")
    assert not indexed(memory) and memory.verify().ok and Worker(graph).run_due() == 0


def test_a_resumed_run_goes_ahead_of_later_starts(memory):
    ran = []
    graph = graph_of(memory, lambda name: ran.append(interrupt("?") if name == "asks" else name))
    start(graph, "asks", queue=JOBS)
    Worker(graph).run_due()
    start(graph, "later", queue=JOBS)
    memory.answer("asks", memory.thread("asks").interrupts[0].id, "resumed")
    Worker(graph, concurrency=1).run_due()
    assert ran == ["resumed", "later"]


def test_a_failed_run_is_retried_through_its_queue(memory):
    graph = graph_of(memory, lambda name: 1 / 0)
    start(graph, "job", queue=Queue("jobs", rate="1/h"))
    Worker(graph).run_due()
    memory.retry("job")
    assert Worker(graph).run_due() == 0 and indexed(memory) == 1


def test_an_operator_changes_the_limits_of_queued_runs(memory):
    graph = graph_of(memory, str)
    for name in "abcd":
        start(graph, name, queue=Queue("jobs", rate="1/h"))
    assert Worker(graph).run_due() == 1
    memory.limit_queue(Queue("jobs", rate="3/h"), actor="ops")
    assert Worker(graph).run_due() == 2
    assert [(each.queued, each.rate, each.overridden) for each in memory.queues()] == [(1, "3/h", True)]
    memory.limit_queue("jobs")
    assert [(each.rate, each.overridden) for each in memory.queues()] == [("1/h", False)]


def test_the_index_is_verified_rebuilt_and_imported(log, tmp_path):
    ran = []
    for name, priority in [("a", 0), ("b", 1)]:
        start(graph_of(log, str), name, queue=JOBS, priority=priority)
    backend = log.event_store.backend
    backend.put_records({key: None for key, _ in backend.scan_records(queues.QUEUED, b"", 10)})
    assert [problem.kind for problem in log.verify().problems] == ["index", "index"]
    assert log.rebuild().repaired == 2 and log.verify().ok
    log.export(tmp_path / "all.jsonl")
    with foldline.connect("memory:", key=foldline.generate_key()) as copy:
        copy.import_(tmp_path / "all.jsonl")
        Worker(graph_of(copy, ran.append), concurrency=1).run_due()
    assert ran == ["b", "a"]


def test_a_record_that_its_thread_disowns_is_dropped(memory):
    graph, backend = graph_of(memory, str), memory.event_store.backend
    start(graph, "job", queue=JOBS)
    records = dict(backend.scan_records(queues.QUEUED, b"", 10))
    memory.cancel("job")
    backend.put_records(records)
    Worker(graph).run_due()
    assert not indexed(memory) and memory.thread("job").status == "cancelled"


def test_the_audit_shows_the_queue(memory):
    start(graph_of(memory, str), "job", queue=Queue("jobs", rate="5/s"), key=7, priority=2)
    (event,) = [each for each in memory.audit("job") if each.type == "QueueAssigned"]
    limits = {"concurrency": None, "per_key": None, "rate": "5/s"}
    assert event.data == {"queue": "jobs", "key": "7", "priority": 2, **limits}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"queue": 7}, "expected a Queue"),
        ({"priority": 1}, "give the run a queue"),
        ({"queue": JOBS, "priority": 2**31}, "priority is a whole number"),
        ({"queue": JOBS, "priority": True}, "priority is a whole number"),
        ({"queue": JOBS, "key": ""}, "cannot be empty"),
        ({"queue": Queue("jobs", per_key=1)}, "needs a key"),
        ({"delay": -1}, "delay must be"),
    ],
)
def test_bad_options_start_nothing(memory, options, message):
    with pytest.raises(InvalidArgument, match=message):
        start(graph_of(memory, str), "job", **options)
    assert not list(memory.threads())


@pytest.mark.parametrize("limits", [{"concurrency": 0}, {"per_key": 1.5}, {"rate": "fast"}])
def test_bad_limits_are_refused(limits):
    with pytest.raises(InvalidArgument, match=next(iter(limits))):
        Queue("jobs", **limits)
