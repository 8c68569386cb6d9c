"""A slow reader holds the run back, and one that leaves frees the thread."""

import asyncio
import gc
import itertools
import time
from contextlib import aclosing

import pytest
from flows import State, chain, thread
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.runnables import RunnableLambda

import foldline
from foldline import START, Send, StateGraph, effect, get_stream_writer


@pytest.fixture
def log(fresh_url):
    with foldline.connect(fresh_url("sqlite")) as opened:
        yield opened


def dawdle(graph, asynchronous, look, **options):
    """Reads a chunk, lets the run get as far ahead as it can, calls `look`, and leaves."""

    async def read():
        async with aclosing(graph.astream({}, thread(), **options)) as chunks:
            await anext(chunks)
            seen = None
            while seen != (seen := look()):
                await asyncio.sleep(0.05)
            return seen

    if asynchronous:
        return asyncio.run(read())
    for _ in graph.stream({}, thread(), **options):
        seen = None
        while seen != (seen := look()):
            time.sleep(0.05)
        return seen
    raise AssertionError("no chunk came")


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("maker", ["function", "coroutine", "subgraph", "fan-out"])
def test_an_endless_maker_of_chunks_waits_for_the_reader_and_stops_with_it(log, asynchronous, maker):
    made = []

    def function(state, writer):
        for n in itertools.count():
            writer(made.append(n))

    async def coroutine(state, writer):
        for n in itertools.count():
            writer(made.append(n))
            await asyncio.sleep(0)

    builder = StateGraph(State).add_node("step", lambda state: made.append(1))
    if maker == "fan-out":
        builder.add_conditional_edges(START, lambda state: [Send("step", n) for n in range(5000)])
        graph = builder.compile(log)
    elif maker == "subgraph":
        inner = builder.add_edge(START, "step").add_edge("step", "step").compile()
        graph = StateGraph(State).add_node("inner", inner).add_edge(START, "inner").compile(log)
    else:
        graph = chain(log, function if maker == "function" else coroutine)
    assert dawdle(graph, asynchronous, made.__len__, stream_mode=["custom", "updates"], subgraphs=True) < 1200
    assert log.thread("t").status == "ready"


def test_no_node_runs_ahead_of_the_reader(log):
    ran = []
    graph = StateGraph(State).add_sequence([(n, lambda state, n=n: ran.append(n)) for n in "abc"])
    graph = graph.add_edge(START, "a").compile(log)
    assert dawdle(graph, False, ran.copy) == ["a"]
    assert (log.thread("t").status, list(graph.stream(None, thread()))) == (
        "ready",
        [{"b": None}, {"c": None}],
    )


def test_all_chunks_come_in_order_and_before_the_error():
    def node(state):
        for n in range(2000):
            get_stream_writer()(n)
        raise KeyError

    seen = []
    with pytest.raises(KeyError):
        seen.extend(chain(None, node).stream({}, stream_mode="custom"))
    assert seen == list(range(2000))


def test_a_blocking_subgraph_on_the_readers_event_loop_does_not_wait_for_it():
    inner = StateGraph(State).add_node("a", lambda state: {"n": state["n"] + 1}).add_edge(START, "a")
    inner = inner.add_conditional_edges("a", lambda state: "a" if state["n"] < 600 else []).compile()

    async def node(state):
        return inner.invoke({"n": 0})

    async def read():
        return [chunk async for chunk in chain(None, node).astream({}, subgraphs=True)]

    assert len(asyncio.run(read())) == 601


def test_a_reader_that_leaves_does_not_cut_off_an_effect(log):
    @effect
    def upload():
        for n in range(1000):
            get_stream_writer()(n)
        return "uploaded"

    graph = chain(log, lambda state: {"value": upload()})
    assert dawdle(graph, False, lambda: 0, stream_mode="custom") == 0
    assert [record.status for record in log.thread("t").effects] == ["completed"]
    assert graph.invoke(None, thread())["value"] == "uploaded"


def test_an_update_is_in_the_log_before_it_is_read_and_is_the_readers_own(log):
    graph = chain(log, lambda state: {"seen": [[1]]})
    for chunk in graph.stream({}, thread()):
        assert log.thread("t").values["seen"] == [[1]]
        chunk["<lambda>"]["seen"][0].append(2)
    assert graph.invoke(None, thread())["seen"] == [[1]]


def test_a_duplicate_request_streams_its_own_output(log):
    graph = chain(log, lambda state: {"seen": [state["request_id"]]})
    first = graph.invoke({"request_id": "r1"}, thread())
    assert list(graph.stream({"request_id": "r1"}, thread(), stream_mode=["values", "updates"])) == [
        ("values", first)
    ]
    graph.invoke({"request_id": "r2"}, thread())
    assert list(graph.stream({"request_id": "r1"}, thread(), stream_mode="values")) == [first]


def test_printing(capsys):
    graph = chain(None, lambda state: {"n": 1})
    assert graph.invoke({}, print_mode="updates") == {"n": 1, "seen": []}
    assert list(graph.stream({}, stream_mode="custom", debug=True)) == []
    update = "[updates] {'<lambda>': {'n': 1}}"
    assert capsys.readouterr().out.splitlines() == [update, update, "[values] {'n': 1, 'seen': []}"]


@pytest.mark.parametrize("how", ["invoke", "ainvoke", "stream", "within a runnable"])
def test_callbacks_and_tags_reach_models_once(how):
    calls = []

    class Tracer(BaseCallbackHandler):
        def on_chat_model_start(self, serialized, messages, *, tags, metadata, **details):
            calls.append((tags, metadata["langgraph_node"]))

    def talk(state):
        GenericFakeChatModel(messages=iter(["hi"])).invoke("hello")

    inner = chain(None, talk)
    graph = chain(None, talk, lambda state, config: inner.invoke(state, config))
    config = {"callbacks": [Tracer()], "tags": ["mine"]}
    {
        "invoke": lambda: graph.invoke({}, config),
        "ainvoke": lambda: asyncio.run(graph.ainvoke({}, config)),
        "stream": lambda: list(graph.stream({}, config, stream_mode="messages")),
        "within a runnable": lambda: RunnableLambda(lambda input: graph.invoke(input)).invoke({}, config),
    }[how]()
    talk({})
    assert calls == [(["mine"], "talk")] * 2


@pytest.mark.timeout(20)
@pytest.mark.parametrize("mode", ["updates", "custom"])
@pytest.mark.parametrize("kind", ["memory", "sqlite"])
def test_a_forgotten_stream_may_be_collected_in_the_middle_of_a_commit(fresh_url, monkeypatch, kind, mode):
    def first(state):
        get_stream_writer()("chunk")

    def second(state):
        return {"n": 2}

    def collecting(*arguments):
        gc.collect()
        return real(*arguments)

    with foldline.connect(fresh_url(kind)) as log:
        graph = chain(log, first, second)
        cycle = [graph.stream({}, thread("forgotten"), stream_mode=mode)]
        next(cycle[0])
        cycle.append(cycle)
        name = "_append" if kind == "memory" else "append"  # within the lock, in either case
        real = getattr(log.event_store.backend, name)
        monkeypatch.setattr(log.event_store.backend, name, collecting)
        del cycle
        assert graph.invoke({}, thread())["n"] == 2
        while log.thread("forgotten").status != "ready":
            time.sleep(0.01)
        assert graph.invoke(None, thread("forgotten"))["n"] == 2
