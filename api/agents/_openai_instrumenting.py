"""Makes the Agents SDK's agents record their calls while a durable run is active.

Agents are changed in place, because handoffs and agent tools hold theirs in closures. Outside a
durable run they behave as before.
"""

import copy
from collections.abc import Awaitable, Callable
from typing import Any

import agents
from agents import Agent, CustomTool, FunctionTool, Handoff, Model, RunConfig, Tool
from agents.tool import (
    invoke_function_tool,
    resolve_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext

from foldline.agents._openai_models import RecordedModel, RecordedProvider
from foldline.agents._recording import ACTIVE, NOT_FOR_THE_MODEL, Conversation, recording_into
from foldline.kernel.errors import InvalidArgument

Method = Callable[..., Awaitable[Any]]


def instrument(agent: Agent[Any]) -> None:
    _instrument_shared(agent)
    _wrap(agent, "get_all_tools", _recorded_tools)
    for handoff in agent.handoffs:
        if isinstance(handoff, Handoff):
            _wrap(handoff, "on_invoke_handoff", _instrumented_target)


def instrument_config(config: RunConfig) -> None:
    _instrument_shared(config)
    if not isinstance(config.model_provider, RecordedProvider):
        config.model_provider = RecordedProvider(config.model_provider)  # type: ignore[assignment]


def _instrument_shared(owner: Agent[Any] | RunConfig) -> None:
    if isinstance(owner.model, Model) and not isinstance(owner.model, RecordedModel):
        owner.model = RecordedModel(owner.model)  # type: ignore[assignment]
    for guardrail in [*(owner.input_guardrails or ()), *(owner.output_guardrails or ())]:
        _wrap(guardrail, "run", _unrecorded)


def _wrap(owner: Any, name: str, around: Method) -> None:
    """Replaces a method, once, by `around(owner, method, ...)`."""
    method = getattr(owner, name)
    if getattr(method, "foldline_around", None) is around:
        return

    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        if ACTIVE.get() is None:
            return await method(*args, **kwargs)
        return await around(owner, lambda: method(*args, **kwargs))

    wrapper.foldline_around = around  # type: ignore[attr-defined]
    setattr(owner, name, wrapper)


async def _unrecorded(guardrail: Any, run: Method) -> Any:
    """Guardrails run beside the model's call, so an agent that one runs is no part of the conversation."""
    with recording_into(None):
        return await run()


async def _instrumented_target(handoff: Handoff[Any, Any], invoke: Method) -> Agent[Any]:
    target: Agent[Any] = await invoke()
    instrument(target)
    return target


async def _recorded_tools(agent: Agent[Any], get_all_tools: Method) -> list[Tool]:
    """The SDK asks for the tools before each turn, those of MCP servers included."""
    for target in agent.handoffs:
        if isinstance(target, Agent):
            instrument(target)
    return [_recorded_tool(tool) for tool in await get_all_tools()]


def _recorded_tool(tool: Tool) -> Tool:
    if isinstance(tool, FunctionTool):
        return _recorded_function(tool) if tool._agent_instance is None else _nested_agent(tool)
    local = isinstance(tool, CustomTool | agents.ComputerTool | agents.LocalShellTool | agents.ApplyPatchTool)
    if local or (isinstance(tool, agents.ShellTool) and tool.executor):
        raise InvalidArgument(
            f"tool {tool.name} is a {type(tool).__name__}, which a durable run cannot record and would "
            "repeat on replay: make it a function tool"
        )
    return tool  # it runs at the provider, within the model's call


def _conversation() -> Conversation:
    conversation = ACTIVE.get()
    assert conversation is not None
    return conversation


def _passing_on_aborts(tool: FunctionTool) -> FunctionTool:
    """A copy that tells the model of no exception that is meant for the node."""

    def on_failure(context: Any, error: Exception) -> Any:
        tell = resolve_function_tool_failure_error_function(tool, context)
        if tell is None or isinstance(error, NOT_FOR_THE_MODEL):
            raise error
        return tell(context, error)

    return set_function_tool_failure_error_function(copy.copy(tool), on_failure)


def _recorded_function(tool: FunctionTool) -> FunctionTool:
    """The timeout moves inside the task, so that replay gives what the model was told."""
    inner, outer = _passing_on_aborts(tool), copy.copy(tool)

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        async def body() -> Any:
            with recording_into(None):
                return await invoke_function_tool(function_tool=inner, context=context, arguments=arguments)

        return await _conversation().tool_call(tool.name, context.tool_call_id, body)

    outer.on_invoke_tool, outer.timeout_seconds = invoke, None
    return outer


def _nested_agent(tool: FunctionTool) -> FunctionTool:
    """An agent as a tool runs again from its own records, since it may stop midway for an approval."""
    instrument(tool._agent_instance)
    if tool._resolve_agent_tool_run_config and (config := tool._resolve_agent_tool_run_config(None)):
        instrument_config(config)
    inner, outer = _passing_on_aborts(tool), copy.copy(tool)

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        conversation = _conversation()
        with conversation.recording.unwinding(), recording_into(conversation.nested(context.tool_call_id)):
            return await inner.on_invoke_tool(context, arguments)

    outer.on_invoke_tool = invoke
    return outer
