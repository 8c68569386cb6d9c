"""A Runnable made of a sync function, an async one or both, which can ask for what a node can."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, cast

from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.base import RunnableLike as RunnableLike

from foldline.config import get_store, get_stream_writer
from foldline.graph._actions import name_of
from foldline.kernel.concurrency import BLOCKING, Executor, async_executor, finish
from foldline.kernel.driver import CURRENT
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.values import signature_of
from foldline.runtime import get_runtime

_OF_THE_TASK: dict[str, Callable[[], Any]] = {
    "runtime": get_runtime,
    "store": get_store,
    "writer": get_stream_writer,
}


class RunnableCallable(Runnable[Any, Any]):
    """With `trace`, a call is a LangChain run of its own. With `recurse`, a returned Runnable is run."""

    def __init__(
        self,
        func: Callable[..., Any] | None,
        afunc: Callable[..., Awaitable[Any]] | None = None,
        *,
        name: str | None = None,
        tags: Sequence[str] | None = None,
        trace: bool = True,
        recurse: bool = True,
        **kwargs: Any,
    ) -> None:
        if (function := func or afunc) is None:
            raise InvalidArgument("RunnableCallable needs a function, sync or async")
        self.func, self.afunc, self.name = func, afunc, name or name_of(function)
        self.tags, self.trace, self.recurse, self.kwargs = tags, trace, recurse, kwargs
        self._parameters = dict(list(signature_of(function).parameters.items())[1:])

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        def call(input: Any, config: RunnableConfig) -> Any:
            return finish(self._run(BLOCKING, kwargs, input, config))

        config = self._tagged(config)
        return self._call_with_config(cast(Any, call), input, config) if self.trace else call(input, config)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        async def call(input: Any, config: RunnableConfig) -> Any:
            return await self._run(async_executor(), kwargs, input, config)

        config = self._tagged(config)
        return await (
            self._acall_with_config(cast(Any, call), input, config) if self.trace else call(input, config)
        )

    def _tagged(self, config: RunnableConfig | None) -> RunnableConfig:
        config = ensure_config(config)
        config["tags"] += self.tags or ()
        return config

    async def _run(
        self, executor: Executor, given: dict[str, Any], input: Any, config: RunnableConfig
    ) -> Any:
        kwargs = self.kwargs | given
        wanted = _OF_THE_TASK.keys() - kwargs.keys()
        for name, parameter in self._parameters.items():
            if name == "config":
                kwargs.setdefault(name, config)
            elif name in wanted and (CURRENT.get() is not None or parameter.default is parameter.empty):
                kwargs[name] = _OF_THE_TASK[name]()
        forms = (function and partial(function, **kwargs) for function in (self.func, self.afunc))
        result = await executor.call(*forms, input)
        if self.recurse and isinstance(result, Runnable):
            return await executor.call(result.invoke, result.ainvoke, input, config)
        return result
