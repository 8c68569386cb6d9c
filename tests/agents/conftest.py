import asyncio
from importlib import import_module
from types import SimpleNamespace

import pytest

MODULES = [
    "func",
    "graph",
    "types",
    "config",
    "prebuilt",
    "checkpoint.memory",
    "store.memory",
    "cache.memory",
]


def library(package):
    modules = [import_module(f"{package}.{name}") for name in MODULES]
    return SimpleNamespace(**{name: value for module in modules for name, value in vars(module).items()})


@pytest.fixture
def agree():
    """Runs a program, sync or async, on LangGraph and on Foldline, and gives the result that they share."""

    def run(program):
        results = [program(library(package)) for package in ("langgraph", "foldline")]
        theirs, ours = (asyncio.run(result) if asyncio.iscoroutine(result) else result for result in results)
        assert ours == theirs
        return ours

    return run
