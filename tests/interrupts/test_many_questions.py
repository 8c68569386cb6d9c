"""A step with many paused tasks has an index. With or without it, a thread must go the same way."""

import operator
import random
from contextlib import suppress
from typing import Annotated, TypedDict

import pytest
from faults.marks import in_memory
from flows import thread

import foldline
from foldline import START, Command, FoldlineError, Send, StateGraph, UnknownNode, Worker, interrupt, receive
from foldline.kernel.model.fold import step_index
from foldline.testing import VirtualClock

KINDS = ("one", "two", "timed", "silent", "merged", "summed", "flaky", "signalled", "nested", "routed")


class Output(TypedDict, total=False):
    seen: Annotated[list, operator.add]


class State(Output, total=False):
    by_number: Annotated[dict, operator.or_]
    total: Annotated[int, operator.add]
    note: str
    n: int


def reviews(log, kinds, ran, inner="ask", depth=0):
    """A task of each kind, side by side in a graph that lies under `depth` others."""

    def node(kind):
        def run(state):
            n = state["n"]
            ran.append(n)
            if kind == "signalled":
                return {"seen": [receive(f"s{n}").value]}
            answer = interrupt(n, **({"timeout": 100 + n * 37 % 50, "default": 0} if kind == "timed" else {}))
            if kind == "two":
                answer += interrupt(-n)
            if kind == "flaky" and ran.count(n) < 3:
                raise ValueError(n)
            writes = {"silent": {}, "merged": {"by_number": {str(n % 2): n}}, "summed": {"total": n}}
            return writes.get(kind, {"seen": [[n, answer]]})

        return run

    builder = StateGraph(State)
    subgraph = StateGraph(State, output_schema=Output).add_node(inner, node("two")).add_edge(START, inner)
    for kind in KINDS:
        builder.add_node(kind, subgraph.compile() if kind == "nested" else node(kind))
    builder.add_conditional_edges("routed", lambda state: interrupt("where?") and foldline.END)
    builder.add_conditional_edges(START, lambda state: [Send(k, {"n": n}) for n, k in enumerate(kinds, 1)])
    for level in range(depth):
        below, builder = builder.compile(), StateGraph(State)
        builder.add_node("below", (lambda state, below=below: below.invoke(state)) if level else below)
        builder.add_edge(START, "below")
    return builder.compile(log, search=["total"])


def seen_in(snapshot):
    tasks = [
        ([each.value for each in task.interrupts], hasattr(task.state, "tasks") and seen_in(task.state))
        for task in snapshot.tasks
    ]
    return snapshot.values, tasks


def story(seed, depth):
    """All that a caller sees while the questions of a random step are closed in a random order."""
    chance, told, ran = random.Random(seed), [], []
    kinds = chance.choices(chance.sample(KINDS, chance.randint(1, 5)), k=chance.randint(2, 9))
    with foldline.connect("memory:") as log:
        clock = log.event_store.clock = VirtualClock()
        graph = reviews(log, kinds, ran, depth=depth)
        worker, config = Worker(graph), {**thread(), "max_concurrency": 1}
        graph.invoke({}, config)
        while len(told) < 80 and (now := log.thread("t")).status != "done":
            asked = sorted(now.interrupts, key=lambda each: repr(each.value))
            snapshot, found = (
                graph.get_state(config, subgraphs=True),
                log.threads(where={"total": {"$gt": 0}}),
            )
            told.append(
                (now.status, [each.value for each in asked], seen_in(snapshot), len([*found]), [*ran])
            )
            ids = [each.id for each in asked] or ["none"]
            with suppress(FoldlineError, ValueError):
                chance.choice(
                    [
                        *[lambda ids=ids: log.answer("t", chance.choice(ids), 1)] * 5,
                        *[worker.run_due] * 4,
                        lambda ids=ids: graph.invoke(Command(resume={chance.choice(ids): 2}), config),
                        lambda: graph.invoke(None, config),
                        lambda: graph.update_state(config, {"note": str(len(told))}),
                        lambda: log.signal("t", f"s{chance.randint(1, len(kinds))}", "hello"),
                        lambda: clock.advance(40),
                    ]
                )()
        assert log.verify().ok
    return told


