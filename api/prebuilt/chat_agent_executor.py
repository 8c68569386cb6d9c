"""`create_react_agent`: a graph that calls a chat model and its tools in turn, until the model answers."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NotRequired

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolMessage
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig, RunnableSequence
from langchain_core.tools import BaseTool
from pydantic import BaseModel, create_model
from typing_extensions import TypedDict

from foldline.adapters.langchain.messages import since_last_answer
from foldline.graph import END, START, StateGraph, add_messages
from foldline.graph._actions import is_async
from foldline.graph._compiled import CompiledStateGraph
from foldline.graph._reads import reading
from foldline.graph._schemas import is_model, schema_of
from foldline.kernel.concurrency import BLOCKING, Executor, async_executor, finish
from foldline.kernel.control import Send
from foldline.kernel.errors import InvalidArgument
from foldline.managed import RemainingSteps
from foldline.prebuilt._callable import RunnableCallable
from foldline.prebuilt.tool_node import ToolNode
from foldline.runtime import get_runtime

__all__ = [
    "AgentState",
    "AgentStatePydantic",
    "AgentStateWithStructuredResponse",
    "AgentStateWithStructuredResponsePydantic",
    "create_react_agent",
    "create_tool_calling_executor",
]

StructuredResponseSchema = dict[str, Any] | type[BaseModel]
StateSchemaType = type[Any]
Prompt = SystemMessage | str | Callable[..., Any] | Runnable[Any, Any]

_MODEL_INPUT = "llm_input_messages"
_RESPOND = "generate_structured_response"


class AgentState(TypedDict):
    messages: Annotated[Sequence[BaseMessage], add_messages]
    remaining_steps: NotRequired[RemainingSteps]


class AgentStateWithStructuredResponse(AgentState):
    structured_response: dict[str, Any] | BaseModel


class AgentStatePydantic(BaseModel):
    messages: Annotated[Sequence[BaseMessage], add_messages]
    remaining_steps: RemainingSteps = 25


class AgentStateWithStructuredResponsePydantic(AgentStatePydantic):
    structured_response: dict[str, Any] | BaseModel | None = None


def _get(state: Any, key: str) -> Any:
    return state.get(key) if isinstance(state, Mapping) else getattr(state, key, None)


def _model_step(model: Any) -> Any:
    """The chat model of a chain, with whatever is bound to it."""
    steps = model.steps if isinstance(model, RunnableSequence) else ()
    return next((step for step in steps if isinstance(step, RunnableBinding | BaseChatModel)), model)


def _should_bind_tools(model: Any, tools: Sequence[BaseTool], num_builtin: int = 0) -> bool:
    """False if the model has its tools already. langgraph-supervisor imports this by name."""
    step = _model_step(model)
    bound = step.kwargs.get("tools") if isinstance(step, RunnableBinding) else None
    if bound is None:
        return True
    names = [described.get("function", described).get("name") for described in bound]
    if len(bound) != len(tools) + num_builtin or any(tool.name not in names for tool in tools):
        raise InvalidArgument(
            f"the model is bound to the tools {names}, but the agent has {[tool.name for tool in tools]}"
        )
    return False


def _prompt_step(prompt: Prompt | None) -> Runnable[Any, Any]:
    if isinstance(prompt, Runnable):
        return prompt
    if prompt is None or isinstance(prompt, str | SystemMessage):
        opening = [] if prompt is None else [SystemMessage(prompt) if isinstance(prompt, str) else prompt]
        return RunnableCallable(lambda state: [*opening, *_get(state, "messages")], name="Prompt")
    if not callable(prompt):
        raise InvalidArgument(
            f"prompt is text, a SystemMessage, a function or a Runnable, not {prompt!r:.80}"
        )
    return RunnableCallable(*((None, prompt) if is_async(prompt) else (prompt, None)), name="Prompt")


def _unanswered(messages: Sequence[Any], askers: Sequence[Any]) -> list[Any]:
    answered = {message.tool_call_id for message in messages if isinstance(message, ToolMessage)}
    calls = (call for message in askers if isinstance(message, AIMessage) for call in message.tool_calls)
    return [call for call in calls if call["id"] not in answered]


def _with_model_input(schema: type) -> type:
    """The state, and the key through which a hook gives the model other messages than those stored."""
    if issubclass(schema, BaseModel):
        fields: dict[str, Any] = {_MODEL_INPUT: (list[Any] | None, None)}
        return create_model(schema.__name__, __base__=schema, **fields)
    if is_model(schema):
        return dataclasses.make_dataclass(schema.__name__, [(_MODEL_INPUT, Any, None)], bases=(schema,))

    class ModelInput(schema):  # type: ignore[misc]
        llm_input_messages: list[Any]

    return ModelInput


def _node(name: str, work: Callable[[Executor, Any, RunnableConfig], Any]) -> RunnableCallable:
    def call(state: Any, config: RunnableConfig) -> Any:
        return finish(work(BLOCKING, state, config))

    async def acall(state: Any, config: RunnableConfig) -> Any:
        return await work(async_executor(), state, config)

    return RunnableCallable(call, acall, name=name)


@dataclasses.dataclass
class _Agent:
    """The nodes and routers of one agent."""

    model: Any  # a Runnable, or a function of the state and the runtime that gives one
    prompt: Runnable[Any, Any]
    name: str | None
    response_format: Any
    direct: set[str]  # tools whose result ends the run
    one_task_a_call: bool
    first: str  # the node with which each turn begins
    last: str  # where an answer leads

    async def _model_for(self, executor: Executor, state: Any) -> Any:
        if isinstance(self.model, Runnable):
            return self.model
        forms = (None, self.model) if is_async(self.model) else (self.model, None)
        return await executor.call(*forms, state, get_runtime())

    async def call_model(self, executor: Executor, state: Any, config: RunnableConfig) -> Any:
        messages = _get(state, _MODEL_INPUT) or _get(state, "messages")
        if calls := _unanswered(messages, messages):
            raise InvalidArgument(
                f"the chat has tool calls without a ToolMessage, which providers refuse: {calls[:3]}"
            )
        if isinstance(state, dict):
            state["messages"] = messages
        else:
            state.messages = messages
        chain = self.prompt | await self._model_for(executor, state)
        reply = await executor.call(chain.invoke, chain.ainvoke, state, config)
        reply.name = self.name
        left, calls = _get(state, "remaining_steps"), getattr(reply, "tool_calls", [])
        if calls and left is not None and left < 2:  # programs test for these words
            reply = AIMessage("Sorry, need more steps to process this request.", id=reply.id)
        return {"messages": [reply]}

    async def respond(self, executor: Executor, state: Any, config: RunnableConfig) -> Any:
        messages, schema = list(_get(state, "messages")), self.response_format
        if isinstance(schema, tuple):
            messages, schema = [SystemMessage(schema[0]), *messages], schema[1]
        step = _model_step(await self._model_for(executor, state))
        model: Any = step.bound if isinstance(step, RunnableBinding) else step
        chain = model.with_structured_output(schema)
        return {"structured_response": await executor.call(chain.invoke, chain.ainvoke, messages, config)}

    @reading(messages=since_last_answer)
    def should_continue(self, state: Any) -> Any:
        messages = _get(state, "messages")
        asker = next((message for message in reversed(messages) if isinstance(message, AIMessage)), None)
        if calls := _unanswered(messages[messages.index(asker) :] if asker else (), [asker]):
            return [Send("tools", [call]) for call in calls] if self.one_task_a_call else "tools"
        return self.first if isinstance(messages[-1], ToolMessage) else self.last  # a hook may have answered

    @reading(messages=since_last_answer)
    def route_tool_responses(self, state: Any) -> str:
        asker = next(
            message for message in reversed(_get(state, "messages")) if isinstance(message, AIMessage)
        )
        return END if any(call["name"] in self.direct for call in asker.tool_calls) else self.first


def create_react_agent(
    model: Any,
    tools: Sequence[BaseTool | Callable[..., Any] | dict[str, Any]] | ToolNode,
    *,
    prompt: Prompt | None = None,
    response_format: StructuredResponseSchema | tuple[str, StructuredResponseSchema] | None = None,
    pre_model_hook: Any = None,
    post_model_hook: Any = None,
    state_schema: StateSchemaType | None = None,
    context_schema: type[Any] | None = None,
    config_schema: type[Any] | None = None,
    version: Literal["v1", "v2"] = "v2",
    name: str | None = None,
    **options: Any,
) -> CompiledStateGraph[Any, Any, Any, Any]:
    """`model` is a chat model, its name, or a function of the state and the runtime that gives one.

    In version "v2" each tool call is a task of its own. Other options are those of `compile`.
    """
    if version not in ("v1", "v2"):
        raise InvalidArgument(f"the version of create_react_agent is 'v1' or 'v2', not {version!r}")
    schema = state_schema or (AgentState if response_format is None else AgentStateWithStructuredResponse)
    needed = {"messages"} if response_format is None else {"messages", "structured_response"}
    if missing := needed - schema_of(schema).keys.keys():
        raise InvalidArgument(f"state_schema needs the key {', '.join(sorted(missing))}")

    builtin = [] if isinstance(tools, ToolNode) else [tool for tool in tools if isinstance(tool, dict)]
    tool_node = (
        tools if isinstance(tools, ToolNode) else ToolNode([t for t in tools if not isinstance(t, dict)])
    )
    own = list(tool_node.tools_by_name.values())
    if isinstance(model, str):
        from langchain.chat_models import init_chat_model

        model = init_chat_model(model)
    if isinstance(model, Runnable) and _should_bind_tools(model, own, len(builtin)) and (own or builtin):
        model = model.bind_tools([*own, *builtin])  # type: ignore[attr-defined]

    agent = _Agent(
        model,
        _prompt_step(prompt),
        name,
        response_format,
        direct={tool.name for tool in own if tool.return_direct},
        one_task_a_call=version == "v2",
        first="agent" if pre_model_hook is None else "pre_model_hook",
        last=END if response_format is None else _RESPOND,
    )
    builder: StateGraph[Any, Any, Any, Any] = StateGraph(schema, context_schema or config_schema)
    model_input = schema if pre_model_hook is None else _with_model_input(schema)
    builder.add_node("agent", _node("call_model", agent.call_model), input_schema=model_input)
    builder.add_edge(START, agent.first)
    if own:
        builder.add_node("tools", tool_node)
        if agent.direct:
            builder.add_conditional_edges("tools", agent.route_tool_responses, [agent.first, END])
        else:
            builder.add_edge("tools", agent.first)
    if pre_model_hook is not None:
        builder.add_node("pre_model_hook", pre_model_hook).add_edge("pre_model_hook", "agent")
    replied, targets = "agent", ["tools", agent.last]
    if post_model_hook is not None:
        builder.add_node("post_model_hook", post_model_hook).add_edge("agent", "post_model_hook")
        replied, targets = "post_model_hook", [agent.first, *targets]
    if response_format is not None:
        builder.add_node(_RESPOND, _node(_RESPOND, agent.respond))
    if own:
        builder.add_conditional_edges(replied, agent.should_continue, targets)
    else:
        builder.add_edge(replied, agent.last)
    return builder.compile(name=name, **options)


create_tool_calling_executor = create_react_agent
