"""Durable Pydantic AI agents: `Agent(..., capabilities=[Durable()])`, run in a node."""

import copy
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from foldline.agents._proxy import Proxy
from foldline.agents._recording import ModelCall, Recording
from foldline.kernel.errors import MissingExtra

try:
    from pydantic_ai import (
        AbstractToolset,
        AgentRunResult,
        ApprovalRequired,
        CallDeferred,
        DeferredToolRequests,
        DeferredToolResults,
        ModelMessage,
        ModelMessagesTypeAdapter,
        ModelResponse,
        ModelRetry,
        ModelSettings,
        RunContext,
        ToolFailed,
        ToolsetTool,
        WrapperToolset,
    )
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapRunHandler
    from pydantic_ai.models import (
        CompletedStreamedResponse,
        Model,
        ModelRequestContext,
        ModelRequestParameters,
        StreamedResponse,
    )
    from pydantic_ai.models.wrapper import WrapperModel
    from pydantic_core import to_jsonable_python
except ImportError as error:
    raise MissingExtra("pydantic-ai", "foldline.agents.pydantic_ai") from error

__all__ = ["Durable"]


@dataclass
class Durable(AbstractCapability[Any]):
    """Records an agent's model calls and tool calls, and pauses the thread for its approvals.

    key  from `deps`, what identifies a run beside its prompt; all of `deps` by default
    """

    key: Callable[[Any], Any] | None = field(default=None, kw_only=True)
    _recording: Recording = field(init=False, repr=False, compare=False)

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def for_run(self, ctx: RunContext[Any]) -> "Durable":
        history = [_content(part) for message in ctx.messages for part in message.parts]
        said = [ctx.prompt, [content for content in history if content is not None]]
        input = to_jsonable_python(said, bytes_mode="base64")
        own = replace(self)
        name = (ctx.agent and ctx.agent.name) or ""
        own._recording = await Recording.begin(name, input, ctx.deps, self.key)
        return own

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        with self._recording.unwinding():
            return await handler()

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        parts = request_context.model_request_parameters.instruction_parts or ()
        first = request_context.messages[0].parts
        self._recording.require_distinct(
            [part.content for part in parts if not part.dynamic]
            + [part.content for part in first if part.part_kind == "system-prompt"]
        )
        return request_context

    def get_wrapper_model(self, model: Model) -> Model:
        return _RecordedModel(model, self._recording)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return toolset.visit_and_replace(lambda leaf: _RecordedToolset(leaf, self))

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        calls = [(call.tool_call_id, call.tool_name, call.args_as_dict()) for call in requests.approvals]
        answers = await self._recording.approvals(calls)
        return requests.build_results(approvals={c[0]: yes for c, yes in zip(calls, answers, strict=True)})


def _content(part: Any) -> Any:
    """What a part of an earlier message says, without its timestamp or the instructions of its run."""
    if part.part_kind in ("user-prompt", "text"):
        return part.content
    return [part.tool_name, part.args] if part.part_kind == "tool-call" else None


def _dump(response: ModelResponse) -> Any:
    return ModelMessagesTypeAdapter.dump_python([response], mode="json")[0]


def _load(stored: Any) -> ModelResponse:
    [response] = ModelMessagesTypeAdapter.validate_python([stored])
    assert isinstance(response, ModelResponse)
    return response


class _RecordedModel(WrapperModel):
    def __init__(self, wrapped: Model, recording: Recording) -> None:
        super().__init__(wrapped)
        self._conversation = recording.conversation

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        async with self._conversation.model_call("response") as call:
            if call.response is None:
                await call.record(
                    _dump(await super().request(messages, model_settings, model_request_parameters))
                )
            return _load(call.response)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        parameters = model_request_parameters
        async with self._conversation.model_call("response") as call:
            if call.response is not None:
                _, parameters = self.prepare_request(model_settings, parameters)
                yield CompletedStreamedResponse(
                    _load(call.response), model_request_parameters=parameters, replay_events=True
                )
                return
            async with super().request_stream(messages, model_settings, parameters, run_context) as stream:
                yield _LiveStream(stream, call)  # type: ignore[misc]
            await call.record(_dump(stream.get()))  # if the reader left early, as far as it read


class _LiveStream(Proxy):
    """Passes events on as they arrive, and ends only once the whole response is durable."""

    _events: AsyncIterator[Any]

    def __init__(self, stream: StreamedResponse, call: ModelCall) -> None:
        async def events() -> AsyncIterator[Any]:
            async for event in stream:
                yield event
            await call.record(_dump(stream.get()))

        super().__init__(stream, _events=events())

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._events


_SIGNALS: dict[str, tuple[type[Exception], tuple[str, ...]]] = {
    "retry": (ModelRetry, ("message",)),
    "failed": (ToolFailed, ("message",)),
    "approval": (ApprovalRequired, ("metadata",)),
    "deferred": (CallDeferred, ("metadata", "kind")),
}
"""The exceptions that are a tool's outcome rather than its failure, with the arguments that rebuild them."""


@dataclass
class _RecordedToolset(WrapperToolset[Any]):
    capability: Durable

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if tool.tool_def.durable is False:
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)

        replayed = True

        async def run() -> tuple[str, Any, list[Any]]:
            enqueued: list[Any] = []

            def enqueue(*content: Any, **options: Any) -> Any:
                enqueued.append((content, options))
                return ctx.enqueue(*content, **options)

            nonlocal replayed
            replayed, own = False, copy.copy(ctx)
            own.enqueue = enqueue  # type: ignore[method-assign]
            return *await _outcome(self.wrapped.call_tool(name, tool_args, own, tool)), enqueued

        conversation = self.capability._recording.conversation
        kind, value, enqueued = await conversation.tool_call(name, ctx.tool_call_id or "", run)
        for content, options in enqueued if replayed else ():
            ctx.enqueue(*content, **options)
        if kind in _SIGNALS:
            raise _SIGNALS[kind][0](**value)
        return value


async def _outcome(call: Awaitable[Any]) -> tuple[str, Any]:
    try:
        return "result", await call
    except Exception as error:
        for kind, (signal, names) in _SIGNALS.items():
            if isinstance(error, signal):
                return kind, {name: getattr(error, name) for name in names}
        raise
