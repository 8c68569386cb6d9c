"""The node that runs a model's tool calls side by side, each recorded like a `@task`."""

import dataclasses
import warnings
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypedDict, get_args

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool

from foldline.adapters.langchain.messages import since_last_answer
from foldline.config import config_of
from foldline.graph._actions import hint_of
from foldline.graph._reads import Reads, Tail, last, reading
from foldline.graph._side_writes import collected
from foldline.kernel.concurrency import BLOCKING, Executor, async_executor, finish
from foldline.kernel.control import Command, GraphBubbleUp
from foldline.kernel.driver import CURRENT, EFFECT_KEY, Context, digest_if_storable, futures, subtasks
from foldline.kernel.errors import Abort, EffectConflict, InvalidArgument, OutsideRun
from foldline.kernel.plan import Action, View, read
from foldline.kernel.values import signature_of
from foldline.prebuilt._injection import InjectedState, InjectedStore, ToolRuntime
from foldline.prebuilt._tools import BoundTool, Output, ToolInvocationError, as_tool
from foldline.runtime import Runtime, runtime_of

__all__ = [
    "AsyncToolCallWrapper",
    "InjectedState",
    "InjectedStore",
    "ToolCallRequest",
    "ToolCallWithContext",
    "ToolCallWrapper",
    "ToolInvocationError",
    "ToolNode",
    "ToolRuntime",
    "tools_condition",
]

Handling = bool | str | Callable[..., str] | type[Exception] | tuple[type[Exception], ...]


@dataclasses.dataclass
class ToolCallRequest:
    """What `wrap_tool_call` is given, with a function that carries it out."""

    tool_call: dict[str, Any]
    tool: BaseTool | None
    state: Any
    runtime: ToolRuntime[Any, Any]

    def override(self, **changes: Any) -> "ToolCallRequest":
        request = dataclasses.replace(self, **changes)
        if "state" in changes:
            request.runtime = dataclasses.replace(request.runtime, state=request.state)
        return request


ToolCallWrapper = Callable[[ToolCallRequest, Callable[[ToolCallRequest], Output]], Output]
AsyncToolCallWrapper = Callable[
    [ToolCallRequest, Callable[[ToolCallRequest], Awaitable[Output]]], Awaitable[Output]
]

ToolCallWithContext = TypedDict("ToolCallWithContext", {"tool_call": Any, "__type": str, "state": Any})
"""The input for one call on a state of its own. `__type` is "tool_call_with_context"."""


class _Aborting(GraphBubbleUp):
    """Carries an `Abort` through wrappers that would retry it, or tell the model of it."""


def _bad_arguments_only(error: ToolInvocationError) -> str:
    return error.message


