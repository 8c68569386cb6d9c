"""`signal` and `result`."""

import re
from datetime import timedelta
from typing import Annotated

import typer

from foldline.cli.changing import AsText, report
from foldline.cli.opening import open_log
from foldline.cli.options import Actor, AsJson, LogUrl, ThreadId, duration
from foldline.cli.output import print_json
from foldline.cli.values import text_of, value_of
from foldline.kernel.concurrency import BLOCKING, finish
from foldline.kernel.errors import InvalidArgument, NotFound, StateConflict


def signal(
    thread_id: ThreadId,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name that a node receives it by.")],
    value: Annotated[
        str | None, typer.Argument(metavar="VALUE", help="JSON, plain text, @file, or - for stdin.")
    ] = None,
    id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="A signal with this id is taken only once.")
    ] = None,
    create: Annotated[bool, typer.Option("--create", help="Keep it for a thread not yet started.")] = False,
    text: AsText = False,
    url: LogUrl = None,
    actor: Actor = None,
    json: AsJson = False,
) -> None:
    """Send a signal to a thread."""
    for word in (thread_id, name, "" if text else value or ""):  # unknown options are let through, for -5
        if re.match("--?[A-Za-z]", word):
            raise InvalidArgument(f"there is no option {word}; if that is the value, add --text")
    given = value if text or value is None else value_of(text_of(value))
    with open_log(url) as log:
        try:
            new = log.signal(thread_id, name, given, id=id, actor=actor, create=create)
        except NotFound as error:
            raise NotFound(f"{error}. If it is yet to be started, add --create") from None
        report(log, thread_id, "signalled" if new else "signalled before", json, duplicate=not new)


def result(
    thread_id: ThreadId,
    timeout: Annotated[
        timedelta | None,
        typer.Option(
            "--timeout", parser=duration, metavar="DURATION", help="Give up after this, such as 30s."
        ),
    ] = None,
    url: LogUrl = None,
    json: AsJson = False,
) -> None:
    """Wait for a thread to end, and print its final values. Fails if it has none."""
    from foldline._results import outcome

    with open_log(url) as log:
        found = finish(outcome(log.event_store, BLOCKING, thread_id, timeout))
    if json:
        print_json(found)
    elif found.error is None:
        print_json(found.values)
    if found.error is not None:
        raise StateConflict(found.error)
