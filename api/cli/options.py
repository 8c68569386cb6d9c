"""The options that commands share, as annotations for their parameters."""

import getpass
import os
import re
from datetime import timedelta
from typing import Annotated

import typer

MAX_COUNT = 10**9
"""The upper bound of an option that counts things, well within what Python and SQL take as a limit."""

_UNITS = {
    **dict.fromkeys(("ms",), "milliseconds"),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), "seconds"),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), "minutes"),
    **dict.fromkeys(("h", "H", "hr", "hrs", "hour", "hours"), "hours"),
    **dict.fromkeys(("d", "D", "day", "days"), "days"),
    **dict.fromkeys(("w", "W", "week", "weeks"), "weeks"),
}
_PART = r"([0-9]+(?:\.[0-9]+)?) *([A-Za-z]+) *"


def duration(text: str | timedelta) -> timedelta:
    """Reads 90s, 15m, 1h30m, 1.5h or "7 days". A bare number is refused, since its unit would be a guess."""
    if isinstance(text, timedelta):
        return text
    parts = re.findall(_PART, text) if re.fullmatch(f" *(?:{_PART})+", text) else []
    if text != "0" and (not parts or any(unit not in _UNITS for _, unit in parts)):
        raise typer.BadParameter(f"{text!r} is no duration: write one like 90s, 15m, 1h30m, 7d or 2w")
    try:
        return sum((timedelta(**{_UNITS[unit]: float(number)}) for number, unit in parts), timedelta())
    except OverflowError:
        raise typer.BadParameter(f"{text!r} is too long a time") from None


def _or_os_user(actor: str | None) -> str:
    if actor is not None:
        return actor
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"


LogUrl = Annotated[
    str | None,
    typer.Option("--log", envvar="FOLDLINE_LOG", metavar="URL", help="The log, such as sqlite:///orders.db."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Actor = Annotated[
    str | None,
    typer.Option(
        "--actor",
        envvar="FOLDLINE_ACTOR",
        metavar="NAME",
        callback=_or_os_user,
        help="Who makes the change. By default, your user name.",
    ),
]
Roles = Annotated[
    list[str] | None, typer.Option("--role", metavar="ROLE", help="A role for approvals. It can be repeated.")
]
Comment = Annotated[str | None, typer.Option("--comment", metavar="TEXT", help="Why, for the audit.")]
OlderThan = Annotated[
    timedelta | None,
    typer.Option(
        "--older-than",
        parser=duration,
        metavar="DURATION",
        help="Only threads that have had their status for this long, such as 1h or 7d.",
    ),
]
Where = Annotated[
    list[str] | None,
    typer.Option(
        "--where",
        metavar="TEST",
        help="Only threads with this value: customer=c1, 'amount>=1000', a JSON object or @file. Repeatable.",
    ),
]
ErrorText = Annotated[
    str | None,
    typer.Option("--error", metavar="TEXT", help="Only threads whose error's type or message has this text."),
]
GraphName = Annotated[str | None, typer.Option("--graph", metavar="NAME", help="Only this graph's threads.")]
QueueName = Annotated[
    str | None, typer.Option("--queue", metavar="NAME", help="Only the unfinished runs of this queue.")
]
ThreadId = Annotated[str, typer.Argument(metavar="THREAD", help="The thread's id.")]
