"""Reading the newest part of a long thread does not fold all of it, and gives what a whole fold would."""

from flows import chain, thread

import foldline
from foldline import Command, interrupt


def ask(state):
    return {"n": interrupt({"after": [state["n"]]}, response_schema={"enum": list(range(60))})}


def pick(state):
    interrupt("which?", choices=[["a"], ["b"]])


def test_a_page_of_history_is_that_part_of_the_whole(memory, monkeypatch):
    graph, folded, from_start = chain(memory, ask), memory.event_store.commits, []
    monkeypatch.setattr(
        memory.event_store, "commits", lambda *args, **more: from_start.append(args) or folded(*args, **more)
    )
    spared = 0
    for turn in range(30):
        graph.invoke({"n": turn}, thread())
        graph.invoke(Command(resume=turn), thread())
        whole = list(graph.get_state_history(thread()))
        if turn % 7 == 6:
            graph.invoke(None, whole[10].config)
            whole = list(graph.get_state_history(thread()))
        from_start.clear()
        assert list(graph.get_state_history(thread(), limit=2)) == whole[:2]
        spared += not from_start
        assert list(graph.get_state_history(thread(), limit=9, before=whole[1].config)) == whole[2:11]
        assert [graph.get_state(past.config) for past in whole[:12]] == whole[:12]
    assert spared >= 20


def test_get_state_loads_only_what_another_process_has_changed(fresh_url, monkeypatch):
    url = fresh_url("sqlite")
    with foldline.connect(url) as here, foldline.connect(url) as there:
        graph = chain(here, ask)
        graph.invoke({"n": 1}, thread())
        with monkeypatch.context() as patch:
            patch.delattr(type(here.event_store), "load")
            assert graph.get_state(thread()).next == graph.get_state(thread()).next == ("ask",)
        chain(there, ask).invoke(Command(resume=2), thread())
        assert graph.get_state(thread()).values["n"] == 2
        monkeypatch.delattr(type(here.event_store), "load")
        assert graph.get_state(thread()).values["n"] == 2


def test_changing_a_snapshot_changes_no_later_one(memory):
    graph = chain(memory, ask, pick)
    graph.invoke({"n": 1, "value": [[1]]}, thread())
    first = graph.get_state(thread())
    first.values["value"][0].clear()
    first.interrupts[0].value["after"].clear()
    first.interrupts[0].response_schema["enum"].clear()
    assert graph.get_state(thread()).interrupts[0].value == {"after": [1]}
    assert graph.invoke(Command(resume=2), thread())["value"] == [[1]]
    graph.get_state(thread()).interrupts[0].choices[0].clear()
    assert graph.get_state(thread()).interrupts[0].choices == [["a"], ["b"]]


def test_a_large_value_is_stored_once_until_a_snapshot_pays(memory):
    graph, size = chain(memory, lambda state: {"n": 1}), 200_000
    graph.invoke({"value": "x" * size}, thread())
    assert memory.stats().parts["snapshots"] == 0
    for letter in "abc":
        graph.invoke({"value": letter * size}, thread())
    assert size < memory.stats().parts["snapshots"] < 2 * size
