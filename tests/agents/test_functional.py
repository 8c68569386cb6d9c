"""`@entrypoint` and `@task` do what LangGraph's do."""

import asyncio
import threading
from dataclasses import dataclass
from typing import TypedDict

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

THREAD = {"configurable": {"thread_id": "t"}}


def shown(value):
    """Interrupts by their values, since their ids differ."""
    if isinstance(value, dict):
        return {k: [i.value for i in v] if k == "__interrupt__" else shown(v) for k, v in value.items()}
    return [shown(part) for part in value] if isinstance(value, list | tuple) else value


def quick(lib, attempts=3):
    return lib.RetryPolicy(initial_interval=0.001, jitter=False, max_attempts=attempts)


def test_previous_and_final(agree):
    def program(lib):
        @lib.entrypoint(checkpointer=lib.InMemorySaver())
        def total(n, *, previous=None):
            return n + (previous or 0)

        @lib.entrypoint(checkpointer=lib.InMemorySaver())
        def lagging(n, previous):
            return lib.entrypoint.final(value=previous, save=2 * n)

        other = {"configurable": {"thread_id": "other"}}
        runs = [(1, THREAD), (0, THREAD), (5, other), (2, THREAD), (None, THREAD)]
        return [[flow.invoke(*run) for run in runs] for flow in (total, lagging)]

    assert agree(program) == [[1, 1, 5, 3, 3], [None, 2, None, 0, 0]]


@pytest.mark.parametrize("value", [0, "", [], {}, {"input": 1, "output": 2}, [("a", 1)], False])
def test_any_value_goes_in_and_comes_out(agree, value):
    assert agree(lambda lib: lib.entrypoint()(lambda x: x).invoke(value)) == value


def test_a_pause_repeats_no_task(agree):
    def program(lib):
        ran = []

        @lib.task
        def draft(topic):
            ran.append(topic)
            return f"on {topic}"

        @lib.entrypoint(checkpointer=lib.InMemorySaver())
        def essay(topic):
            text = draft(topic).result()
            return {"text": text, "verdict": lib.interrupt(text)}

        seen = []
        for input in ("cats", lib.Command(resume="yes"), "cats", lib.Command(resume="no")):
            seen.append(shown(list(essay.stream(input, THREAD))))
            state = essay.get_state(THREAD)
            seen.append((state.values, state.next, [i.value for i in state.interrupts]))
        return seen, ran, shown(essay.invoke("dogs", {"configurable": {"thread_id": "new"}}))

    seen, _, paused = agree(program)
    assert seen[0] == [{"draft": "on cats"}, {"__interrupt__": ["on cats"]}]
    assert paused == {"__interrupt__": ["on dogs"]}


def test_streams(agree):
    def program(lib):
        @lib.task(name="twice")
        def double(n):
            lib.get_stream_writer()("in task")
            return 2 * n

        @lib.entrypoint()
        def flow(n, writer):
            writer("before")
            return double(n).result() + 1

        modes = ["values", "updates", "custom", ["updates", "custom"]]
        return [list(flow.stream(2, stream_mode=mode)) for mode in modes], flow.batch([1, 2])

    assert agree(program)[0][:3] == [[5], [{"twice": 4}, {"flow": 5}], ["before", "in task"]]


def test_a_task_is_streamed_while_its_entrypoint_runs(agree):
    def program(lib):
        read = threading.Event()

        @lib.entrypoint()
        def flow(n):
            lib.task(name="first")(lambda: n)().result()
            return read.wait(10)

        return [read.set() or chunk for chunk in flow.stream(1)]

    assert agree(program) == [{"first": 1}, {"flow": True}]


def test_what_is_injected(agree):
    @dataclass
    class User:
        name: str

    def program(lib):
        @lib.task
        def remember(value):
            lib.get_store().put(("notes",), "k", {"v": value})
            return lib.get_config()["configurable"]["thread_id"]

        @lib.entrypoint(checkpointer=lib.InMemorySaver(), store=lib.InMemoryStore(), context_schema=User)
        def flow(n, *, config, store, runtime):
            thread = remember(n).result()
            note = store.get(("notes",), "k").value
            return [thread, config["configurable"]["thread_id"], note, runtime.context.name, runtime.previous]

        return [flow.invoke(n, THREAD, context=User("li")) for n in (1, 2)]

    assert agree(program)[0] == ["t", "t", {"v": 1}, "li", None]


def test_a_failure_reaches_the_caller_and_only_that_task_runs_again(agree):
    def program(lib):
        ran = []

        @lib.task
        def step(name):
            ran.append(name)
            if ran == ["a", "b"]:
                raise KeyError(name)
            return name

        @lib.entrypoint(checkpointer=lib.InMemorySaver())
        def flow(_):
            return step("a").result() + step("b").result()

        with pytest.raises(KeyError):
            flow.invoke(1, THREAD)
        return flow.invoke(None, THREAD), ran

    assert agree(program) == ("ab", ["a", "b", "b"])


@pytest.mark.parametrize("failures", [2, 3])
def test_retry_policies(agree, failures):
    def program(lib):
        tries = []

        def flaky(who):
            tries.append(who)
            if tries.count(who) <= failures:
                raise ConnectionError(who)
            return who

        by_task = lib.entrypoint()(lambda who: lib.task(retry_policy=quick(lib))(flaky)(who).result())
        by_entrypoint = lib.entrypoint(retry_policy=quick(lib))(flaky)
        for flow, who in ((by_task, "task"), (by_entrypoint, "entrypoint")):
            try:
                flow.invoke(who)
            except ConnectionError:
                tries.append("gave up")
        return tries

    assert agree(program).count("gave up") == (2 if failures == 3 else 0)


