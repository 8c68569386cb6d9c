"""The metrics, through OpenTelemetry."""

from collections.abc import Callable, Iterator
from functools import partial
from weakref import WeakKeyDictionary, WeakValueDictionary

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from foldline.adapters.telemetry.instruments import (
    BUCKETS,
    COUNTERS,
    DURATION,
    GAUGES,
    Metric,
    MetricsProbe,
)
from foldline.kernel.log import EventStore

Logs = WeakValueDictionary[str, EventStore]

_WATCHED = WeakKeyDictionary[MeterProvider, Logs]()
"""A provider keeps only the first callback of a gauge, so that callback reads all of its logs."""


class OtelMetrics(MetricsProbe):
    def __init__(self, provider: MeterProvider, name: str) -> None:
        super().__init__(self._add)
        meter, self._shared = provider.get_meter("foldline"), _named(name)
        self._adders: dict[Metric, Callable[[float, dict[str, str]], None]] = {
            each: meter.create_counter(f"foldline.{each.name}", description=each.description).add
            for each in COUNTERS
        }
        self._adders[DURATION] = meter.create_histogram(
            f"foldline.{DURATION.name}",
            "s",
            DURATION.description,
            explicit_bucket_boundaries_advisory=BUCKETS,
        ).record

    def _add(self, metric: Metric, amount: float, labels: tuple[str, ...]) -> None:
        self._adders[metric](amount, dict(zip(metric.labels, labels, strict=True), **self._shared))


def watch(provider: MeterProvider, name: str, event_store: EventStore) -> None:
    """Has the log's gauges read at each collection, for as long as it is open."""
    if provider not in _WATCHED:
        event_stores = _WATCHED[provider] = Logs()
        for metric, unit, read in GAUGES:
            provider.get_meter("foldline").create_observable_gauge(
                f"foldline.{metric.name}",
                [partial(_observe, event_stores, read)],
                unit,
                metric.description,
            )
    _WATCHED[provider][name] = event_store


def _observe(
    event_stores: Logs, read: Callable[[EventStore], dict[str, float]], options: CallbackOptions
) -> Iterator[Observation]:
    for name, event_store in list(event_stores.items()):
        if not event_store.closed:
            for status, value in read(event_store).items():
                yield Observation(value, {"status": status, **_named(name)})


def _named(name: str) -> dict[str, str]:
    return {"log": name} if name else {}
