"""Children and results."""

import threading

import pytest
from faults.marks import in_memory
from flows import Declined, State, chain, thread

import foldline
from foldline import (
    START,
    Abort,
    Command,
    EffectConflict,
    InvalidArgument,
    NotFound,
    OutsideRun,
    StateConflict,
    StateGraph,
    ThreadBlocked,
    ThreadErased,
    ThreadFailed,
    Worker,
    effect,
    entrypoint,
    interrupt,
    receive,
    spawn,
    task,
)
from foldline.kernel.driver import children as spawning


def double(state):
    return {"n": state["n"] * 2}


def waits(state):
    receive("go")


def graph_of(log, node):
    return StateGraph(State).add_node("node", node).add_edge(START, "node").compile(checkpointer=log)


def statuses(log):
    return {each.thread_id: each.status for each in log.threads()}


def test_children_start_once_and_their_results_come_back(log):
    child = chain(log, double, name="child")

    def parent(state):
        children = [spawn(child, {"n": n}) for n in (1, 2, 2)]
        return {"seen": [each.result()["n"] for each in children]}

    graph = chain(log, parent)
    graph.start({"request_id": "r"}, thread())
    Worker(graph, child).run_due()
    assert log.result("t", 0)["seen"] == [2, 4, 4]
    children = log.thread("t").children
    assert [(each.graph, each.end, log.thread(each.thread_id).parent) for each in children] == [
        ("child", "done", "t")
    ] * 3
    assert log.threads_of("r") == sorted(statuses(log)) and len(statuses(log)) == 4
    assert [each.wake_at for each in log.threads()] == [None] * 4
    assert log.verify().ok


@in_memory
def test_a_later_node_awaits_a_child_that_is_kept_in_the_state(log):
    @entrypoint(checkpointer=log)
    def child(n, config):
        return n + config["configurable"]["extra"]

    def starts(state):
        return {"value": spawn(child, 1, thread_id="c")}

    graph = chain(log, starts, lambda state: {"n": state["value"].result()})
    assert graph.invoke({}, thread(extra=10))["__interrupt__"][0].value == {"child": "c"}
    Worker(graph, child).run_due()
    assert (log.result("t")["n"], log.result("c")) == (11, 11)


@pytest.fixture
def flaky(log):
    failures = [Declined("no stock")]

    def node(state):
        if failures:
            raise failures.pop()
        return {"n": 1}

    return chain(log, node, name="child")


@in_memory
def test_a_failed_child_fails_its_parent_and_both_can_be_retried(log, flaky):
    graph = graph_of(log, lambda state: spawn(flaky, {}, thread_id="c").result())
    graph.start({}, thread())
    Worker(graph, flaky).run_due()
    with pytest.raises(
        ThreadFailed, match="thread t failed: ThreadFailed: thread c failed: Declined: no stock"
    ):
        log.result("t")
    with pytest.raises(ThreadFailed) as raised:
        log.result("c")
    assert (type(raised.value.__cause__), raised.value.status) == (Declined, "failed")
    for id in "ct":
        log.retry(id)
        Worker(graph, flaky).run_due()
    assert log.result("t")["n"] == 1


@in_memory
def test_a_failure_that_was_caught_holds_although_the_child_is_retried(log, flaky):
    def parent(state):
        try:
            return spawn(flaky, {}, thread_id="c").result()
        except ThreadFailed as error:
            return {"value": [error.thread_id, interrupt("instead?")]}

    graph = graph_of(log, parent)
    graph.start({}, thread())
    Worker(graph, flaky).run_due()
    log.retry("c")
    Worker(graph, flaky).run_due()
    assert graph.invoke(Command(resume="yes"), thread())["value"] == ["c", "yes"]


@in_memory
@pytest.mark.parametrize(("end", "status"), [("cancel", "cancelled"), ("erase", "erased")])
def test_a_parent_is_told_that_its_child_was_stopped(log, end, status):
    child = chain(log, waits, name="child")

    def parent(state):
        try:
            spawn(child, {}, thread_id="c").result()
        except ThreadFailed as error:
            return {"value": error.status}

    graph = graph_of(log, parent)
    graph.invoke({}, thread())
    getattr(log, end)("c")
    assert Worker(graph).run_due() == 1
    assert log.result("t")["value"] == status


