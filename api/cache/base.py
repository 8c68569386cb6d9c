"""What a graph needs of a cache."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

ValueT = TypeVar("ValueT")
_R = TypeVar("_R")

Namespace = tuple[str, ...]
FullKey = tuple[Namespace, str]


class BaseCache(ABC, Generic[ValueT]):
    """A subclass writes `get`, `set` and `clear`. The async names call those."""

    blocking = True
    """Whether calls wait on a disk or a network, and so must stay off an event loop."""

    @abstractmethod
    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        """The values of those keys that are there and have not expired."""

    @abstractmethod
    def set(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        """Keep each value for its number of seconds, or for good if that is None."""

    @abstractmethod
    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        """Forget the values in these namespaces, or all."""

    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        return await self._call(self.get, keys)

    async def aset(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        await self._call(self.set, pairs)

    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        await self._call(self.clear, namespaces)

    async def _call(self, method: Callable[[Any], _R], argument: object) -> _R:
        return await asyncio.to_thread(method, argument) if self.blocking else method(argument)
