"""A compiled graph: the ways to run it, look at its threads and edit them."""

import dataclasses
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from foldline.answers import misfit
from foldline.graph import configs, snapshots
from foldline.graph.configs import Config
from foldline.graph.planning import require_node
from foldline.graph.snapshots import StateSnapshot
from foldline.graph.streams import Stream
from foldline.kernel.control import Command, RunControl
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.names import START
from foldline.kernel.plan import Breakpoints, Plan
from foldline.kernel.rules.writes import read
from foldline.kernel.run import editing
from foldline.kernel.run.context import CURRENT, EFFECT_KEY, Context
from foldline.kernel.run.driver import Run
from foldline.kernel.run.hosts import BLOCKING, Host, async_host, exhaust, finish
from foldline.kernel.run.logbook import Logbook
from foldline.kernel.run.opening import Opening
from foldline.kernel.run.settings import Settings
from foldline.kernel.run.subgraphs import Subrun
from foldline.kernel.values import freeze, thaw
from foldline.log import Log
from foldline.projections.threads import interrupt_of
from foldline.signatures import signed

if TYPE_CHECKING:
    from foldline.graph.drawing import Drawing

Stops = Literal["*"] | Iterable[str] | Mapping[str, Callable[[Any], Any] | None] | None


class Options(TypedDict, total=False):
    context: Any
    interrupt_before: Stops
    interrupt_after: Stops
    durability: Literal["sync", "async", "exit"] | None  # accepted; every step is durable
    control: RunControl | None