def test_caches(agree):
    def program(lib):
        ran, cache = [], lib.InMemoryCache()

        @lib.task(cache_policy=lib.CachePolicy(key_func=lambda n, noise: str(n)))
        def square(n, noise):
            ran.append(n)
            return n * n

        @lib.entrypoint(cache=cache)
        def flow(n):
            return square(n, noise=len(ran)).result()

        @lib.entrypoint(cache=cache, cache_policy=lib.CachePolicy())
        def whole(n):
            ran.append("whole")
            return n

        results = [flow.invoke(2), flow.invoke(2), flow.invoke(3), whole.invoke(1), whole.invoke(1)]
        square.clear_cache(cache)
        return results, flow.invoke(2), ran

    assert agree(program) == ([4, 4, 9, 1, 1], 4, [2, 3, "whole", 2])


def test_timeouts(agree):
    async def program(lib):
        @lib.task(timeout=0.02)
        async def stuck():
            await asyncio.sleep(60)

        @lib.entrypoint()
        async def catching(_):
            try:
                await stuck()
            except Exception as error:
                return type(error).__name__, error.node

        @lib.entrypoint(timeout=0.02)
        async def slow(_):
            await asyncio.sleep(60)

        with pytest.raises(Exception, match="slow") as raised:
            await slow.ainvoke(1)
        return await catching.ainvoke(1), raised.typename

    assert agree(program) == (("NodeTimeoutError", "stuck"), "NodeTimeoutError")


def test_tasks_run_side_by_side(agree):
    def program(lib):
        barrier = threading.Barrier(3, timeout=10)
        meet = lib.task(lambda: barrier.wait())
        return lib.entrypoint()(lambda n: sorted(f.result() for f in [meet() for _ in range(n)])).invoke(3)

    assert agree(program) == [0, 1, 2]


def test_async_tasks_with_a_question_each(agree):
    async def program(lib):
        ran = []

        @lib.task
        async def ask(n):
            return lib.interrupt(n)

        @lib.task
        def work():
            ran.append("work")

        @lib.entrypoint(checkpointer=lib.InMemorySaver())
        async def flow(_):
            await work()
            return [await ask(1), await ask(2)]

        inputs = ("go", lib.Command(resume="a"), lib.Command(resume="b"))
        return [shown(await flow.ainvoke(input, THREAD)) for input in inputs], ran

    assert agree(program) == ([{"__interrupt__": [1]}, {"__interrupt__": [2]}, ["a", "b"]], ["work"])


def test_graphs_and_entrypoints_call_each_other(agree):
    class State(TypedDict):
        n: int

    def program(lib):
        ran = []

        @lib.task
        def bump(n):
            ran.append(n)
            return n + 1

        @lib.entrypoint()
        def inner(state):
            return {"n": bump(state["n"]).result() * lib.interrupt("factor")}

        builder = lib.StateGraph(State).add_node("inner", inner).add_edge(lib.START, "inner")
        builder.add_node("last", lambda state: {"n": bump(state["n"]).result()}).add_edge("inner", "last")
        graph = builder.compile()

        @lib.entrypoint(checkpointer=lib.InMemorySaver())
        def outer(n):
            return graph.invoke({"n": n})["n"]

        return shown(outer.invoke(1, THREAD)), outer.invoke(lib.Command(resume=10), THREAD), ran

    assert agree(program) == ({"__interrupt__": ["factor"]}, 21, [1, 20])


def test_json_schemas_come_from_the_annotations(agree):
    def program(lib):
        @lib.entrypoint()
        def flow(n: int) -> lib.entrypoint.final[str, list]: ...

        return flow.get_input_jsonschema()["type"], flow.get_output_jsonschema()["type"]

    assert agree(program) == ("integer", "string")


def test_a_fork_runs_the_tasks_again(agree):
    def program(lib):
        ran = []
        count = lib.task(lambda: ran.append(1) or len(ran))
        flow = lib.entrypoint(checkpointer=lib.InMemorySaver())(lambda _: count().result())
        first = flow.invoke("go", THREAD)
        before = next(state for state in flow.get_state_history(THREAD) if state.next)
        return first, flow.invoke(None, before.config)

    assert agree(program) == (1, 2)


TREES = st.recursive(
    st.integers(0, 3) | st.just("fail"), lambda parts: st.lists(parts, min_size=1, max_size=3), max_leaves=8
)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(trees=st.lists(TREES, min_size=1, max_size=3))
def test_generated_trees_of_tasks_between_questions(agree, trees):
    async def program(lib):
        ran = []

        @lib.task
        async def walk(tree):
            if tree == "fail":
                raise ValueError(tree)
            if isinstance(tree, int):
                ran.append(tree)
                return tree + 1
            results = await asyncio.gather(*map(walk, tree), return_exceptions=True)
            return [repr(result) for result in results]

        @lib.entrypoint(checkpointer=lib.InMemorySaver())
        async def flow(trees):
            return [lib.interrupt(await walk([tree])) for tree in trees]

        inputs = [trees, *(lib.Command(resume=f"answer {n}") for n in range(len(trees)))]
        return [shown(await flow.ainvoke(input, THREAD)) for input in inputs], sorted(ran)

    agree(program)
