"""A ported program in which LangChain still imports LangGraph itself."""

import asyncio
from functools import partial
from typing import Annotated, Any

import pytest
from langchain import tools as theirs
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import InjectedToolCallId, StructuredTool, tool
from langgraph.checkpoint.memory import InMemorySaver as TheirSaver
from pydantic import BaseModel

import foldline
from foldline import START, MessagesState, StateGraph
from foldline.prebuilt import ToolNode, ToolRuntime

THREAD = {"configurable": {"thread_id": "1"}}


class Model(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def calling(name, **args):
    return AIMessage("", tool_calls=[{"name": name, "args": args, "id": "call-1"}])


def stock_agent(paid, saver=None):
    pay = tool("pay", description="Pays.")(lambda: paid.append(1))
    model, approval = Model(messages=iter([calling("pay"), "done"])), HumanInTheLoopMiddleware({"pay": True})
    return create_agent(model, [pay], middleware=[approval], checkpointer=saver)


def around(node, log):
    return StateGraph(MessagesState).add_node("agent", node).add_edge(START, "agent").compile(log)


def test_a_stock_agent_is_refused_as_a_node(memory):
    with pytest.raises(foldline.InvalidGraph, match="install_as_langgraph"):
        around(stock_agent([]), memory)


CALLS = {
    "without a config": lambda agent: lambda state: agent.invoke(state),
    "with the node's config": lambda agent: lambda state, config: agent.invoke(state, config),
    "async": lambda agent: lambda state: asyncio.run(agent.ainvoke(state)),
    "in a runnable": lambda agent: agent.with_fallbacks([]),
}


@pytest.mark.parametrize("node_of", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("saver", [None, TheirSaver()], ids=["no saver", "its own saver"])
def test_a_stock_agent_is_refused_inside_a_node(memory, node_of, saver):
    paid = []
    with pytest.raises(foldline.InvalidGraph, match="install_as_langgraph"):
        around(node_of(stock_agent(paid, saver)), memory).invoke({"messages": "pay"}, THREAD)
    assert not paid and memory.thread("1").status == "failed"


def test_a_stock_agent_runs_on_a_thread_of_its_own_or_in_an_effect(memory):
    own = stock_agent([], TheirSaver())

    @foldline.effect
    def consult():
        return create_agent(Model(messages=iter(["advice"]))).invoke({"messages": "hi"})["messages"][-1].text

    def node(state):
        paused = own.invoke(state, {"configurable": {"thread_id": "theirs"}})
        return {"messages": [str(len(paused["__interrupt__"])), consult()]}

    chat = around(node, memory).invoke({"messages": "pay"}, THREAD)["messages"]
    assert [message.text for message in chat] == ["pay", "1", "advice"]


class City(BaseModel):
    city: str


class CityAndRuntime(City):
    runtime: Any = None


def their_state(city: str, chat: Annotated[list, theirs.InjectedState("messages")] = ()):
    return f"{city} {chat[0].text}"


def their_runtime(city: str, runtime: theirs.ToolRuntime):
    return f"{city} {runtime.state['messages'][0].text}"


def our_runtime(city: str, runtime: ToolRuntime):
    return f"{city} {runtime.state['messages'][0].text}"


def bare_runtime(city: str, runtime):
    return f"{city} {runtime.state['messages'][0].text}"


def call_id(city: str, runtime: Annotated[str, InjectedToolCallId]):
    return f"{city} {'hi' if runtime == 'call-1' else runtime}"


def greeting(city: str, words: str):
    """Greets."""
    return f"{city} {words}"


def made(function, schema=None):
    return StructuredTool.from_function(function, name="greeting", description="Greets.", args_schema=schema)


TOOLS = {
    "their InjectedState": made(their_state),
    "their ToolRuntime": made(their_runtime),
    "an unannotated runtime": made(bare_runtime),
    "an unannotated runtime beside a schema": made(bare_runtime, City),
    "a runtime that is also in the schema": made(our_runtime, CityAndRuntime),
    "a call id beside a schema": made(call_id, City),
    "a call id beside a JSON schema": made(call_id, City.model_json_schema()),
    "a partial with a schema": made(partial(greeting, words="hi"), City),
    "a partial": partial(greeting, words="hi"),
}


@pytest.mark.parametrize("case", TOOLS)
def test_an_argument_comes_from_the_program_whatever_the_model_sends(case):
    given, forged = TOOLS[case], "words" if "partial" in case else "chat" if "State" in case else "runtime"
    call = calling("greeting", city="Oslo", **{forged: "forged"})
    graph = around(ToolNode([given]), None)
    for result in (
        graph.invoke({"messages": ["hi", call]}),
        asyncio.run(graph.ainvoke({"messages": ["hi", call]})),
    ):
        assert result["messages"][-1].text == "Oslo hi"


def test_an_ordinary_argument_may_be_called_runtime():
    @tool
    def film(runtime: int):
        """Finds a film of this length."""
        return runtime

    assert ToolNode([film]).invoke([calling("film", runtime=90)])[0].text == "90"