class CompiledStateGraph:
    def __init__(
        self,
        plan: Plan,
        checkpointer: Log | bool | None,
        store: Any,
        cache: Any,
        context_schema: type | None,
        before: Stops,
        after: Stops,
    ) -> None:
        self.plan, self.name = plan, plan.name
        self.checkpointer, self.store, self.cache = checkpointer, store, cache
        self.context_schema = context_schema
        self.config: Config = {}
        self._before, self._after = self._breakpoints(before), self._breakpoints(after)

    def _breakpoints(self, stops: Stops) -> Breakpoints:
        names = self.plan.nodes.keys() - {START}
        if stops == "*":
            return dict.fromkeys(names)
        given = (
            stops
            if isinstance(stops, Mapping)
            else dict.fromkeys([stops] if isinstance(stops, str) else stops or ())
        )
        for name in given:
            require_node(name, names, "a breakpoint")
        return given

    @property
    def book(self) -> Logbook:
        if not isinstance(self.checkpointer, Log):
            raise InvalidArgument(f"graph {self.name} has no log: compile it with checkpointer=connect(url)")
        return self.checkpointer.book

    # Running

    def invoke(self, input: Any, config: Config | None = None, **options: Unpack[Options]) -> Any:
        """Runs new input, an answer (`Command(resume=...)`) or, with None, what is left of a run."""
        run = self._prepare(BLOCKING, input, config, options)
        finish(exhaust(run.steps()))
        return self._output(run)

    async def ainvoke(self, input: Any, config: Config | None = None, **options: Unpack[Options]) -> Any:
        run = self._prepare(async_host(), input, config, options)
        await exhaust(run.steps())
        return self._output(run)

    def stream(
        self,
        input: Any,
        config: Config | None = None,
        *,
        stream_mode: str | Sequence[str] = "updates",
        **options: Unpack[Options],
    ) -> Iterator[Any]:
        chunks = self._chunks(BLOCKING, input, config, stream_mode, options)
        try:
            while True:
                try:
                    yield finish(anext(chunks))
                except StopAsyncIteration:
                    return
        finally:
            finish(chunks.aclose())

    def astream(
        self,
        input: Any,
        config: Config | None = None,
        *,
        stream_mode: str | Sequence[str] = "updates",
        **options: Unpack[Options],
    ) -> AsyncGenerator[Any, None]:
        return self._chunks(async_host(), input, config, stream_mode, options)

    async def _chunks(
        self, host: Host, input: Any, config: Config | None, modes: str | Sequence[str], options: Options
    ) -> AsyncGenerator[Any, None]:
        stream = Stream(modes)
        run = self._prepare(host, input, config, options)
        run.loop.watcher = stream
        async with aclosing(run.steps()) as steps:
            async for _ in steps:
                for chunk in stream.drain():
                    yield chunk
        if run.questions:
            stream.paused(self._output(run))
        for chunk in stream.drain():
            yield chunk

    def start(self, input: Any, config: Config, tx: object = None, *, context: Any = None) -> str:
        """Logs a run for a worker, and gives its thread's id. With `tx`, inside that transaction."""
        if input is None or isinstance(input, Command):
            raise InvalidArgument("start takes the input of a new run; to answer a question, use log.answer")
        settings = self._address(config)
        if context is not None:
            settings.logged["context"] = freeze(context)
        editing.start(self.book, self.plan, settings, input, tx)
        return settings.thread_id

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
        from foldline.schedules import unschedule

        unschedule(self, name)

    def get_graph(self, config: Config | None = None, *, xray: bool | int = False) -> "Drawing":
        from foldline.graph.drawing import Drawing

        return Drawing(self.plan, xray)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self.get_graph()._repr_mimebundle_(**options)

    def resumption(self, thread_id: str, host: Host, control: RunControl | None = None) -> Run:
        """A worker's run of a thread, under the config that was logged with its input. It blocks."""
        book = self.book
        folded = book.load(thread_id)
        logged = folded.thread.config
        book.keep(folded)
        options: Options = {"context": thaw(logged.get("context")), "control": control}
        config = configs.merged(self.config, configs.restored(thread_id, logged))
        settings = self._equip(configs.settings_of(config, logged=True), options)
        settings.attended = False
        return Run(book, self.plan, settings, host, Opening(None, misfit))

    def _prepare(self, host: Host, input: Any, config: Config | None, options: Options) -> Run | Subrun:
        config = configs.merged(self.config, config)
        book = self.checkpointer.book if isinstance(self.checkpointer, Log) else None
        if (parent := self._parent(config, book)) is not None:
            outer = parent.loop.settings
            settings = configs.limited(dataclasses.replace(outer), configs.merged(outer.config, config))
            self._equip(settings, options)
            return Subrun(parent, self.plan, settings, host, input, keeps_state=self.checkpointer is True)
        if self.checkpointer is True:
            raise InvalidArgument("checkpointer=True is for subgraphs; give the outermost graph a log")
        settings = self._equip(configs.settings_of(config, logged=book is not None), options)
        if isinstance(input, Command):
            settings.actor, settings.comment = signed(input.actor, input.comment)
        return Run(book, self.plan, settings, host, Opening(input, misfit))

    def _parent(self, config: Config, book: Logbook | None) -> Context | None:
        """Inside a node it is a subgraph, unless it has a log and is given a thread of its own."""
        parent = CURRENT.get()
        if parent is None or EFFECT_KEY.get() is not None:
            return None
        thread_id = (config.get("configurable") or {}).get("thread_id")
        if book and thread_id is not None and str(thread_id) != parent.loop.settings.thread_id:
            return None
        parent.check()
        return parent

    def _equip(self, settings: Settings, options: Options) -> Settings:
        settings.before, settings.after = self._before, self._after
        settings.store = settings.store if self.store is None else self.store
        settings.cache = settings.cache if self.cache is None else self.cache
        if not options:
            return settings
        if unknown := options.keys() - Options.__annotations__.keys():
            raise InvalidArgument(f"unsupported argument: {', '.join(sorted(unknown))}")
        if options.get("durability") not in (None, "sync", "async", "exit"):
            raise InvalidArgument(f"durability is 'sync', 'async' or 'exit', not {options['durability']!r}")
        if (context := options.get("context")) is not None:
            schema = self.context_schema
            settings.context = schema(**context) if schema and isinstance(context, dict) else context
        settings.before = self._breakpoints(options.get("interrupt_before")) or self._before
        settings.after = self._breakpoints(options.get("interrupt_after")) or self._after
        settings.control = options.get("control") or settings.control
        return settings

    def _output(self, run: Run | Subrun) -> dict[str, Any]:
        output: dict[str, Any] = read(self.plan, run.codec, self.plan.output, run.values)
        shown = [q for q in run.questions if q.asked.kind != "breakpoint" or q.asked.value is not None]
        if shown:
            output["__interrupt__"] = [interrupt_of(question, run.codec.thaw) for question in shown]
        return output

    # Looking and editing

    def _address(self, config: Config) -> Settings:
        return configs.settings_of(configs.merged(self.config, config), logged=self.book is not None)

    def get_state(self, config: Config, *, subgraphs: bool = False) -> StateSnapshot:
        return snapshots.state_of(self.book, self.plan, self._address(config), subgraphs)

    def get_state_history(
        self,
        config: Config,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> Iterator[StateSnapshot]:
        """The thread's checkpoints on all of its branches, newest first."""
        settings = self._address(config)
        bound = self._address(configs.merged(config, before)).checkpoint if before else None
        return snapshots.history_of(self.book, self.plan, settings, filter, bound, limit)

    def update_state(
        self,
        config: Config,
        values: Any,
        as_node: str | None = None,
        *,
        actor: str | None = None,
        comment: str | None = None,
    ) -> dict[str, Any]:
        """Writes to the state as if a node had, and gives the config of the new checkpoint."""
        settings = self._equip(self._address(config), {})
        settings.actor, settings.comment = signed(actor, comment)
        checkpoint = editing.update(self.book, self.plan, settings, [[(values, as_node)]])
        return snapshots.address(settings.thread_id, settings.path, checkpoint)
