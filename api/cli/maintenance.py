"""Commands that work on a whole log: trust, moving it, and its size."""

import os
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from foldline._maintenance.keyring import envelope_for, generate_key
from foldline._maintenance.reports import Exported, Findings, Imported
from foldline.cli.opening import open_log
from foldline.cli.options import MAX_COUNT, Actor, AsJson, Comment, GraphName, LogUrl, duration
from foldline.cli.output import Code, Styled, note, print_json, progress_bar, quantity, say, table
from foldline.kernel.errors import InvalidArgument


def _contents(done: Exported | Imported) -> str:
    counts = {"thread": done.threads, "commit": done.commits, "record": done.records}
    return ", ".join(quantity(number, noun) for noun, number in counts.items())


def _conclude(report: Findings, json: bool, *lines: str) -> None:
    if json:
        print_json({"ok": report.ok, **asdict(report)})
    else:
        for problem in report.problems:
            say(Styled(str(problem), "red"))
        if unlisted := report.problem_count - len(report.problems):
            say(f"and {unlisted:,} more")
        for line in lines:
            say(line)
    if not report.ok:
        raise typer.Exit(Code.REFUSED)


def verify(
    file: Annotated[
        Path | None, typer.Argument(help="An export to check offline, in place of the log.")
    ] = None,
    seal: Annotated[
        str | None, typer.Option("--seal", metavar="DIGEST", help="What `foldline seal` printed earlier.")
    ] = None,
    url: LogUrl = None,
    json: AsJson = False,
) -> None:
    """Find edited, dropped or reordered commits, and indexes that disagree with them."""
    with progress_bar() as progress:
        if file is None:
            with open_log(url) as log:
                report = log.verify(seal, progress=progress)
        else:
            from foldline._maintenance.exports import verify_export

            report = verify_export(file, seal, key=os.environ.get("FOLDLINE_KEY"), progress=progress)
    verdict = "ok" if report.ok else quantity(report.problem_count, "problem")
    _conclude(
        report,
        json,
        *(f"thread {thread_id} was erased since the seal" for thread_id in report.erased),
        f"{verdict}: {quantity(report.threads, 'thread')}, {quantity(report.commits, 'commit')}",
    )


def seal(url: LogUrl = None, json: AsJson = False) -> None:
    """Print a digest of all commits so far. Keep it elsewhere, for `verify --seal`."""
    with open_log(url) as log, progress_bar() as progress:
        digest = log.seal(progress=progress)
    if json:
        print_json({"seal": digest})
    else:
        say(digest)


def export(
    file: Annotated[Path, typer.Argument(help="A new file, such as orders.jsonl.")],
    threads: Annotated[
        list[str] | None,
        typer.Option(
            "--thread", metavar="THREAD", help="Only this thread and its children; may be repeated."
        ),
    ] = None,
    decrypt: Annotated[
        bool, typer.Option("--decrypt", help="Write an encrypted log's data in the clear.")
    ] = False,
    url: LogUrl = None,
    json: AsJson = False,
) -> None:
    """Write the log to a JSON Lines file."""
    with open_log(url) as log, progress_bar() as progress:
        done = log.export(file, threads=threads or None, decrypt=decrypt, progress=progress)
    if json:
        print_json(done)
    else:
        say(f"wrote {file}: {_contents(done)}{', encrypted' if done.encrypted else ''}")


def import_(
    file: Annotated[Path, typer.Argument(help="An export or an archive.", exists=True, dir_okay=False)],
    skip_conflicts: Annotated[
        bool, typer.Option("--skip-conflicts", help="Import the other threads if some conflict.")
    ] = False,
    url: LogUrl = None,
    json: AsJson = False,
) -> None:
    """Add an export to the log, which is created if need be. It can be run again.

    FOLDLINE_KEY is the log's key. If the file has another, put that in FOLDLINE_IMPORT_KEY.
    """
    from foldline._maintenance.importing import require_importable

    key, logs_key = os.environ.get("FOLDLINE_IMPORT_KEY"), os.environ.get("FOLDLINE_KEY")
    require_importable(file, envelope_for(logs_key if key is None else key), encrypts=logs_key is not None)
    with open_log(url, create=True, long_running=True) as log, progress_bar() as progress:
        done = log.import_(file, key=key, skip_conflicts=skip_conflicts, progress=progress)
    if done.rehashed:
        note("the encryption changed, and with it the hashes: make a new seal")
    _conclude(
        done,
        json,
        f"imported {_contents(done)}; {done.present:,} there already, {done.problem_count:,} skipped",
    )


