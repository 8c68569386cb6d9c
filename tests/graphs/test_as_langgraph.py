"""Each program here runs on Foldline and on LangGraph, and must yield the same on both."""

import asyncio
import operator
from dataclasses import dataclass, field
from typing import Annotated, Literal

import pytest
from flows import thread
from graphs.nodes import note
from graphs.peers import ALL_MODES, assert_agreement, by_step, drained, on_both, outcome
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig, RunnableLambda
from pydantic import BaseModel
from typing_extensions import TypedDict


class State(TypedDict, total=False):
    seen: Annotated[list, operator.add]
    n: int


def line(lib, *nodes, schema=State, **schemas):
    """Nodes one after another. A name stands for a node that notes its name."""
    named = [(node, note(node)) if isinstance(node, str) else node for node in nodes]
    builder = lib.StateGraph(schema, **schemas).add_sequence(named)
    return builder.set_entry_point(named[0][0]).set_finish_point(named[-1][0])


def asking(lib, name="ask"):
    return name, lambda state: {"seen": [lib.interrupt(name)]}


def history(graph, config=None, **options):
    return [(s.values, s.next, s.metadata) for s in graph.get_state_history(config or thread(), **options)]


# State


class Model(BaseModel):
    n: int
    seen: Annotated[list, operator.add] = []
    note: str | None = None


@dataclass
class Record:
    n: int = 0
    seen: Annotated[list, operator.add] = field(default_factory=list)


@on_both(raises=["ValueError"])
def test_models_as_state(lib):
    for schema in (Model, Record):
        nodes = (
            ("a", lambda s: {"n": s.n + 1, "seen": [type(s).__name__]}),
            ("b", lambda s: type(s)(n=s.n * 2)),
        )
        graph = line(lib, *nodes, schema=schema).compile(lib.InMemorySaver())
        yield graph.invoke({"n": 1}, thread())
        yield graph.invoke(schema(n=5), thread(), version="v2")
        yield drained(
            graph.stream({"n": 1}, thread(), stream_mode=["values", "updates", "tasks"], version="v2")
        )
    yield outcome(line(lib, "a", schema=Model).compile().invoke, {"n": "many"})


@on_both
def test_input_output_and_private_keys(lib):
    class In(TypedDict):
        question: str

    class Out(TypedDict):
        answer: str

    class Private(TypedDict):
        draft: str

    class Whole(In, Out):
        pass

    def second(state: Private):
        return {"answer": repr(state), "unknown": 1}

    nodes = ("first", lambda state: {"draft": repr(state)}), ("second", second)
    graph = line(lib, *nodes, schema=Whole, input_schema=In, output_schema=Out).compile(lib.InMemorySaver())
    yield graph.invoke({"question": "?", "answer": "dropped"}, thread())
    yield graph.get_state(thread())
    yield drained(graph.stream({"question": "!"}, thread("u"), stream_mode=["values", "updates"]))
    yield graph.invoke({"question": "!"}, thread("v"), stream_mode="updates")
    yield graph.get_input_jsonschema(), graph.get_output_jsonschema(), graph.get_context_jsonschema()


@on_both
def test_states_without_keys(lib):
    cases = [
        (dict, {"a": 1}, lambda state: {"b": sorted(state)}),
        (Annotated[list, operator.add], [1], lambda state: [len(state)]),
        (int, 1, lambda state: lib.Command(update=state + 1)),
    ]
    for schema, input, node in cases:
        graph = line(lib, ("x", node), ("y", lambda state: None), ("z", node), schema=schema)
        yield graph.compile().invoke(input)
        graph = graph.compile(lib.InMemorySaver(), interrupt_before=["z"])
        yield drained(graph.stream(input, thread(), stream_mode=["values", "updates", "tasks"]))
        graph.update_state(thread(), input)
        yield graph.invoke(None, thread()), graph.get_state(thread()).values
        yield line(lib, ("x", lambda state: lib.interrupt("?")), schema=schema).compile().invoke(input)


