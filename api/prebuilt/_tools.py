"""One LangChain tool, as a ToolNode calls it."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from inspect import Signature
from typing import Any, cast

from langchain_core.messages import ToolMessage, convert_to_messages
from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.tools import BaseTool, StructuredTool, Tool, ToolException, tool
from pydantic import ValidationError

from foldline.graph._actions import hint_of, name_of
from foldline.graph.message import REMOVE_ALL_MESSAGES
from foldline.kernel.concurrency import Executor
from foldline.kernel.control import Command
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.values import signature_of
from foldline.prebuilt._injection import Injection

Output = ToolMessage | Command[Any] | list[ToolMessage | Command[Any]]


class ToolInvocationError(ToolException):
    """The model's arguments do not fit the tool. The message shows nothing that was injected."""

    def __init__(self, tool_name: str, faults: list[str], tool_kwargs: dict[str, Any]) -> None:
        self.tool_name, self.tool_kwargs = tool_name, tool_kwargs
        self.message = f"Error: these arguments do not fit {tool_name}: {tool_kwargs}\n" + "\n".join(faults)
        super().__init__(self.message)


class _ToolCommand(Command[Any], ToolOutputMixin):
    """LangChain turns a result into text unless it has this mixin, which the kernel cannot import."""


def _recast(value: Any, kind: type[Command[Any]]) -> Any:
    """A Command, or each one in a list, as that class."""
    if type(value) is list:
        return [_recast(part, kind) if isinstance(part, Command) else part for part in value]
    if not isinstance(value, Command):
        return value
    return kind(**{field.name: getattr(value, field.name) for field in dataclasses.fields(value)})


def as_tool(given: Any) -> BaseTool:
    """The model does not see the arguments that a `partial` has bound."""
    if isinstance(given, BaseTool):
        return given
    if not callable(given):
        raise InvalidArgument(f"a tool is a function or a LangChain tool, not {given!r}")
    if not isinstance(given, functools.partial):
        return cast(BaseTool, tool(given))
    function: Any = functools.partial(given.func, *given.args, **given.keywords)
    signature = signature_of(given)
    free = [
        parameter.replace(annotation=hint_of(given, name, include_extras=True) or Any)
        for name, parameter in signature.parameters.items()
        if name not in given.keywords
    ]
    function.__signature__ = signature.replace(parameters=free)
    function.__name__ = function.__qualname__ = name_of(given)
    function.__doc__, function.__annotations__ = given.func.__doc__, {p.name: p.annotation for p in free}
    return cast(BaseTool, tool(function))


def _outline(method: Callable[..., Any]) -> tuple[Signature, dict[str, Any]]:
    """A method's signature and annotations, which LangChain would otherwise work out at each call."""
    signature = signature_of(method)
    hints = {name: hint_of(method, name, include_extras=True) or Any for name in signature.parameters}
    parameters = [
        parameter.replace(annotation=hints[name]) for name, parameter in signature.parameters.items()
    ]
    return Signature(parameters), {name: hint for name, hint in hints.items() if hint is not Any}


class BoundTool:
    def __init__(self, tool: BaseTool, messages_key: str) -> None:
        self.tool, self._messages_key = tool, messages_key
        self.injection = Injection(tool, messages_key)
        self._outlines = _outline(tool._run), _outline(tool._arun)
        getattr(tool, "_injected_args_keys", None)  # LangChain caches it, and each copy then has it too
        if isinstance(tool, StructuredTool | Tool):
            self.is_sync, self.is_async = tool.func is not None, tool.coroutine is not None
        else:
            self.is_sync, self.is_async = True, type(tool)._arun is not BaseTool._arun

    def _stand_in(self, injected: Mapping[str, Any]) -> BaseTool:
        """A copy that runs the tool's own methods, so a tool that keeps state still has it."""
        tool = self.tool

        def run(*args: Any, **kwargs: Any) -> Any:
            return _recast(tool._run(*args, **{**injected, **kwargs}), _ToolCommand)

        async def arun(*args: Any, **kwargs: Any) -> Any:
            return _recast(await tool._arun(*args, **{**injected, **kwargs}), _ToolCommand)

        for function, outline in zip((run, arun), self._outlines, strict=True):
            function.__signature__, function.__annotations__ = outline  # type: ignore[attr-defined]
        double = copy.copy(tool)
        vars(double).update(_run=run, _arun=arun)
        return double

    async def call(
        self, executor: Executor, call: dict[str, Any], injected: dict[str, Any], config: Any
    ) -> Output:
        arguments = {k: v for k, v in call["args"].items() if k not in self.injection.hidden} | injected
        tool = self._stand_in(self.injection.for_function(injected))
        forms: tuple[Callable[..., Any] | None, ...] = (
            tool.invoke if self.is_sync else None,
            tool.ainvoke if self.is_async else None,
        )
        try:
            result = await executor.call(*forms, {**call, "args": arguments, "type": "tool_call"}, config)
        except ValidationError as error:
            faults = [
                f"{'.'.join(map(str, fault['loc'])) or 'arguments'}: {fault['msg']}"
                for fault in error.errors()
                if self.injection.hidden.isdisjoint(fault["loc"][:1])
            ]
            if not faults:  # nothing that the model could put right
                raise
            raise ToolInvocationError(call["name"], faults, call["args"]) from error
        several = isinstance(result, list)
        parts = _recast(result if several else [result], Command)
        self._require_reply(call, parts)
        output: Output = parts if several else parts[0]
        return output

    def _require_reply(self, call: dict[str, Any], parts: list[Any]) -> None:
        """Providers refuse a chat in which a tool call has no answer."""
        replies = 0
        for part in parts:
            if not isinstance(part, ToolMessage | Command):
                raise InvalidArgument(
                    f"tool {call['name']} gave {part!r:.80}, not a ToolMessage or a Command"
                )
            if isinstance(part, ToolMessage):
                replies += len(parts) == 1 or part.tool_call_id == call["id"]
            elif part.graph is not None or not isinstance(update := part.update, dict | list):
                replies += 1
            else:
                written = update.get(self._messages_key, []) if isinstance(update, dict) else update
                for message in convert_to_messages(written if isinstance(written, list) else [written]):
                    if isinstance(message, ToolMessage) and message.tool_call_id == call["id"]:
                        message.name = call["name"]
                        replies += 1
                    replies += message.id == REMOVE_ALL_MESSAGES
        if not replies:
            raise InvalidArgument(
                f"the Command of tool {call['name']} leaves its call unanswered: put "
                f"ToolMessage(text, tool_call_id=...) in its update, under {self._messages_key!r}"
            )
