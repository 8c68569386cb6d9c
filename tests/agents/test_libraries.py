"""Agents that libraries build, on Foldline installed as LangGraph. The programs are in `libraries/`."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from textwrap import dedent

import pytest

OBSERVE = Path(__file__).parent / "libraries" / "observe.py"
SEQUENTIAL = ["middleware_that_jumps", "summarization", "supervisor", "swarm"]
PARALLEL_TOOLS = ["approval_with_an_edit_and_a_rejection", "deep_agent_with_files", "react_agent"]
PARALLEL_MODELS = ["deep_agent_with_subagents_that_pause"]


def observed(side, folder, *programs):
    command = [sys.executable, OBSERVE, side, folder / side, *programs]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / side).read_text())


def run(script):
    done = subprocess.run([sys.executable, "-c", dedent(script)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_each_program_does_what_it_does_on_langgraph(tmp_path):
    theirs, ours = observed("langgraph", tmp_path), observed("foldline", tmp_path)
    assert theirs["middleware without a program"] == []
    failing = {name.split()[0] for name in theirs if '"raised"' in json.dumps(theirs[name])}
    assert failing == {"model_refusal", "a_tool_error_that_nothing_handles"}
    assert ours.keys() == theirs.keys()
    for name in theirs:
        assert ours[name] == theirs[name], name


@pytest.mark.timeout(300)
def test_a_kill_at_any_point_repeats_no_payment_and_no_logged_model_call(tmp_path):
    """A model is asked again only if the kill came between its reply and the commit of that reply."""
    killed = observed("kills", tmp_path, *SEQUENTIAL, *PARALLEL_TOOLS, *PARALLEL_MODELS)
    for name, (clean, *trials) in killed.items():
        assert len(trials) > 15
        for trial in trials:
            assert (trial["state"], trial["payments"]) == (clean["state"], clean["payments"]), name
        asked_again = [(t["kill"], n) for t in trials if (n := t["model requests"] - clean["model requests"])]
        if name in SEQUENTIAL:
            assert asked_again == [("before commit", 1)] * clean["model requests"], name
        elif name in PARALLEL_TOOLS:  # they may share commits, so the points differ from trial to trial
            assert set(asked_again) == {("before commit", 1)}, name
        else:  # each of the two subagents may have a reply under way
            assert {count for _, count in asked_again} <= {1, 2}, name


def test_the_error_for_a_missing_name_gives_the_versions_that_are_tested():
    errors = run("""
        import foldline
        foldline.install_as_langgraph()
        foldline.install_as_langgraph()
        import langgraph.graph
        assert langgraph.graph.StateGraph is foldline.StateGraph
        assert not hasattr(langgraph.graph, "Nothing")
        for line in ("from langgraph.graph import Nothing", "import langgraph.log", "import langgraph.ui"):
            try:
                exec(line)
            except ImportError as error:
                print(error)
    """).splitlines()
    assert len(errors) == 3 and "langgraph.graph.Nothing" in errors[0]
    libraries = "langchain deepagents langgraph-supervisor langgraph-swarm langmem ag-ui-langgraph"
    assert all(f"{name} {version(name)}" in error for name in libraries.split() for error in errors)


def test_installing_after_langgraph_was_imported_is_refused():
    import langgraph  # noqa: F401

    import foldline

    with pytest.raises(foldline.InvalidArgument, match="already been imported"):
        foldline.install_as_langgraph()


def test_what_could_not_work_is_refused():
    told = run("""
        from typing import TypedDict
        import foldline
        foldline.install_as_langgraph()
        from langgraph.config import get_config
        from langgraph.pregel.remote import RemoteGraph

        def write(key):
            get_config()["configurable"]["__pregel_send"]([(key, 1)])

        def graph(node):
            builder = foldline.StateGraph(TypedDict("State", {"n": int})).add_node("a", node)
            return builder.add_edge(foldline.START, "a").compile(foldline.connect("memory:"))

        thread = {"configurable": {"thread_id": "1"}}
        assert graph(lambda state: write("n")).invoke({}, thread) == {"n": 1}
        for call in (
            lambda: graph(lambda state: write("m")).invoke({}, thread),
            lambda: graph(lambda state: foldline.task(write)("n").result()).invoke({}, thread),
            lambda: graph(print).stream_events({}, thread, version="v3"),
            lambda: RemoteGraph("agent"),
        ):
            try:
                call()
            except Exception as error:
                print(error)
    """).splitlines()
    expected = ["not a key of its state", "a replay would lose the write", "v3", "does not support"]
    assert all(words in error for words, error in zip(expected, told, strict=True))
