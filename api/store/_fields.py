"""Paths into an item's value, which say what a query reads: `a.b`, `a[0]`, `a[*].b`, `*`, `{a,b}`, `$`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

from foldline.kernel.errors import InvalidArgument

WHOLE: Final = ["$"]

_STEP: Final = re.compile(r"\[(?:\*|-?\d+)\]|\{[^{}]*\}|[^.\[\]{}]+")


def check_fields(paths: object) -> list[str]:
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str) for path in paths):
        raise InvalidArgument(f"the fields to index are a list of paths, such as ['text'], not {paths!r:.80}")
    for path in paths:
        if _STEP.sub("", path).strip("."):
            raise InvalidArgument(
                f"{path!r} is not a path: write it like 'a.b', 'a[0]', 'a[*].b' or '{{a,b}}'"
            )
    return list(paths)


def select(value: Any, paths: Sequence[str]) -> list[Any]:
    """The parts of a plain value that the paths lead to."""
    selected = []
    for path in paths:
        parts = [value]
        for step in _STEP.findall(path) if path != "$" else ():
            parts = [child for part in parts for child in _children(part, step)]
        selected += parts
    return [part for part in selected if part is not None]


def _children(part: Any, step: str) -> list[Any]:
    if isinstance(part, list):
        if step in ("*", "[*]"):
            return part
        return part[int(step[1:-1]) :][:1] if step[0] == "[" and int(step[1:-1]) >= -len(part) else []
    if not isinstance(part, dict):
        return []
    if step[0] == "{":
        return select(part, [path.strip() for path in step[1:-1].split(",")])
    return list(part.values()) if step == "*" else [part.get(step)]


def texts_in(parts: Iterable[Any]) -> Iterator[str]:
    """The strings and numbers within plain values, without their keys."""
    for part in parts:
        if isinstance(part, dict):
            yield from texts_in([child for key, child in part.items() if key != "$type"])
        elif isinstance(part, list):
            yield from texts_in(part)
        elif part is not None and not isinstance(part, bool):
            yield str(part)