@on_both
def test_overwrites_and_several_commands(lib):
    results = [
        {"seen": lib.Overwrite(["new"])},
        {"seen": {"__overwrite__": ["new"]}},
        [lib.Command(update={"seen": [1]}), {"seen": [2], "n": 1}],
        lib.Command(update=[("seen", [1]), ("seen", [2])]),
        lib.Send("a", {}),
    ]
    for result in results:
        graph = line(lib, "a").add_node("b", lambda state, result=result: result)
        graph = graph.add_edge(lib.START, "b").compile(lib.InMemorySaver())
        yield graph.invoke({"seen": ["in"]}, thread())
    for result in results[2:4]:
        graph = line(lib, ("b", lambda state, result=result: result)).compile()
        yield drained(graph.stream({}, stream_mode=["updates", "tasks"]))


@on_both(
    raises=[
        *["InvalidUpdateError"] * 5,
        "EmptyInputError",
        "InvalidUpdateError",
        *["ValueError"] * 3,
        "TypeError",
        *["ValueError"] * 9,
    ]
)
def test_bad_results_and_bad_graphs(lib):
    for result in ("text", 3, [], [lib.Send("a", 1)], [{"n": 1}, lib.Command(update={"n": 2})]):
        yield outcome(line(lib, ("a", lambda state, result=result: result)).compile().invoke, {})
    yield outcome(line(lib, "a").compile().invoke, None)
    yield outcome(line(lib, "a").compile().invoke, "text")
    yield outcome(line(lib, "a").compile(lib.InMemorySaver()).invoke, {})
    yield outcome(line(lib, "a").compile().get_state, thread())
    yield outcome(line(lib, "a").compile().invoke, {}, {"recursion_limit": 0})
    yield outcome(line(lib, "a").compile, "memory")
    yield outcome(line(lib, "a").compile, interrupt_before=["b"])
    yield outcome(line(lib, "a").add_edge("a", "b").compile)
    yield outcome(line(lib, "a").add_conditional_edges("a", lambda state: None).compile().invoke, {})
    yield outcome(lib.StateGraph(State).add_node("a", note("a")).compile)
    for name in ("a", lib.END, "x|y", "x:y"):
        yield outcome(line(lib, "a").add_node, name, note(name))
    yield outcome(line(lib, "a").add_edge, lib.END, "a")


# Control


@on_both(raises=["GraphRecursionError"] * 6)
def test_the_recursion_limit_and_the_steps_left(lib):
    class Counted(State, total=False):
        left: lib.RemainingSteps
        last: lib.IsLastStep

    def look(state):
        return {"seen": [(state["left"], state["last"])]}

    builder = line(lib, ("a", look), ("b", look), ("c", look), schema=Counted)
    for limit in (1, 2, 3, 4, 5):
        config = thread() | {"recursion_limit": limit}
        yield drained(builder.compile().stream({}, config))
        graph = builder.compile(lib.InMemorySaver())
        yield outcome(graph.invoke, {}, config), graph.get_state(config).next
        yield drained(graph.stream(None, config))


@on_both(raises=["KeyError"] * 2)
def test_routes(lib):
    def route(state) -> Literal["a", "b"]:
        return "a" if state["n"] else "b"

    builder = lib.StateGraph(State).add_node("a", note("a")).add_node("b", note("b")).add_node("c", note("c"))
    builder.set_conditional_entry_point(route)
    builder.add_conditional_edges(
        "a", RunnableLambda(lambda state: [True, False], name="both"), {True: "c", False: "b"}
    )
    builder.add_conditional_edges("b", lambda state, config: config["configurable"]["to"], ["c", lib.END])
    graph = builder.compile().with_config(configurable={"to": "c"})
    yield graph.invoke({"n": 1}), graph.invoke({"n": 0}), graph.invoke({"n": 0}, {"to": lib.END})
    yield graph.batch([{"n": 1}, {}, {"n": 0}], return_exceptions=True), outcome(graph.batch, [{"n": 1}, {}])
    yield outcome(graph.abatch, [{"n": 0}] * 2, [{"to": lib.END}, {"max_concurrency": 1}]), graph.batch([])


