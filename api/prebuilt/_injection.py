"""The arguments of a tool that come from the graph. The model neither sees them nor can set them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, get_args, get_origin, get_type_hints

from langchain_core.tools import BaseTool, InjectedToolArg
from langchain_core.tools.base import _DirectlyInjectedToolArg, get_all_basemodel_annotations
from typing_extensions import TypeVar

from foldline.kernel.errors import InvalidArgument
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


def _mark(hint: Any, kind: type) -> Any:
    """The class or instance of `kind` in an annotation, also under Annotated or Optional."""
    base = get_origin(hint) or hint
    if isinstance(hint, kind) or (isinstance(base, type) and issubclass(base, kind)):
        return hint
    return next((found for part in get_args(hint) if (found := _mark(part, kind)) is not None), None)


class Injection:
    """Reads a tool's signature once."""

    def __init__(self, tool: BaseTool, messages_key: str) -> None:
        self._tool, self._messages_key = tool.name, messages_key
        schema = tool.get_input_schema()
        function = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run
        hints = get_type_hints(function, include_extras=True) | get_all_basemodel_annotations(schema)
        fields = getattr(schema, "model_fields", {})
        self._optional = {name for name, declared in fields.items() if not declared.is_required()}
        self._sources: dict[str, Callable[[str, ToolRuntime[Any, Any]], Any]] = {}
        self._fields: dict[str, str | None] = {}
        for name, hint in hints.items():
            if (mark := _mark(hint, InjectedState)) is not None:
                self._sources[name], self._fields[name] = self._state, getattr(mark, "field", None)
            elif _mark(hint, InjectedStore) is not None:
                self._sources[name] = self._store
            elif _mark(hint, _DirectlyInjectedToolArg) is not None:
                self._sources[name] = lambda name, runtime: runtime
        self.hidden = {
            *self._sources,
            *(name for name, hint in hints.items() if _mark(hint, InjectedToolArg)),
        }

    def arguments(self, given: Mapping[str, Any], runtime: ToolRuntime[Any, Any]) -> dict[str, Any]:
        own = {name: source(name, runtime) for name, source in self._sources.items()}
        asked = {name: value for name, value in given.items() if name not in self.hidden}
        return asked | {name: value for name, value in own.items() if value is not _ABSENT}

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
