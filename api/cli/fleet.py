"""Commands for queues and versions."""

from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from foldline._inputs.queue_names import queue_name
from foldline.cli.opening import open_log
from foldline.cli.options import Actor, AsJson, Comment, LogUrl
from foldline.cli.output import (
    Code,
    limits_of,
    note,
    print_json,
    print_json_array,
    progress_bar,
    quantity,
    say,
    span,
    table,
)
from foldline.kernel.errors import InvalidArgument
from foldline.queues import Queue, queue_or_name

if TYPE_CHECKING:
    from foldline.deploys import Changes

Concurrency = Annotated[int | None, typer.Option(metavar="N", help="How many of its runs may run at once.")]
PerKey = Annotated[int | None, typer.Option(metavar="N", help="How many of those may have one key.")]
Rate = Annotated[str | None, typer.Option(metavar="N/s", help="How often one may be taken, such as 100/m.")]
Target = Annotated[str, typer.Argument(metavar="MODULE:GRAPH", help="The graph as it is deployed now.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only list what would change.")]


def queue_of(
    name: str | None, concurrency: int | None, per_key: int | None, rate: str | None
) -> Queue | str | None:
    if name is not None:
        return queue_or_name(name, concurrency, per_key, rate)
    if (concurrency, per_key, rate) != (None, None, None):
        raise InvalidArgument("--concurrency, --per-key and --rate are the limits of a --queue")
    return None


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
        for who in ["an operator: paused" if q.paused else "an operator" if q.overridden else "the code"]
    )
    if not table(headers, rows):
        note("no queued runs")


def limit_queue(
    name: Annotated[str, typer.Argument(metavar="QUEUE", help="The queue's name.")],
    concurrency: Concurrency = None,
    per_key: PerKey = None,
    rate: Rate = None,
    pause: Annotated[bool, typer.Option("--pause", help="Let workers take none of its runs.")] = False,
    reset: Annotated[bool, typer.Option("--reset", help="Go back to the limits in the code.")] = False,
    url: LogUrl = None,
    actor: Actor = None,
    comment: Comment = None,
    json: AsJson = False,
) -> None:
    """Replace all of a queue's limits, also for the runs that are in it."""
    given = queue_of(name, concurrency, per_key, rate) or name
    if reset + pause + isinstance(given, Queue) != 1:
        raise InvalidArgument(
            "give either --reset, --pause, or one or more of --concurrency, --per-key and --rate"
        )
    with open_log(url) as log:
        log.limit_queue(given, actor, comment, pause=pause)
        found = log.queues()
    queue = next((each for each in found if each.name == queue_name(name)), None)
    if json:
        print_json(found)
    else:
        say(f"queue {name}: ", "paused" if pause else limits_of(queue) if queue else "the limits in the code")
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
            rows = ([r.thread_id, r.graph, r.version or None, r.shape, r.since] for r in log.left_runs(graph))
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
    target: Annotated[
        str | None, typer.Argument(metavar="MODULE:GRAPH", help="The graph as it is deployed now.")
    ] = None,
    thread: Annotated[
        str | None, typer.Option("--thread", metavar="ID", help="One thread, without the graph.")
    ] = None,
    dry_run: DryRun = False,
    url: LogUrl = None,
    actor: Actor = None,
    comment: Comment = None,
    json: AsJson = False,
) -> None:
    """After a rollback, let this code advance the runs that newer code has advanced."""
    from foldline import deploys

    if target is not None and thread is None:
        _change_all(deploys.hand_back, "handed back", target, url, actor, comment, dry_run, json)
    elif thread is not None and target is None and not dry_run:
        with open_log(url) as log:
            log.hand_back(thread, actor, comment)
        _report(deploys.Changes([thread]), "handed back", json)
    else:
        raise InvalidArgument("give either MODULE:GRAPH, with or without --dry-run, or --thread")


def migrate_state(
    target: Target,
    dry_run: DryRun = False,
    url: LogUrl = None,
    actor: Actor = None,
    comment: Comment = None,
    json: AsJson = False,
) -> None:
    """Apply the graph's migrations to its live threads now."""
    from foldline import deploys

    _change_all(deploys.migrate_state, "migrated", target, url, actor, comment, dry_run, json)


def _change_all(
    change: Callable[..., "Changes"],
    verb: str,
    target: str,
    url: str | None,
    actor: str | None,
    comment: str | None,
    dry_run: bool,
    json: bool,
) -> None:
    from foldline.cli.graphs import graphs_on_log, the_only

    with graphs_on_log([target], url, long_running=True) as graphs, progress_bar() as progress:
        changes = change(the_only(graphs, target), actor, comment, dry_run=dry_run, progress=progress)
    if dry_run and not json:
        for thread_id in changes.changed:
            say(thread_id)
    _report(changes, f"would be {verb}" if dry_run else verb, json)


def _report(changes: "Changes", verb: str, json: bool) -> None:
    if json:
        print_json({"ok": changes.ok, **asdict(changes)})
    else:
        for thread_id, why in changes.failed.items():
            say(thread_id, ": ", why)
        say(f"{quantity(len(changes.changed), 'thread')} {verb}")
    if not changes.ok:
        raise typer.Exit(Code.REFUSED)
