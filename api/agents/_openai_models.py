"""The Agents SDK's models, with each response recorded."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing
from typing import Any, cast

from agents import Model, ModelResponse, Usage
from openai.types.responses import (
    Response,
    ResponseCompletedEvent,
    ResponseIncompleteEvent,
    ResponseOutputItemDoneEvent,
    ResponseTextDeltaEvent,
)
from pydantic import BaseModel, TypeAdapter

from foldline.agents._proxy import Proxy
from foldline.agents._recording import ACTIVE

_USAGE = TypeAdapter(Usage)
_RESPONSE_FIELDS = ("response_id", "request_id", "raw_usage", "checkpoint_reason", "end_turn")
_ECHOED = {"instructions", "tools"}
"""Parts of the request that the API sends back with each response."""


class RecordedProvider(Proxy):
    def get_model(self, model_name: str | None) -> "RecordedModel":
        return RecordedModel(self._target.get_model(model_name))


class RecordedModel(Proxy):
    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        if (conversation := ACTIVE.get()) is None:
            return cast(ModelResponse, await self._target.get_response(*args, **kwargs))
        async with conversation.model_call("response") as call:
            if call.response is not None:
                return _load_response(call.response)
            response: ModelResponse = await self._target.get_response(*args, **kwargs)
            await call.record(_dump_response(response))
            return response

    def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        events: AsyncIterator[Any] = self._target.stream_response(*args, **kwargs)
        return events if ACTIVE.get() is None else _recorded_stream(events)


async def _recorded_stream(events: Any) -> AsyncIterator[Any]:
    """Events pass as they arrive, but for the last, which waits until the response is durable."""
    conversation = ACTIVE.get()
    assert conversation is not None
    async with aclosing(events), conversation.model_call("stream") as call:
        if call.response is not None:
            for event in _replayed_events(call.response):
                yield event
            return
        items = []
        async for event in events:
            if isinstance(event, ResponseOutputItemDoneEvent):
                items.append(event.item)
            elif (stored := _dump_last_event(event, items)) is not None:
                await call.record(stored)
            yield event


def _dump(value: BaseModel, exclude: set[str] | None = None) -> dict[str, Any]:
    return value.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=exclude, warnings=False)


def _dump_response(response: ModelResponse) -> dict[str, Any]:
    return {
        "output": [_dump(item) for item in response.output],
        "usage": _USAGE.dump_python(response.usage, mode="json"),
        **{name: getattr(response, name) for name in _RESPONSE_FIELDS},
    }


def _load_response(stored: dict[str, Any]) -> ModelResponse:
    """Items are constructed without validation, as the client does with what a server sends."""
    fields = {name: stored[name] for name in _RESPONSE_FIELDS}
    response = ModelResponse([], _USAGE.validate_python(stored["usage"]), **fields)
    response.output = Response.model_construct(output=stored["output"]).output
    return response


def _dump_last_event(event: Any, items: Sequence[BaseModel]) -> dict[str, Any] | None:
    """None unless the SDK takes the event for the end of a turn."""
    decision = getattr(event, "_agents_control", None)
    checkpoint_reason = getattr(decision, "checkpoint_reason", None)
    checkpoint = isinstance(event, ResponseIncompleteEvent) and checkpoint_reason
    if getattr(decision, "rejected", False) or not (checkpoint or isinstance(event, ResponseCompletedEvent)):
        return None
    output = [_dump(item) for item in event.response.output or items]
    return {
        "response": _dump(event.response, _ECHOED) | {"output": output},
        "decision": {"checkpoint_reason": checkpoint_reason, "end_turn": getattr(decision, "end_turn", None)},
    }


def _replayed_events(stored: dict[str, Any]) -> Iterator[Any]:
    """Each text as one delta, each item, and the end."""
    response = Response.model_construct(**stored["response"])
    events: list[Any] = []
    for index, item in enumerate(response.output):
        for place, part in enumerate(item.content if item.type == "message" else ()):
            if part.type == "output_text":
                where: Any = {"item_id": item.id, "output_index": index, "content_index": place}
                events.append(
                    ResponseTextDeltaEvent.model_construct(
                        type="response.output_text.delta", delta=part.text, logprobs=[], **where
                    )
                )
        events.append(
            ResponseOutputItemDoneEvent.model_construct(
                type="response.output_item.done", item=item, output_index=index
            )
        )
    end = ResponseCompletedEvent.model_construct(type="response.completed", response=response)
    events.append(Model.with_turn_decision(end, **stored["decision"]))
    for number, event in enumerate(events):
        event.sequence_number = number
        yield event