def _reporter(handling: Handling) -> tuple[tuple[type[BaseException], ...], Callable[[Exception], str]]:
    """Parses `handle_tool_errors`: the exception classes to report to the model, and how to word them."""
    described = "Error: {!r}".format
    if isinstance(handling, bool | str):
        return (Exception,) if handling else (), described if handling is True else lambda _: str(handling)
    if isinstance(handling, type | tuple):
        kinds, words = handling if isinstance(handling, tuple) else (handling,), described
    elif callable(handling):
        hint = hint_of(handling, next(iter(signature_of(handling).parameters), ""))
        kinds, words = get_args(hint) or (hint or Exception,), handling
    else:
        kinds = (handling,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise InvalidArgument(
            f"handle_tool_errors is a bool, a text, exception classes or a function of one, not {handling!r}"
        )
    return kinds, words


def _messages(state: Any, key: str, who: str) -> Sequence[Any]:
    if not isinstance(state, list):
        state = state.get(key) if isinstance(state, Mapping) else getattr(state, key, None)
    if not state:
        raise InvalidArgument(
            f"{who} found no messages under {key!r}; if they are elsewhere, set messages_key"
        )
    messages: Sequence[Any] = state
    return messages


def _state_of(context: Context, view: View) -> Any:
    loop = context.loop
    state = read(loop.plan, loop.run.codec, view, loop.scope.values, loop.steps_left, loop.copies)
    if loop.watcher:  # the messages in it are not new, should a tool return them
        loop.watcher.began(context, state)
    return state


@reading(messages=last(1))
def tools_condition(state: Any, messages_key: str = "messages") -> Literal["tools", "__end__"]:
    """A router: to the node `tools` if the last message calls any, and else to END."""
    latest = _messages(state, messages_key, "tools_condition")[-1]
    return "tools" if getattr(latest, "tool_calls", None) else "__end__"


class ToolNode(Runnable[Any, Any]):
    """Runs the tool calls of the latest AI message, and gives their ToolMessages in the same order.

    A call that has returned is not made again when a sibling pauses or fails. By default only
    arguments that do not fit are told to the model; `handle_tool_errors` widens that.
    """

    def __init__(
        self,
        tools: Sequence[BaseTool | Callable[..., Any]],
        *,
        name: str = "tools",
        tags: list[str] | None = None,
        handle_tool_errors: Handling = _bad_arguments_only,
        messages_key: str = "messages",
        wrap_tool_call: Callable[..., Output] | None = None,
        awrap_tool_call: Callable[..., Awaitable[Output]] | None = None,
    ) -> None:
        self.name, self.tags = name, tags
        self._wrap, self._awrap = wrap_tool_call, awrap_tool_call
        # langgraph-supervisor reads these two by name.
        self._messages_key, self._handle_tool_errors = messages_key, handle_tool_errors
        self._told, self._words = _reporter(handle_tool_errors)
        self.tools_by_name: dict[str, BaseTool] = {}
        for made in map(as_tool, tools):
            if self.tools_by_name.get(made.name, made) is not made:  # as when one replaces a library's tool
                warnings.warn(f"two tools are named {made.name}; the later one is used", stacklevel=2)
            self.tools_by_name[made.name] = made
        self._bound = {name: BoundTool(made, messages_key) for name, made in self.tools_by_name.items()}

    def invoke(self, input: Any, config: Mapping[str, Any] | None = None, **options: Any) -> Any:
        return finish(self._run(BLOCKING, input, config))

    async def ainvoke(self, input: Any, config: Mapping[str, Any] | None = None, **options: Any) -> Any:
        return await self._run(async_executor(), input, config)

    def _as_node(self, view: View) -> tuple[Callable[..., Any], Callable[..., Any], View]:
        """Its sync and async forms in a graph. They see the end of the chat, until a tool needs more."""
        if type(self) is not ToolNode:
            return self.invoke, self.ainvoke, view

        def call(input: Any, config: Mapping[str, Any]) -> Any:
            return finish(self._run(BLOCKING, input, config, view))

        async def acall(input: Any, config: Mapping[str, Any]) -> Any:
            return await self._run(async_executor(), input, config, view)

        tails: dict[str, Tail] = {self._messages_key: since_last_answer}
        return call, acall, Reads(frozenset(tails), tails).narrow(view)

    async def _run(
        self, executor: Executor, input: Any, config: Mapping[str, Any] | None, view: View | None = None
    ) -> Any:
        """With a `view` it is itself the node, whose config it is given."""
        context, unread = CURRENT.get(), None
        bare = isinstance(input, list) and bool(input) and isinstance(input[-1], dict) and "args" in input[-1]
        if bare:  # tool calls themselves, as from a Send
            calls, state, unread = input, {}, context and context.loop.plan.state
        elif isinstance(input, dict) and input.get("__type") == "tool_call_with_context":
            calls, state = [input["tool_call"]], input["state"]
        else:
            calls, state = self._calls_in(input), input
            unread = view if context and context.task.sent is None else None
        if context and unread and any(map(self._may_see_state, calls)):
            state = _state_of(context, unread)
        config = {**(config_of(context) if context and not view else {}), **(config or {})}
        config["tags"] = [*(config.get("tags") or ()), *(self.tags or ())]
        runtime = runtime_of(context) if context else Runtime()
        requests = [self._request(call, state, config, runtime) for call in calls]
        if context is None or EFFECT_KEY.get() is not None:
            actions = map(self._action, requests)
            outputs = [(await executor.call(action.call, action.acall, None))[1] for action in actions]
        else:
            outputs = await self._recorded(context, requests, sole=view is not None and len(requests) == 1)
        return self._combined(outputs, as_list=isinstance(input, list) and not bare)

    async def _recorded(
        self, context: Context, requests: list[ToolCallRequest], *, sole: bool
    ) -> list[Output]:
        """Runs the calls as subtasks, identified by id, so that arguments can be edited until one returns."""
        calls = [request.tool_call for request in requests]
        digests = [digest_if_storable(call["args"]) for call in calls]
        started = [
            subtasks.submit(
                subtasks.Routine(self._action(request, digest), streamed=False, sole=sole),
                ((), {}),
                call["id"] or digest,
            )
            for request, call, digest in zip(requests, calls, digests, strict=True)
        ]
        results = await futures.results(started)
        for call, digest, (answered, _) in zip(calls, digests, results, strict=True):
            if answered != digest:
                message = (
                    f"tool call {call['id']} in {context.where} has already run with other arguments. "
                    "Put them back, or give the call a new id to run it again"
                )
                context.halt(fatal=EffectConflict(message))
        return [output for _, output in results]

    def _may_see_state(self, call: Any) -> bool:
        bound = self._bound.get(call["name"])
        is_replaced = (bound and bound.tool) is not self.tools_by_name.get(call["name"])
        return bool(self._wrap or self._awrap or is_replaced or (bound and bound.injection.takes_any))

    def _calls_in(self, input: Any) -> list[Any]:
        for message in reversed(_messages(input, self._messages_key, f"ToolNode {self.name}")):
            if isinstance(message, AIMessage):
                return message.tool_calls
        raise InvalidArgument(f"ToolNode {self.name} found no AIMessage, whose tool calls it would run")

    def _request(self, call: Any, state: Any, config: dict[str, Any], run: Runtime[Any]) -> ToolCallRequest:
        tools = list(self.tools_by_name.values())
        config = config | {"metadata": {**(config.get("metadata") or {}), "lc_tool_call_id": call["id"]}}
        runtime = ToolRuntime(
            state, run.context, config, run.stream_writer, call["id"], run.store, tools, run.execution_info
        )
        return ToolCallRequest(call, self.tools_by_name.get(call["name"]), state, runtime)

    def _combined(self, outputs: list[Any], *, as_list: bool) -> Any:
        def update(messages: list[Any]) -> Any:
            return messages if as_list else {self._messages_key: messages}

        parts = [part for output in outputs for part in (output if isinstance(output, list) else [output])]
        if not any(isinstance(part, Command) for part in parts):
            return update(parts)
        return [part if isinstance(part, Command) else update([part]) for part in parts]

    def _action(self, request: ToolCallRequest, digest: str = "") -> Action:
        """Either kind of wrapper is used under both `invoke` and `ainvoke`: it may guard the tool."""
        bound = self._bound.get(request.tool_call["name"])
        is_sync, is_async = (bound.is_sync, bound.is_async) if bound else (True, True)
        if self._wrap or self._awrap:
            is_sync, is_async = self._wrap is not None, self._awrap is not None

        async def run(executor: Executor) -> tuple[str, Output]:
            with collected() as side_writes:
                output = await self._wrapped(executor, request)
            if side_writes.writes:
                output = [
                    Command(update=side_writes.writes),
                    *(output if isinstance(output, list) else [output]),
                ]
            return digest, output

        def call(_: object) -> tuple[str, Output]:
            return finish(run(BLOCKING))

        async def acall(_: object) -> tuple[str, Output]:
            return await run(async_executor())

        # The model may ask for any name, and only a known one is fit for the log.
        name = bound.tool.name.replace("|", "_") if bound else "unknown_tool"
        return Action(name, call if is_sync else None, acall if is_async else None, View(()))

    async def _wrapped(self, executor: Executor, request: ToolCallRequest) -> Output:
        if not (self._wrap or self._awrap):
            return await self._execute(executor, request)

        async def execute(request: ToolCallRequest) -> Output:
            try:
                return await self._execute(executor, request)
            except Abort as abort:
                raise _Aborting(abort) from None

        wrap = self._wrap and partial(self._wrap, request, lambda request: finish(execute(request)))
        awrap = self._awrap and partial(self._awrap, request, execute)
        try:
            return await self._telling(request, executor.call(wrap, awrap))
        except _Aborting as aborting:
            abort = aborting.args[0]
        raise abort

    async def _execute(self, executor: Executor, request: ToolCallRequest) -> Output:
        call = request.tool_call
        if request.tool is None:
            known = ", ".join(self.tools_by_name)
            return _error_reply(call, f"Error: there is no tool {call['name']}. The tools are: {known}")
        bound = self._bound.get(request.tool.name)
        if bound is None or bound.tool is not request.tool:
            bound = BoundTool(request.tool, self._messages_key)
        injected = bound.injection.injected(dataclasses.replace(request.runtime, state=request.state))
        return await self._telling(request, bound.call(executor, call, injected, request.runtime.config))

    async def _telling(self, request: ToolCallRequest, work: Awaitable[Output]) -> Output:
        """Turns a handled error into a ToolMessage. Pauses, doubts and `Abort` pass through."""
        try:
            return await work
        except (Abort, OutsideRun):
            raise
        except Exception as error:
            if not isinstance(error, self._told):
                raise
            return _error_reply(request.tool_call, self._words(error))


def _error_reply(call: dict[str, Any], text: str) -> ToolMessage:
    return ToolMessage(text, name=call["name"], tool_call_id=call["id"], status="error")
