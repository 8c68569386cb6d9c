"""Reading a node's or a router's signature, once: what it is given, and what else it asks for."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any, get_origin

from msgspec.structs import replace

from foldline._task_config import refuse_langgraph
from foldline.config import config_of
from foldline.graph._reads import reads_of
from foldline.graph._schemas import is_schema
from foldline.kernel.control import NodeError
from foldline.kernel.driver import Context
from foldline.kernel.errors import InvalidGraph
from foldline.kernel.plan import Action, View
from foldline.kernel.values import annotations_of, signature_of
from foldline.runtime import runtime_of, writer_of

_INJECTED: dict[str, Callable[[Context], Any]] = {
    "config": config_of,
    "runtime": runtime_of,
    "writer": writer_of,
    "store": lambda context: context.loop.settings.store,
}


def is_runnable(function: Any) -> bool:
    """A compiled graph, a ToolNode or a LangChain runnable."""
    return hasattr(function, "invoke") and hasattr(function, "ainvoke")


def name_of(function: Any) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    own = getattr(function, "name", None) if is_runnable(function) else None
    return str(own or getattr(function, "__name__", type(function).__name__))


def _underlying(function: Any) -> Any:
    if isinstance(function, functools.partial):
        return _underlying(function.func)
    return function if inspect.isroutine(function) or not callable(function) else type(function).__call__


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(_underlying(function))


def hint_of(function: Any, name: str, *, include_extras: bool = False) -> Any:
    """Resolves one annotation, or gives None. An unresolvable annotation beside it does no harm."""
    source = inspect.unwrap(_underlying(function))
    annotation = annotations_of(source).get(name) if callable(source) else None
    holder = type("Holder", (), {"__annotations__": {name: annotation}})
    try:
        return annotation and typing.get_type_hints(holder, source.__globals__, None, include_extras)[name]
    except (NameError, TypeError, AttributeError):
        return None


def _parameters(function: Any) -> list[inspect.Parameter]:
    try:
        return list(signature_of(function).parameters.values())
    except (TypeError, ValueError):  # a builtin, or no function at all
        return [inspect.Parameter("state", inspect.Parameter.POSITIONAL_ONLY)]


def input_schema_of(function: Any) -> type | None:
    """The first annotation, if it is a schema."""
    parameters = [] if is_runnable(function) else _parameters(function)
    hint = hint_of(function, parameters[0].name) if parameters else None
    return hint if is_schema(get_origin(hint) or hint) else None


def action_of(function: Any, view: View, what: str, *, whole_view: bool = False) -> Action:
    """Wraps a node or router. With `whole_view` it gets even the keys that it never reads, for a cache."""
    name = name_of(function)
    if any(kind.__module__ == "langgraph.pregel.main" for kind in type(function).__mro__):
        refuse_langgraph(what)
    if is_runnable(function):
        own = hasattr(function, "plan")  # a subgraph finds its parent's config by itself
        inject = None if own else lambda context: {"config": config_of(context)}
        if hasattr(type(function), "_as_node") and view.build is None and not whole_view:  # a ToolNode
            call, acall, view = function._as_node(view)
            return Action(name, call, acall, view, inject)
        return Action(name, function.invoke, function.ainvoke, view, inject)
    if hasattr(function, "add_node"):
        raise InvalidGraph(f"{what} is a builder; compile it first")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidGraph(f"{what} cannot be a generator; it can send chunks with get_stream_writer()")
    if not callable(function):
        raise InvalidGraph(f"{what} must be a function or a compiled graph, not {function!r}")
    parameters = _parameters(function)
    if not parameters:
        raise InvalidGraph(f"{what} must take the state as its first parameter")
    wanted = {p.name: getter for p in parameters[1:] if (getter := _injector(function, p, what))}
    view = view if whole_view else _narrowed(view, function)
    injected = (lambda context: {name: get(context) for name, get in wanted.items()}) if wanted else None
    if is_async(function):
        return Action(name, None, function, view, injected)
    return Action(name, function, None, view, injected)


def _narrowed(view: View, function: Any) -> View:
    if view.build is None and (reads := reads_of(function)) is not None:
        return reads.narrow(view)
    if view.inert and (reads := reads_of(function, as_attributes=True)) is not None:
        fields = {*view.keys, *dict(view.managed)}  # a property or a method may look at anything
        return replace(view, unseen=frozenset(fields - reads.keys)) if reads.keys <= fields else view
    return view


def _injector(function: Any, parameter: inspect.Parameter, what: str) -> Callable[[Context], Any] | None:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return None
    if isinstance(function, functools.partial) and parameter.name in function.keywords:
        return None
    if parameter.name in _INJECTED and (
        parameter.default in (parameter.empty, None) or parameter.name == "writer"
    ):
        return _INJECTED[parameter.name]
    if hint_of(function, parameter.name) is NodeError or (parameter.name, parameter.default) == (
        "error",
        parameter.empty,
    ):
        return lambda context: context.error and NodeError(context.task.node, context.error)
    if parameter.default is parameter.empty:
        raise InvalidGraph(
            f"{what} has the parameter {parameter.name!r}, which nothing fills. "
            f"Beside the state, it can ask for: {', '.join(_INJECTED)}"
        )
    return None
