"""Traces and metrics. Each is a probe on the event store, and costs nothing until it is attached."""
