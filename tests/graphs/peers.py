"""Running one program on Foldline and on LangGraph, and putting what they give in one form."""

import asyncio
import dataclasses
import re
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

pytest.importorskip("langgraph")

MODULES = ("graph", "types", "errors", "config", "runtime", "managed", "checkpoint.memory", "cache.memory")
ALL_MODES = ["values", "updates", "custom", "tasks", "checkpoints"]
_IDS = {"id", "checkpoint_id", "timestamp", "created_at"}
_KINDS = ("GraphRecursionError", "InvalidUpdateError", "EmptyInputError", "GraphDrained", "NodeTimeoutError")


@cache
def library(package):
    """The names that a program would import."""
    modules = [import_module(f"{package}.{name}") for name in MODULES]
    return SimpleNamespace(**{name: value for m in reversed(modules) for name, value in vars(m).items()})


def on_both(program=None, *, raises=()):
    """Makes a test of a generator, which is given a library and must yield the same on each."""
    if program is None:
        return partial(on_both, raises=raises)

    def test():
        assert_agreement(program, raises)

    return test


def assert_agreement(program, raises=()):
    """A broken program fails alike on both libraries, so `raises` lists every error that it is to yield."""
    ours, theirs = ([*map(plain, program(library(name)))] for name in ("foldline", "langgraph"))
    assert ours
    assert ours == theirs
    assert errors_in(ours) == list(raises)


def errors_in(value):
    """The kinds of the exceptions in what `plain` gave, in order."""
    if isinstance(value, dict):
        return [value["error"]] if list(value) == ["error"] else errors_in(list(value.values()))
    return [kind for item in value for kind in errors_in(item)] if isinstance(value, list | tuple) else []


def outcome(call, *args, **options):
    """Its result, or the kind of error that a program would catch."""
    try:
        result = call(*args, **options)
        return asyncio.run(result) if asyncio.iscoroutine(result) else result
    except Exception as error:
        return error


def drained(chunks):
    """All chunks of a sync or async stream, and last its error, if any."""
    seen = []

    async def read():
        async for chunk in chunks:
            seen.append(chunk)

    error = outcome(read) if hasattr(chunks, "__aiter__") else outcome(seen.extend, chunks)
    return [*seen, error] if error else seen


def plain(value):
    """Without ids and times, and with no class of either library."""
    name = type(value).__name__
    if isinstance(value, BaseException):
        names = [kind.__name__ for kind in type(value).__mro__]
        builtin = next(kind.__name__ for kind in type(value).__mro__ if kind.__module__ == "builtins")
        return {"error": next((kind for kind in _KINDS if kind in names), builtin)}
    if name == "Interrupt":
        return {"interrupt": plain(value.value)}
    if name == "Overwrite":
        return {"overwrite": plain(value.value)}
    if name == "PregelTask":  # LangGraph gives a stored error as text
        return plain(value._asdict() | {"error": bool(value.error)})
    if name == "StateSnapshot":
        return plain(value._asdict() | {"config": value.metadata and value.config})
    if hasattr(value, "additional_kwargs"):
        return {"message": name, "content": value.content}
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        return {"instance": name, **plain(vars(value))}
    if isinstance(value, dict):
        return {_path(key): _entry(key, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    return _path(value)


def _entry(key, item):
    if key in ("parents", "checkpoint_map"):
        return sorted(map(_path, item))
    return bool(item) if key in _IDS else plain(item)


def _path(value):
    return re.sub(r":([0-9a-f-]{36}|\d+\.[\d.]+)", ":task", value) if isinstance(value, str) else value


def by_step(chunks):
    """Chunks of `(namespace, mode, data)`, in an order that does not depend on which task ends first."""
    steps, inner = [[]], []
    for chunk in plain(chunks):
        if isinstance(chunk, tuple) and chunk[0]:
            inner.append(chunk)
        elif isinstance(chunk, dict) or (
            chunk[1] in ("values", "checkpoints") and "__interrupt__" not in chunk[2]
        ):
            steps += [[chunk], []]
        else:
            steps[-1].append(chunk)
    return [sorted(step, key=_ordered) for step in (*steps, inner) if step]


def _ordered(value):
    if isinstance(value, dict):
        return repr(sorted((key, _ordered(item)) for key, item in value.items()))
    return repr([*map(_ordered, value)] if isinstance(value, list | tuple) else value)
