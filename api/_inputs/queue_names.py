"""A queue's name, as people type and paste it."""

from unicodedata import normalize

from foldline.kernel.model import checked_id


def queue_name(given: object) -> str:
    """In one Unicode form and unpadded: a name that only looks the same would pass by the limits."""
    return checked_id(normalize("NFC", given).strip() if isinstance(given, str) else given, "queue name")
