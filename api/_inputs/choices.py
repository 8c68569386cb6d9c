"""Answers that arrive as JSON, for choices that JSON cannot hold, such as a Decimal or an enum."""

from typing import Any

from foldline.kernel.values import Stored, digest, freeze, plain


def shown_as(value: Any, choices: list[Stored]) -> list[Stored]:
    """The choice that is this value, or else all that readers show as it."""
    alike = [choice for choice in choices if _reads_as(plain(choice), value)]
    return [choice for choice in alike if digest(choice) == digest(freeze(value))][:1] or alike


def _reads_as(shown: Any, value: Any) -> bool:
    """Equal as JSON, where 1 is 1.0 but is not true."""
    if shown != value or isinstance(shown, bool) != isinstance(value, bool):
        return False
    if isinstance(shown, dict):
        return all(_reads_as(item, value[key]) for key, item in shown.items())
    return not isinstance(shown, list) or all(map(_reads_as, shown, value))
