"""A store that lives and ends with its process."""

from foldline.adapters.logs.memory import MemoryBackend
from foldline.kernel.log import EventStore, search
from foldline.store.base import IndexConfig, TTLConfig
from foldline.store.log import LogStore


class InMemoryStore(LogStore):
    """A store that ends with its process."""

    def __init__(self, *, index: IndexConfig | None = None, ttl: TTLConfig | None = None) -> None:
        backend = MemoryBackend()
        backend.put_records({search.COMPLETE: b"yes"})
        super().__init__(EventStore(backend), index=index, ttl=ttl)