@on_both
def test_a_command_as_input(lib):
    graph = line(lib, "a", asking(lib), "b").add_node("c", note("c")).compile(lib.InMemorySaver())
    graph.invoke({}, thread())
    yield graph.invoke(lib.Command(resume="yes", update={"n": 1}), thread())
    yield graph.invoke(lib.Command(goto="c", update={"seen": ["steer"]}), thread())
    yield graph.invoke(lib.Command(goto=lib.Send("b", {})), thread())


# Nodes


@on_both(raises=["ConnectionError"] * 2)
def test_retries_handlers_and_defaults(lib):
    def flaky(state, runtime):
        if runtime.execution_info.node_attempt < state["n"]:
            raise ConnectionError("down")
        return {"seen": [runtime.execution_info.node_attempt]}

    def handle(state, error: lib.NodeError):
        return lib.Command(update={"seen": [error.node, str(error.error)]}, goto="other")

    policy = lib.RetryPolicy(initial_interval=0, jitter=False)
    own = lib.StateGraph(State).add_node("a", flaky, retry_policy=policy, error_handler=handle)
    default = (
        lib.StateGraph(State)
        .add_node("a", flaky)
        .set_node_defaults(retry_policy=policy, error_handler=handle)
    )
    for builder in (own, default):
        builder.add_node("next", note("next")).add_node("other", note("other"))
        graph = builder.add_edge(lib.START, "a").add_edge("a", "next").compile(lib.InMemorySaver())
        for n in (3, 4):
            yield drained(graph.stream({"n": n}, thread(str(n)), stream_mode=["updates", "values", "tasks"]))
            yield list(graph.get_state_history(thread(str(n))))


@on_both(raises=["KeyError"])
def test_a_failure_and_its_continuation(lib):
    errors = [None, KeyError("once")]

    def fragile(state):
        if error := errors.pop():
            raise error

    graph = line(lib, "a", ("b", fragile), "c").compile(lib.InMemorySaver())
    yield drained(graph.stream({}, thread(), stream_mode=["updates", "values"]))
    yield graph.get_state(thread())
    yield drained(graph.stream(None, thread(), stream_mode=["updates", "values"]))
    yield drained(graph.stream(None, thread(), stream_mode=ALL_MODES))


@on_both(raises=["NodeTimeoutError"] * 2)
def test_timeouts_and_a_node_that_cancels_itself(lib):
    async def slow(state):
        await asyncio.sleep(30)

    async def cancelled(state):
        raise asyncio.CancelledError

    for timeout in (0.01, lib.TimeoutPolicy(idle_timeout=0.01)):
        builder = lib.StateGraph(State).add_node("a", slow, timeout=timeout).set_entry_point("a")
        error = outcome(builder.compile().ainvoke, {})
        yield error, error.node, error.kind, error.timeout, error.run_timeout, error.idle_timeout
    yield isinstance(outcome(line(lib, ("a", cancelled)).compile().ainvoke, {}), lib.NodeCancelledError)


@on_both
def test_the_cache(lib):
    calls = []

    def work(state):
        calls.append(state["n"])
        return lib.Command(update={"seen": [state["n"]]}, goto="after")

    for policy in (lib.CachePolicy(), lib.CachePolicy(key_func=lambda state: str(state["n"] % 2), ttl=60)):
        builder = lib.StateGraph(State).add_node(work, cache_policy=policy).add_node("after", note("after"))
        graph = builder.set_entry_point("work").compile(cache=lib.InMemoryCache())
        for n in (1, 1, 2, 3):
            yield drained(graph.stream({"n": n}, stream_mode=["updates", "tasks"]))
        yield outcome(graph.ainvoke, {"n": 2})
        graph.clear_cache(["work"])
        yield graph.invoke({"n": 1}), list(calls)


@on_both
def test_what_a_node_can_ask_for(lib):
    @dataclass
    class Context:
        user: str

    def node(state, config: RunnableConfig, runtime, writer):
        writer(runtime.context)
        implicit = RunnableLambda(lambda _, config: config["configurable"]["thread_id"]).invoke(0)
        info = runtime.execution_info
        return {
            "seen": [
                config["tags"],
                dict(config["metadata"]),
                info.thread_id,
                runtime.drain_requested,
                implicit,
            ]
        }

    builder = lib.StateGraph(State, context_schema=Context).add_node(node, metadata={"own": 1})
    graph = builder.set_entry_point("node").compile(lib.InMemorySaver()).with_config(tags=["x"])
    config = thread(user="li") | {"tags": ["y"], "metadata": {"m": 2}}
    yield drained(graph.stream({}, config, context={"user": "li"}, stream_mode=["custom", "updates"]))
    yield graph.get_state(thread()).metadata, graph.get_context_jsonschema()


