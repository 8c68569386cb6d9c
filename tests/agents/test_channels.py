"""Ephemeral, untracked and delta keys."""

import threading
from importlib import import_module
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import HumanMessage

import foldline
from foldline import START
from foldline.channels import EphemeralValue, UntrackedValue

THREAD = {"configurable": {"thread_id": "1"}}


def channels(lib):
    return import_module(f"{lib.StateGraph.__module__.partition('.')[0]}.channels")


def idle(state):
    return {}


def chain(lib, hint, *nodes):
    builder = lib.StateGraph(TypedDict("State", {"key": hint, "other": int}))
    builder.add_sequence([(f"n{index}", node) for index, node in enumerate(nodes)])
    return builder.add_edge(START, "n0")


def test_an_ephemeral_value_lasts_one_step_even_across_a_pause(agree):
    def program(lib):
        seen = []

        def look(state):
            seen.append(state.get("key"))
            return {"other": len(seen)}

        def ask(state):
            lib.interrupt("ok?")
            return look(state)

        builder = chain(lib, Annotated[str, channels(lib).EphemeralValue], lambda s: {"key": "x"}, ask, look)
        for name in ("n0", "n1"):
            builder.add_conditional_edges(name, lambda state: seen.append(("router", state.get("key"))) or [])
        graph = builder.compile(lib.InMemorySaver())
        outputs = [graph.invoke({"other": 0}, THREAD)["key"], graph.invoke(lib.Command(resume=1), THREAD)]
        return seen, outputs, [state.values for state in graph.get_state_history(THREAD)]

    assert agree(program)[0] == [("router", "x"), "x", ("router", None), None]


def test_an_edit_as_a_node_clears_an_ephemeral_value(agree):
    def program(lib):
        builder = chain(lib, Annotated[str, channels(lib).EphemeralValue], lambda s: {"key": "x"}, idle, idle)
        graph = builder.compile(lib.InMemorySaver(), interrupt_before=["n1"])
        graph.invoke({"other": 0}, THREAD)
        graph.update_state(THREAD, {"other": 1}, "n1")
        return graph.get_state(THREAD).values

    assert agree(program) == {"other": 1}


def test_an_untracked_value_is_any_object_and_lasts_one_call(agree):
    lock = threading.Lock()

    def program(lib):
        seen = []

        def ask(state):
            seen.append(state.get("key"))
            lib.interrupt("ok?")

        builder = chain(lib, Annotated[object, channels(lib).UntrackedValue], lambda s: {"key": lock}, ask)
        graph = builder.compile(lib.InMemorySaver())
        first, *_ = graph.stream({"other": 0}, THREAD)
        return first, graph.get_state(THREAD).values, graph.invoke(lib.Command(resume=1), THREAD), seen

    assert agree(program) == ({"n0": {"key": lock}}, {"other": 0}, {"other": 0}, [lock, None])


def test_an_untracked_value_is_not_in_the_log(tmp_path):
    with foldline.connect(f"sqlite:///{tmp_path}/log.db") as log:
        builder = chain(
            foldline, Annotated[str, UntrackedValue], lambda state: {"key": state["key"] + "word"}
        )
        assert builder.compile(log).invoke({"key": "secretpass"}, THREAD) == {"key": "secretpassword"}
        assert "secretpass" not in repr(log.events("1")) + repr(log.thread("1"))


@pytest.mark.parametrize("kind", [EphemeralValue, UntrackedValue])
def test_two_writes_in_a_step_need_guard_false(kind):
    def graph(guard):
        builder = chain(foldline, Annotated[str, kind(str, guard=guard)], lambda state: {"key": "first"})
        return builder.add_node("n1", lambda state: {"key": "last"}).add_edge(START, "n1").compile()

    assert graph(False).invoke({}) == {"key": "last"}
    with pytest.raises(foldline.InvalidUpdateError):
        graph(True).invoke({})


def test_a_delta_reducer_takes_a_list_of_writes_whose_messages_have_ids(agree):
    def extend(old, writes):
        return [*old, *(item for write in writes for item in write)]

    def program(lib):
        hint = Annotated[list, channels(lib).DeltaChannel(extend)]
        builder = chain(lib, hint, lambda state: {"key": [HumanMessage("b"), {"content": "no message"}]})
        graph = builder.compile(lib.InMemorySaver())
        graph.invoke({"key": [{"role": "user", "content": "a"}]}, THREAD)
        *messages, other = graph.get_state(THREAD).values["key"]
        return [(message.content, bool(message.id)) for message in messages], other

    assert agree(program) == ([("a", True), ("b", True)], {"content": "no message"})


def test_a_cached_node_gives_its_untracked_value_again():
    policy, hint = foldline.CachePolicy(), Annotated[str, UntrackedValue]
    builder = chain(foldline, hint, lambda state: {"key": "x"}).set_node_defaults(cache_policy=policy)
    graph = builder.compile(cache=foldline.InMemoryCache())
    assert graph.invoke({}) == graph.invoke({}) == {"key": "x"}
