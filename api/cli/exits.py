"""How a command ends: its exit code, and its error in words, without a traceback or a password."""

import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence

import typer

from foldline.adapters.logs.urls import scrub
from foldline.cli.output import Code, note, printable
from foldline.kernel.errors import (
    FoldlineError,
    InvalidArgument,
    LimitExceeded,
    LogError,
    MissingExtra,
    NotFound,
    StateConflict,
)

_CODES: dict[type[Exception], Code] = {
    StateConflict: Code.REFUSED,
    InvalidArgument: Code.USAGE,
    LimitExceeded: Code.USAGE,
    MissingExtra: Code.USAGE,
    NotFound: Code.NOT_FOUND,
    LogError: Code.NO_LOG,
}
_URL = re.compile(r"[\w+=-]+:/")


def exit_code_of(command: Callable[[], object], arguments: Sequence[str]) -> int:
    message = ""
    try:
        outcome = command()
        return outcome if isinstance(outcome, int) else Code.OK
    except KeyboardInterrupt:
        return Code.INTERRUPTED
    except typer.Abort:
        code, message = int(Code.REFUSED), "stopped, with nothing changed"
    except typer.TyperException as error:
        code, message = error.exit_code, error.format_message()
        if context := getattr(error, "ctx", None):
            message += f"\nSee: {context.command_path} --help"
    except FoldlineError as error:
        code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), Code.REFUSED)
        message = str(error)
    except OSError as error:
        code, message = Code.REFUSED, f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except Exception:
        code, message = Code.BUG, traceback.format_exc().rstrip()
    finally:
        _flush()
    for line in _without_secrets(f"error: {message}", arguments).split("\n"):
        note(printable(line))
    return code


def _flush() -> None:
    """What cannot be written is dropped, or the interpreter would complain of it as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _without_secrets(message: str, arguments: Sequence[str]) -> str:
    """A URL may be echoed from any place in the command line, such as where a thread's id belongs."""
    for key in os.environ.get("FOLDLINE_KEY", "").replace(",", " ").split():
        message = message.replace(key, "***")
    for url in (os.environ.get("FOLDLINE_LOG", ""), *filter(_URL.match, arguments)):
        message = re.sub(r"\S.*", lambda line, url=url: scrub(line[0], url), message)  # type: ignore[misc]
    return message
