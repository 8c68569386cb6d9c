"""The path that a thread took through its graph, and what each step did to its state."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from foldline.kernel.model import END, FINISHED, ROOT, START, Scope, Task, Thread, nodes_along
from foldline.kernel.model import events as e
from foldline.kernel.patches import Append, diff
from foldline.kernel.values import Stored, plain, same

Standing = Literal["next", "running", "waiting", "in_doubt", "failed", "cancelled", "handled", "skipped"]

_UNUSUAL_ENDS: dict[str, Standing] = {"handled": "handled", "skipped": "skipped"}
_STATIC = ("edge", "join", "any")
"""The kinds of edge that need no router and no `goto`."""


class Move(NamedTuple):
    """How a task ended, and where its routers and its `goto` led."""

    node: str
    state: str
    targets: tuple[str, ...]


class Step(Struct, frozen=True, gc=False):
    """What led to a checkpoint of the outermost graph."""

    checkpoint: int
    parent: int  # 0 where a run begins
    moves: tuple[Move, ...]


class DrawnNode(Struct):
    name: str
    visits: int
    standing: Standing | None  # of the open step's nodes, and of those that were last handled or skipped
    subgraph: bool = False


class DrawnEdge(Struct):
    source: str
    target: str  # empty for a route that may lead anywhere
    kind: str
    label: str | None = None
    taken: int = 0


class Drawing(Struct):
    nodes: list[DrawnNode]
    edges: list[DrawnEdge]


class Change(Struct):
    key: str
    kind: Literal["added", "changed", "appended", "removed"]
    before: Any = None
    after: Any = None  # of "appended", only the new items
    by: list[str] = []  # the nodes that wrote it


def _names(targets: list[e.Target] | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(t if isinstance(t, str) else t.node for t in targets)) if targets else ()


class PathTaken:
    """Keeps a few words per step and no values, so that a long thread fits in memory."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.numbers: dict[int, int] = {}  # of each checkpoint, its index in `steps`
        self._open: dict[str, Task] = {}
        self._stopped: dict[str, Standing] = {}  # the step that a cancel withdrew
        self._interned: dict[tuple[Move, ...], tuple[Move, ...]] = {}

    def see(self, thread: Thread, event: e.Event) -> None:
        """Takes each event, with the thread as the event left it."""
        scope = thread.scopes.get(ROOT)
        if scope is None:
            return
        if scope.checkpoint not in self.numbers:
            moves: tuple[Move, ...] = ()
            if type(event) is e.StepEnded:
                moves = tuple(Move(t.node, t.state, _names(t.goto)) for t in self._open.values())
            elif type(event) is e.StateUpdated:
                moves = tuple(Move(node, "done", _names(event.next)) for node in event.as_nodes)
            parent = 0 if scope.source == "input" else scope.parent
            self.numbers[scope.checkpoint] = len(self.steps)
            self.steps.append(Step(scope.checkpoint, parent, self._interned.setdefault(moves, moves)))
        elif type(event) is e.RunCancelled:
            self._stopped = {t.node: "cancelled" for t in self._open.values() if t.state not in FINISHED}
        self._open = scope.tasks

    def _moves_back_from(self, checkpoint: int) -> Iterator[Move]:
        while checkpoint in self.numbers:
            step = self.steps[self.numbers[checkpoint]]
            yield from step.moves
            checkpoint = step.parent

    def drawing(self, thread: Thread, shape: dict[str, Any] | None, *, present: bool) -> Drawing:
        """The graph, with the path of the run that brought the thread to where it stands."""
        scope, shape = thread.scopes[ROOT], shape or {"nodes": [], "edges": []}
        edges = _declared_edges(shape)
        visits = Counter(t.node for t in scope.tasks.values() if t.state in ("done", "handled"))
        last_state: dict[str, str] = {t.node: t.state for t in scope.tasks.values()}
        for move, times in Counter(self._moves_back_from(scope.checkpoint)).items():
            last_state.setdefault(move.node, move.state)
            if move.state != "skipped":
                visits[move.node] += times
                for edge in _edges_taken(edges, move):
                    edge.taken += times
        _unmark_unfilled_joins(edges, scope)
        visits[END] = int(not scope.tasks and any(edge.target == END and edge.taken for edge in edges))
        standing = {
            node: _UNUSUAL_ENDS[state] for node, state in last_state.items() if state in _UNUSUAL_ENDS
        }
        standing |= self._stopped if present and thread.ended == "cancelled" else _standing(thread, present)
        subgraphs = {node["name"]: bool(node.get("subgraph")) for node in shape["nodes"]}
        ends = (name for edge in edges for name in (edge.source, edge.target) if name)
        names = dict.fromkeys([START, *subgraphs, *ends, *standing])
        nodes = [DrawnNode(n, visits[n], standing.get(n), subgraphs.get(n, False)) for n in names]
        return Drawing(nodes, edges)


