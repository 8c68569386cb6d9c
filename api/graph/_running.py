"""The ways to run a graph. Each is written once, as a coroutine over a blocking or an asyncio executor."""

from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, Unpack, cast, overload

from foldline.graph import _configs as configs
from foldline.graph import _langchain as langchain
from foldline.graph._bound import BoundGraph, Options
from foldline.graph._configs import Config
from foldline.graph._output_views import Keys, OutputView, in_task_order, interrupts_of
from foldline.graph._parts import GraphOutput
from foldline.graph._stream_chunks import ChunkWatcher
from foldline.graph._streams import Modes, Stream, chunks_of
from foldline.kernel.concurrency import (
    BLOCKING,
    MAX_THREADS,
    Executor,
    Limit,
    TaskGroup,
    async_executor,
    finish,
)
from foldline.kernel.control import Command
from foldline.kernel.driver import Run, Subrun
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.plan import Codec, View
from foldline.typing import ContextT, InputT, OutputT, StateT

if TYPE_CHECKING:
    from foldline.graph._stream_types import StreamPart
Version = Literal["v1", "v2"]
Input = Mapping[str, Any] | Command[Any] | None


class Showing(Options, total=False):
    stream_mode: Modes | None
    print_mode: Modes
    output_keys: Keys
    subgraphs: bool
    debug: bool | None


_SHOWING = Showing.__annotations__.keys() - Options.__annotations__.keys()


