"""What LangGraph's savers have beside a log's own methods."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, Self

from foldline.kernel.errors import InvalidArgument
from foldline.kernel.run.hosts import async_host
from foldline.log import Log, connect

Config = Mapping[str, Any]


class CheckpointTuple(NamedTuple):
    config: dict[str, Any]
    checkpoint: dict[str, Any]  # with id, ts and channel_values
    metadata: dict[str, Any]
    parent_config: dict[str, Any] | None = None


class Saver(Log):
    def __init__(self, url: str, **unsupported: Any) -> None:
        if given := sorted(name for name, value in unsupported.items() if value not in (None, False)):
            raise InvalidArgument(
                f"{type(self).__name__} does not support {', '.join(given)}. A log has one stored format; "
                "to encrypt it, use foldline.connect(url, key=...)"
            )
        log = connect(url)
        super().__init__(log.book, log.url)

    def setup(self) -> Any:
        """The tables were made when the log was opened."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await async_host().io(self.close)


class AsyncSaver(Saver):
    """Any log serves both `invoke` and `ainvoke`. Only the way to open and set up this one differs."""

    async def setup(self) -> None:
        pass

    @classmethod
    @asynccontextmanager
    async def from_conn_string(cls, *where: Any, **options: Any) -> AsyncIterator[Self]:
        async with await async_host().io(lambda: cls(*where, **options)) as saver:
            yield saver
