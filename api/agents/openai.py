"""Durable agents of the OpenAI Agents SDK: `Runner`, in place of the SDK's own, run in a node."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import Any, cast

from foldline.agents._recording import Recording, recording_into
from foldline.kernel.errors import InvalidArgument, MissingExtra

try:
    import agents
    from agents import Agent, RunConfig, RunResult, RunResultStreaming, StreamEvent
    from pydantic_core import to_jsonable_python

    from foldline.agents._openai_instrumenting import instrument, instrument_config
except ImportError as error:
    raise MissingExtra("openai-agents", "foldline.agents.openai") from error

__all__ = ["Runner"]

Input = str | list[agents.TResponseInputItem]
Key = Callable[[Any], Any] | None


class Runner:
    """Takes the options of the SDK's `Runner`, and pauses the thread for approvals.

    key  from `context`, what identifies a run beside its input; all of `context` by default
    """

    @staticmethod
    async def run(starting_agent: Agent[Any], input: Input, *, key: Key = None, **options: Any) -> RunResult:
        run = _Run(starting_agent, input, key, options)
        while await run.advance():
            with run.active():
                run.result = await agents.Runner.run(starting_agent, run.input, **run.options)
        return cast(RunResult, run.result)

    @staticmethod
    def run_sync(starting_agent: Agent[Any], input: Input, **options: Any) -> RunResult:
        return asyncio.run(Runner.run(starting_agent, input, **options))

    @staticmethod
    def run_streamed(
        starting_agent: Agent[Any], input: Input, *, key: Key = None, **options: Any
    ) -> RunResultStreaming:
        """The run starts when `stream_events()` is read, and goes on through its approvals."""
        return cast(RunResultStreaming, _StreamedRun(_Run(starting_agent, input, key, options)))


class _Run:
    """The SDK's run stops at each approval, so one durable run is a series of them."""

    result: RunResult | RunResultStreaming | None = None
    recording: Recording

    def __init__(self, agent: Agent[Any], input: Input, key: Key, options: dict[str, Any]) -> None:
        given = options.get("run_config") or RunConfig()
        config = RunConfig(**given) if isinstance(given, dict) else replace(given)
        if not isinstance(input, str | list):
            raise InvalidArgument(f"a durable run starts from text or a list of items, not {type(input)}")
        if options.get("session") is not None:
            raise InvalidArgument(
                "a durable run takes no session, whose history would change between replays: "
                "keep result.to_input_list() in the graph's state, and pass that as the input"
            )
        if config.sandbox or config.input_queue:
            raise InvalidArgument("a durable run cannot record a sandbox or an input_queue")
        instrument_config(config)
        instrument(agent)
        self.agent, self.key = agent, key
        self.options: dict[str, Any] = options | {"run_config": config}
        self.input: Any = input

    async def advance(self) -> bool:
        """Prepares the SDK's next run. False when the last one has given the final output."""
        if self.result is None:
            input, context = to_jsonable_python(self.input), self.options.get("context")
            self.recording = await Recording.begin(self.agent.name, input, context, self.key)
            instructions = self.agent.instructions
            self.recording.require_distinct(instructions if isinstance(instructions, str) else None)
            return True
        if not (items := self.result.interruptions):
            return False
        calls = [(item.call_id or "", item.name or "", _arguments(item.arguments)) for item in items]
        self.input = state = self.result.to_state()
        for item, yes in zip(items, await self.recording.approvals(calls), strict=True):
            (state.approve if yes else state.reject)(item)
        self.options.pop("context", None)  # the state carries it, with the approvals
        return True

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.recording.unwinding(), recording_into(self.recording.conversation):
            yield


def _arguments(text: str | None) -> Any:
    try:
        return json.loads(text or "{}")
    except ValueError:  # a custom tool takes free text
        return text


class _StreamedRun:
    """A `RunResultStreaming` that spans the SDK's runs."""

    def __init__(self, run: _Run) -> None:
        self._run = run

    def __getattr__(self, name: str) -> Any:
        if self._run.result is None:
            raise AttributeError(f"{name} is not known yet: read stream_events() to start the run")
        return getattr(self._run.result, name)

    async def stream_events(self) -> AsyncIterator[StreamEvent]:
        run = self._run
        while await run.advance():
            with run.active():
                run.result = result = agents.Runner.run_streamed(run.agent, run.input, **run.options)
            with run.recording.unwinding():
                async with aclosing(cast(Any, result.stream_events())) as events:
                    async for event in events:
                        yield event
