"""Before a deploy: would this code strand a live thread, and does it still do what it did?"""

from collections import Counter
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from foldline._async_forms import async_form
from foldline._versions import live_heads
from foldline.deploys._changes import Changes, ahand_back, amigrate_state, hand_back, migrate_state
from foldline.deploys._divergences import divergences, place_of
from foldline.deploys._dry_run import mismatches
from foldline.deploys._replayer import Divergence, Replayer
from foldline.deploys._requirements import lacks, misread
from foldline.deploys._segments import Segment, segments
from foldline.graph import _configs as configs
from foldline.graph._compiled import CompiledStateGraph
from foldline.kernel.driver import Settings
from foldline.kernel.errors import InvalidArgument, LogDamaged, NewerFormat, NotFound
from foldline.kernel.log import history, public
from foldline.kernel.model import ROOT, START, Thread, Tx, checked_id
from foldline.kernel.plan import migration
from foldline.kernel.values import Stored, describe_error, plain, thaw
from foldline.kernel.worker import needs_newer_code
from foldline.log import Log
from foldline.store.base import BaseStore, GetOp, Item, Op, PutOp, Result, SearchOp
from foldline.worker import served

__all__ = [
    "Changes",
    "Check",
    "Difference",
    "Replay",
    "Stranded",
    "acheck",
    "ahand_back",
    "amigrate_state",
    "areplay",
    "check",
    "hand_back",
    "migrate_state",
    "replay",
]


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
    """Looks at each live thread of these graphs. It calls no effect and writes nothing.

    A node that has made calls or asked questions runs up to the last of them, as it would on a resume.
    """
    known = {(graph.event_store, graph.name): graph for graph in served(graphs)}
    seen, stranded, unchecked = set[object](), list[Stranded](), Counter[str]()
    for event_store in dict.fromkeys(event_store for event_store, _ in known):
        for head in live_heads(event_store):
            seen.add((event_store, head.thread_id))
            if (graph := known.get((event_store, head.graph))) is None:
                unchecked[head.graph or "(not yet started)"] += 1
            elif problems := _problems(graph, head.thread_id):
                stranded.append(Stranded(head.thread_id, graph.name, public(head.status), problems))
    return Check(len(seen) - unchecked.total(), stranded, dict(unchecked))


acheck = async_form(check)


def _problems(graph: CompiledStateGraph, thread_id: str) -> list[str]:
    try:
        thread = graph.event_store.load(thread_id).thread
    except (LogDamaged, NewerFormat) as error:
        return [str(error)]
    if thread.ended:
        return []
    try:
        Tx(thread, thread.since).emit_all(migration(graph.plan, thread))
    except Exception as error:
        return [f"its state cannot be migrated: {describe_error(error)}"]
    problems = _would_fail(graph, thread)
    if needs_newer_code(graph.event_store, graph.plan, thread):
        code = (
            f"version {thread.version}" if thread.version != graph.plan.declared_version else "a newer shape"
        )
        problems.append(
            f"it was last advanced under {code} of the graph, so this code leaves it. "
            "After a rollback, use: foldline hand-back"
        )
    return problems


def _would_fail(graph: CompiledStateGraph, thread: Thread) -> list[str]:
    problems = [*lacks(graph.plan, thread), *misread(graph.plan, thread)]
    if problems or thread.undo is not None:
        return problems
    return mismatches(graph.event_store, graph.plan, _settings(graph, thread.id, thread.config), thread)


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
    event_store, request_id = graph.event_store, checked_id(request_id, "request id")
    names, steps = set[str](), 0
    assert isinstance(graph.checkpointer, Log)
    for thread_id in graph.checkpointer.threads_of(request_id):
        for segment in segments(history.moments(event_store, thread_id)):
            if segment.request != request_id:
                continue
            names.add(segment.graph)
            if segment.graph == graph.name and segment.outcomes.tasks:
                if difference := _difference(graph, segment, plain if json else thaw):
                    return Replay(request_id, steps, difference)
                steps += any(task.node != START for task in segment.outcomes.tasks.values())
    if not names:
        raise NotFound(f"the log has no request {request_id}")
    if graph.name not in names:
        raise NotFound(f"request {request_id} ran in graph {', '.join(sorted(names))}, not in {graph.name}")
    return Replay(request_id, steps, None)


areplay = async_form(replay)


def _difference(
    graph: CompiledStateGraph, segment: Segment, show: Callable[[Stored], Any]
) -> Difference | None:
    step = copy(segment.scopes[ROOT])
    divergence: Divergence | None
    if missing := graph.plan.missing(Thread("", scopes=segment.scopes)):
        divergence = (f"{missing[0]}:", "is not in this graph", None, None)
    else:
        run = Replayer(
            graph.event_store, graph.plan, _settings(graph, segment.thread.id, segment.config), segment
        )
        run.perform()
        run.session.close()
        divergence = next(divergences(run), None)
    if divergence is None:
        return None
    task, what, recorded, replayed = divergence
    return Difference(
        segment.thread.id, step.step + 1, place_of(task, step), what, show(recorded), show(replayed)
    )


def _settings(graph: CompiledStateGraph, thread_id: str, logged: dict[str, Stored]) -> Settings:
    """The run's logged config and context, with no cache and no breakpoint."""
    config = configs.merged(graph.config, configs.restored(thread_id, logged))
    settings = configs.settings_of(config, logged=True)
    context, schema = thaw(logged.get("context")), graph.context_schema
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
