"""`foldline migrate`: importing threads from a LangGraph saver."""

from dataclasses import asdict
from typing import Annotated

import typer

from foldline.cli.graphs import graphs_on_log, the_only
from foldline.cli.options import Actor, AsJson, LogUrl
from foldline.cli.output import Code, Styled, print_json, progress_bar, quantity, say


def migrate(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="The saver: sqlite:///checkpoints.db or postgresql://...")
    ],
    target: Annotated[str, typer.Argument(metavar="GRAPH", help="The ported graph, as module:graph.")],
    threads: Annotated[
        list[str] | None, typer.Option("--thread", metavar="THREAD", help="Only this thread. Repeatable.")
    ] = None,
    rerun: Annotated[
        bool, typer.Option("--rerun", help="Also threads with finished work that will have to run again.")
    ] = False,
    url: LogUrl = None,
    actor: Actor = None,
    json: AsJson = False,
) -> None:
    """Import threads from a LangGraph saver, with their open questions. It can be run again."""
    from foldline.migrate import import_langgraph

    with graphs_on_log([target], url, create=True, long_running=True) as graphs, progress_bar() as progress:
        graph = the_only(graphs, target)
        report = import_langgraph(source, graph, threads=threads, rerun=rerun, actor=actor, progress=progress)
    if json:
        print_json({"ok": report.ok, **asdict(report)})
    else:
        for thread_id, notes in report.notes.items():
            for note in notes:
                say(f"{thread_id}: {note}")
        for thread_id, reason in report.skipped.items():
            say(Styled(f"skipped {thread_id}: {reason}", "red"))
        questions = quantity(sum(map(len, report.questions.values())), "open question")
        say(
            f"imported {quantity(len(report.imported), 'thread')} with {questions}; "
            f"{len(report.present):,} there already, {len(report.skipped):,} skipped"
        )
    if not report.ok:
        raise typer.Exit(Code.REFUSED)