@on_both
def test_copies(lib):
    merged = lib.Runtime(context=1, previous=2).merge(lib.Runtime(context=3)).override(store=4)
    yield merged.context, merged.previous, merged.store
    builder = line(lib, "a", "b").validate()
    graph = builder.compile(name="first")
    logged = graph.copy({"checkpointer": lib.InMemorySaver()})
    yield [each.invoke({"n": 1}, thread()) for each in (graph, logged) * 2]
    yield list(graph.nodes), list(graph.builder.nodes), builder.edges, logged.get_name()


@on_both(raises=["GraphDrained"])
def test_a_drain(lib):
    control = lib.RunControl()
    graph = line(lib, "a", ("b", lambda state: control.request_drain("deploy")), "c").compile(
        lib.InMemorySaver()
    )
    error = outcome(graph.invoke, {}, thread(), control=control)
    yield error, error.reason, graph.get_state(thread()).next
    yield graph.invoke(None, thread())


# Streams


@on_both
def test_the_forms_of_chunks(lib):
    inner = line(lib, ("say", lambda state: lib.get_stream_writer()("hello")), asking(lib)).compile()
    builder = line(lib, ("a", lambda state: {"n": 1}), ("inner", inner))
    for options in (
        {},
        {"stream_mode": "values", "subgraphs": True},
        {"stream_mode": ["custom", "updates"]},
        {"stream_mode": ["custom", "values", "updates"], "subgraphs": True, "version": "v2"},
        {"stream_mode": "debug", "subgraphs": True},
        {"stream_mode": ["values", "updates"], "output_keys": "n"},
        {"stream_mode": ["values", "updates"], "output_keys": ["n"]},
    ):
        graph = builder.compile(lib.InMemorySaver())
        for input in ({"n": 0}, lib.Command(resume="yes")):
            yield drained(graph.stream(input, thread(), **options))
    graph = builder.compile(lib.InMemorySaver())
    yield (
        graph.invoke({"n": 0}, thread("u"), version="v2"),
        graph.invoke({"n": 0}, thread("v"), output_keys=["n"]),
    )
    yield graph.invoke({"n": 0}, thread("w"), stream_mode=["updates", "values"])


@on_both
def test_one_of_two_questions_is_answered(lib):
    builder = lib.StateGraph(State)
    for name, node in (asking(lib, "a"), asking(lib, "b"), ("c", note("c"))):
        builder.add_node(name, node).set_entry_point(name)
    graph = builder.compile(lib.InMemorySaver())
    graph.invoke({"n": 0}, thread())
    yield isinstance(outcome(graph.invoke, lib.Command(resume=1), thread()), RuntimeError)
    for _ in "ab":
        answer = lib.Command(resume={graph.get_state(thread()).interrupts[0].id: "yes"})
        yield by_step(
            drained(graph.stream(answer, thread(), stream_mode=["values", "updates"], subgraphs=True))
        )
        yield graph.get_state(thread())


@on_both
def test_tokens_and_returned_messages(lib):
    def model(text, *tags):
        return GenericFakeChatModel(messages=iter([text])).with_config(tags=list(tags))

    def talk(state):
        model("not this", "nostream").invoke("hi")
        return {"messages": [model("one two", "mine").invoke("hi"), AIMessage("whole"), *state["messages"]]}

    async def atalk(state):
        return lib.Command(update={"messages": await model("three four").ainvoke("hi")})

    def told(chunks):
        keys = ("langgraph_node", "langgraph_step", "tags")
        return [(*chunk[:-1], chunk[-1][0], [chunk[-1][1].get(key) for key in keys]) for chunk in chunks]

    inner = line(lib, ("talk", talk), schema=lib.MessagesState).compile()
    graph = line(lib, ("talk", talk), ("inner", inner), schema=lib.MessagesState).compile(lib.InMemorySaver())
    for subgraphs in (False, True):
        input, options = {"messages": [("user", "hi")]}, {"stream_mode": ["messages"], "subgraphs": subgraphs}
        yield told(drained(graph.stream(input, thread(str(subgraphs)), **options)))
    graph = line(lib, ("talk", talk), ("atalk", atalk), schema=lib.MessagesState).compile()
    yield told(drained(graph.astream(input, **options)))


