"""Ranges of record keys."""

from foldline.kernel.log import MAX_RECORD_KEY


def key_range(prefix: bytes, after: bytes, before: bytes | None) -> tuple[bytes, bytes]:
    """The bounds of `scan_records` as a half-open range: `low <= key < high`."""
    low, high = prefix if after < prefix else after + b"\0", prefix.ljust(MAX_RECORD_KEY + 1, b"\xff")
    return low, high if before is None or high < before else before
