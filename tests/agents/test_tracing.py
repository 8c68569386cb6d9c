"""A graph and its nodes as LangChain runs, and a graph as a Runnable."""

import asyncio
import operator
import uuid
from typing import Annotated

import pytest
from langchain_core.callbacks import AsyncCallbackHandler, adispatch_custom_event, dispatch_custom_event
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.runnables import Runnable, RunnableLambda
from langchain_core.tracers.context import collect_runs
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from typing_extensions import TypedDict

import foldline
from foldline import START, StateGraph

THREAD = {"configurable": {"thread_id": "1"}}
FORMS = {
    "invoke": lambda graph, *args: graph.invoke(*args),
    "stream": lambda graph, *args: list(graph.stream(*args)),
    "ainvoke": lambda graph, *args: asyncio.run(graph.ainvoke(*args)),
}


class State(TypedDict):
    n: Annotated[int, operator.add]
    note: str


def single(lib, node, saver=None, **options):
    builder = lib.StateGraph(State).add_node("a", node, **options)
    return builder.add_edge(START, "a").compile(saver, name="single")


def nested(lib):
    """A model, a task, a router, a subgraph with a runnable, and a question."""

    @lib.task
    def double(number):
        return RunnableLambda(lambda n: 2 * n, name="twice").invoke(number)

    def think(state):
        GenericFakeChatModel(messages=iter(["hi"])).invoke("hello")
        return {"n": double(state["n"]).result()}

    def route(state):
        return "sub"

    def ask(state):
        return {"note": lib.interrupt("ok?")}

    builder = lib.StateGraph(State).add_node(think, metadata={"team": "x"}).add_node(ask)
    builder.add_node("sub", single(lib, RunnableLambda(lambda state: {"n": 1}, name="one")))
    builder.add_edge(START, "think").add_conditional_edges("think", route).add_edge("sub", "ask")
    return builder.compile(lib.InMemorySaver(), name="outer")


def tree(run):
    tags = sorted(tag for tag in run.tags if not tag.startswith("seq:step"))
    metadata = {key: run.metadata.get(key) for key in ("thread_id", "user", "team", "langgraph_node")}
    data = (run.inputs, run.outputs) if run.run_type == "chain" and run.name != "outer" else None
    return run.name, tags, metadata, data, bool(run.error), [*map(tree, run.child_runs)]


def names(run):
    return [run.name, *map(names, run.child_runs)]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_call_is_one_trace(agree, form):
    def program(lib):
        graph, collector, id = nested(lib), RunCollectorCallbackHandler(), uuid.uuid4()
        config = THREAD | {"callbacks": [collector], "tags": ["shop"], "metadata": {"user": "li"}}
        form(graph, {"n": 3, "note": ""}, config | {"run_id": id})
        form(graph, lib.Command(resume="yes"), config | {"run_name": "resumed"})
        first, second = collector.traced_runs
        assert first.id == id
        return names(first), tree(first), first.outputs, second.name, second.outputs, names(second)

    think = ["think", ["GenericFakeChatModel"], ["double", ["twice"]], ["route"]]
    assert agree(program)[0] == ["outer", think, ["sub", ["single", ["a", ["one"]]]], ["ask"]]


def test_astream_events(agree):
    async def program(lib):
        events = nested(lib).astream_events({"n": 3}, THREAD, version="v2", exclude_names=["one", "twice"])
        seen = [(event["event"], event["name"], len(event["parent_ids"])) async for event in events]
        return [event for event in seen if event[2]], [event for event in seen if not event[2]]

    assert ("on_chat_model_stream", "GenericFakeChatModel", 2) in agree(program)[0]


def test_custom_events_are_heard_and_need_no_listener(agree):
    def tell(state, config):
        dispatch_custom_event("progress", 1)
        dispatch_custom_event("progress", 2, config=config)

    async def atell(state):
        await adispatch_custom_event("progress", 3)

    async def program(lib):
        heard = []
        for graph in (single(lib, tell), single(lib, atell)):
            await graph.ainvoke({"n": 0})
            await graph.ainvoke({"n": 0}, stream_mode="messages")
            async for event in graph.astream_events({"n": 0}, version="v2"):
                heard += [event["data"]] * (event["event"] == "on_custom_event")
        return heard

    assert agree(program) == [1, 2, 3]


def test_a_handler_that_the_context_adds_gets_the_trace():
    with collect_runs() as collector:
        single(foldline, lambda state: {}).invoke({"n": 0})
    assert [*map(names, collector.traced_runs)] == [["single", ["a"]]]


def test_an_async_handler_is_awaited_on_the_callers_loop():
    loops = []

    class Handler(AsyncCallbackHandler):
        async def on_chain_end(self, outputs, **details):
            loops.append(asyncio.get_running_loop())

    async def node(state):
        return {}

    async def main():
        await single(foldline, node).ainvoke({}, {"callbacks": [Handler()]})
        return asyncio.get_running_loop()

    assert [asyncio.run(main())] * 2 == loops