# Subgraphs


@on_both
def test_the_persistence_modes_of_subgraphs(lib):
    class Inner(TypedDict):
        visits: Annotated[list, operator.add]
        n: int

    for mode in (None, True, False):
        nodes = ("visit", lambda state: {"visits": [1]}), ("tell", lambda state: {"n": len(state["visits"])})
        inner = line(lib, *nodes, schema=Inner).compile(checkpointer=mode)
        for node in (inner, lambda state, inner=inner: {"n": inner.invoke({"n": 0})["n"]}):
            graph = line(lib, ("inner", node)).compile(lib.InMemorySaver())
            yield [graph.invoke({"n": 0}, thread())["n"] for _ in range(3)]
        yield [name for name, _ in line(lib, ("inner", inner)).compile().get_subgraphs()]


@on_both
def test_looking_into_and_editing_a_subgraph(lib):
    innermost = line(lib, "x", asking(lib), "y").compile()
    for node in (innermost, lambda state: innermost.invoke(state)):
        middle = line(lib, "m", ("innermost", node)).compile()
        graph = line(lib, "a", ("middle", middle), "b").compile(lib.InMemorySaver())
        yield [name for name, _ in graph.get_subgraphs(recurse=True)]
        graph.invoke({}, thread())
        yield graph.get_state(thread()), (deep := graph.get_state(thread(), subgraphs=True))
        place = deep.tasks[0].state.tasks[0].state.config
        yield history(graph, graph.get_state(thread()).tasks[0].state)
        graph.update_state(place, {"seen": ["by hand"]}, as_node="ask")
        yield graph.invoke(None, thread())


@on_both
def test_time_travel_inside_a_subgraph(lib):
    graph = line(lib, "a", ("inner", line(lib, "x", "y").compile()), "b")
    graph = graph.compile(lib.InMemorySaver())
    graph.invoke({}, thread())
    inside = next(s for s in graph.get_state_history(thread()) if s.next == ("inner",)).tasks[0].state
    before_y = next(s for s in graph.get_state_history(inside) if s.next == ("y",))
    yield before_y
    yield graph.invoke(None, before_y.config)


@on_both
def test_a_command_for_the_parent(lib):
    def leave(state):
        return lib.Command(graph=lib.Command.PARENT, update={"seen": ["left"]}, goto=["b", lib.Send("c", {})])

    inner = line(lib, "x", ("leave", leave), "never").compile()
    for node in (inner, lambda state: inner.invoke(state)):
        builder = line(lib, ("inner", node), "a").add_node("b", note("b")).add_node("c", note("c"))
        graph = builder.compile(lib.InMemorySaver())
        yield by_step(
            drained(graph.stream({"n": 0}, thread(), stream_mode=["values", "updates"], subgraphs=True))
        )


@on_both
def test_a_subgraph_that_is_streamed_or_called_twice_in_a_node(lib):
    inner = line(lib, "x", "y").compile()

    def call(state):
        return {"seen": [list(inner.stream({}, stream_mode="updates")), inner.invoke({})]}

    yield drained(line(lib, ("call", call)).compile(lib.InMemorySaver()).stream({}, thread(), subgraphs=True))


@on_both
def test_breakpoints_inside_a_subgraph(lib):
    inner = line(lib, "x", "y").compile(interrupt_before=["y"], interrupt_after=["y"])
    graph = line(lib, ("inner", inner), "b").compile(lib.InMemorySaver(), interrupt_after=["b"])
    for input in ({"n": 0}, None, None, None):
        yield drained(graph.stream(input, thread(), stream_mode=["values", "updates"], subgraphs=True))
        yield graph.get_state(thread()).next


