"""What the tested libraries import from LangGraph, and Foldline has no use for under its own name."""

from functools import reduce
from typing import Any, Generic, Literal, TypedDict, TypeVar

from foldline._task_config import RUNTIME
from foldline.config import get_config as get_config
from foldline.config import get_store as get_store
from foldline.constants import CONF as CONF
from foldline.graph._configs import Config, merged
from foldline.kernel.errors import InvalidArgument, OutsideRun
from foldline.store import memory

T = TypeVar("T")

CONFIG_KEY_READ = "__pregel_read"
CONFIG_KEY_SEND = "__pregel_send"
CONFIG_KEY_RUNTIME = RUNTIME


class DeprecatedKwargs(TypedDict):
    pass


def patch_configurable(config: Config | None, patch: dict[str, Any]) -> Config:
    return merged(config or {}, {CONF: patch})


def ensure_config(*configs: Config | None) -> dict[str, Any]:
    """The config in effect, with these on top of it."""
    try:
        current = get_config()
    except OutsideRun:
        current = {}
    start: Config = {"tags": [], "metadata": {}, CONF: {}}
    return dict(reduce(merged, (current, *configs), start))


class InMemoryStore(memory.InMemoryStore):
    """Libraries such as langmem count on a query to leave out no item."""

    _query_only_ranks = True


class _Unsupported:
    """Libraries subclass these or test for them when they are imported. None can be made."""

    _feature = 'stream_events(version="v3")'

    def __new__(cls, *args: Any, **options: Any) -> Any:
        raise InvalidArgument(f"{cls.__name__} is part of {cls._feature}, which Foldline does not support")


class RemoteGraph(_Unsupported):
    _feature = "LangGraph's server"


class StreamTransformer(_Unsupported):
    pass


class ToolCallTransformer(StreamTransformer):
    pass


class _TasksLifecycleBase(StreamTransformer):
    pass


class SubgraphRunStream(_Unsupported):
    pass


class AsyncSubgraphRunStream(_Unsupported):
    pass


class StreamChannel(_Unsupported, Generic[T]):
    pass


SubgraphStatus = Literal["started", "completed", "failed", "interrupted"]