def _declared_edges(shape: dict[str, Any]) -> list[DrawnEdge]:
    """Routes with the same target are one edge, since the log does not tell which label was chosen."""
    labels: dict[tuple[str, str, str], list[str | None]] = {}
    for edge in shape["edges"]:
        labels.setdefault((edge["source"], edge["target"], edge["kind"]), []).append(edge["label"])
    return [DrawnEdge(*ends, ", ".join(filter(None, named)) or None) for ends, named in labels.items()]


def _edges_taken(edges: list[DrawnEdge], move: Move) -> list[DrawnEdge]:
    """A move that the graph does not declare is added to `edges`."""
    leaving = [edge for edge in edges if edge.source == move.node]
    handled = move.state == "handled"  # then only the error handler's `goto` counts
    static = [edge for edge in leaving if edge.kind in _STATIC and not handled]
    # A handler that goes where an edge also leads is drawn along that edge.
    routes = {edge.target: edge for edge in reversed(leaving) if handled or edge.kind not in _STATIC}
    # The log does not hold a route to END: it is a route that led nowhere else.
    targets = move.targets or ([END] if not handled and (not static or END in routes) else [])
    for target in targets:
        if target not in routes and all(edge.target != target for edge in static):
            routes[target] = DrawnEdge(move.node, target, "goto")
            edges.append(routes[target])
    return static + [routes[target] for target in targets if target in routes]


def _unmark_unfilled_joins(edges: list[DrawnEdge], scope: Scope) -> None:
    """A source that still waits at an all-of join has not taken its edge yet."""
    waiting = {(source, id.partition(":")[0]) for id, sources in scope.held.items() for source in sources}
    scheduled = {task.node for task in scope.tasks.values()}
    for edge in edges:
        if edge.kind == "join" and (edge.source, edge.target) in waiting and edge.target not in scheduled:
            edge.taken = max(edge.taken - 1, 0)


def _standing(thread: Thread, present: bool) -> dict[str, Standing]:
    tasks = [task for task in thread.scopes[ROOT].tasks.values() if task.state not in FINISHED]
    begun: Standing = "running" if present and thread.status == "running" else "next"
    standing: dict[str, Standing] = {task.node: begun for task in tasks}
    if present:
        standing |= {nodes_along(q.asked.task)[0]: "waiting" for q in thread.questions.values()}
        standing |= {task.node: "failed" for task in tasks if task.error and thread.failure}
        standing |= {nodes_along(x.task)[0]: "in_doubt" for x in thread.doubts() if x.state != "intended"}
    return standing


def changes(before: dict[str, Stored], after: dict[str, Stored], tasks: Iterable[Task]) -> list[Change]:
    """What the writes of `tasks` made of the values."""
    found = [Change(key, "removed", plain(old)) for key, old in before.items() if key not in after]
    for key, new in after.items():
        if key not in before:
            found.append(Change(key, "added", after=plain(new)))
        elif (old := before[key]) is not new and not same(old, new):
            if type(new) is list and type(patch := diff(old, new)) is Append:
                found.append(Change(key, "appended", after=plain(patch.items)))
            else:
                found.append(Change(key, "changed", plain(old), plain(new)))
    writes = dict.fromkeys((task.node, write[0]) for task in tasks for write in task.writes or ())
    for change in found:
        change.by = [node for node, key in writes if key == change.key]
    return found