@pytest.mark.parametrize("depth", range(3))
@pytest.mark.parametrize("seed", range(60))
def test_the_index_of_a_step_changes_nothing_that_a_caller_sees(seed, depth, monkeypatch):
    indexed = story(seed, depth)
    monkeypatch.setattr(step_index, "update", lambda thread: None)
    assert indexed == story(seed, depth)


@in_memory
@pytest.mark.parametrize("depth", range(3))
def test_an_answer_wakes_only_its_own_task(log, depth):
    graph = reviews(log, ["one", "nested", "one", "merged"], ran := [], depth=depth)
    asked = {each.value: each.id for each in graph.invoke({}, thread())["__interrupt__"]}
    for n, left in (3, 3), (1, 2):
        log.answer("t", asked[n], "yes")
        folded = log.event_store.load("t").thread
        assert [len(folded.awake(path)) for path in folded.scopes] == [1] * (depth + 1) + [0]
        ran.clear()
        Worker(graph).run_due()
        assert (ran, len(log.thread("t").interrupts)) == ([n], left)
    snapshot = graph.get_state(thread(), subgraphs=True)
    for _ in range(depth):
        snapshot = snapshot.tasks[0].state
    assert snapshot.values["seen"] == [[1, "yes"], [3, "yes"]]


@in_memory
def test_code_that_lacks_a_node_of_any_paused_task_is_refused(log):
    kinds = ["one", "nested", "one"]
    first = reviews(log, kinds, []).invoke({}, thread())["__interrupt__"][0]
    with pytest.raises(UnknownNode, match="nested/ask"):
        reviews(log, kinds, [], inner="renamed").invoke(Command(resume={first.id: 1}), thread())
    assert len(log.thread("t").interrupts) == 3


def _ask(state):
    return {"seen": [interrupt(state["n"])]}


def _ask_in_a_subgraph(count):
    builder = StateGraph(State).add_node(_ask)
    builder.add_conditional_edges(START, lambda state: [Send("_ask", {"n": n}) for n in range(count)])
    return builder.compile()


def _ask_in_tasks(count):
    ask = foldline.task(_ask)
    return lambda state: {"seen": [f.result()["seen"][0] for f in [ask({"n": n}) for n in range(count)]]}


@pytest.mark.parametrize("node", [_ask_in_a_subgraph, _ask_in_tasks])
def test_an_answer_does_not_log_the_other_questions_of_its_node_again(memory, node):
    graph = StateGraph(State).add_node("node", node(200)).add_edge(START, "node").compile(memory)
    asked = {each.value: each.id for each in graph.invoke({}, thread())["__interrupt__"]}
    first = memory.event_store.head("t").position
    for n in (120, 0, 199, 7):
        graph.invoke(Command(resume={asked.pop(n): n}), thread())
        for shown in graph.get_state(thread()), next(graph.get_state_history(thread())):
            assert {each.value: each.id for each in shown.tasks[0].interrupts} == asked
    assert sum(len(commit.body) for commit in memory.event_store.commits("t", first)) < 4 * 1000
    assert memory.verify().ok
    out = graph.invoke(Command(resume={id: n for n, id in asked.items()}), thread())
    assert out["seen"] == [*range(200)]


@pytest.mark.parametrize("depth", range(3))
def test_a_question_that_a_retry_no_longer_asks_is_withdrawn(memory, depth):
    attempts, ask = [], foldline.task(_ask)

    def node(state):
        attempts.append(state)
        if len(attempts) == 2:
            raise ConnectionError
        if len(attempts) == 3:
            interrupt(3)
        for each in [ask({"n": 1}), ask({"n": 2})]:
            each.result()

    builder = StateGraph(State).add_node(node, retry_policy=foldline.RetryPolicy(initial_interval=0.001))
    for _ in range(depth):
        builder = StateGraph(State).add_node("node", builder.add_edge(START, "node").compile())
    graph = builder.add_edge(START, "node").compile(memory)
    first, _ = graph.invoke({}, thread())["__interrupt__"]
    graph.invoke(Command(resume={first.id: "yes"}), thread())
    assert [each.value for each in memory.thread("t").interrupts] == [3]
