"""The metrics, in Prometheus's text format."""

from collections.abc import Iterator

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from foldline.adapters.telemetry.instruments import (
    BUCKETS,
    COUNTERS,
    DURATION,
    GAUGES,
    Metric,
    MetricsProbe,
)
from foldline.kernel.log import EventStore


def _name(metric: Metric) -> str:
    return f"foldline_{metric.name.replace('.', '_')}"


class PrometheusMetrics(MetricsProbe):
    """Keeps this process's counters and histogram in a registry of its own."""

    def __init__(self) -> None:
        super().__init__(self._add)
        registry = self.registry = CollectorRegistry()
        self._counters = {
            each: Counter(_name(each), each.description, each.labels, registry=registry) for each in COUNTERS
        }
        self._durations = Histogram(
            _name(DURATION),
            DURATION.description,
            DURATION.labels,
            unit="seconds",
            buckets=BUCKETS,
            registry=registry,
        )

    def _add(self, metric: Metric, amount: float, labels: tuple[str, ...]) -> None:
        if metric is DURATION:
            self._durations.labels(*labels).observe(amount)
        else:
            self._counters[metric].labels(*labels).inc(amount)


class LogCollector(Collector):
    def __init__(self, event_store: EventStore) -> None:
        self._event_store = event_store

    def collect(self) -> Iterator[prometheus_client.Metric]:
        for metric, unit, read in GAUGES:
            family = GaugeMetricFamily(
                _name(metric), metric.description, labels=metric.labels, unit=unit and "seconds"
            )
            for status, value in read(self._event_store).items():
                family.add_metric([status], value)
            yield family
        for probe in self._event_store.probes:
            if isinstance(probe, PrometheusMetrics):
                yield from probe.registry.collect()

    def text(self) -> str:
        return generate_latest(self).decode()
