"""The arguments of a tool that come from the graph. The model neither sees them nor can set them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, get_args, get_origin

from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId
from langchain_core.tools.base import _DirectlyInjectedToolArg, get_all_basemodel_annotations
from typing_extensions import TypeVar

from foldline.graph._actions import hint_of
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.values import signature_of
from foldline.runtime import ExecutionInfo, StreamWriter

ContextT = TypeVar("ContextT", default=None)
StateT = TypeVar("StateT", default=dict[str, Any])
_ABSENT = object()


class InjectedState(InjectedToolArg):
    """`Annotated[dict, InjectedState]` gives a tool the state, and `InjectedState("key")` one value of it."""

    def __init__(self, field: str | None = None) -> None:
        self.field = field


class InjectedStore(InjectedToolArg):
    """`Annotated[BaseStore, InjectedStore]` gives a tool the graph's store."""


@dataclass
class ToolRuntime(_DirectlyInjectedToolArg, Generic[ContextT, StateT]):
    """What a tool gets through a parameter of this type."""

    state: StateT
    context: ContextT
    config: Any
    stream_writer: StreamWriter
    tool_call_id: str | None
    store: Any
    tools: list[Any] = field(default_factory=list)
    execution_info: ExecutionInfo | None = None
    server_info: None = None


def _mark(hint: Any, kind: type) -> Any:
    """The class or instance of `kind` in an annotation, also under Annotated or Optional.

    LangGraph's class of the same name counts too: `langchain.tools` exports those.
    """
    base = get_origin(hint) or hint
    for ancestor in (base if isinstance(base, type) else type(base)).__mro__:
        theirs = ancestor.__module__.startswith("langgraph.") and ancestor.__name__ == kind.__name__
        if ancestor is kind or theirs:
            return base
    return next((found for part in get_args(hint) if (found := _mark(part, kind)) is not None), None)


def _parameters(tool: BaseTool) -> dict[str, Any]:
    """The annotation of each named parameter of the tool's function, or Any."""
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run
    bound = function.keywords if isinstance(function, partial) else ()
    return {
        name: hint_of(function, name, include_extras=True) or Any
        for name, parameter in signature_of(function).parameters.items()
        if name not in bound and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


Source = Callable[[str, ToolRuntime[Any, Any]], Any]


class Injection:
    """Reads a tool's signature and schema once. A mark in either makes an argument injected."""

    def __init__(self, tool: BaseTool, messages_key: str) -> None:
        self._tool, self._messages_key = tool.name, messages_key
        schema = tool.get_input_schema()
        self._parameters, declared = _parameters(tool), get_all_basemodel_annotations(schema)
        hints = [*self._parameters.items(), *declared.items()]
        fields = getattr(schema, "model_fields", {})
        self._optional = {name for name, declared in fields.items() if not declared.is_required()}
        self._fields: dict[str, str | None] = {}
        self._sources = {name: source for name, hint in hints if (source := self._source(name, hint))}
        if self._parameters.get("runtime") is Any and declared.get("runtime", Any) is Any:
            self._sources["runtime"] = lambda name, runtime: runtime
        self.takes_any = bool(self._sources)
        self.hidden = {*self._sources, *(name for name, hint in hints if _mark(hint, InjectedToolArg))}

    def _source(self, name: str, hint: Any) -> Source | None:
        if (mark := _mark(hint, InjectedState)) is not None:
            self._fields[name] = getattr(mark, "field", None)
            return self._state
        if _mark(hint, InjectedStore) is not None:
            return self._store
        if _mark(hint, InjectedToolCallId) is not None:
            return lambda name, runtime: runtime.tool_call_id
        if (kind := _mark(hint, ToolRuntime)) is not None and not issubclass(kind, ToolRuntime):
            return lambda name, runtime: kind(**vars(runtime))  # LangGraph's, which the schema checks for
        return (lambda name, runtime: runtime) if _mark(hint, _DirectlyInjectedToolArg) else None

    def injected(self, runtime: ToolRuntime[Any, Any]) -> dict[str, Any]:
        values = {name: source(name, runtime) for name, source in self._sources.items()}
        return {name: value for name, value in values.items() if value is not _ABSENT}

    def for_function(self, injected: Mapping[str, Any]) -> dict[str, Any]:
        """Those that the function takes. LangChain drops any that the tool's own schema does not name."""
        return {name: value for name, value in injected.items() if name in self._parameters}

    def _state(self, name: str, runtime: ToolRuntime[Any, Any]) -> Any:
        state, key = runtime.state, self._fields[name]
        state = {self._messages_key: state} if isinstance(state, list) else state
        if key is None:
            return state
        value = state.get(key, _ABSENT) if isinstance(state, Mapping) else getattr(state, key, _ABSENT)
        if value is _ABSENT and name not in self._optional:
            raise InvalidArgument(f"tool {self._tool} asks for {key!r} of the state, which has no such value")
        return value

    def _store(self, name: str, runtime: ToolRuntime[Any, Any]) -> Any:
        if runtime.store is None:
            raise InvalidArgument(f"tool {self._tool} asks for the store: compile the graph with store=")
        return runtime.store
