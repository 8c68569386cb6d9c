"""Traces and metrics through OpenTelemetry."""

from typing import TYPE_CHECKING

from foldline.kernel.errors import InvalidArgument, MissingExtra
from foldline.log import Log

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider


def instrument(
    log: Log,
    tracer_provider: "TracerProvider | None" = None,
    meter_provider: "MeterProvider | None" = None,
    *,
    record_exceptions: bool = False,
    gauges: bool = True,
    name: str = "",
) -> None:
    """Traces and measures what this process does with the log. A second call replaces the first.

    The providers are the global ones by default. `record_exceptions` adds messages and tracebacks,
    which may quote the state. `gauges` counts the log's threads at each collection. `name` tells
    apart the metrics of several logs.
    """
    try:
        from opentelemetry import metrics, trace
    except ImportError as error:
        raise MissingExtra("otel", "foldline.otel") from error
    from foldline.adapters.telemetry.otel_metrics import OtelMetrics, watch
    from foldline.adapters.telemetry.spans import Tracing

    if not isinstance(log, Log):
        raise InvalidArgument(f"instrument() takes the log that connect() gave, not a {type(log).__name__}")
    event_store, meters = log.event_store, meter_provider or metrics.get_meter_provider()
    tracer = trace.get_tracer("foldline", tracer_provider=tracer_provider)
    event_store.probes = (
        *(probe for probe in event_store.probes if not isinstance(probe, Tracing | OtelMetrics)),
        Tracing(tracer, record_exceptions=record_exceptions),
        OtelMetrics(meters, name),
    )
    if gauges:
        watch(meters, name, event_store)