@pytest.fixture
def family(log):
    """A parent with a finished child, a kept one, and a waiting one that has a child of its own."""
    undone = []

    @effect(compensate=lambda result, n: undone.append(n))
    def ship(n):
        return n

    shipping = chain(log, lambda state: {"n": ship(state["n"])}, name="shipping")
    waiting = chain(log, waits, name="waiting")
    middle = chain(log, lambda state: spawn(waiting, {}, thread_id="grandchild").result(), name="middle")

    def parent(state):
        spawn(shipping, {"n": 1}, thread_id="finished")
        spawn(waiting, {}, thread_id="kept", on_cancel="keep")
        spawn(middle, {}, thread_id="middle")
        if receive("go").value:
            raise Abort("no")

    graph = chain(log, parent)
    graph.start({}, thread())
    worker = Worker(graph, shipping, waiting, middle)
    worker.run_due()
    return graph, worker, undone


@pytest.mark.parametrize("by", ["cancel", "abort"])
def test_a_cancel_reaches_all_descendants_but_those_that_are_kept(log, family, by):
    graph, worker, undone = family
    if by == "cancel":
        log.cancel("t")
    else:
        log.signal("t", "go", True)
        with pytest.raises(Abort):
            graph.invoke(None, thread())
    assert statuses(log)["grandchild"] == "cancelled"
    worker.run_due()
    assert statuses(log) == dict.fromkeys(["t", "finished", "middle", "grandchild"], "cancelled") | {
        "kept": "waiting"
    }
    assert undone == [1]
    assert [each.wake_at for each in log.threads()] == [None] * 5


@pytest.mark.parametrize("erase", ["erase", "erase_request", "delete_thread"])
@in_memory
def test_an_erasure_reaches_all_descendants(log, family, erase):
    with pytest.raises(ThreadBlocked, match=r"thread finished has made the call ship .* for thread t,"):
        getattr(log, erase)("t")
    assert "erased" not in statuses(log).values()
    getattr(log, erase)("t", force=True)
    assert set(statuses(log).values()) == {"erased"} and len(statuses(log)) == 5


@pytest.fixture
def paid(log):
    """A waiting parent, whose finished child has paid through a child of its own."""
    refunds = []
    pay = effect(lambda: 5, name="pay", compensate=refunds.append)
    paying = chain(log, lambda state: {"n": pay()}, name="paying")
    middle = chain(log, lambda state: spawn(paying, {}, thread_id="payment").result(), name="middle")
    doubling = chain(log, double, name="doubling")

    def parent(state):
        spawn(middle, {}, thread_id="middle").result()
        spawn(doubling, {"n": 1}, thread_id="plain").result()
        if receive("go").value == "keep":
            foldline.keep_effects()
            receive("go")

    graph = chain(log, parent)
    graph.start({}, thread())
    worker = Worker(graph, middle, paying, doubling)
    worker.run_due()
    return worker, refunds


@in_memory
@pytest.mark.parametrize("child", ["middle", "payment"])
@pytest.mark.parametrize("then", ["finish", "keep", "cancel", "stop"])
def test_a_call_that_an_unfinished_ancestor_may_undo_is_not_erased(log, paid, child, then):
    worker, _ = paid
    with pytest.raises(ThreadBlocked, match="for thread t, which is unfinished"):
        log.erase(child)
    assert [each.id for each in log.select(graph="paying").plan_erase().refused] == ["payment"]
    if then in ("cancel", "stop"):
        log.cancel("t", compensate=then == "cancel")
    else:
        log.signal("t", "go", then)
    worker.run_due()
    assert "payment" in log.erase(child).threads


