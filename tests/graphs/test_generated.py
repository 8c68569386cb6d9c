"""Generated programs give the same outputs, streams, histories and errors on Foldline and LangGraph."""

import operator
from typing import Annotated, TypedDict

from flows import thread
from graphs.peers import ALL_MODES, by_step, drained, errors_in, library, outcome, plain
from hypothesis import given, settings
from hypothesis import strategies as st

NAMES = "abcde"


class State(TypedDict, total=False):
    trail: Annotated[list, operator.add]
    total: Annotated[int, operator.add]
    last: str


@st.composite
def programs(draw, depth=0):
    names = list(NAMES[: draw(st.integers(2, 3 if depth else 5))])
    kinds = ["append", "append", "count", "set", "nothing", "ask", "say", "goto"] + ["graph"] * (depth < 2)
    defers = draw(st.booleans())  # not beside Sends, which LangGraph does not make a deferred node wait for
    nodes = {}
    for index, name in enumerate(names):
        later = st.lists(st.sampled_from(names[index + 1 :] or ["__end__"]), max_size=2, unique=True)
        kind = draw(st.sampled_from(kinds))
        nodes[name] = {
            "kind": kind,
            "graph": draw(programs(depth + 1)) if kind == "graph" else None,
            "goto": draw(later) if kind == "goto" else [],
            "edges": draw(later) or draw(later),
            "router": draw(st.sampled_from([None, None, "pick", "back"] + ["send"] * (not defers))),
            "routes": draw(later),
            "defer": defers and draw(st.booleans()),
        }
    some = st.lists(st.sampled_from(names), min_size=1, max_size=2, unique=True)
    joins = st.tuples(
        st.lists(st.sampled_from(names[:-1]), min_size=1, max_size=3, unique=True), st.just(names[-1])
    )
    return {"nodes": nodes, "entries": draw(some), "joins": draw(st.lists(joins, max_size=1))}


def build(lib, program, asynchronous):
    def action(name, node):
        def run(state):
            kind = node["kind"]
            if kind == "ask":
                return {"trail": [lib.interrupt(name)]}
            if kind == "say":
                lib.get_stream_writer()(name)
            update = {"count": {"total": 1}, "set": {"last": name}, "nothing": None}.get(
                kind, {"trail": [name]}
            )
            return lib.Command(update=update, goto=node["goto"]) if kind == "goto" else update

        async def arun(state):
            return run(state)

        return (
            build(lib, node["graph"], asynchronous).compile()
            if node["graph"]
            else arun
            if asynchronous
            else run
        )

    def router(node):
        def route(state):
            size, routes = len(state["trail"]), node["routes"]
            if node["router"] == "send":
                return [lib.Send(to, {"trail": [n]}) for to in routes if to != lib.END for n in range(2)]
            if node["router"] == "back":
                return "a" if size < 4 and node["kind"] == "append" else lib.END
            return routes[size % len(routes)] if routes else []

        return route

    builder = lib.StateGraph(State)
    for name, node in reversed(program["nodes"].items()):  # not in the order of their names
        builder.add_node(name, action(name, node), defer=node["defer"])
        for target in node["edges"]:
            builder.add_edge(name, target)
        if node["router"]:
            builder.add_conditional_edges(name, router(node))
    for name in program["entries"]:
        builder.add_edge(lib.START, name)
    for sources, target in program["joins"]:
        if len(sources) > 1:
            builder.add_edge(sources, target)
    return builder


def with_open_questions(value):
    """LangGraph lists questions as their tasks happen to end, and still shows them on a finished task."""
    if isinstance(value, list | tuple):
        return type(value)(map(with_open_questions, value))
    if not isinstance(value, dict):
        return value
    value = {key: with_open_questions(item) for key, item in value.items()}
    for key in value.keys() & {"interrupts", "__interrupt__"}:
        value[key] = type(value[key])(() if value.get("result") else sorted(value[key], key=repr))
    return value


