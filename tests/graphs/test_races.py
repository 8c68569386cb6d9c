"""Any-of joins: the first success wins, the others stop, and the target runs once."""

import asyncio
import threading

import pytest
from flows import State, chain, thread
from graphs.nodes import note

import foldline
from foldline import END, START, Command, RetryPolicy, Send, StateGraph, effect, interrupt


@pytest.fixture
def log(memory):
    return memory


@pytest.fixture(params=["sync", "async"])
def run(request):
    return lambda graph, input: (
        graph.invoke(input, thread())
        if request.param == "sync"
        else asyncio.run(graph.ainvoke(input, thread()))
    )


def fail(name):
    def node(state):
        raise KeyError(name)

    return node


def race(target="target", options=None, **sources):
    builder = StateGraph(State).add_node("target", note("target"))
    for name, node in sources.items():
        builder.add_node(name, node, **options or {}).add_edge(START, name)
    return builder.add_edge(list(sources), target, any=True)


@pytest.mark.parametrize("target", ["target", END])
def test_a_loser_is_not_waited_for_and_starts_no_effect(log, run, target):
    began, over, ended, calls = threading.Event(), threading.Event(), threading.Event(), []
    charge = effect(calls.append, name="charge")

    def slow(state):
        try:
            began.set()
            over.wait(10)
            charge(1)
        finally:
            ended.set()

    async def asleep(state):
        await asyncio.sleep(60)

    graph = race(
        target, slow=slow, asleep=asleep, fast=lambda s: began.wait(10) and {"seen": ["fast"]}
    ).compile(log)
    assert run(graph, {})["seen"] == ["fast", "target"][: 1 if target == END else 2]
    assert not ended.is_set()
    over.set()
    assert ended.wait(10)
    assert (calls, log.thread("t").status) == ([], "done")


def test_the_effect_of_a_loser_is_settled_before_the_target_runs(log, run):
    calling, won, order = threading.Event(), threading.Event(), []

    @effect
    def charge(n):
        calling.set()
        while "NodeCompleted" not in [event.type for event in log.audit("t")]:
            won.wait(0.005)
        won.wait(0.02)
        order.append(n)

    builder = race(slow=lambda state: [charge(1), charge(2)], fast=lambda s: calling.wait(10) and {"n": 1})
    graph = (
        builder.add_node("after", lambda state: order.append("after"))
        .add_edge("target", "after")
        .compile(log)
    )
    assert run(graph, {}) == {"n": 1, "seen": ["target"]}
    assert order == [1, "after"]
    assert [record.status for record in log.thread("t").effects] == ["completed"]


def test_a_loser_in_doubt_holds_the_target_back(log):
    calling = threading.Event()

    @effect(key=lambda: "k")
    def charge():
        calling.set()
        raise TimeoutError

    graph = race(slow=lambda state: charge(), fast=lambda state: calling.wait(10) and {"n": 1}).compile(log)
    with pytest.raises(foldline.EffectInDoubt):
        graph.invoke({}, thread())
    assert log.thread("t").values["seen"] == []
    log.resolve("k", "charged")
    assert graph.invoke(None, thread()) == {"n": 1, "seen": ["target"]}


def test_of_successes_that_end_together_only_one_writes(log, run):
    graph = race(**{name: lambda state: {"n": 1, "seen": ["won"]} for name in "abcdef"}).compile(log)
    assert run(graph, {}) == {"n": 1, "seen": ["won", "target"]}


def test_a_failure_counts_only_if_all_fail_and_then_all_race_again(log, run):
    with pytest.raises(KeyError):
        run(race(a=fail("a"), b=fail("b"), c=fail("c")).compile(log), {})
    assert (log.thread("t").status, log.thread("t").next) == ("failed", ("a", "b", "c"))
    assert run(race(a=fail("a"), b=note("b"), c=fail("c")).compile(log), None)["seen"] == ["b", "target"]


def test_a_loser_that_fails_compensates_nothing_and_is_not_retried_for_long(log, run):
    failed = threading.Event()

    def flaky(state):
        failed.set()
        raise ConnectionError

    options = {"on_failure": "compensate", "retry_policy": RetryPolicy(initial_interval=60)}
    graph = race(options=options, a=flaky, b=fail("b"), c=lambda state: failed.wait(10) and {"n": 1}).compile(
        log
    )
    assert run(graph, {}) == {"n": 1, "seen": ["target"]}


def test_the_first_answer_wins_and_withdraws_the_other_question(log, run):
    def asking(name):
        return lambda state: {"value": interrupt(name)}

    graph = race(li=asking("li"), wang=chain(None, asking("wang")), broken=fail("x")).compile(log)
    li, wang = run(graph, {})["__interrupt__"]
    assert log.thread("t").status == "waiting"
    assert run(graph, Command(resume={li.id: "yes"})) == {"value": "yes", "seen": ["target"]}
    with pytest.raises(foldline.InvalidAnswer):
        log.answer("t", wang.id, "no")


def uneven(first):
    builder = StateGraph(State).add_node("first", first).add_node("target", note("target"))
    builder.add_sequence([(name, note(name)) for name in ("one", "two", "late")])
    return (
        builder.add_edge(START, "first")
        .add_edge(START, "one")
        .add_edge(["first", "late"], "target", any=True)
    )


def test_a_source_that_comes_late_is_skipped_unless_the_first_has_failed(log):
    assert uneven(note("first")).compile().invoke({})["seen"] == ["first", "one", "target", "two"]
    assert uneven(fail("first")).compile(log).invoke({}, thread())["seen"] == ["one", "two", "late", "target"]


def test_each_round_of_a_loop_is_a_new_race():
    builder = StateGraph(State).add_node("pick", lambda state: None).add_edge(START, "pick")
    for name in ("a", "b", "target"):
        builder.add_node(name, note(name))
    builder.add_conditional_edges("pick", lambda state: "abb"[len(state["seen"]) // 2])
    builder.add_conditional_edges("target", lambda state: "pick" if len(state["seen"]) < 6 else END)
    graph = builder.add_edge(["a", "b"], "target", any=True).compile()
    assert graph.invoke({})["seen"] == ["a", "target", "b", "target", "b", "target"]


def test_sends_race_each_other(log):
    builder = (
        StateGraph(State).add_node("try", lambda n: {"n": 1 // (n == 700)}).add_node("target", note("target"))
    )
    builder.add_conditional_edges(START, lambda state: [Send("try", n) for n in range(1500)])
    graph = builder.add_edge(["try"], "target", any=True).compile(log)
    assert graph.invoke({}, thread()) == {"n": 1, "seen": ["target"]}


def test_a_join_cannot_wait_for_a_node_that_may_be_skipped():
    builder = race(a=note("a"), b=note("b")).add_node("both", note("both")).add_edge(["a", "b"], "both")
    with pytest.raises(foldline.InvalidGraph, match="skipped when it loses"):
        builder.compile()
