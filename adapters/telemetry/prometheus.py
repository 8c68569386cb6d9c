"""The measures in Prometheus's text format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from foldline.adapters.telemetry.measures import BUCKETS, COUNTERS, DURATION, GAUGES, Measure, Measuring
from foldline.kernel.log import EventStore


def _name(measure: Measure) -> str:
    return f"foldline_{measure.name.replace('.', '_')}"


class Tally(Measuring):
    """The probe that keeps this process's numbers."""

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

    def _add(self, measure: Measure, amount: float, labels: tuple[str, ...]) -> None:
        if measure is DURATION:
            self._durations.labels(*labels).observe(amount)
        else:
            self._counters[measure].labels(*labels).inc(amount)


class LogCollector(Collector):
    def __init__(self, event_store: EventStore) -> None:
        self._event_store = event_store

    def collect(self) -> Iterator[Metric]:
        for measure, unit, read in GAUGES:
            family = GaugeMetricFamily(
                _name(measure), measure.description, labels=measure.labels, unit=unit and "seconds"
            )
            for status, value in read(self._event_store).items():
                family.add_metric([status], value)
            yield family
        for probe in self._event_store.probes:
            if isinstance(probe, Tally):
                yield from probe.registry.collect()

    def text(self) -> str:
        return generate_latest(self).decode()