def session(lib, program, asynchronous, limit, stops, modes):
    """Runs to the end, answering all questions. Of a failed call, only the error is free of timing."""
    graph = build(lib, program, asynchronous).compile(lib.InMemorySaver(), **stops)
    config, input = thread() | {"recursion_limit": limit}, {"trail": ["in"]}
    for _ in range(6):
        if modes:
            chunks = drained((graph.astream if asynchronous else graph.stream)(input, config, **modes))
            result, shown = chunks[-1], by_step(with_open_questions(plain(chunks)))
        else:
            result = shown = outcome(graph.ainvoke if asynchronous else graph.invoke, input, config)
        if isinstance(result, Exception):
            yield plain(result)
            return
        state = graph.get_state(config)
        yield with_open_questions(plain([shown, state]))
        if not state.next:
            break
        input = (
            lib.Command(resume={q.id: q.value * 2 for q in state.interrupts}) if state.interrupts else None
        )
    yield plain(
        [
            snapshot._replace(interrupts=(), tasks=[t[1:3] + t[-1:] for t in snapshot.tasks])
            for snapshot in graph.get_state_history(config)
        ]
    )


def nodes_of(program):
    for node in program["nodes"].values():
        yield node
        yield from nodes_of(node["graph"]) if node["graph"] else ()


def expected_errors(program, limit=25):
    """Those that the program's own text can cause. Any other is no agreement, though both raise it."""
    nodes = list(nodes_of(program))
    overwrites = any(node["kind"] == "set" for node in nodes)
    loops = any(node["router"] == "back" and node["kind"] == "append" for node in nodes)
    return {*["InvalidUpdateError"] * overwrites, *["GraphRecursionError"] * (limit < 25 or loops)}


def comparable(seen):
    """LangGraph reports two writes to one key as soon as their step pauses; Foldline, when it ends."""
    return seen[-1:] if seen[-1] == {"error": "InvalidUpdateError"} else seen


STOPS = st.sampled_from(
    [{}, {}, {"interrupt_before": ["b"]}, {"interrupt_after": ["a"]}, {"interrupt_before": "*"}]
)
MODES = st.sampled_from([None, {"stream_mode": ALL_MODES, "subgraphs": True}])


def test_programs_run_as_on_langgraph():
    failed = []

    @settings(max_examples=100)
    @given(programs(), st.booleans(), st.sampled_from([25, 25, 25, 2, 3, 4]), STOPS, MODES)
    def compare(program, asynchronous, limit, stops, modes):
        limit = 25 if stops else limit  # at the limit, LangGraph passes over a breakpoint
        ours, theirs = (
            list(session(library(name), program, asynchronous, limit, stops, modes))
            for name in ("foldline", "langgraph")
        )
        assert comparable(ours) == comparable(theirs)
        assert set(errors_in(ours)) <= expected_errors(program, limit)
        failed.append(bool(errors_in(ours)))

    compare()
    assert sum(failed) < len(failed) / 2


def answered(lib, graph, input, config):
    """The questions that are asked on the way to the end, and the output."""
    asked = []
    while questions := (output := graph.invoke(input, config)).get("__interrupt__"):
        asked.append(sorted(question.value for question in questions))
        input = lib.Command(resume={question.id: question.value * 2 for question in questions})
        config = config | thread()
    return asked, output


def travels(lib, program, back, as_node):
    """Replays from an earlier checkpoint, or edits there."""
    graph = build(lib, program, False).compile(lib.InMemorySaver())
    config = thread() | {"recursion_limit": 25}
    if isinstance(first := outcome(answered, lib, graph, {"trail": ["in"]}, config), Exception):
        return plain(first)
    past = list(graph.get_state_history(config))[1:-1]
    point = past[back % len(past)]
    start = point.config
    # After an edit, LangGraph at once runs a deferred node that was next, even if the edit replaces it.
    if as_node and not any(program["nodes"][name]["defer"] for name in point.next):
        start = graph.update_state(start, {"trail": ["edit"]}, as_node)
    result = outcome(answered, lib, graph, None, {**config, **start})
    if isinstance(result, Exception):
        return plain(result)
    return plain([result, [(s.values, s.next, s.metadata) for s in graph.get_state_history(config)]])


def test_programs_travel_in_time_as_on_langgraph():
    failed = []

    @settings(max_examples=60)
    @given(programs(), st.integers(0, 5), st.sampled_from([None, "a", "b"]))
    def compare(program, back, as_node):
        ours, theirs = (travels(library(name), program, back, as_node) for name in ("foldline", "langgraph"))
        assert ours == theirs
        assert set(errors_in(ours)) <= expected_errors(program)
        failed.append(bool(errors_in(ours)))

    compare()
    assert sum(failed) < len(failed) / 2