class RunnableGraph(BoundGraph, Generic[StateT, ContextT, InputT, OutputT]):
    @overload
    def invoke(
        self,
        input: InputT | Input,
        config: Config | None = None,
        *,
        version: Literal["v2"],
        **options: Unpack[Showing],
    ) -> GraphOutput[OutputT]: ...
    @overload
    def invoke(
        self,
        input: InputT | Input,
        config: Config | None = None,
        *,
        version: Literal["v1"] = "v1",
        **options: Unpack[Showing],
    ) -> dict[str, Any] | Any: ...
    def invoke(
        self, input: Any, config: Config | None = None, *, version: Version = "v1", **options: Any
    ) -> Any:
        """Runs new input, an answer (`Command(resume=...)`) or, with None, what is left of a run."""
        return finish(self._invoke(BLOCKING, input, config, version, options))

    @overload
    async def ainvoke(
        self,
        input: InputT | Input,
        config: Config | None = None,
        *,
        version: Literal["v2"],
        **options: Unpack[Showing],
    ) -> GraphOutput[OutputT]: ...
    @overload
    async def ainvoke(
        self,
        input: InputT | Input,
        config: Config | None = None,
        *,
        version: Literal["v1"] = "v1",
        **options: Unpack[Showing],
    ) -> dict[str, Any] | Any: ...
    async def ainvoke(
        self, input: Any, config: Config | None = None, *, version: Version = "v1", **options: Any
    ) -> Any:
        return await self._invoke(async_executor(), input, config, version, options)

    @overload
    def stream(
        self,
        input: InputT | Input,
        config: Config | None = None,
        *,
        version: Literal["v2"],
        **options: Unpack[Showing],
    ) -> Generator["StreamPart[StateT, OutputT]", None, None]: ...
    @overload
    def stream(
        self,
        input: InputT | Input,
        config: Config | None = None,
        *,
        version: Literal["v1"] = "v1",
        **options: Unpack[Showing],
    ) -> Generator[Any, None, None]: ...
    def stream(
        self, input: Any, config: Config | None = None, *, version: Version = "v1", **options: Any
    ) -> Generator[Any, None, None]:
        """As `invoke`, in chunks. The run waits for a slow reader, and stops if the reader leaves."""
        chunks = self._stream(BLOCKING, input, config, version, options)
        try:
            while (chunk := finish(anext(chunks, chunks))) is not chunks:
                yield chunk
        finally:
            finish(chunks.aclose())

    @overload
    def astream(
        self,
        input: InputT | Input,
        config: Config | None = None,
        *,
        version: Literal["v2"],
        **options: Unpack[Showing],
    ) -> AsyncGenerator["StreamPart[StateT, OutputT]", None]: ...
    @overload
    def astream(
        self,
        input: InputT | Input,
        config: Config | None = None,
        *,
        version: Literal["v1"] = "v1",
        **options: Unpack[Showing],
    ) -> AsyncGenerator[Any, None]: ...
    def astream(
        self, input: Any, config: Config | None = None, *, version: Version = "v1", **options: Any
    ) -> AsyncGenerator[Any, None]:
        return self._stream(async_executor(), input, config, version, options)

    def batch(
        self,
        inputs: Sequence[InputT | Input],
        config: Config | Sequence[Config] | None = None,
        *,
        return_exceptions: bool = False,
        version: Version = "v1",
        **options: Unpack[Showing],
    ) -> list[Any]:
        """Invokes the graph for each input, side by side. With a log, give each input a config of its own."""
        return finish(self._batch(BLOCKING, inputs, config, return_exceptions, version, dict(options)))

    async def abatch(
        self,
        inputs: Sequence[InputT | Input],
        config: Config | Sequence[Config] | None = None,
        *,
        return_exceptions: bool = False,
        version: Version = "v1",
        **options: Unpack[Showing],
    ) -> list[Any]:
        return await self._batch(async_executor(), inputs, config, return_exceptions, version, dict(options))

    async def _invoke(
        self, executor: Executor, input: Any, config: Config | None, version: str, options: dict[str, Any]
    ) -> Any:
        v2 = version != "v1" and _is_v2(version)
        if not self.debug and (not options or _SHOWING.isdisjoint(options)):
            run = self._prepare(executor, input, config, cast(Options, options))
            await langchain.executed(run, executor, input)
            output = self._output(run, v2)
            del run.loop  # which refers to the run: without that cycle, no garbage collection is needed
            return output
        modes = options.get("stream_mode") or "values"
        run, stream = self._watch(
            executor, input, config, v2, options, () if modes == "values" else modes, self.plan.output
        )
        async with langchain.reported(run, executor, input):
            chunks = [chunk async for chunk in chunks_of(run.execute(), stream)]
        return self._output(run, v2, options.get("output_keys")) if modes == "values" else chunks

    async def _stream(
        self, executor: Executor, input: Any, config: Config | None, version: str, options: dict[str, Any]
    ) -> AsyncGenerator[Any, None]:
        modes = options.get("stream_mode")
        run, stream = self._watch(
            executor,
            input,
            config,
            _is_v2(version),
            options,
            "updates" if modes is None else modes,
            self.plan.whole,
        )
        async with (
            langchain.reported(run, executor, input),
            aclosing(chunks_of(run.execute(), stream)) as chunks,
        ):
            async for chunk in chunks:
                yield chunk

    def _watch(
        self,
        executor: Executor,
        input: Any,
        config: Config | None,
        v2: bool,
        options: dict[str, Any],
        modes: Any,
        view: View,
    ) -> tuple[Run | Subrun, Stream]:
        printed: Modes = (
            ("updates", "values") if options.get("debug") or self.debug else options.get("print_mode") or ()
        )
        stream = Stream(modes, printed, bool(options.get("subgraphs")), v2)
        if "messages" in stream.modes:
            stream.listener = langchain.adapter().Listener(stream.hears, stream.tell)
            config = configs.merged({"callbacks": [stream.listener]}, config)
        rest = {name: value for name, value in options.items() if name not in _SHOWING}
        run = self._prepare(executor, input, config, cast(Options, rest))
        loop = run.loop
        outer = loop.watcher.streams if isinstance(loop.watcher, ChunkWatcher) else ()
        stream.path = loop.path
        loop.watcher = ChunkWatcher(
            loop, OutputView(self.plan, _codec_of(run), view, options.get("output_keys")), stream, outer
        )
        return run, stream

    def _output(self, run: Run | Subrun, v2: bool = False, keys: Keys = None) -> Any:
        plan, codec, asked = self.plan, _codec_of(run), run.questions
        output_view = OutputView(plan, codec, plan.output, keys)
        values = output_view.values(run.values, run.loop.copies)
        interrupts = interrupts_of(in_task_order(asked, run.loop.run.session.thread), codec) if asked else ()
        if v2:
            return GraphOutput(output_view.typed(values, plan.output), interrupts)
        return output_view.with_interrupts(values, list(interrupts)) if interrupts else values

    async def _batch(
        self,
        executor: Executor,
        inputs: Sequence[Any],
        config: Any,
        keeps_errors: bool,
        version: str,
        options: dict[str, Any],
    ) -> list[Any]:
        if isinstance(inputs, Mapping | str):
            raise InvalidArgument(f"batch takes a list of inputs, not {inputs!r:.80}")
        inputs = list(inputs)
        each = list(config) if isinstance(config, list | tuple) else [config] * len(inputs)
        if len(each) != len(inputs):
            raise InvalidArgument(f"batch was given {len(inputs)} inputs but {len(each)} configs")
        limit = configs.count(configs.merged(self.config, each[0] if each else None), "max_concurrency")
        group = TaskGroup(executor, Limit(limit or (MAX_THREADS if executor.blocks else len(inputs))))
        failures: dict[int, Exception] = {}

        async def invoke(index: int) -> Any:
            try:
                if keeps_errors or not failures:
                    return await self._invoke(executor, inputs[index], each[index], version, options)
            except Exception as error:
                failures[index] = error

        try:
            jobs = [group.spawn(partial(invoke, index)) for index in range(len(inputs))]
            for job in jobs:
                await executor.wait(job)
        finally:
            group.cancel()
        results = [job.result() for job in jobs]
        if failures and not keeps_errors:
            raise failures[min(failures)]
        return [failures.get(index, result) for index, result in enumerate(results)]


def _codec_of(run: Run | Subrun) -> Codec:
    """A subgraph's output goes to a node, which must not be given an `Unloaded`."""
    return run.codec if isinstance(run, Subrun) else run.codec.for_readers()


def _is_v2(version: str) -> bool:
    if version not in ("v1", "v2"):
        raise InvalidArgument(f"version is 'v1' or 'v2', not {version!r}")
    return version == "v2"
