"""A compiled graph. Running it and time travel are in its bases; here are workers' ways in, and its parts."""

import copy
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal, Self
from uuid import UUID

from msgspec.structs import asdict

from foldline._async_forms import async_form
from foldline._inputs.schema_errors import schema_error
from foldline._inputs.signatures import signed
from foldline.graph import _configs as configs
from foldline.graph import _langchain as langchain
from foldline.graph._bound import Options as Options
from foldline.graph._bound import Stops as Stops
from foldline.graph._bound import ensure_valid_checkpointer
from foldline.graph._configs import Config
from foldline.graph._nesting import graphs_in
from foldline.graph._planning import require_node
from foldline.graph._runnable import LikeRunnable
from foldline.graph._running import RunnableGraph
from foldline.graph._schemas import json_schema_of
from foldline.graph._time_travel import TimeTravel
from foldline.graph._widening import CodeRead
from foldline.kernel.concurrency import Executor, async_executor
from foldline.kernel.control import Command, Duration, RunControl, micros, seconds
from foldline.kernel.driver import Run, caching, commands
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.log import Head
from foldline.kernel.plan import Node
from foldline.kernel.values import freeze, thaw
from foldline.typing import ContextT, InputT, OutputT, StateT

if TYPE_CHECKING:
    from foldline.graph._drawing import Drawing
    from foldline.graph.state import StateGraph
    from foldline.queues import Queue


class GraphNode(Node):
    @property
    def bound(self) -> Any:
        """LangGraph's name for the function or graph that the node runs."""
        return self.source


