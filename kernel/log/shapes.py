"""The order in which the shapes of each graph were first used in a log."""

from typing import Any

import msgspec

from foldline.kernel.log.commits import Envelope
from foldline.kernel.log.port import Backend
from foldline.kernel.model.ids import hashed

SHAPES = b"g"


class ShapeOrder:
    """A first use never changes, so what has been read is kept."""

    def __init__(self, backend: Backend, envelope: Envelope) -> None:
        self._backend, self._envelope = backend, envelope
        self._known: dict[str, dict[str, tuple[int, str]]] = {}  # by graph and shape: a time and an outline

    def first_use(self, graph: str, shape: str) -> int | None:
        if shape not in self._known.get(graph, ()):
            self._load(graph)
        use = self._known[graph].get(shape)
        return use[0] if use else None

    def unsaved(self, graph: str, shape: str, parts: dict[str, Any], now: int) -> dict[bytes, bytes]:
        """The record of a new shape. It is the latest whatever the clock says, unless it reorders another."""
        if self.first_use(graph, shape) is not None:
            return {}
        outline, uses = hashed(_unordered(parts)), self._known[graph].values()
        latest = max([now, *(at + 1 for at, _ in uses)])
        use = min((at for at, other in uses if other == outline), default=latest), outline
        return {_prefix(graph) + shape.encode(): msgspec.msgpack.encode(use)}

    def _load(self, graph: str) -> None:
        prefix, after, found = _prefix(graph), b"", {}
        while True:
            page = self._backend.scan_records(prefix, after, 256)
            for key, record in page:
                use = msgspec.msgpack.decode(self._envelope.unseal(record), type=tuple[int, str])
                found[key.removeprefix(prefix).decode()] = use
            if len(page) < 256:
                self._known[graph] = found
                return
            after = page[-1][0]


def _prefix(graph: str) -> bytes:
    return SHAPES + f"/{hashed(graph)}/".encode()


def _unordered(part: Any) -> str:
    """A graph that is built from a set lists its nodes and edges in another order in each process."""
    if isinstance(part, dict):
        return repr(sorted((key, _unordered(value)) for key, value in part.items()))
    return repr(sorted(map(_unordered, part)) if isinstance(part, list | tuple) else part)