def erase(
    thread_id: Annotated[str | None, typer.Argument(metavar="[THREAD]", help="The thread's id.")] = None,
    request: Annotated[
        str | None, typer.Option("--request", metavar="REQUEST", help="Erase every thread of this request.")
    ] = None,
    with_others: Annotated[
        bool, typer.Option("--with-others", help="Also threads that the request shares with other requests.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Also a thread whose unfinished run has made calls.")
    ] = False,
    url: LogUrl = None,
    actor: Actor = None,
    comment: Comment = None,
    json: AsJson = False,
) -> None:
    """Destroy the data of a thread or a request, for good. Nothing is compensated."""
    if (thread_id is None) == (request is None):
        raise InvalidArgument("name either a thread, or a request with --request")
    with open_log(url) as log:
        if thread_id is not None:
            done = log.erase(thread_id, actor, comment, force=force)
        else:
            done = log.erase_request(request or "", actor, comment, with_others=with_others, force=force)
    if json:
        print_json(done)
        return
    for erased in done.threads:
        say(f"erased thread {erased}")
    for holder in done.copies:
        say(f"thread {holder} reused a result of an erased effect, and keeps its copy until it is erased too")


def prune(
    older_than: Annotated[
        timedelta,
        typer.Option(
            "--older-than", parser=duration, metavar="DURATION", help="Unchanged for this long, such as 90d."
        ),
    ],
    archive: Annotated[Path, typer.Option("--archive", metavar="FILE", help="A new file for the threads.")],
    graph: GraphName = None,
    url: LogUrl = None,
    actor: Actor = None,
    json: AsJson = False,
) -> None:
    """Archive old threads that are done or cancelled, then erase them."""
    with open_log(url, long_running=True) as log, progress_bar() as progress:
        done = log.prune(older_than, archive, graph=graph, actor=actor, progress=progress)
    if json:
        print_json(done)
    elif not done.archived:
        say("no finished thread is that old")
    else:
        moved = (
            f"; {done.archived - done.erased:,} moved meanwhile and stay"
            if done.erased < done.archived
            else ""
        )
        say(f"archived {quantity(done.archived, 'thread')} in {archive}, and erased {done.erased:,}{moved}")


def rebuild(
    force: Annotated[
        bool,
        typer.Option("--force", help="Accept that commits are lost. Calls that they made may be repeated."),
    ] = False,
    search: Annotated[
        list[str] | None,
        typer.Option("--search", metavar="KEY", help="Also index this key, in each graph that has it."),
    ] = None,
    url: LogUrl = None,
    json: AsJson = False,
) -> None:
    """Make the indexes and snapshots again from the commits. Workers may keep running."""
    with open_log(url, long_running=True) as log, progress_bar() as progress:
        done = log.rebuild(search=search or (), force=force, progress=progress)
    left = f"; {quantity(done.problem_count, 'problem')} left" if done.problem_count else ""
    left = f"; indexed {done.indexed:,} by new keys{left}" if done.indexed else left
    _conclude(done, json, f"checked {quantity(done.threads, 'thread')}, and repaired {done.repaired:,}{left}")


def stats(
    largest: Annotated[
        int, typer.Option("--largest", min=0, max=MAX_COUNT, help="How many threads to list.")
    ] = 10,
    url: LogUrl = None,
    json: AsJson = False,
) -> None:
    """Show what takes the space: by part, graph and status, and the largest threads."""
    with open_log(url) as log, progress_bar() as progress:
        found = log.stats(largest=largest, progress=progress)
    if json:
        print_json(found)
        return
    table(["part", "size"], [(part, decimal(size)) for part, size in found.parts.items()])
    for title, groups in (("graph", found.graphs), ("status", found.statuses), ("largest", found.largest)):
        if groups:
            say()
            rows = [(name or None, u.threads, u.commits, decimal(u.bytes)) for name, u in groups.items()]
            table([title, "threads", "commits", "size"], rows)


def keygen() -> None:
    """Print a new key for `connect(key=...)` and FOLDLINE_KEY. Without it, its data is lost."""
    say(generate_key())
