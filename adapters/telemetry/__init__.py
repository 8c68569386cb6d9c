"""Traces and metrics. Each is a probe on a log, which pays nothing until one is attached."""