@in_memory
@pytest.mark.parametrize("parent", ["waiting", "done"])
def test_pruning_leaves_a_child_whose_call_its_parent_may_undo(log, paid, tmp_path, parent):
    worker, refunds = paid
    if parent == "done":
        log.signal("t", "go")
        worker.run_due()
    for name in ("middle", "paying", "doubling"):
        log.prune(0, tmp_path / f"{name}.jsonl", graph=name)
    assert [id for id, status in statuses(log).items() if status == "erased"] == ["plain"]
    log.cancel("t")
    worker.run_due()
    assert refunds == [5]
    assert log.prune(0, tmp_path / "rest.jsonl").erased == 3


@in_memory
def test_a_parent_is_exported_with_its_descendants(log, family, tmp_path):
    assert log.export(tmp_path / "middle.jsonl", threads=["middle", "grandchild"]).threads == 2
    log.export(tmp_path / "t.jsonl", threads=["t"])
    with foldline.connect("memory:") as other:
        other.import_(tmp_path / "t.jsonl")
        assert statuses(other) == statuses(log)


@in_memory
def test_pruning_takes_a_family_whole_or_not_at_all(log, family, tmp_path):
    graph, worker, _ = family
    for id in ("t", "grandchild"):
        log.signal(id, "go")
    worker.run_due()
    assert log.prune(0, tmp_path / "early.jsonl", graph=graph.name).erased == 0
    log.signal("kept", "go")
    worker.run_due()
    assert log.prune(0, tmp_path / "all.jsonl", graph=graph.name).erased == 5
    with foldline.connect("memory:") as other:
        assert other.import_(tmp_path / "all.jsonl").threads == 5


@in_memory
def test_children_are_matched_by_content(log):
    child, rows = chain(log, double, name="child"), [1, 2]

    def parent(state):
        children = {n: spawn(child, {"n": n}) for n in rows}
        return {"value": {n: each.result()["n"] for n, each in children.items()}}

    graph = graph_of(log, parent)
    first = graph.invoke({}, thread()) and next(
        s for s in graph.get_state_history(thread()) if s.next == ("node",)
    )
    Worker(child).run_due()
    rows[:] = [9, 1, 2]
    with pytest.raises(EffectConflict, match="spawns child with other input"):
        graph.invoke(None, thread())
    rows[:] = [2, 1]
    assert graph.invoke(None, thread())["value"] == {1: 2, 2: 4}
    assert graph.invoke(None, first.config)["value"] == {1: 2, 2: 4}
    assert len(statuses(log)) == 3


@in_memory
def test_a_spawn_that_a_deploy_moves_starts_no_second_child(log):
    child = chain(log, double, name="child")
    graph_of(log, lambda state: spawn(child, {"n": 1}).result()).invoke({}, thread())

    @task
    def moved():
        return spawn(child, {"n": 1}).result()

    with pytest.raises(EffectConflict, match="from another place"):
        graph_of(log, lambda state: moved().result()).invoke(None, thread())
    assert len(statuses(log)) == 2


@in_memory
def test_mistakes_are_named_and_start_nothing(log):
    child = chain(log, double, name="child")
    child.invoke({"n": 1}, thread("taken"))
    with foldline.connect("memory:") as other:
        elsewhere = chain(other, double)
        cases = [
            (lambda: spawn(double, {}), InvalidArgument, "compiled graph"),
            (lambda: spawn(child, None), InvalidArgument, "input of a new run"),
            (lambda: spawn(child, {}, on_cancel="no"), InvalidArgument, "'cancel' or 'keep'"),
            (lambda: spawn(chain(None, double), {}), InvalidArgument, "has no log"),
            (lambda: spawn(elsewhere, {}), InvalidArgument, "on another log"),
            (lambda: spawn(child, {"seen": 1}), TypeError, "concatenate"),
            (lambda: spawn(child, {}, thread_id="taken") and None, StateConflict, "has a thread of that id"),
            (lambda: foldline.Child("taken").result(), NotFound, "has not spawned"),
            (lambda: log.result("taken"), OutsideRun, "would hold its worker"),
        ]
        for number, (call, kind, message) in enumerate(cases):
            with pytest.raises(kind, match=message):
                graph_of(log, lambda state, call=call: call()).invoke({}, thread(number))
            log.cancel(number)
            log.erase(number)
    assert {id: status for id, status in statuses(log).items() if status != "erased"} == {"taken": "done"}


