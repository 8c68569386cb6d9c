"""The way that a thread took through its graph, and what each step did to its state."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from foldline.kernel.model import END, FINISHED, ROOT, START, Task, Thread, nodes_along
from foldline.kernel.model import events as e
from foldline.kernel.patches import Append, diff
from foldline.kernel.values import Stored, plain, same

Moves = tuple[tuple[str, tuple[str, ...]], ...]
"""The nodes that ran in a step, each with where its routers and its `goto` led."""

Standing = Literal["next", "running", "waiting", "in_doubt", "failed", "cancelled"]


class Step(Struct, frozen=True, gc=False):
    """What led to a checkpoint of the outermost graph."""

    checkpoint: int
    parent: int  # 0 where a run begins
    moves: Moves


class DrawnNode(Struct):
    name: str
    visits: int
    standing: Standing | None  # set on the nodes of the open step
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


def _names(targets: list[e.Target] | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(t if isinstance(t, str) else t.node for t in targets)) if targets else ()


class Journey:
    """Keeps a few words per step and no values, so that a long thread can be held."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.numbers: dict[int, int] = {}  # of each checkpoint, its place in `steps`
        self._open: dict[str, Task] = {}
        self._stopped: dict[str, Standing] = {}  # the step that a cancel withdrew
        self._shared: dict[Moves, Moves] = {}

    def see(self, thread: Thread, event: e.Event) -> None:
        """Takes each event, with the thread as the event left it."""
        scope = thread.scopes.get(ROOT)
        if scope is None:
            return
        if scope.checkpoint not in self.numbers:
            moves: Moves = ()
            if type(event) is e.StepEnded:
                moves = tuple((t.node, _names(t.goto)) for t in self._open.values() if t.state != "skipped")
            elif type(event) is e.StateUpdated:
                moves = tuple((node, _names(event.next)) for node in event.as_nodes)
            parent = 0 if scope.source == "input" else scope.parent
            self.numbers[scope.checkpoint] = len(self.steps)
            self.steps.append(Step(scope.checkpoint, parent, self._shared.setdefault(moves, moves)))
        elif type(event) is e.RunCancelled:
            self._stopped = {t.node: "cancelled" for t in self._open.values() if t.state not in FINISHED}
        self._open = scope.tasks

    def _way_to(self, checkpoint: int) -> Iterator[tuple[str, tuple[str, ...]]]:
        while checkpoint in self.numbers:
            step = self.steps[self.numbers[checkpoint]]
            yield from step.moves
            checkpoint = step.parent

    def drawing(self, thread: Thread, shape: dict[str, Any] | None, *, present: bool) -> Drawing:
        """The graph, with the way of the run that brought the thread to where it stands."""
        scope, shape = thread.scopes[ROOT], shape or {"nodes": [], "edges": []}
        edges = [DrawnEdge(x["source"], x["target"], x["kind"], x["label"]) for x in shape["edges"]]
        visits = Counter(t.node for t in scope.tasks.values() if t.state in ("done", "handled"))
        for (node, targets), times in Counter(self._way_to(scope.checkpoint)).items():
            visits[node] += times
            for edge in _edges_taken(edges, node, targets):
                edge.taken += times
        visits[END] = int(not scope.tasks and any(edge.target == END and edge.taken for edge in edges))
        standing = self._stopped if present and thread.ended == "cancelled" else _standing(thread, present)
        subgraphs = {node["name"]: bool(node.get("subgraph")) for node in shape["nodes"]}
        ends = (name for edge in edges for name in (edge.source, edge.target) if name)
        names = dict.fromkeys([START, *subgraphs, *ends, *standing])
        nodes = [DrawnNode(n, visits[n], standing.get(n), subgraphs.get(n, False)) for n in names]
        return Drawing(nodes, edges)


def _edges_taken(edges: list[DrawnEdge], node: str, targets: tuple[str, ...]) -> list[DrawnEdge]:
    """A move that the graph does not declare is added to `edges`."""
    leaving = [edge for edge in edges if edge.source == node]
    fixed = [edge for edge in leaving if edge.kind in ("edge", "join")]
    chosen = {edge.target: edge for edge in reversed(leaving) if edge.kind not in ("edge", "join")}
    # The log does not hold a route to END: it is a route that led nowhere else.
    wanted = targets or ([END] if not fixed or END in chosen else [])
    for target in wanted:
        if target not in chosen and all(edge.target != target for edge in fixed):
            chosen[target] = DrawnEdge(node, target, "goto")
            edges.append(chosen[target])
    return fixed + [chosen[target] for target in wanted if target in chosen]


def _standing(thread: Thread, present: bool) -> dict[str, Standing]:
    tasks = [task for task in thread.scopes[ROOT].tasks.values() if task.state not in FINISHED]
    begun: Standing = "running" if present and thread.status == "running" else "next"
    standing: dict[str, Standing] = {task.node: begun for task in tasks}
    if present:
        standing |= {nodes_along(q.asked.task)[0]: "waiting" for q in thread.questions.values()}
        standing |= {task.node: "failed" for task in tasks if task.error and thread.failure}
        standing |= {nodes_along(x.task)[0]: "in_doubt" for x in thread.doubts() if x.state != "intended"}
    return standing


def changes(before: dict[str, Stored], after: dict[str, Stored]) -> list[Change]:
    found = [Change(key, "removed", plain(old)) for key, old in before.items() if key not in after]
    for key, new in after.items():
        if key not in before:
            found.append(Change(key, "added", after=plain(new)))
        elif (old := before[key]) is not new and not same(old, new):
            if type(new) is list and type(patch := diff(old, new)) is Append:
                found.append(Change(key, "appended", after=plain(patch.items)))
            else:
                found.append(Change(key, "changed", plain(old), plain(new)))
    return found
