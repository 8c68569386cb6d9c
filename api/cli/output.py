"""What commands print. Results go to stdout and remarks to stderr, and users' text stays text in both."""

import dataclasses
import io
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from enum import IntEnum
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import msgspec
import typer
from rich.cells import cell_len

# What could move the cursor, start a line or reorder one: controls, separators and bidi overrides.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {
    **dict.fromkeys(("in_doubt", "failed"), "red"),
    **dict.fromkeys(("waiting", "compensating"), "yellow"),
    **dict.fromkeys(("ready", "running"), "cyan"),
    **dict.fromkeys(("done", "completed"), "green"),
}
_ROWS_AT_ONCE = 500


class Code(IntEnum):
    """A command's exit code."""

    OK = 0
    REFUSED = 1  # or a check found a fault
    USAGE = 2
    NOT_FOUND = 3
    NO_LOG = 4
    BUG = 70
    INTERRUPTED = 130
    PIPE_CLOSED = 141


class Styled(NamedTuple):
    """Text that a terminal shows in a rich style, such as "bold" or "red"."""

    text: str
    style: str


def prepare_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def printable(text: str) -> str:
    """The text on one line, with control characters written as escapes."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def write(text: str) -> None:
    """Puts text on stdout as it is. A closed pipe ends the command quietly."""
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        raise typer.Exit(Code.PIPE_CLOSED) from None


def write_utf8(lines: Iterable[str]) -> None:
    """For a file format, whose encoding and line endings must not depend on the terminal."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    for line in lines:
        write(line)


def say(*parts: object) -> None:
    """Prints the parts as one line, however narrow the terminal."""
    write("".join(_painted(part, _cell(part)) for part in parts) + "\n")


def note(text: str) -> None:
    """A remark on stderr, where it stays out of a pipe."""
    print(printable(text), file=sys.stderr, flush=True)


def status(name: str) -> Styled:
    return Styled(name, _COLOURS.get(name, ""))


def _painted(part: object, text: str) -> str:
    if not isinstance(part, Styled) or not part.style or not sys.stdout.isatty():
        return text
    from rich import get_console
    from rich.text import Text

    console = get_console()
    with console.capture() as captured:
        console.print(Text(text, part.style), end="", soft_wrap=True)
    return captured.get()


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return value.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")[:-3] + "Z"
    return "-" if value is None else printable(value.text if isinstance(value, Styled) else str(value))


class Table:
    """Columns for rows that may come over time. A row is one line, never wrapped or cut.

    Rich's tables need all rows first, and fit themselves to the terminal, which breaks `grep`.
    """

    def __init__(self, headers: Sequence[str] = (), *, indent: str = "", widths: Sequence[int] = ()) -> None:
        self._unprinted = [[Styled(header.upper(), "bold") for header in headers]] if headers else []
        self._widths = list(widths)
        self._indent = indent

    def add(self, rows: Iterable[Sequence[object]]) -> int:
        count, remaining = 0, iter(rows)
        while page := list(islice(remaining, _ROWS_AT_ONCE)):
            count += len(page)
            self._print([*self._unprinted, *page])
            self._unprinted = []
        return count

    def _print(self, rows: list[Sequence[object]]) -> None:
        texts = [[_cell(value) for value in row] for row in rows]
        sizes = [[cell_len(text) for text in row] for row in texts]
        self._widths = [max(column) for column in zip_longest(self._widths, *sizes, fillvalue=0)]
        lines = (
            "  ".join(
                _painted(value, text) + " " * (width - size)
                for value, text, size, width in zip(*row, self._widths, strict=False)
            )
            for row in zip(rows, texts, sizes, strict=True)
        )
        write("".join(f"{self._indent}{line}".rstrip(" ") + "\n" for line in lines))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, indent: str = "") -> int:
    """Prints the rows as they come, and gives their number. Without rows it prints nothing."""
    return Table(headers, indent=indent).add(rows)


def as_json(value: object, *, indent: int | None = None) -> str:
    """Dataclasses and Structs become objects, times ISO 8601, bytes hex and spans seconds."""
    text = json.dumps(value, default=_json_form, ensure_ascii=not _stdout_is_utf8(), indent=indent)
    return _UNSAFE.sub(lambda found: "\n" if found[0] == "\n" else f"\\u{ord(found[0]):04x}", text)


def _stdout_is_utf8() -> bool:
    return (sys.stdout.encoding or "").lower() == "utf-8"


def _json_form(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.hex() if isinstance(value, bytes) else msgspec.to_builtins(value)


def print_json(value: object) -> None:
    write(as_json(value, indent=2) + "\n")


def print_json_array(items: Iterable[object]) -> None:
    """One JSON array, printed as its items come, an item on each line."""
    opening = "["
    for item in items:
        write(f"{opening}\n  {as_json(item)}")
        opening = ","
    write("[]\n" if opening == "[" else "\n]\n")


def brief(value: object, most: int = 200) -> str:
    """A value as JSON on one line, cut if it is long."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= most else f"{text[:most]}... ({len(text):,} characters; --json has all)"


def quantity(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def span(duration: timedelta) -> str:
    """A length of time in its two largest units, such as 3h 20m."""
    days, rest = divmod(max(int(duration.total_seconds()), 0), 86400)
    parts = [f"{days}d", f"{rest // 3600}h", f"{rest // 60 % 60}m", f"{rest % 60}s"]
    first = next((index for index, part in enumerate(parts) if part[0] != "0"), 3)
    return " ".join(part for part in parts[first : first + 2] if part[0] != "0") or "0s"


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int | None], None] | None]:
    """For `progress=`. The bar is on stderr, only on a terminal, and goes when the work ends."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(
        *columns, TimeRemainingColumn(), console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:

        def show(stage: str, done: int, total: int | None) -> None:
            if not bar.tasks or bar.tasks[0].description != stage:
                for task in bar.task_ids:
                    bar.remove_task(task)
                bar.add_task(stage, total=total)
            bar.update(bar.task_ids[0], completed=done)

        yield show


def limits_of(queue: Any) -> str:
    """Of anything that has a queue's three limits as attributes."""
    limits = {"concurrency": queue.concurrency, "per key": queue.per_key, "rate": queue.rate}
    return ", ".join(f"{name} {limit or 'unlimited'}" for name, limit in limits.items())
