"""One LangChain tool, as a ToolNode calls it."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from langchain_core.messages import ToolMessage, convert_to_messages
from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.tools import BaseTool, StructuredTool, Tool, ToolException
from pydantic import ValidationError

from foldline.graph.message import REMOVE_ALL_MESSAGES
from foldline.kernel.concurrency import Executor
from foldline.kernel.control import Command
from foldline.kernel.errors import InvalidArgument
from foldline.prebuilt._injection import Injection

Output = ToolMessage | Command[Any] | list[ToolMessage | Command[Any]]


class ToolInvocationError(ToolException):
    """The model's arguments do not fit the tool. The message shows nothing that was injected."""

    def __init__(self, tool_name: str, faults: list[str], tool_kwargs: dict[str, Any]) -> None:
        self.tool_name, self.tool_kwargs = tool_name, tool_kwargs
        self.message = f"Error: these arguments do not fit {tool_name}: {tool_kwargs}\n" + "\n".join(faults)
        super().__init__(self.message)


class _Boxed(ToolOutputMixin):
    """LangChain turns a result into text unless it is of this class, which the kernel cannot import."""

    def __init__(self, command: Command[Any]) -> None:
        self.command = command


def _boxed(result: Any) -> Any:
    if type(result) is list:
        return [_Boxed(part) if isinstance(part, Command) else part for part in result]
    return _Boxed(result) if isinstance(result, Command) else result


def _passing_commands(tool: BaseTool) -> BaseTool:
    """A stand-in that runs the tool's own methods, so a tool that keeps state still has it."""

    @functools.wraps(tool._run)
    def run(*args: Any, **kwargs: Any) -> Any:
        return _boxed(tool._run(*args, **kwargs))

    @functools.wraps(tool._arun)
    async def arun(*args: Any, **kwargs: Any) -> Any:
        return _boxed(await tool._arun(*args, **kwargs))

    double = copy.copy(tool)
    vars(double).update(_run=run, _arun=arun)
    return double


class BoundTool:
    def __init__(self, tool: BaseTool, messages_key: str) -> None:
        self.tool, self._messages_key = tool, messages_key
        self.injection = Injection(tool, messages_key)
        if isinstance(tool, StructuredTool | Tool):
            self.is_sync, self.is_async = tool.func is not None, tool.coroutine is not None
        else:
            self.is_sync, self.is_async = True, type(tool)._arun is not BaseTool._arun

    async def call(
        self, executor: Executor, call: dict[str, Any], arguments: dict[str, Any], config: Any
    ) -> Output:
        tool = _passing_commands(self.tool)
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
        parts = [
            part.command if isinstance(part, _Boxed) else part for part in (result if several else [result])
        ]
        self._require_reply(call, parts)
        return parts if several else parts[0]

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
