"""What is logged of a config and a context, so that a worker can continue the run.

What may be a secret, or cannot be stored, is logged by name only. A worker's node then gets a
`Withheld`, which raises when it is used.
"""

import enum
import re
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

from foldline.kernel.errors import FoldlineError
from foldline.kernel.values import Stored, freeze, is_replaceable, redact, withheld

_ADDRESS = frozenset({"thread_id", "request_id", "checkpoint_id", "checkpoint_ns", "checkpoint_map"})
_SCALARS = (str, int, float, bool)
_HARMLESS = (type(None), int, float, Decimal, date, time, timedelta, enum.Enum, PurePath)
_SECRET = re.compile(
    r"(^|[_.-])(api|access|private|secret)?[_.-]?key$|token$|secret|passw|authorization|credential", re.I
)
_MAYBE_SECRETS = re.compile(r"key|token|pass|pwd|auth|jwt|cookie|header|dsn|cert|login|session", re.I)


class _Overlaid(dict[Any, Any]):
    """Entries of which some took the place of the graph's own, which a worker must then not fall back on."""

    overriding: frozenset[Any]


def overlaid(own: Mapping[Any, Any], given: Mapping[Any, Any]) -> dict[Any, Any]:
    """A call's entries over a graph's. A worker's own entry stands in for one that was not logged."""
    shared = own.keys() & given.keys()
    if not shared:
        return {**own, **given}
    entries = _Overlaid(
        {**own, **given, **{name: own[name] for name in shared if is_replaceable(given[name])}}
    )
    entries.overriding = frozenset(name for name in shared if not _is_same(own[name], entries[name]))
    return entries


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _SCALARS and a == b)


def loggable(config: Mapping[str, Any]) -> dict[str, Stored]:
    kept: dict[str, Any] = {
        part: _entries(part, config.get(part) or {}) for part in ("configurable", "metadata")
    }
    kept |= {name: config.get(name) for name in ("recursion_limit", "max_concurrency")}
    kept["tags"] = [freeze(tag) for tag in config.get("tags") or () if type(tag) is str]
    return {name: value for name, value in kept.items() if value}


def _entries(part: str, entries: Mapping[Any, Any]) -> dict[str, Stored]:
    """Names that begin with two underscores belong to libraries, which set them anew."""
    return {
        name: _entry(part, name, value, name in getattr(entries, "overriding", ()))
        for name, value in entries.items()
        if type(name) is str and name not in _ADDRESS and not name.startswith("__")
    }


def _entry(part: str, name: str, value: Any, overrides: bool) -> Stored:
    if value is not None and _SECRET.search(name):
        why = "its name suggests a secret"
    elif type(value) in _SCALARS or _is_harmless(value, has_plain_name=not _MAYBE_SECRETS.search(name)):
        try:
            return freeze(value)
        except FoldlineError:
            why = "it cannot be stored"
    else:
        why = "a value of its type may hold a secret"
    cure = "" if overrides else ", or give it to the worker's graph by with_config()"
    return withheld(
        f"config[{part!r}][{name!r}] was not logged when this run began, since {why}. Continue the run "
        f"yourself with invoke(None, config){cure}",
        replaceable=not overrides,
    )


def _is_harmless(value: Any, has_plain_name: bool, depth: int = 0) -> bool:
    if type(value) in (list, tuple, set, frozenset):
        return depth < 2 and all(_is_harmless(item, has_plain_name, depth + 1) for item in value)
    if type(value) is str or type(value) is UUID:
        return has_plain_name and redact(str(value)) == str(value)
    return isinstance(value, _HARMLESS)


def loggable_context(context: Any, *, encrypted: bool) -> Stored:
    """For `invoke` and `stream`. A context is where programs keep their clients and keys."""
    why = "the log is not encrypted"
    if encrypted:
        try:
            return freeze(context)
        except FoldlineError:
            why = "it cannot be stored"
    return withheld(
        f"the context= of this run was not logged, since {why}. Begin the run with start(context=...), "
        "which logs it, or continue it yourself with invoke(None, config, context=...)"
    )


def as_metadata(logged: Mapping[str, Stored]) -> dict[str, Any]:
    """What a checkpoint's metadata shows of the config: as in LangGraph, its text, numbers and booleans."""
    entries = {**logged.get("configurable", {}), **logged.get("metadata", {})}
    return {name: value for name, value in entries.items() if type(value) in _SCALARS}