def test_every_run_ends_whatever_fails():
    def fail(state):
        raise ConnectionError

    retried = single(foldline, fail, retry_policy=foldline.RetryPolicy(0, max_attempts=2, jitter=False))
    builder = StateGraph(State).add_node("a", lambda state: {}).add_edge(START, "a")
    bad_router = builder.add_conditional_edges("a", fail).compile()
    builder = StateGraph(State).add_node("a", lambda state: "no update").add_edge(START, "a")
    bad_result = builder.add_conditional_edges("a", fail).compile()
    collector = RunCollectorCallbackHandler()
    for graph in (retried, bad_router, bad_result):
        with pytest.raises((ConnectionError, foldline.InvalidUpdateError)):
            graph.invoke({}, {"callbacks": [collector]})
    chunks = nested(foldline).stream({"n": 1}, THREAD | {"callbacks": [collector]})
    next(chunks)
    chunks.close()
    expected = [["single", ["a"], ["a"]], ["graph", ["a", ["fail"]]], ["graph", ["a"]]]
    assert [*map(names, collector.traced_runs[:3])] == expected
    assert all(run.error for run in collector.traced_runs) and not collector.run_map


def test_a_trace_policy_changes_only_what_is_shown(agree):
    def program(lib):
        policy = lib.TracePolicy(process_inputs=lib.omit_payload, process_outputs=lambda update: {"n": "?"})
        graph = single(lib, lambda state: {"n": state["n"]}, trace_policy=policy)
        result = graph.invoke({"n": 2}, {"callbacks": [collector := RunCollectorCallbackHandler()]})
        (node,) = collector.traced_runs[0].child_runs
        return result, node.inputs, node.outputs

    assert agree(program) == ({"n": 4}, {}, {"n": "?"})


def test_a_workers_run_is_traced(memory):
    collector = RunCollectorCallbackHandler()
    graph = single(foldline, lambda state: {"n": 1}, memory).with_config(callbacks=[collector])
    graph.start({"n": 1}, THREAD)
    foldline.Worker(graph).run_due()
    (run,) = collector.traced_runs
    assert (names(run), run.outputs, run.metadata["thread_id"]) == (["single", ["a"]], {"n": 2}, "1")


def test_a_graph_inside_a_runnable_takes_its_thread_and_its_trace(agree):
    def program(lib):
        graph = single(
            lib, lambda state, config: {"note": config["configurable"]["user"]}, lib.InMemorySaver()
        )
        outer = RunnableLambda(lambda n: graph.invoke({"n": n}), name="outer")
        collector = RunCollectorCallbackHandler()
        config = {"configurable": {"thread_id": "1", "user": "li"}, "callbacks": [collector]}
        results = [outer.invoke(2, config) for _ in "12"]
        return results[1], names(collector.traced_runs[0])

    assert agree(program) == ({"n": 4, "note": "li"}, ["outer", ["single", ["a"]]])


@pytest.mark.filterwarnings("ignore:.*beta")
def test_a_graph_composes_as_a_runnable(agree):
    def program(lib):
        graph = single(lib, lambda state: {"n": 1})
        chain = (lambda n: {"n": n}) | graph | (lambda state: state["n"])
        broken = single(lib, lambda state: 1 / 0).with_fallbacks([graph])
        tool = graph.as_tool(name="count", description="Counts.", arg_types={"n": int})
        return [
            isinstance(graph, Runnable),
            chain.batch([1, 2]),
            asyncio.run(chain.ainvoke(3)),
            (RunnableLambda(lambda n: {"n": n}) | graph.pick("n")).invoke(4),
            broken.invoke({"n": 5}),
            graph.with_retry().invoke({"n": 6}),
            tool.invoke({"n": 7}),
        ]

    assert agree(program) == [True, [2, 3], 4, 5, {"n": 6}, {"n": 7}, {"n": 8}]


def test_a_nodes_config_names_its_checkpoint_and_still_addresses_its_thread(agree):
    def program(lib):
        seen = []

        def node(state, config):
            entries, at = config["configurable"], graph.get_state(THREAD).config["configurable"]
            seen.append(entries["checkpoint_ns"] == config["metadata"]["langgraph_checkpoint_ns"])
            seen.append(entries["checkpoint_map"] == {"": at["checkpoint_id"]})
            seen.append(entries["checkpoint_id"])
            GenericFakeChatModel(messages=iter(["hi"])).invoke("hello")

        graph = single(lib, node, lib.InMemorySaver())
        ((_, metadata),) = graph.stream({"n": 1}, THREAD, stream_mode="messages", durability="sync")
        return seen, metadata["checkpoint_ns"].partition(":")[0]

    assert agree(program) == ([True, True, None], "a")
    graph = single(
        foldline, lambda s, config: {"n": graph.get_state(config).values["n"]}, foldline.InMemorySaver()
    )
    assert graph.invoke({"n": 2}, THREAD) == {"n": 4}
