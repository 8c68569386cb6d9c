"""A plan with its log, store and config; and how one call's arguments become a run."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypedDict, get_args

from foldline._inputs.schema_errors import schema_error
from foldline._inputs.signatures import names_of, signed
from foldline._task_config import TASK_ID
from foldline.graph import _configs as configs
from foldline.graph import _langchain as langchain
from foldline.graph._configs import Config
from foldline.graph._logged_config import loggable_context
from foldline.graph._planning import require_node
from foldline.graph._schemas import is_model
from foldline.kernel.concurrency import Executor
from foldline.kernel.control import Command, RunControl
from foldline.kernel.driver import CURRENT, EFFECT_KEY, Context, NestedRun, Run, Settings, Subrun
from foldline.kernel.errors import InvalidArgument, InvalidGraph
from foldline.kernel.log import EventStore
from foldline.kernel.model import START
from foldline.kernel.plan import Breakpoints, Plan
from foldline.log import Log

Stops = Literal["*"] | Iterable[str] | Mapping[str, Callable[[Any], Any] | None] | None
Durability = Literal["sync", "async", "exit"]
Checkpointer = Log | bool | None


class Options(TypedDict, total=False):
    context: Any
    interrupt_before: Stops
    interrupt_after: Stops
    durability: Durability | None  # with "exit", plain steps share a commit
    checkpoint_during: bool | None  # the former name of `durability`
    control: RunControl | None


_OPTIONS = frozenset(Options.__annotations__)
_DURABILITIES = (None, *get_args(Durability))


class _WrongCheckpointer(TypeError, InvalidGraph):
    """LangGraph raises a TypeError here."""


def ensure_valid_checkpointer(checkpointer: object) -> Checkpointer:
    if checkpointer is None or isinstance(checkpointer, Log | bool):
        return checkpointer
    raise _WrongCheckpointer(
        f"checkpointer must be a Foldline log, not {_kind_of(checkpointer)}: use foldline.connect(url), "
        "or an instance of a saver from foldline.checkpoint"
    )


def _kind_of(value: object) -> str:
    """Never its text: that of a URL or a connection may hold a password."""
    if isinstance(value, type):
        return f"the class {value.__name__} itself"
    return f"a {type(value).__module__}.{type(value).__name__}".replace("builtins.", "")


def _caller() -> Context | None:
    """The task that calls a graph. An effect has none, nor has background work whose node has returned."""
    context = CURRENT.get()
    return None if context is None or context.returned or EFFECT_KEY.get() is not None else context


def _has_own_thread(caller: Context, config: Config, event_store: EventStore) -> bool:
    """Whether a graph with a log, called in a node, runs on a thread of its own and not as a subgraph."""
    entries = config.get("configurable") or {}
    if (thread_id := entries.get("thread_id")) is None:
        return False
    if str(thread_id) != caller.loop.settings.thread_id:
        return True
    if event_store is caller.loop.run.event_store or TASK_ID in entries:  # or it is the node's own config
        return False
    # Version 0.2.0, which logged no subgraph's name, ran this call as a subgraph. Its records are there.
    scopes = list(caller.thread.scopes.values())
    return not any((scope.call or "").startswith(f"{caller.id}/") and not scope.graph for scope in scopes)


class BoundGraph:
    debug = False

    def __init__(
        self,
        plan: Plan,
        checkpointer: Checkpointer,
        store: Any,
        cache: Any,
        context_schema: Any,
        before: Stops,
        after: Stops,
    ) -> None:
        self.plan, self.name = plan, plan.name
        self.checkpointer, self.store, self.cache = ensure_valid_checkpointer(checkpointer), store, cache
        self.context_schema = context_schema
        self.config: Config = {}
        self._before, self._after = self._breakpoints(before), self._breakpoints(after)
        if cache is not None and not all(hasattr(cache, method) for method in ("get", "set", "clear")):
            raise InvalidGraph(f"cache must be a cache such as InMemoryCache(), not {cache!r:.80}")

    def _breakpoints(self, stops: Stops) -> Breakpoints:
        if not stops:
            return {}
        names = self.plan.nodes.keys() - {START}
        if not isinstance(stops, Iterable):
            raise InvalidGraph(
                f"breakpoints are names of nodes, or a dict of them to predicates, not {stops!r}"
            )
        listed = names if stops == "*" else [stops] if isinstance(stops, str) else stops
        given = stops if isinstance(stops, Mapping) else dict.fromkeys(listed)
        for name, test in given.items():
            require_node(name, names, "a breakpoint")
            if not (test is None or callable(test)) or inspect.iscoroutinefunction(test):
                raise InvalidGraph(f"the breakpoint at {name} takes None or a plain function, not {test!r}")
        return {self.plan.nodes[name].name: test for name, test in given.items()}

    @property
    def event_store(self) -> EventStore:
        if not isinstance(self.checkpointer, Log):
            raise InvalidArgument(
                f"graph {self.name!r} has no log: compile it with checkpointer=connect(url)"
            )
        return self.checkpointer.event_store

    def _address(self, config: Config) -> Settings:
        return configs.settings_of(configs.merged(self.config, config), logged=self.event_store is not None)

    def _prepare(
        self, executor: Executor, input: Any, config: Config | None, options: Options
    ) -> Run | Subrun:
        config, checkpointer = configs.merged(self.config, config), self.checkpointer
        event_store = checkpointer.event_store if isinstance(checkpointer, Log) else None
        if outer := langchain.inherited(config):
            config = configs.merged(outer, config)
        caller = _caller()
        if caller and not (event_store and _has_own_thread(caller, config, event_store)):
            caller.check()
            settings = copy.copy(caller.loop.settings)
            self._equip(configs.limited(settings, configs.merged(settings.config, config)), options)
            plan = langchain.plan_for(self, settings, config)
            return Subrun(caller, plan, settings, executor, input, keeps_state=checkpointer is True)
        if checkpointer is True:
            raise InvalidArgument("checkpointer=True is for subgraphs; give the outermost graph a log")
        settings = self._equip(configs.settings_of(config, logged=event_store is not None), options)
        if event_store and (context := options.get("context")) is not None:
            kept = loggable_context(context, encrypted=event_store.envelope.cipher is not None)
            settings.logged = {**settings.logged, "context": kept}
        if isinstance(input, Command):
            settings.actor, settings.comment = signed(input.actor, input.comment)
            settings.roles = () if input.roles == () else names_of(input.roles, "roles", "role")
        plan = langchain.plan_for(self, settings, config)
        if caller and caller.loop.run.event_store:
            caller.check()
            return NestedRun(caller, event_store, plan, settings, executor, input, schema_error)
        return Run(event_store, plan, settings, executor, input, schema_error)

    def _equip(self, settings: Settings, options: Options) -> Settings:
        settings.before, settings.after = self._before, self._after
        if self.store is not None:
            settings.store = self.store
        if self.cache is not None:
            settings.cache = self.cache
        settings.control = options.get("control") or settings.control or RunControl()
        if (durability := options.get("durability")) not in _DURABILITIES:
            raise InvalidArgument(f"durability is 'sync', 'async' or 'exit', not {durability!r}")
        settings.defers_steps = durability == "exit"
        if options.keys() <= {"durability"}:
            return settings
        if unknown := options.keys() - _OPTIONS:
            raise InvalidArgument(f"unsupported argument: {', '.join(sorted(unknown))}")
        if not isinstance(settings.control, RunControl):
            raise InvalidArgument(f"control must be a RunControl, not {settings.control!r:.80}")
        if (context := options.get("context")) is not None:
            schema = self.context_schema
            settings.context = (
                schema(**context) if is_model(schema) and isinstance(context, dict) else context
            )
        settings.before = self._breakpoints(options.get("interrupt_before")) or self._before
        settings.after = self._breakpoints(options.get("interrupt_after")) or self._after
        return settings
