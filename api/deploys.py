"""Before a deploy: would this code strand a live thread, and does it still do what it did?"""

from collections import Counter
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from foldline.graph import configs
from foldline.graph.compiled import CompiledStateGraph
from foldline.kernel.errors import InvalidArgument, LogDamaged, NotFound
from foldline.kernel.listing import public
from foldline.kernel.names import ROOT, START, checked_id
from foldline.kernel.run import history
from foldline.kernel.run.differences import departures, place_of
from foldline.kernel.run.recording import Stretch, stretches
from foldline.kernel.run.rehearsal import Departure, Rehearsal
from foldline.kernel.run.settings import Settings
from foldline.kernel.run.stranding import lacks
from foldline.kernel.thread import Thread
from foldline.kernel.values import Stored, plain, thaw
from foldline.log import Log
from foldline.store.base import BaseStore, GetOp, Item, Op, PutOp, Result, SearchOp
from foldline.worker import served

_LIVE = ("ready", "running", "waiting", "in_doubt", "failed", "compensating")


@dataclass(frozen=True)
class Stranded:
    thread_id: str
    graph: str
    status: str
    problems: list[str]


@dataclass(frozen=True)
class Check:
    threads: int  # how many live threads were looked at
    stranded: list[Stranded]
    unchecked: dict[str, int]  # live threads of other graphs on the same logs, by graph name

    @property
    def ok(self) -> bool:
        return not self.stranded


def check(*graphs: CompiledStateGraph) -> Check:
    """Looks at each live thread of these graphs. It runs no node and writes nothing."""
    known = {(graph.book, graph.name): graph for graph in served(graphs)}
    seen, stranded, unchecked = set[object](), list[Stranded](), Counter[str]()
    for book in dict.fromkeys(book for book, _ in known):
        # Twice, since a thread whose status changes meanwhile can slip behind the place being read.
        for head in chain(book.heads(*_LIVE), book.heads(*_LIVE)):
            if (book, head.thread_id) in seen:
                continue
            seen.add((book, head.thread_id))
            if (graph := known.get((book, head.graph))) is None:
                unchecked[head.graph] += 1
            elif problems := _problems(graph, head.thread_id):
                stranded.append(Stranded(head.thread_id, graph.name, public(head.status), problems))
    return Check(len(seen) - unchecked.total(), stranded, dict(unchecked))


def _problems(graph: CompiledStateGraph, thread_id: str) -> list[str]:
    try:
        thread = graph.book.load(thread_id).thread
    except LogDamaged as error:
        return [str(error)]
    return [] if thread.ended else list(lacks(graph.plan, thread))


@dataclass(frozen=True)
class Difference:
    thread_id: str
    step: int  # as in the metadata of the checkpoint that the step made
    node: str
    what: str
    recorded: Any
    replayed: Any

    def __str__(self) -> str:
        return f"step {self.step} of thread {self.thread_id}: {self.node} {self.what}"


@dataclass(frozen=True)
class Replay:
    request_id: str
    steps: int  # how many agreed with the log
    difference: Difference | None

    @property
    def ok(self) -> bool:
        return self.difference is None


def replay(graph: CompiledStateGraph, request_id: str, *, json: bool = False) -> Replay:
    """Runs this code over the request's logged steps, up to the first that comes out otherwise.

    Nodes and routers run. Answers, recorded values and the results of effects come from the log.
    With `json`, the values of a difference come in a readable form that JSON can hold.
    """
    if not isinstance(graph, CompiledStateGraph):
        raise InvalidArgument(f"replay takes a compiled graph, then a request id, not {graph!r:.40}")
    book, request_id = graph.book, checked_id(request_id, "request id")
    names, steps = set[str](), 0
    assert isinstance(graph.checkpointer, Log)
    for thread_id in graph.checkpointer.threads_of(request_id):
        for stretch in stretches(history.moments(book, thread_id)):
            if stretch.request != request_id:
                continue
            names.add(stretch.graph)
            if stretch.graph == graph.name and stretch.outcomes.tasks:
                if difference := _difference(graph, stretch, plain if json else thaw):
                    return Replay(request_id, steps, difference)
                steps += any(task.node != START for task in stretch.outcomes.tasks.values())
    if not names:
        raise NotFound(f"the log has no request {request_id}")
    if graph.name not in names:
        raise NotFound(f"request {request_id} ran in graph {', '.join(sorted(names))}, not in {graph.name}")
    return Replay(request_id, steps, None)


def _difference(
    graph: CompiledStateGraph, stretch: Stretch, show: Callable[[Stored], Any]
) -> Difference | None:
    step = copy(stretch.scopes[ROOT])
    departure: Departure | None
    if missing := graph.plan.missing(Thread("", scopes=stretch.scopes)):
        departure = (f"{missing[0]}:", "is not in this graph", None, None)
    else:
        run = Rehearsal(graph.book, graph.plan, _settings(graph, stretch), stretch)
        run.perform()
        departure = next(departures(run), None)
    if departure is None:
        return None
    task, what, recorded, replayed = departure
    return Difference(
        stretch.thread.id, step.step + 1, place_of(task, step), what, show(recorded), show(replayed)
    )


def _settings(graph: CompiledStateGraph, stretch: Stretch) -> Settings:
    """The run's logged config and context, with no cache and no breakpoint."""
    config = configs.merged(graph.config, configs.restored(stretch.thread.id, stretch.config))
    settings = configs.settings_of(config, logged=True)
    context, schema = thaw(stretch.config.get("context")), graph.context_schema
    settings.context = schema(**context) if schema and isinstance(context, dict) else context
    settings.store = None if graph.store is None else _Unwritten(graph.store)
    return settings


class _Unwritten(BaseStore):
    """Reads the store as it is today. What a step puts, only that step's `get` sees."""

    supports_ttl = True

    def __init__(self, store: BaseStore) -> None:
        self._store = store
        self._put: dict[object, Item | None] = {}

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return list(map(self._result, ops))

    def _result(self, op: Op) -> Result:
        if isinstance(op, GetOp | PutOp):
            name = tuple(op.namespace), op.key
            if isinstance(op, PutOp):
                now = datetime.now(UTC)
                self._put[name] = None if op.value is None else Item(*name, dict(op.value), now, now)
                return None
            if name in self._put:
                return self._put[name]
        unrefreshing = op._replace(refresh_ttl=False) if isinstance(op, GetOp | SearchOp) else op
        return self._store.batch([unrefreshing])[0]
