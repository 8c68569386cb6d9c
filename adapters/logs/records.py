"""Ranges of record keys."""

from foldline.kernel.log import MAX_RECORD_KEY


def key_range(prefix: bytes, after: bytes, before: bytes | None) -> tuple[bytes, bytes]:
    """The bounds of `scan_records` as a half-open range: `low <= key < high`."""
    high = prefix.ljust(MAX_RECORD_KEY + 1, b"\xff")
    return max(prefix, after + b"\0"), high if before is None else min(high, before)
