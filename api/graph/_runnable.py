"""A compiled graph as a LangChain Runnable, without importing LangChain.

The graph's class is registered as a virtual subclass, and takes the methods that it lacks from `Runnable`.
"""

import functools
import inspect
import sys
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, NoReturn

from foldline.graph import _configs as configs
from foldline.graph._configs import Config
from foldline.kernel.driver import Settings
from foldline.kernel.errors import InvalidArgument, MissingExtra


@functools.cache
def _runnable() -> Any:
    try:
        from langchain_core.runnables import Runnable
    except ImportError as error:
        raise MissingExtra("langchain", "using a graph as a Runnable") from error
    Runnable.register(LikeRunnable)
    return Runnable


def register_if_loaded() -> None:
    if "langchain_core" in sys.modules:
        _runnable()


class LikeRunnable:
    name: str
    config: Config
    builder: Any

    @property
    def InputType(self) -> Any:
        return self.builder.input_schema

    @property
    def OutputType(self) -> Any:
        return self.builder.output_schema

    def get_name(self, suffix: str | None = None, *, name: str | None = None) -> str:
        return (name or self.name) + (suffix or "")

    def astream_events(
        self, input: Any, config: Config | None = None, *, version: str = "v2", **options: Any
    ) -> AsyncIterator[dict[str, Any]]:
        """LangChain's events of the graph, its nodes and all that they call. It takes `astream`'s options."""
        if version not in ("v1", "v2"):
            raise InvalidArgument(f"the version of astream_events is 'v2' or 'v1', not {version!r}")
        limit = self.config.get("recursion_limit", Settings().recursion_limit)  # LangChain would put in 25
        config = configs.merged({"recursion_limit": limit}, config)
        events: AsyncIterator[dict[str, Any]] = _runnable().astream_events(
            self, input, config, version=version, **options
        )
        return events

    def stream_events(self, *args: Any, **options: Any) -> NoReturn:
        raise InvalidArgument('stream_events(version="v3") is not supported; use astream_events or stream')

    def __or__(self, other: Any) -> Any:
        return _runnable().__or__(self, other)

    def __ror__(self, other: Any) -> Any:
        return _runnable().__ror__(self, other)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            member = None
            if "langchain_core" in sys.modules and not name.startswith("__"):
                member = inspect.getattr_static(_runnable(), name, None)
            if not hasattr(member, "__get__"):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return member.__get__(self, type(self))
