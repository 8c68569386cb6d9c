"""Metrics in Prometheus's format."""

from foldline.adapters.telemetry.prometheus import LogCollector, PrometheusMetrics
from foldline.log import Log

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def prometheus(log: Log) -> str:
    """Threads by status and the age of the oldest; after `instrument`, this process's counters too."""
    return collector(log).text()


def collector(log: Log) -> LogCollector:
    """The same numbers, for an application's own registry: `REGISTRY.register(collector(log))`."""
    return LogCollector(log.event_store)


def instrument(log: Log) -> None:
    """From now on, counts and times what this process does with the log. It is idempotent."""
    if not any(isinstance(probe, PrometheusMetrics) for probe in log.event_store.probes):
        log.event_store.probes += (PrometheusMetrics(),)
