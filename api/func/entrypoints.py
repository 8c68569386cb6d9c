"""`@entrypoint`: a function as a graph of one node, whose state is its input, output and saved value."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypedDict, TypeVar, get_args, get_origin

from foldline.effects import require_plain_function
from foldline.graph._actions import hint_of, name_of
from foldline.graph._bound import Checkpointer, Options
from foldline.graph._compiled import CompiledStateGraph
from foldline.graph._configs import Config
from foldline.graph._schemas import json_schema_of
from foldline.graph._updating import StateUpdate
from foldline.graph.state import StateGraph
from foldline.kernel.concurrency import Executor
from foldline.kernel.control import CachePolicy, Command, Duration, RetryPolicy, TimeoutPolicy
from foldline.kernel.driver import Context, Run, Subrun
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.model import START
from foldline.kernel.plan import Action, View
from foldline.kernel.values import signature_of
from foldline.runtime import runtime_of

R = TypeVar("R")
S = TypeVar("S")


class _Input(TypedDict):
    input: Any


class _State(_Input):
    output: Any
    __previous__: Any


def _as_input(input: Any) -> Any:
    """The request id is lifted to where a graph's input has it."""
    if input is None or isinstance(input, Command):
        return input
    return {"input": input, "request_id": input.get("request_id") if isinstance(input, Mapping) else None}


def _as_writes(result: Any) -> Any:
    if isinstance(result, Command) and result.graph == Command.PARENT:
        return result
    if isinstance(result, entrypoint.final):
        return {"output": result.value, "__previous__": result.save}
    return {"output": result, "__previous__": result}


class Workflow(CompiledStateGraph[Any, Any, Any, Any]):
    """A compiled graph that takes and gives bare values."""

    def _prepare(
        self, executor: Executor, input: Any, config: Config | None, options: Options
    ) -> Run | Subrun:
        return super()._prepare(executor, _as_input(input), config, options)

    def start(self, input: Any, *args: Any, **options: Any) -> str:
        return super().start(_as_input(input), *args, **options)

    def _as_input(self, input: Any) -> Any:
        return _as_input(input)

    def get_input_jsonschema(self, config: Config | None = None) -> dict[str, Any]:
        function = self.plan.nodes[self.name].source
        return json_schema_of(hint_of(function, next(iter(signature_of(function).parameters))) or Any)

    def get_output_jsonschema(self, config: Config | None = None) -> dict[str, Any]:
        hint = hint_of(self.plan.nodes[self.name].source, "return")
        if entrypoint.final in (hint, get_origin(hint)):
            hint = next(iter(get_args(hint)), None)
        return json_schema_of(hint or Any)

    def _edit(self, config: Config, supersteps: list[list[StateUpdate]], *who: Any) -> dict[str, Any]:
        def wrapped(update: StateUpdate) -> StateUpdate:
            wrap = _as_input if update.as_node in (START, "__input__") else _as_writes
            return update if update.values is None else update._replace(values=wrap(update.values))

        return super()._edit(config, [list(map(wrapped, updates)) for updates in supersteps], *who)


@dataclasses.dataclass
class entrypoint:
    """Makes a graph of a function of one value.

    The function may also ask for `previous` (what the thread's last run gave), `config`, `store`,
    `writer` and `runtime`. After a pause or a crash it runs again from its top, and its tasks,
    effects and interrupts give what they gave before.
    """

    checkpointer: Checkpointer = None
    store: Any = None
    cache: Any = None
    context_schema: type | None = None
    cache_policy: CachePolicy | None = None
    retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None
    timeout: Duration | TimeoutPolicy | None = None
    config_schema: type | None = None  # this and `retry` are LangGraph's former names
    retry: RetryPolicy | Sequence[RetryPolicy] | None = None

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class final(Generic[R, S]):
        """Gives `value` to the caller, and `save` to the next run as `previous`."""

        value: R
        save: S

    def __post_init__(self) -> None:
        if callable(self.checkpointer):
            raise InvalidArgument("write @entrypoint(), with brackets")
        self.context_schema = self.context_schema or self.config_schema
        self.retry_policy = self.retry_policy or self.retry

    def __call__(self, function: Callable[..., Any]) -> Workflow:
        require_plain_function(function, "@entrypoint")
        name = name_of(function)
        wants_previous = "previous" in list(signature_of(function).parameters)[1:]
        builder = StateGraph(_State, self.context_schema).add_node(
            name,
            functools.partial(function, previous=None) if wants_previous else function,
            input_schema=_Input,
            retry_policy=self.retry_policy,
            cache_policy=self.cache_policy,
            timeout=self.timeout,
        )
        plan = builder.add_edge(START, name).compile(name=name).plan
        node = plan.nodes[name]
        assert node.action is not None
        node.action, node.source, plan.bare = _adapted(node.action, wants_previous), function, "output"
        workflow = Workflow(plan, self.checkpointer, self.store, self.cache, self.context_schema, None, None)
        workflow.builder = builder
        return workflow


def _adapted(action: Action, wants_previous: bool) -> Action:
    function: Any = action.call or action.acall

    def call(input: Any, **injected: Any) -> Any:
        return _as_writes(function(input, **injected))

    async def acall(input: Any, **injected: Any) -> Any:
        return _as_writes(await function(input, **injected))

    def inject(context: Context) -> dict[str, Any]:
        return {**(action.inject(context) if action.inject else {}), "previous": runtime_of(context).previous}

    return Action(
        action.name,
        call if action.call else None,
        acall if action.acall else None,
        View(("input",), lambda state: state.get("input")),
        inject if wants_previous else action.inject,
    )
