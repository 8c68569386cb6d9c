"""`list` and `draw`."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import Annotated, Any

import typer

from foldline.cli.filters import Chosen, with_filter_options
from foldline.cli.opening import existing_thread, open_log
from foldline.cli.options import MAX_COUNT, AsJson, LogUrl
from foldline.cli.output import note, print_json, print_json_array, span, status, table, write
from foldline.kernel.errors import InvalidArgument, LogError, NotFound
from foldline.kernel.model import END, START, nodes_along
from foldline.kernel.model import events as e
from foldline.log import Log
from foldline.projections.diagram import mermaid


@with_filter_options
def list_(
    *,
    chosen: Chosen,
    count: Annotated[bool, typer.Option("--count", help="Print how many have each status.")] = False,
    limit: Annotated[
        int, typer.Option("--limit", "-n", min=0, max=MAX_COUNT, metavar="N", help="0 lists all.")
    ] = 50,
    oldest_first: Annotated[
        bool, typer.Option("--oldest-first", help="Begin with those that have had their status longest.")
    ] = False,
    url: LogUrl = None,
    json: AsJson = False,
) -> None:
    """List threads, the latest change of status first."""
    with open_log(url) as log:
        if count:
            _print_counts(log.counts(**chosen), json)
            return
        threads = log.threads(**chosen, newest_first=not oldest_first)
        shown, now = islice(threads, limit or None), datetime.now(UTC)
        if json:
            print_json_array(shown)
        elif not table(
            ("thread", "status", "for", "graph", "since", "wakes"),
            (
                (t.thread_id, status(t.status), span(now - t.since), t.graph, t.since, t.wake_at)
                for t in shown
            ),
        ):
            note("No thread matches." if chosen else "The log has no threads.")
        if next(threads, None):
            note(f"There are more than these {limit}: narrow the list, or raise --limit (0 lists all).")


def _print_counts(counts: dict[str, int], json: bool) -> None:
    if json:
        print_json(counts)
    else:
        rows = [(status(name), count) for name, count in counts.items() if count]
        table(("status", "threads"), [*rows, ("all", sum(counts.values()))])


def draw(
    target: Annotated[str, typer.Argument(metavar="THREAD|MODULE:GRAPH", help="A thread's id, or a graph.")],
    url: LogUrl = None,
    json: AsJson = False,
) -> None:
    """Print a graph as Mermaid. For a thread, the path that its latest run took is marked."""
    shape, taken = _shape(target, url)
    diagram = mermaid(shape, taken, depth=None)
    if json:
        print_json({"shape": shape, "taken": taken, "mermaid": diagram})
    else:
        write(diagram)


def _shape(target: str, url: str | None) -> tuple[dict[str, Any], list[str]]:
    """A thread's id may hold a colon too, so a log that is named is asked first."""
    from foldline.cli.graphs import load_graph

    may_be_graph = ":" in target or target.endswith(".py")
    if may_be_graph and not url:
        return load_graph(target).plan.shape, []
    try:
        with open_log(url) as log:
            return _logged(log, target)
    except (NotFound, LogError) as error:
        if not may_be_graph:
            raise
        try:
            return load_graph(target).plan.shape, []
        except InvalidArgument as other:
            raise NotFound(f"{error}. Nor is it a graph: {other}") from None


def _logged(log: Log, thread_id: str) -> tuple[dict[str, Any], list[str]]:
    thread = existing_thread(log, thread_id)
    shape = log.event_store.shape(thread.shape)
    if shape is None:
        raise NotFound(f"the graph of thread {thread_id} is not in the log yet; a worker will add it")
    return shape, list(dict.fromkeys(_path(log, thread_id)))


def _path(log: Log, thread_id: str) -> Iterator[str]:
    tasks: list[str] = []
    for event in (entry.event for entry in log.events(thread_id)):
        if isinstance(event, e.RunStarted):
            tasks = [START]
        elif isinstance(event, e.NodeCompleted | e.NodeFailed | e.Interrupted | e.EffectIntended):
            tasks.append(event.task)
        elif isinstance(event, e.RunCompleted):
            tasks.append(END)
    return (":".join(nodes_along(task)) for task in tasks)