# Time travel


@on_both
def test_history_replay_and_fork(lib):
    graph = line(lib, "a", "b", "c").compile(lib.InMemorySaver())
    yield graph.get_state(thread()), history(graph)
    graph.invoke({"n": 1}, thread(user="li"))
    graph.invoke({"n": 2}, thread())
    past = list(graph.get_state_history(thread()))
    yield past, graph.get_state(past[3].config), history(graph, past[3].config)
    yield history(graph, filter={"source": "input"}), history(graph, filter={"user": "li"}, limit=2)
    yield history(graph, before=past[2].config, limit=3)
    yield graph.invoke(None, past[2].config)
    yield graph.invoke(None, graph.update_state(past[2].config, {"seen": ["fork"]}))
    yield graph.invoke({"n": 3}, past[5].config)
    yield (
        history(graph),
        drained(graph.aget_state_history(thread(), limit=2)),
        outcome(graph.aget_state, thread()),
    )


GOOD_EDITS = [
    [[({"n": 5}, None)]],
    [[(None, None)]],
    [[({"seen": ["edit"]}, "b")]],
    [[({"seen": ["edit"]}, "c")]],
    [[({"n": 0}, "__start__")]],
    [[(None, "__end__")]],
    [[({"seen": [1]}, "a"), ({"seen": [2]}, "b")], [({"n": 3}, "c")]],
]
COPIES = [[[(None, "__copy__")]], [[([({"n": 7}, "b")], "__copy__")]]]  # they need a checkpoint
BAD_EDITS = [[[({"n": 1}, "a"), ({"n": 2}, "b")]], [[({"n": 1}, "a"), ({"n": 2}, None)]], [[({}, "nobody")]]]
EMPTY_EDITS = [[[]], []]


@pytest.mark.parametrize("supersteps", GOOD_EDITS + COPIES + BAD_EDITS + EMPTY_EDITS, ids=repr)
@pytest.mark.parametrize("started", [True, False])
def test_edits(supersteps, started):
    def program(lib):
        builder = line(lib, "a", "b", "c").add_node("big", note("big"))
        builder.add_conditional_edges("a", lambda state: "big" if state.get("n", 0) > 2 else [])
        graph = builder.compile(lib.InMemorySaver(), interrupt_before=["b"])
        if started:
            graph.invoke({"n": 1}, thread())
        updates = [[lib.StateUpdate(*update) for update in updates] for updates in supersteps]
        yield (made := outcome(graph.abulk_update_state, thread(), updates))
        if not isinstance(made, Exception):
            yield history(graph), graph.invoke(None, thread()) if graph.get_state(thread()).next else None

    invalid = supersteps in BAD_EDITS or (supersteps in COPIES and not started)
    assert_agreement(program, ["InvalidUpdateError"] * invalid + ["ValueError"] * (supersteps in EMPTY_EDITS))


@on_both
def test_a_history_is_rebuilt_from_edits(lib):
    graph = line(lib, "a", "b").compile(lib.InMemorySaver())
    steps = [({"n": 9}, "__input__"), ({"n": 9}, lib.START), ({"seen": ["a"]}, "a")]
    graph.bulk_update_state(thread(), [[lib.StateUpdate(*step)] for step in steps])
    yield history(graph), graph.get_state(thread())
    yield outcome(graph.aupdate_state, thread(), {"n": 1}, "b", graph.get_state(thread()).tasks[0].id)
    yield graph.get_state(thread())


@on_both
def test_an_edit_keeps_a_join_that_has_filled(lib):
    builder = line(lib, "a", "b").add_node("c", note("c")).add_node("joined", note("joined"))
    builder.set_entry_point("c").add_edge(["b", "c"], "joined")
    graph = builder.compile(lib.InMemorySaver(), interrupt_before=["b", "joined"])
    graph.invoke({}, thread())
    yield outcome(graph.update_state, thread(), {"n": 1}, "a") and graph.invoke(None, thread())
    graph.update_state(thread(), {"n": 2})
    graph.update_state(thread(), {"n": 3}, as_node="c")
    yield graph.get_state(thread()).next, graph.invoke(None, thread())
