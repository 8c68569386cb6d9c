"""A store that lives and ends with its process."""

from foldline.adapters.logs.memory import MemoryBackend
from foldline.kernel.log import EventStore
from foldline.store.base import IndexConfig, TTLConfig
from foldline.store.log import LogStore


class InMemoryStore(LogStore):
    """A store that ends with its process."""

    def __init__(self, *, index: IndexConfig | None = None, ttl: TTLConfig | None = None) -> None:
        super().__init__(EventStore(MemoryBackend()), index=index, ttl=ttl)
