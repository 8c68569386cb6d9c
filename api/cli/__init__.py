"""The `foldline` command. Its subcommands are thin over `Log`."""

import gc
import sys
from collections.abc import Sequence
from typing import NoReturn


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    own_process = arguments is None
    given = list(sys.argv[1:] if arguments is None else arguments)
    # Imported modules live until exit, so garbage collection over them would only slow the command.
    if own_process:
        gc.disable()
    from foldline.cli import commands, exits, output

    def run() -> object:
        command = commands.prepare(given)
        if own_process:
            gc.freeze()
            gc.enable()
        return command()

    output.prepare_streams()
    sys.exit(exits.exit_code_of(run, given))
