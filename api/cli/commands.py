"""The table of commands, of which only the one that runs is imported."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import takewhile
from typing import Annotated, Any

import typer

import foldline
from foldline.cli.output import say
from foldline.kernel.errors import InvalidArgument

# Under each heading of the help: the command, and its function as module:name.
_COMMANDS = {
    "Look": {
        "list": "reading:list_",
        "show": "showing:show",
        "audit": "events:audit",
        "tail": "events:tail",
        "result": "signalling:result",
        "draw": "reading:draw",
        "serve": "serving:serve",
        "demo": "serving:demo",
    },
    "Change": {name: f"changing:{name}" for name in ("start", "answer", "resolve", "retry", "cancel")}
    | {"signal": "signalling:signal"},
    "Run": {name: f"working:{name}" for name in ("worker", "check", "replay", "schedules")},
    "Queues and versions": {
        name.replace("_", "-"): f"fleet:{name}"
        for name in ("queues", "limit_queue", "versions", "hand_back", "migrate_state")
    },
    "Tokens": {
        name.replace("_", "-"): f"tokens:{name}" for name in ("create_token", "tokens", "revoke_token")
    },
    "Maintain": {
        name.rstrip("_"): f"maintenance:{name}"
        for name in ("verify", "seal", "export", "import_", "erase", "prune", "rebuild", "stats", "keygen")
    }
    | {"migrate": "migrating:migrate"},
}


def prepare(arguments: list[str]) -> Callable[[], object]:
    """Imports the command that the arguments name, and gives the call that runs it."""
    words = _command_first(arguments) or ["--help"]
    _refuse_repeated_filters(words)
    return partial(_group(words[0]).main, words, "foldline", standalone_mode=False)


def _command_first(arguments: list[str]) -> list[str]:
    """`foldline --log URL list` is `foldline list --log URL`."""
    first = "".join(arguments[:1])
    taken = 2 if first == "--log" else int(first.startswith("--log="))
    return [*arguments[taken : taken + 1], *arguments[:taken], *arguments[taken + 1 :]]


def _refuse_repeated_filters(words: list[str]) -> None:
    """The parser would keep only the last, where the user expects both to count."""
    options = [word.partition("=")[0] for word in takewhile("--".__ne__, words)]
    for option in ("--status", "--graph", "--older-than", "--error", "--queue"):
        if options.count(option) > 1:
            raise InvalidArgument(f"{option} takes one value; run the command once for each")


def _group(wanted: str) -> Any:
    """The command group. If `wanted` names a command, only that one is imported and added."""
    app = typer.Typer(
        callback=_foldline,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    every = [(heading, *command) for heading, commands in _COMMANDS.items() for command in commands.items()]
    named = [each for each in every if each[1] == wanted]
    for heading, name, target in named if named or wanted == "--version" else every:
        module, _, function = target.partition(":")
        command = getattr(import_module(f"{__package__}.{module}"), function)
        if name in ("retry", "cancel", "answer", "signal", "erase"):
            command = import_module(f"{__package__}.bulk").with_filter(name, command)
        settings = {"ignore_unknown_options": name in ("answer", "signal")}  # whose value may be -5
        app.command(name, rich_help_panel=heading, context_settings=settings)(command)
    group = typer.main.get_command(app)
    for each in (group, *getattr(group, "commands", {}).values()):
        for flag in (param for param in each.params if getattr(param, "is_flag", False)):
            flag.metavar = ""  # or the help would show <bool>, as if a flag took a value
    return group


def _print_version(asked: bool) -> None:
    if asked:
        say(f"foldline {foldline.__version__}")
        raise typer.Exit


def _foldline(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Look at the threads in a log, clear the stuck ones, and run workers. Try: foldline demo"""
