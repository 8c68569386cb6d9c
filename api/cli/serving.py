"""`serve` and `demo`."""

import logging
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from foldline.cli.graphs import graphs_on_log
from foldline.cli.opening import open_log
from foldline.cli.options import LogUrl
from foldline.cli.output import say
from foldline.kernel.errors import InvalidArgument
from foldline.log import Log

Port = Annotated[int, typer.Option("--port", min=0, max=65535, metavar="N", help="0 takes any free port.")]


def serve(
    targets: Annotated[
        list[str] | None, typer.Argument(metavar="MODULE:GRAPH", help="Graphs that the API may start.")
    ] = None,
    port: Port = 8765,
    host: Annotated[str, typer.Option("--host", metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    hosts: Annotated[
        list[str] | None,
        typer.Option("--allow-host", metavar="NAME", help="A name by which a proxy reaches it. Repeatable."),
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Refuse every change.")] = False,
    url: LogUrl = None,
) -> None:
    """Serve the dashboard and the HTTP API, and print a login link."""
    from foldline import web

    with ExitStack() as stack:
        graphs = stack.enter_context(graphs_on_log(targets or (), url, long_running=True))
        logs = [graph.checkpointer for graph in graphs if isinstance(graph.checkpointer, Log)]
        if len({log.url for log in logs}) > 1:
            raise InvalidArgument("these graphs have different logs: serve each by itself")
        log = logs[0] if logs else stack.enter_context(open_log(url, long_running=True))
        # Each may have its own connection.
        graphs = [graph.copy({"checkpointer": log}) for graph in dict.fromkeys(graphs)]
        web.serve(log, graphs=graphs, host=host, port=port, read_only=read_only, hosts=hosts or ())


def demo(
    dashboard: Annotated[
        bool, typer.Option("--serve", help="Then open the dashboard on a busy shop. Needs foldline[web].")
    ] = False,
    port: Port = 0,
    browser: Annotated[bool, typer.Option("--browser/--no-browser", help="With --serve, open one.")] = True,
    keep: Annotated[
        Path | None,
        typer.Option("--keep", metavar="FOLDER", help="Leave the log in this folder, to try commands on."),
    ] = None,
) -> None:
    """Watch an order survive SIGKILL and be charged once, and another be refunded."""
    from foldline.demo import LOG_FILE
    from foldline.demo.provider import Provider
    from foldline.demo.walkthrough import run_demo

    if dashboard:  # a missing extra is told at once
        from foldline.web import serve
    if keep is not None and (keep / LOG_FILE).exists():
        raise InvalidArgument(f"{keep} has the log of an earlier demo: name another folder")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it, too, leaves nothing behind
    with ExitStack() as stack:
        folder = (
            keep or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="foldline-")))
        ).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        provider = stack.enter_context(Provider())
        run_demo(folder, provider, kept=keep is not None)
        if dashboard:
            from foldline.demo.samples import VOTER
            from foldline.demo.shop import sample_shop

            logging.getLogger("foldline").setLevel(logging.ERROR)  # the staged failures are for the dashboard
            say()
            say("Filling the log with a day of orders...")
            graph = stack.enter_context(sample_shop(folder, busy=True, provider=provider))
            assert isinstance(graph.checkpointer, Log)
            token = graph.checkpointer.tokens.create(VOTER, roles=["finance"], expires=86400)
            say(f"To vote on purchases as {VOTER} of finance, log out and enter the token {token}")
            serve(graph.checkpointer, graphs=[graph], port=port, open_browser=browser)
