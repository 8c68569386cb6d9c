"""The porting page's lists of what is missing are those that the two packages give."""

import inspect
import re
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TypedDict

import langgraph
import pytest
from langchain_core.runnables import Runnable

import foldline
from foldline.cache.memory import InMemoryCache
from foldline.checkpoint.postgres import PostgresSaver
from foldline.checkpoint.sqlite import SqliteSaver

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

PAGE = Path(__file__).parents[2] / "docs" / "porting.md"
CLASSES = [
    "graph.StateGraph",
    "graph.state.CompiledStateGraph",
    "runtime.Runtime",
    "types.Command",
    "types.Interrupt",
    "prebuilt.ToolNode",
    "prebuilt.ToolRuntime",
    "checkpoint.memory.InMemorySaver",
    "store.memory.InMemoryStore",
]


def section(heading):
    return re.search(rf"^### {heading}\n(.*?)(?=^#|\Z)", PAGE.read_text(), re.M | re.S)[1]


def table(heading):
    rows = (re.findall("`(.*?)`", row) for row in section(heading).splitlines() if row.startswith("| `"))
    return {first: rest for first, *rest in rows}


def their_modules():
    root = Path(langgraph.__path__[0])
    paths = (path.relative_to(root).with_suffix("").parts for path in root.rglob("*.py"))
    names = {".".join(parts).removesuffix(".__init__") for parts in paths}
    return sorted(name for name in names if not re.search(r"(^|\.)_", name))


def ours(name):
    try:
        return import_module(f"foldline.{name}")
    except ModuleNotFoundError:
        return None


def missing_modules():
    """Each by its shortest name that is missing."""
    found = set()
    for name in their_modules():
        prefixes = (".".join(name.split(".")[: n + 1]) for n in range(name.count(".") + 1))
        found.add(next((prefix for prefix in prefixes if ours(prefix) is None), None))
    return sorted(found - {None})


def missing_names():
    found = {}
    for name in filter(ours, their_modules()):
        theirs = import_module(f"langgraph.{name}")
        public = getattr(theirs, "__all__", None) or [
            key
            for key, value in vars(theirs).items()
            if (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ == theirs.__name__
        ]
        found[name] = sorted(key for key in public if key[0] != "_" and not hasattr(ours(name), key))
    return {name: keys for name, keys in found.items() if keys}


def missing_methods():
    found = {}
    for module, _, name in (path.rpartition(".") for path in CLASSES):
        theirs, own = getattr(import_module(f"langgraph.{module}"), name), getattr(ours(module), name)
        methods = (key for key, _ in inspect.getmembers(theirs, inspect.isroutine) if key[0] != "_")
        found[name] = [key for key in methods if not (hasattr(own, key) or hasattr(Runnable, key))]
    return {name: keys for name, keys in found.items() if keys}


def test_the_page_lists_each_missing_module():
    assert re.findall("`(.*?)`", section("Modules")) == missing_modules()


def test_the_page_lists_each_missing_name():
    assert table("Names") == missing_names()


def test_the_page_lists_each_missing_method():
    assert table("Methods") == missing_methods()


def test_each_listed_argument_is_refused_by_name():
    class State(TypedDict):
        n: int

    builder = foldline.StateGraph(State).add_node("a", lambda state: {}).add_edge(foldline.START, "a")
    calls = {
        "StateGraph": partial(foldline.StateGraph, State),
        "add_node": partial(builder.add_node, "b", lambda state: {}),
        "compile": builder.compile,
        "invoke": partial(builder.compile().invoke, {}),
        "entrypoint": foldline.entrypoint,
        "task": foldline.task,
        "InMemorySaver": foldline.InMemorySaver,
        "SqliteSaver": partial(SqliteSaver, ":memory:"),
        "PostgresSaver": partial(PostgresSaver, "host=/no/such/folder"),
        "InMemoryCache": InMemoryCache,
        "draw_mermaid": builder.compile().get_graph().draw_mermaid,
    }
    listed = table("Arguments")
    assert listed.keys() == calls.keys()
    for name, arguments in listed.items():
        for argument in arguments:
            with pytest.raises((foldline.InvalidArgument, TypeError), match=f"{argument}|takes no arg"):
                calls[name](**{argument: object()})
