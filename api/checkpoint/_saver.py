"""What LangGraph's savers have beside a log's own methods."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple, Self

from foldline.checkpoint import _shared
from foldline.graph._configs import Config, merged, settings_of
from foldline.graph._snapshots import History, StateSnapshot
from foldline.kernel.concurrency import async_executor
from foldline.kernel.driver import Settings
from foldline.kernel.errors import InvalidArgument
from foldline.log import Log


class CheckpointTuple(NamedTuple):
    config: dict[str, Any]
    checkpoint: dict[str, Any]  # with id, ts and channel_values
    metadata: dict[str, Any]
    parent_config: dict[str, Any] | None = None


def _thread(thread_id: str) -> Config:
    return {"configurable": {"thread_id": thread_id}}


def _as_tuple(state: StateSnapshot) -> CheckpointTuple:
    id = state.config["configurable"]["checkpoint_id"]
    checkpoint = {"id": id, "ts": state.created_at, "channel_values": state.values}
    return CheckpointTuple(state.config, checkpoint, state.metadata or {}, state.parent_config)


class Saver(Log):
    def __init__(self, url: str, **unsupported: Any) -> None:
        if given := sorted(name for name, value in unsupported.items() if value not in (None, False)):
            raise InvalidArgument(
                f"{type(self).__name__} does not support {', '.join(given)}. A log has one stored format; "
                "to encrypt it, use foldline.connect(url, key=...)"
            )
        super().__init__(_shared.acquire(url), url.strip())
        self._unreleased = [self.event_store]

    def close(self) -> None:
        """The log closes with the last of the savers that share it."""
        with suppress(IndexError):  # it was closed before
            _shared.release(self._unreleased.pop())

    def setup(self) -> Any:
        """The tables were made when the log was opened."""

    def list(
        self,
        config: Config | None,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """A thread's checkpoints, newest first; without a config, those of every thread."""
        bound = None
        if before:
            bound = settings_of(merged(_thread("any"), before), logged=True).checkpoint
        configs = [config] if config else (_thread(thread.thread_id) for thread in self.threads())
        found = (
            _as_tuple(state)
            for at in (settings_of(config, logged=True) for config in configs)
            for state in self._history(at).history(at.path, at.checkpoint, filter, bound, limit)
        )
        return islice(found, limit)

    def get_tuple(self, config: Config) -> CheckpointTuple | None:
        at = settings_of(config, logged=True)
        state = self._history(at).state(at.path, at.checkpoint, False)
        return state and _as_tuple(state)

    def get(self, config: Config) -> dict[str, Any] | None:
        found = self.get_tuple(config)
        return found and found.checkpoint

    def _history(self, at: Settings) -> History:
        return History(self.event_store, None, at.thread_id)

    async def alist(self, config: Config | None, **options: Any) -> AsyncIterator[CheckpointTuple]:
        found = self.list(config, **options)
        while (checkpoint := await async_executor().io(next, found, None)) is not None:
            yield checkpoint

    async def aget_tuple(self, config: Config) -> CheckpointTuple | None:
        return await async_executor().io(self.get_tuple, config)

    async def aget(self, config: Config) -> dict[str, Any] | None:
        return await async_executor().io(self.get, config)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await async_executor().io(self.close)


class AsyncSaver(Saver):
    """Any log serves both `invoke` and `ainvoke`. Only the way to open and set up this one differs."""

    async def setup(self) -> None:
        pass

    @classmethod
    @asynccontextmanager
    async def from_conn_string(cls, *where: Any, **options: Any) -> AsyncIterator[Self]:
        async with await async_executor().io(lambda: cls(*where, **options)) as saver:
            yield saver
