"""Commands that need the application's code, and the list of schedules."""

import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foldline.cli.graphs import graphs_on_log, the_only
from foldline.cli.opening import open_log
from foldline.cli.options import AsJson, LogUrl, duration
from foldline.cli.output import Code, Styled, as_json, note, print_json, quantity, say, span, status, table
from foldline.kernel.errors import InvalidArgument
from foldline.log import Log

if TYPE_CHECKING:
    from foldline.alerts import Alerts
    from foldline.schedules import Schedule

Targets = Annotated[
    list[str],
    typer.Argument(
        metavar="MODULE:GRAPH...", help="Compiled graphs; a module alone means all of its graphs."
    ),
]
_SHOWN = 50


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        for line in self.format(record).splitlines():
            note(line)


class _AllAlerts:
    def __init__(self, alerts: Sequence["Alerts"]) -> None:
        self._alerts = alerts

    def check(self) -> None:
        for alerts in self._alerts:
            alerts.check()


def worker(
    targets: Targets,
    url: LogUrl = None,
    concurrency: Annotated[int, typer.Option(metavar="N", help="How many threads to run at once.")] = 8,
    once: Annotated[bool, typer.Option("--once", help="Do what is due now, then exit.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Report only trouble.")] = False,
    alert_webhook: Annotated[
        str | None,
        typer.Option(envvar="FOLDLINE_ALERT_WEBHOOK", metavar="URL", help="Post alerts to this address."),
    ] = None,
    alert_waiting: Annotated[
        timedelta | None,
        typer.Option(parser=duration, metavar="DURATION", help="Alert on a longer wait. By default, 24h."),
    ] = None,
    metrics_port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, metavar="PORT", help="Serve Prometheus metrics on 127.0.0.1."),
    ] = None,
) -> None:
    """Run threads that are ready, due or orphaned, and fire schedules.

    SIGTERM or Ctrl-C lets each run end its step; a second one exits at once.
    """
    from foldline.worker import Worker

    if alert_waiting is not None and not alert_webhook:
        raise InvalidArgument("--alert-waiting needs --alert-webhook")
    with graphs_on_log(targets, url, create=True, long_running=True) as graphs:
        logs = list({graph.checkpointer for graph in graphs if isinstance(graph.checkpointer, Log)})
        alerts = None
        if metrics_port is not None:
            _serve_metrics(logs, metrics_port)
        if alert_webhook:
            from foldline.alerts import Alerts

            waiting = timedelta(days=1) if alert_waiting is None else alert_waiting
            alerts = _AllAlerts([Alerts(log, alert_webhook, waiting=waiting) for log in logs])
        running = Worker(*graphs, concurrency=concurrency, alerts=alerts)
        logger, handler = logging.getLogger("foldline"), _Notes()
        logger.setLevel(logging.WARNING if quiet else logging.INFO)
        if not logger.hasHandlers():  # else the application has said where its records go
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
            logger.addHandler(handler)
        try:
            running.run_due() if once else running.run()
        finally:
            logger.removeHandler(handler)


def _serve_metrics(logs: Sequence[Log], port: int) -> None:
    from prometheus_client import CollectorRegistry, start_http_server

    from foldline import metrics
    from foldline.adapters.telemetry.prometheus import PrometheusMetrics

    if len({log.url for log in logs}) > 1:
        raise InvalidArgument("--metrics-port serves one log: run a worker for each log")
    metrics.instrument(logs[0])
    counters = next(probe for probe in logs[0].event_store.probes if isinstance(probe, PrometheusMetrics))
    for log in logs[1:]:  # other connections to it
        log.event_store.probes += (counters,)
    registry = CollectorRegistry()
    registry.register(metrics.collector(logs[0]))
    start_http_server(port, addr="127.0.0.1", registry=registry)


def check(targets: Targets, url: LogUrl = None, json: AsJson = False) -> None:
    """Fail if this code would fail or misread a live thread."""
    from foldline import deploys

    with graphs_on_log(targets, url) as graphs, redirect_stdout(sys.stderr):  # nodes may print
        report = deploys.check(*graphs)
    if json:
        print_json({"ok": report.ok, **asdict(report)})
    else:
        for thread in report.stranded[:_SHOWN]:
            for problem in thread.problems:
                say(thread.thread_id, " (", status(thread.status), "): ", problem)
        if len(report.stranded) > _SHOWN:
            say(f"and {len(report.stranded) - _SHOWN:,} more; --json lists all")
        for name, count in report.unchecked.items():
            note(f"not checked: {quantity(count, 'live thread')} of graph {name}, which you did not name")
        stranded = Styled(f"{len(report.stranded):,} would be stranded", "green" if report.ok else "red")
        say(f"{quantity(report.threads, 'live thread')} checked, ", stranded)
    if not report.ok:
        raise typer.Exit(Code.REFUSED)


def replay(
    request_id: Annotated[
        str, typer.Argument(metavar="REQUEST_ID", help="Or the id of a thread without one.")
    ],
    target: Annotated[str, typer.Argument(metavar="MODULE:GRAPH", help="The compiled graph.")],
    url: LogUrl = None,
    json: AsJson = False,
) -> None:
    """Run this code over a request's logged steps, and show the first that differs.

    Answers and the results of effects come from the log. No effect is called and nothing is written.
    """
    from foldline import deploys

    with graphs_on_log([target], url) as graphs, redirect_stdout(sys.stderr):  # nodes may print
        report = deploys.replay(the_only(graphs, target), request_id, json=True)
    if json:
        print_json({"ok": report.ok, **asdict(report)})
    elif (difference := report.difference) is None:
        say(f"{quantity(report.steps, 'step')} replayed, ", Styled("no difference", "green"))
    else:
        say(Styled(str(difference), "red"))
        if (difference.recorded, difference.replayed) != (None, None):
            say("  recorded: ", as_json(difference.recorded))
            say("  replayed: ", as_json(difference.replayed))
    if not report.ok:
        raise typer.Exit(Code.REFUSED)


def schedules(
    url: LogUrl = None,
    graph: Annotated[str | None, typer.Option(metavar="NAME", help="Only this graph's schedules.")] = None,
    json: AsJson = False,
) -> None:
    """List the schedules and their next ticks."""
    from foldline.schedules import schedules as listed

    with open_log(url) as log:
        found = listed(log, graph, json=True)
    if json:
        print_json(found)
        return
    rows = ([each.graph, each.name, _when(each), each.catch_up, each.next_at, each.error] for each in found)
    if not table(["GRAPH", "NAME", "WHEN", "CATCH UP", "NEXT", "ERROR"], rows):
        note("no schedules")


def _when(schedule: "Schedule") -> Any:
    if schedule.cron is not None:
        return f"{schedule.cron} ({schedule.timezone})"
    return schedule.at if schedule.every is None else f"every {span(schedule.every)}"