def test_result_waits_for_another_process(durable_url):
    with foldline.connect(durable_url) as log, foldline.connect(durable_url) as other:
        graph = chain(other, double)
        graph.start({"n": 2}, thread())
        with pytest.raises(TimeoutError, match="has not ended in time; it is ready"):
            log.result("t", timeout=0.05)
        runner = threading.Timer(0.05, Worker(graph).run_due)
        runner.start()
        assert log.result("t", timeout=20) == {"n": 4, "seen": []}
        runner.join()


@in_memory
@pytest.mark.parametrize("timeout", [0, None])
def test_result_says_why_there_is_none(log, timeout):
    for id in ("cancelled", "erased"):
        chain(log, waits).start({}, thread(id))
    log.cancel("cancelled", actor="li")
    log.erase("erased")
    for id, kind, message in [
        ("cancelled", ThreadFailed, "thread cancelled was cancelled by li"),
        ("erased", ThreadErased, "was erased"),
        ("typo", NotFound, "no thread typo"),
    ]:
        with pytest.raises(kind, match=message):
            log.result(id, timeout)


@in_memory
@pytest.mark.parametrize("stop", ["cancel", "erase"])
def test_a_child_that_is_stopped_just_before_its_start_never_starts(log, monkeypatch, stop):
    child, start = chain(log, double, name="child"), spawning.edit_each

    def stalled(*arguments, **options):
        getattr(log, stop)("t")
        return start(*arguments, **options)

    monkeypatch.setattr(spawning, "edit_each", stalled)
    with pytest.raises(foldline.RunCancelled if stop == "cancel" else ThreadErased):
        graph_of(log, lambda state: spawn(child, {"n": 1}, thread_id="c").result()).invoke({}, thread())
    assert (statuses(log)["c"], Worker(child).run_due()) == ("erased", 0)


@in_memory
def test_a_cancel_that_undoes_nothing_stops_children_in_the_same_way(log, family):
    _, worker, undone = family
    log.cancel("t", compensate=False)
    worker.run_due()
    assert (statuses(log)["finished"], statuses(log)["grandchild"], undone) == ("done", "cancelled", [])


@in_memory
def test_children_that_were_done_when_effects_were_kept_are_not_cancelled(log):
    child = chain(log, double, name="child")

    def parent(state):
        spawn(child, {"n": 1}, thread_id="before").result()
        foldline.keep_effects()
        spawn(child, {"n": 2}, thread_id="after").result()
        receive("go")

    graph = graph_of(log, parent)
    graph.start({}, thread())
    Worker(graph, child).run_due()
    log.cancel("t")
    assert statuses(log) == {"t": "cancelled", "before": "done", "after": "cancelled"}


def test_a_parent_of_many_children_does_not_run_again_for_each():
    sandbox, runs = foldline.testing.Sandbox(), []
    child = chain(sandbox.log, lambda state: foldline.sleep(state["n"] / 1000), name="child")

    def parent(state):
        runs.append(sandbox.clock.now())
        return {"n": len([each.result() for each in [spawn(child, {"n": n}) for n in range(1, 301)]])}

    graph = graph_of(sandbox.log, parent)
    sandbox.invoke(graph, {}, thread())
    sandbox.advance(0.3, graph, child)
    assert sandbox.log.result("t", 0)["n"] == 300
    assert len(runs) <= 52


@in_memory
@pytest.mark.parametrize("first", ["child", "signal"])
def test_a_race_waits_for_a_child_or_a_signal(log, first):
    child = chain(log, double, name="child")
    builder = StateGraph(State).add_node("child", lambda state: spawn(child, {"n": 1}).result())
    builder.add_node("signal", lambda state: {"n": receive("go").value}).add_node("after", double)
    builder.add_edge(START, "child").add_edge(START, "signal").add_edge(
        ["child", "signal"], "after", any=True
    )
    graph = builder.compile(checkpointer=log)
    graph.invoke({}, thread())
    Worker(child).run_due() if first == "child" else log.signal("t", "go", 10)
    Worker(graph).run_due()
    assert log.result("t", 0)["n"] == (4 if first == "child" else 20)
