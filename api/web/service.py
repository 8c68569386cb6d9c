"""The state that a server shares between its requests, and the context of one request."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio
import anyio.to_thread
from starlette.requests import Request

from foldline.graph._compiled import CompiledStateGraph
from foldline.kernel.errors import InvalidArgument
from foldline.log import Log
from foldline.web.access import Access, Caller
from foldline.web.activity import Activity
from foldline.web.cases import Cases
from foldline.web.histories import Histories
from foldline.web.sessions import Sessions

T = TypeVar("T")


class Service:
    def __init__(self, log: Log, graphs: Iterable[CompiledStateGraph], **access: Any) -> None:
        if not isinstance(log, Log):
            raise InvalidArgument(f"the web app takes a log from connect(url), not {type(log).__name__}")
        self.log = log
        self.access = Access(Sessions(log.event_store), log.tokens, self.off_loop, **access)
        self.graphs: dict[str, CompiledStateGraph] = {}
        for graph in [graphs] if isinstance(graphs, CompiledStateGraph) else graphs:
            if getattr(graph, "checkpointer", None) is not log:
                raise InvalidArgument("each of graphs= must be compiled with checkpointer= this same log")
            if self.graphs.setdefault(graph.name, graph) is not graph:
                raise InvalidArgument(f"two graphs are named {graph.name}; give each a name= in compile")
        self.cases, self.histories, self.activity = (
            Cases(log.event_store),
            Histories(log.event_store),
            Activity(log.event_store),
        )
        self.stopping: Callable[[], bool] = lambda: False
        # Its own share of threads, so that a slow log cannot starve the application that mounts it.
        self._threads = anyio.CapacityLimiter(16)

    async def off_loop(self, work: Callable[[], T]) -> T:
        return await anyio.to_thread.run_sync(work, limiter=self._threads)


@dataclass(frozen=True, slots=True)
class Call:
    service: Service
    request: Request
    caller: Caller

    @property
    def log(self) -> Log:
        return self.service.log
