"""Commands for queues and versions."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from foldline.cli.opening import open_log
from foldline.cli.options import Actor, AsJson, Comment, LogUrl
from foldline.cli.output import Code, note, print_json, print_json_array, quantity, say, span, table
from foldline.kernel.errors import InvalidArgument
from foldline.queues import Queue, QueueStatus

if TYPE_CHECKING:
    from foldline.deploys import Changes

Concurrency = Annotated[int | None, typer.Option(metavar="N", help="How many of its runs may run at once.")]
PerKey = Annotated[int | None, typer.Option(metavar="N", help="How many of those may have one key.")]
Rate = Annotated[str | None, typer.Option(metavar="N/s", help="How often one may be taken, such as 100/m.")]
Target = Annotated[str, typer.Argument(metavar="MODULE:GRAPH", help="The graph as it is deployed now.")]


def queue_of(
    name: str | None, concurrency: int | None, per_key: int | None, rate: str | None
) -> Queue | None:
    if name is None and (concurrency, per_key, rate) != (None, None, None):
        raise InvalidArgument("--concurrency, --per-key and --rate are the limits of a --queue")
    return None if name is None else Queue(name, concurrency=concurrency, per_key=per_key, rate=rate)


def limits_of(queue: Queue | QueueStatus) -> str:
    limits = {"concurrency": queue.concurrency, "per key": queue.per_key, "rate": queue.rate}
    return ", ".join(f"{name} {limit or 'unlimited'}" for name, limit in limits.items())


def queues(url: LogUrl = None, json: AsJson = False) -> None:
    """List the queues that hold runs, with their limits."""
    with open_log(url) as log:
        found, now = log.queues(), datetime.now(UTC)
    if json:
        print_json(found)
        return
    headers = (
        "queue",
        "queued",
        "next has waited",
        "running",
        "concurrency",
        "per key",
        "rate",
        "limits set by",
    )
    rows = (
        (q.name, q.queued, waited, q.running, q.concurrency, q.per_key, q.rate, who)
        for q in found
        for waited in [q.next_since and span(now - q.next_since)]
        for who in ["an operator" if q.overridden else "the code"]
    )
    if not table(headers, rows):
        note("no queued runs")


def limit_queue(
    name: Annotated[str, typer.Argument(metavar="QUEUE", help="The queue's name.")],
    concurrency: Concurrency = None,
    per_key: PerKey = None,
    rate: Rate = None,
    reset: Annotated[bool, typer.Option("--reset", help="Go back to the limits in the code.")] = False,
    url: LogUrl = None,
    actor: Actor = None,
    json: AsJson = False,
) -> None:
    """Replace all of a queue's limits, also for the runs that are in it."""
    if reset == ((concurrency, per_key, rate) != (None, None, None)):
        raise InvalidArgument("give either --reset, or one or more of --concurrency, --per-key and --rate")
    with open_log(url) as log:
        log.limit_queue(
            name if reset else Queue(name, concurrency=concurrency, per_key=per_key, rate=rate), actor
        )
        found = log.queues()
    queue = next((each for each in found if each.name == name), None)
    if json:
        print_json(found)
    else:
        say(f"queue {name}: {limits_of(queue) if queue else 'the limits in the code'}")
    if not (queue and (queue.queued or queue.running)):
        note(f"Queue {name} holds no runs now. `foldline queues` lists those that do.")


def versions(
    url: LogUrl = None,
    graph: Annotated[str | None, typer.Option(metavar="NAME", help="Only this graph.")] = None,
    left: Annotated[bool, typer.Option("--left", help="List the runs that are left to newer code.")] = False,
    json: AsJson = False,
) -> None:
    """Show which versions of each graph the live threads need."""
    with open_log(url) as log:
        if json:
            print_json_array(log.left_runs(graph) if left else log.versions(graph))
        elif left:
            rows = ([r.thread_id, r.graph, r.version, r.shape, r.since] for r in log.left_runs(graph))
            if not table(["THREAD", "GRAPH", "VERSION", "SHAPE", "SINCE"], rows):
                note("no run is left to newer code")
        elif not table(
            ["GRAPH", "VERSION", "SHAPE", "FIRST USED", "THREADS", "LEFT"],
            (
                [
                    v.graph,
                    "any" if v.version is None else v.version or None,
                    v.shape,
                    v.first_used,
                    v.threads,
                    v.left,
                ]
                for v in log.versions(graph)
            ),
        ):
            note("no live threads")


def hand_back(
    target: Target, url: LogUrl = None, actor: Actor = None, comment: Comment = None, json: AsJson = False
) -> None:
    """After a rollback, let this code advance the runs that newer code has advanced."""
    from foldline import deploys
    from foldline.cli.graphs import graphs_on_log, the_only

    with graphs_on_log([target], url) as graphs:
        _report(deploys.hand_back(the_only(graphs, target), actor, comment), "handed back", json)


def migrate_state(target: Target, url: LogUrl = None, json: AsJson = False) -> None:
    """Apply the graph's migrations to its live threads now."""
    from foldline import deploys
    from foldline.cli.graphs import graphs_on_log, the_only

    with graphs_on_log([target], url) as graphs:
        _report(deploys.migrate_state(the_only(graphs, target)), "migrated", json)


def _report(changes: "Changes", verb: str, json: bool) -> None:
    if json:
        print_json({"ok": changes.ok, **asdict(changes)})
    else:
        for thread_id, why in changes.failed.items():
            say(thread_id, ": ", why)
        say(f"{quantity(len(changes.changed), 'thread')} {verb}")
    if not changes.ok:
        raise typer.Exit(Code.REFUSED)
