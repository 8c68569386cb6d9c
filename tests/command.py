"""The real `foldline` command, for tests to run."""

import io
import json
import os
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import pytest

from foldline.cli import main

COMMAND = [sys.executable, "-m", "foldline"]


def environment(**more):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("FOLDLINE_")}
    return kept | {"PYTHONUTF8": "1"} | more


def foldline(*arguments, code=0, input=b"", cwd=None, **variables):
    """Runs it to its end, which must be `code` and without a traceback."""
    command = [*COMMAND, *map(str, arguments)]
    done = subprocess.run(command, input=input, capture_output=True, cwd=cwd, env=environment(**variables))
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert (done.returncode, "Traceback" in done.stderr) == (code, False), done.stderr
    return done


def foldline_json(*arguments, **options):
    return json.loads(foldline(*arguments, "--json", **options).stdout)


def in_process(*arguments, code=0):
    """The same entry point in this interpreter, for variations on a command. Gives all that it prints."""
    printed = io.StringIO()
    with redirect_stdout(printed), redirect_stderr(printed), pytest.raises(SystemExit) as exit:
        main([*map(str, arguments)])
    assert exit.value.code == code, printed.getvalue()
    return printed.getvalue()


@contextmanager
def running(*arguments, **variables):
    """Runs it in the background, in a process group of its own."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    command = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, env=environment(**variables), start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()