class CompiledStateGraph(RunnableGraph[StateT, ContextT, InputT, OutputT], TimeTravel, LikeRunnable):
    """A graph that can run, as `StateGraph.compile` gives it."""

    builder: "StateGraph[StateT, ContextT, InputT, OutputT]"
    _code_read: CodeRead = ()

    def with_config(self, config: Config | None = None, **entries: Any) -> Self:
        """A copy whose calls start from this config."""
        graph = self.copy()
        graph.config = configs.merged(configs.merged(self.config, config), entries)
        return graph

    def copy(self, update: Mapping[str, Any] | None = None) -> Self:
        """A copy, perhaps with another checkpointer, store or cache."""
        if unknown := (update or {}).keys() - {"checkpointer", "store", "cache", "debug"}:
            raise InvalidArgument(
                f"a copy cannot change {', '.join(sorted(unknown))}; compile the graph again"
            )
        graph = copy.copy(self)
        vars(graph).update(update or {})
        ensure_valid_checkpointer(graph.checkpointer)
        return graph

    @property
    def step_timeout(self) -> None:
        return None

    @step_timeout.setter
    def step_timeout(self, seconds: float | None) -> None:
        if seconds is not None:
            raise InvalidArgument("step_timeout is not supported; use set_node_defaults(timeout=...)")

    # For workers

    def start(
        self,
        input: Any,
        config: Config,
        tx: object = None,
        *,
        queue: "Queue | str | None" = None,
        key: str | int | UUID | None = None,
        priority: int = 0,
        delay: Duration = 0,
        context: Any = None,
        actor: str | None = None,
        comment: str | None = None,
    ) -> str:
        """Logs a run for a worker, and gives its thread's id. With `tx`, inside that transaction.

        In a `queue`, a higher `priority` goes first and each `key` has its turn. No worker takes the run
        before `delay` has passed. A queue that is only named has the limits that were last declared for it.
        """
        from foldline.queues import assignment, declare

        place = assignment(self.event_store, queue, key, priority)
        wait = micros(seconds(delay, "delay", zero=True))
        if input is None or isinstance(input, Command):
            raise InvalidArgument("start takes the input of a new run; to answer a question, use log.answer")
        settings = self._address(config)
        if settings.checkpoint is not None:
            raise InvalidArgument("start cannot fork a thread; call update_state or invoke with this config")
        settings.actor, settings.comment = signed(actor, comment)
        if context is not None:
            settings.logged["context"] = freeze(context)
        records = declare(self.event_store, queue, defer=tx is not None)
        commands.start(self.event_store, self.plan, settings, input, tx, place, wait, records)
        return settings.thread_id

    astart = async_form(start)

    def _as_input(self, input: Any) -> Any:
        """What a caller gives, as a state."""
        return input

    def resumption(
        self, thread_id: str, executor: Executor, control: RunControl | None = None, head: Head | None = None
    ) -> Run:
        """A worker's run of a thread, under the config that was logged with its input. It blocks."""
        event_store = self.event_store
        logged = event_store.look(thread_id, lambda thread: thread.config.copy(), head)
        options: Options = {"context": thaw(logged.get("context")), "control": control}
        config = configs.merged(self.config, configs.restored(thread_id, logged))
        settings = self._equip(configs.settings_of(config, logged=True), options)
        settings.interactive = False
        settings.wrappers += (langchain.around_run,)
        plan = langchain.plan_for(self, settings, config)
        return Run(event_store, plan, settings, executor, None, schema_error)

    def schedule(
        self,
        name: str,
        input: Any,
        *,
        cron: str | None = None,
        every: float | timedelta | None = None,
        at: datetime | None = None,
        timezone: str = "UTC",
        catch_up: Literal["latest", "all", "none"] = "latest",
        config: Config | None = None,
    ) -> None:
        """Keeps a schedule in the log. Workers start one run of this graph for each tick."""
        from foldline.schedules import schedule

        schedule(
            self,
            name,
            input,
            cron=cron,
            every=every,
            at=at,
            timezone=timezone,
            catch_up=catch_up,
            config=config,
        )

    def unschedule(self, name: str) -> None:
        """Removes the schedule, and erases its input and config."""
        from foldline.schedules import unschedule

        unschedule(self, name)

    aschedule = async_form(schedule)
    aunschedule = async_form(unschedule)

    # Its parts

    @property
    def nodes(self) -> Mapping[str, GraphNode]:
        return {node.name: GraphNode(**asdict(node)) for node in self.plan.nodes.values()}

    def get_graph(self, config: Config | None = None, *, xray: bool | int = False) -> "Drawing":
        """Its nodes and edges, for drawing. With `xray`, those of its subgraphs too."""
        from foldline.graph._drawing import Drawing

        return Drawing(self.plan, xray)

    async def aget_graph(self, config: Config | None = None, *, xray: bool | int = False) -> "Drawing":
        return self.get_graph(config, xray=xray)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self.get_graph()._repr_mimebundle_(**options)

    def get_subgraphs(
        self, *, namespace: str | None = None, recurse: bool = False
    ) -> Iterator[tuple[str, "CompiledStateGraph[Any]"]]:
        """Each with the names of the nodes that lead to it, as in "outer|inner"."""

        def below(graph: Any, prefix: str, seen: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
            for name, node in graph.nodes.items():
                for inner in graphs_in(node)[:1]:
                    yield prefix + name, inner
                    if recurse and inner not in seen:
                        yield from below(inner, f"{prefix}{name}|", (*seen, inner))

        return (found for found in below(self, "", (self,)) if namespace in (None, found[0]))

    async def aget_subgraphs(
        self, *, namespace: str | None = None, recurse: bool = False
    ) -> AsyncIterator[tuple[str, "CompiledStateGraph[Any]"]]:
        for found in self.get_subgraphs(namespace=namespace, recurse=recurse):
            yield found

    def get_input_jsonschema(self, config: Config | None = None) -> dict[str, Any]:
        return json_schema_of(self.builder.input_schema)

    def get_output_jsonschema(self, config: Config | None = None) -> dict[str, Any]:
        return json_schema_of(self.builder.output_schema)

    def get_context_jsonschema(self) -> dict[str, Any] | None:
        return None if self.context_schema is None else json_schema_of(self.context_schema)

    def clear_cache(self, nodes: Sequence[str] | None = None) -> None:
        """Forgets the cached results of these nodes, or of all."""
        if self.cache is None:
            raise InvalidArgument(f"graph {self.name} has no cache: compile it with cache=InMemoryCache()")
        names = [nodes] if isinstance(nodes, str) else nodes or self.nodes
        for name in names:
            require_node(name, self.plan.nodes, "clear_cache")
        self.cache.clear([caching.namespace_of(self.plan, self.plan.nodes[name]) for name in names])

    async def aclear_cache(self, nodes: Sequence[str] | None = None) -> None:
        await async_executor().io(self.clear_cache, nodes)
