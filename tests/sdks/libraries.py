"""Both libraries behind one interface, each with its real client aimed at the mock."""

import ssl
from dataclasses import dataclass

import agents
import openai
import pydantic_ai
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from foldline import Command, entrypoint, get_stream_writer
from foldline.agents.openai import Runner
from foldline.agents.pydantic_ai import Durable

agents.set_tracing_disabled(True)
CONFIG = {"configurable": {"thread_id": "t"}}
YES = Command(resume=True)
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading them is most of a client's cost


def client(api):
    http = openai.DefaultAsyncHttpxClient(verify=NO_CERTIFICATES, trust_env=False)
    return openai.AsyncOpenAI(base_url=api.url, api_key="none", max_retries=0, http_client=http)


@dataclass
class PydanticAi:
    api: object
    streams: bool = False
    chat: bool = False
    Context = pydantic_ai.RunContext

    def model(self):
        kind = OpenAIChatModel if self.chat else OpenAIResponsesModel
        return kind("mock", provider=OpenAIProvider(openai_client=client(self.api)))

    def agent(self, *tools, approved=(), instructions=None, name="clerk", **options):
        tools = [*tools, *(pydantic_ai.Tool(tool, requires_approval=True) for tool in approved)]
        options.setdefault("capabilities", [Durable()])
        return pydantic_ai.Agent(self.model(), name=name, tools=tools, instructions=instructions, **options)

    async def run(self, agent, prompt, shared=None):
        if not self.streams:
            return (await agent.run(prompt, deps=shared)).output
        async with agent.run_stream(prompt, deps=shared) as stream:
            async for text in stream.stream_text(delta=True, debounce_by=None):
                get_stream_writer()(text)
            return await stream.get_output()

    async def first_text(self, agent, prompt):
        async with agent.run_stream(prompt) as stream:
            async for text in stream.stream_text(debounce_by=None):
                return text
        return None

    def run_sync(self, agent, prompt):
        return agent.run_sync(prompt).output

    def shared(self, context):
        return context.deps


@dataclass
class AgentsSdk:
    api: object
    streams: bool = False
    chat: bool = False
    Context = agents.RunContextWrapper

    def model(self):
        kind = agents.OpenAIChatCompletionsModel if self.chat else agents.OpenAIResponsesModel
        return kind("mock", client(self.api))

    def agent(self, *tools, approved=(), instructions=None, name="clerk", **options):
        tools = [
            tool if isinstance(tool, agents.FunctionTool) else agents.function_tool(tool) for tool in tools
        ]
        tools += [agents.function_tool(tool, needs_approval=True) for tool in approved]
        options.setdefault("model", self.model())
        return agents.Agent(name, tools=tools, instructions=instructions, **options)

    async def run(self, agent, prompt, shared=None, **options):
        if not self.streams:
            return (await Runner.run(agent, prompt, context=shared, **options)).final_output
        result = Runner.run_streamed(agent, prompt, context=shared, **options)
        async for event in result.stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                get_stream_writer()(event.data.delta)
        return result.final_output

    async def first_text(self, agent, prompt):
        async for event in Runner.run_streamed(agent, prompt).stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                return event.data.delta
        return None

    def run_sync(self, agent, prompt):
        return Runner.run_sync(agent, prompt).final_output

    def shared(self, context):
        return context.context


def workflow(log, function, **options):
    return entrypoint(log, **options)(function)


def questions(log):
    return [question.value for question in log.thread("t").interrupts]


def answers(log, decide=lambda value: True):
    return Command(resume={question.id: decide(question.value) for question in log.thread("t").interrupts})


def chat(log, sdk, make_agent, **options):
    async def talk(prompt):
        return await sdk.run(make_agent(), prompt)

    return workflow(log, talk, **options)
