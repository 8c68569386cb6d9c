"""What an agent under test talks to: scripted chat models and tools that keep count."""

import json
from typing import Any

from langchain_core.decisions.base import BaseDecisionModel
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool


def call(name, id=None, /, **args):
    return {"name": name, "args": args, "id": id or name, "type": "tool_call"}


class ScriptedModel(BaseChatModel):
    """Its reply depends only on the chat, so it is the same after a crash.

    A step of the script is text, a tool call, a list of calls or an exception. The model takes the
    step after the last one whose call the chat has answered since the user spoke.
    """

    script: list[Any]
    requests: Any
    provider: str = "scripted"

    @property
    def _llm_type(self):
        return "scripted"

    def _get_ls_params(self, stop=None, **options):
        return {"ls_provider": self.provider, "ls_model_type": "chat"}

    def bind_tools(self, tools, **options):
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools])

    def _reply(self, messages, tools):
        names = sorted(tool.get("function", tool).get("name", "") for tool in tools)
        self.requests.append([names, [[message.type, message.text] for message in messages]])
        spoke = max((n for n, message in enumerate(messages) if message.type == "human"), default=0)
        answered = {message.tool_call_id for message in messages[spoke:] if message.type == "tool"}
        steps = [[step] if isinstance(step, dict) else step for step in self.script]
        done = [n for n, step in enumerate(steps) if isinstance(step, list) and step[0]["id"] in answered]
        step = steps[max(done, default=-1) + 1]
        if isinstance(step, Exception):
            raise step
        if isinstance(step, AIMessage):
            return step.model_copy()
        return AIMessage(step) if isinstance(step, str) else AIMessage("", tool_calls=step)

    def _generate(self, messages, stop=None, run_manager=None, tools=(), **options):
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages, tools))])

    def _stream(self, messages, stop=None, run_manager=None, tools=(), **options):
        reply = self._reply(messages, tools)
        for index, asked in enumerate(reply.tool_calls):
            for part in ({"name": asked["name"], "id": asked["id"]}, {"args": json.dumps(asked["args"])}):
                chunk = {"name": None, "id": None, "args": "", "index": index} | part
                yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=[chunk]))
        halves = [reply.content[:3], reply.content[3:]] if reply.text else [reply.content]
        yield from (ChatGenerationChunk(message=AIMessageChunk(half)) for half in halves)


class Classifier(BaseDecisionModel):
    model: str = "scripted"
    answer: dict

    @property
    def _provider(self):
        return "scripted"

    def _classify(self, state, questions):
        from langchain_core.decisions.types import ClassifierResponse

        return ClassifierResponse(model=self.model, answers=dict.fromkeys(questions, self.answer))


class World:
    """`effect` wraps the call to the bank: Foldline's decorator, or on LangGraph nothing."""

    def __init__(self, saver, store, folder, effect):
        self.saver, self.store, self.folder = saver, store, folder
        self.requests, self.payments = [], []

        @effect
        def charge(amount):
            self.payments.append(amount)
            return f"paid {amount}"

        @tool
        def pay(amount: int) -> str:
            """Pays an amount."""
            return charge(amount)

        @tool
        def weather(city: str) -> str:
            """Tells the weather of a city."""
            if city == "Atlantis":
                raise LookupError("it has sunk")
            return f"sun in {city}"

        self.pay, self.weather = pay, weather

    def model(self, *script, **options):
        return ScriptedModel(script=list(script), requests=self.requests, **options)
