"""The store's interface. Every method is one operation passed to `batch`."""

import asyncio
import builtins
import enum
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Final, Literal, NamedTuple, TypedDict

from foldline.kernel.errors import InvalidArgument

Namespace = tuple[str, ...]
NamespacePath = Namespace  # in which "*" stands for any one label
NamespaceMatchType = Literal["prefix", "suffix"]
Fields = Literal[False] | list[str] | None


class InvalidNamespaceError(InvalidArgument):
    """A namespace is not a tuple of non-empty strings."""


class NotProvided(enum.Enum):
    NOT_PROVIDED = "the store's default"


NOT_PROVIDED: Final = NotProvided.NOT_PROVIDED


@dataclass(eq=False)
class Item:
    namespace: Namespace
    key: str
    value: builtins.dict[str, Any]
    created_at: datetime
    updated_at: datetime

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Item) and Item.dict(self) == Item.dict(other)

    def __hash__(self) -> int:
        return hash((self.namespace, self.key))

    def dict(self) -> builtins.dict[str, Any]:
        times = {"created_at": self.created_at.isoformat(), "updated_at": self.updated_at.isoformat()}
        return {"namespace": list(self.namespace), "key": self.key, "value": self.value, **times}


@dataclass(eq=False)
class SearchItem(Item):
    score: float | None = None

    def dict(self) -> builtins.dict[str, Any]:
        return {**super().dict(), "score": self.score}


class GetOp(NamedTuple):
    namespace: Namespace
    key: str
    refresh_ttl: bool = True


class PutOp(NamedTuple):
    namespace: Namespace
    key: str
    value: Mapping[str, Any] | None  # None deletes
    index: Fields = None  # type: ignore[assignment]
    ttl: float | None = None  # minutes


class SearchOp(NamedTuple):
    namespace_prefix: Namespace
    filter: dict[str, Any] | None = None
    limit: int = 10
    offset: int = 0
    query: str | None = None
    refresh_ttl: bool = True


class MatchCondition(NamedTuple):
    match_type: NamespaceMatchType
    path: NamespacePath


class ListNamespacesOp(NamedTuple):
    match_conditions: tuple[MatchCondition, ...] | None = None
    max_depth: int | None = None
    limit: int = 100
    offset: int = 0


Op = GetOp | PutOp | SearchOp | ListNamespacesOp
Result = Item | list[Item] | list[SearchItem] | list[Namespace] | None


class TTLConfig(TypedDict, total=False):
    default_ttl: float | None  # minutes
    refresh_on_read: bool
    sweep_interval_minutes: float | None
    omit_expired: bool


class IndexConfig(TypedDict, total=False):
    embed: Any  # a LangChain Embeddings, its name, or a sync or async function from texts to vectors
    dims: int
    fields: list[str] | None


class BaseStore(ABC):
    """A subclass writes `batch`, and `abatch` if a thread is not the best way to wait for it."""

    supports_ttl: bool = False
    ttl_config: TTLConfig | None = None

    @abstractmethod
    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """One result for each operation. Reads see the store as it was before the batch's writes."""

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await asyncio.to_thread(self.batch, list(ops))

    def get(self, namespace: Namespace, key: str, *, refresh_ttl: bool | None = None) -> Item | None:
        item: Item | None = self._do(GetOp(namespace, str(key), self._refreshes(refresh_ttl)))
        return item

    def put(
        self,
        namespace: Namespace,
        key: str,
        value: Mapping[str, Any],
        index: Fields = None,
        *,
        ttl: float | NotProvided | None = NOT_PROVIDED,
    ) -> None:
        """`index` names the fields that a query reads, or is False for none. `ttl` is in minutes."""
        self._do(PutOp(namespace, str(key), value, index, self._lifetime(ttl)))

    def delete(self, namespace: Namespace, key: str) -> None:
        self._do(PutOp(namespace, str(key), None))

    def search(
        self,
        namespace_prefix: Namespace,
        /,
        *,
        query: str | None = None,
        filter: dict[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
        refresh_ttl: bool | None = None,
    ) -> list[SearchItem]:
        """Items in the namespace and those below it: best first with a query, else oldest first."""
        op = SearchOp(namespace_prefix, filter, limit, offset, query, self._refreshes(refresh_ttl))
        return list(self._do(op))

    def list_namespaces(
        self,
        *,
        prefix: NamespacePath | None = None,
        suffix: NamespacePath | None = None,
        max_depth: int | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> list[Namespace]:
        """The namespaces that hold items, sorted."""
        return list(self._do(ListNamespacesOp(_conditions(prefix, suffix), max_depth, limit, offset)))

    async def aget(self, namespace: Namespace, key: str, *, refresh_ttl: bool | None = None) -> Item | None:
        item: Item | None = await self._ado(GetOp(namespace, str(key), self._refreshes(refresh_ttl)))
        return item

    async def aput(
        self,
        namespace: Namespace,
        key: str,
        value: Mapping[str, Any],
        index: Fields = None,
        *,
        ttl: float | NotProvided | None = NOT_PROVIDED,
    ) -> None:
        await self._ado(PutOp(namespace, str(key), value, index, self._lifetime(ttl)))

    async def adelete(self, namespace: Namespace, key: str) -> None:
        await self._ado(PutOp(namespace, str(key), None))

    async def asearch(
        self,
        namespace_prefix: Namespace,
        /,
        *,
        query: str | None = None,
        filter: dict[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
        refresh_ttl: bool | None = None,
    ) -> list[SearchItem]:
        op = SearchOp(namespace_prefix, filter, limit, offset, query, self._refreshes(refresh_ttl))
        return list(await self._ado(op))

    async def alist_namespaces(
        self,
        *,
        prefix: NamespacePath | None = None,
        suffix: NamespacePath | None = None,
        max_depth: int | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> list[Namespace]:
        return list(await self._ado(ListNamespacesOp(_conditions(prefix, suffix), max_depth, limit, offset)))

    def _do(self, op: Op) -> Any:
        return self.batch([op])[0]

    async def _ado(self, op: Op) -> Any:
        return (await self.abatch([op]))[0]

    def _refreshes(self, asked: bool | None) -> bool:
        return (self.ttl_config or {}).get("refresh_on_read", True) if asked is None else asked

    def _lifetime(self, asked: float | NotProvided | None) -> float | None:
        if asked is NOT_PROVIDED:
            return (self.ttl_config or {}).get("default_ttl")
        if asked is not None and not self.supports_ttl:
            raise InvalidArgument(f"{type(self).__name__} cannot expire items: leave out ttl=")
        return asked


def _conditions(prefix: NamespacePath | None, suffix: NamespacePath | None) -> tuple[MatchCondition, ...]:
    both = MatchCondition("prefix", prefix or ()), MatchCondition("suffix", suffix or ())
    return tuple(condition for condition in both if condition.path)
