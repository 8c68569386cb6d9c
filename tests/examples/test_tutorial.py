"""Follows docs/tutorial.md in an empty folder: writes its files, applies its diffs and runs its commands.

Under a command stand lines that it must print, in that order. In them, `...` is any text.
"""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from command import environment
from servers.process import free_port

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
BLOCK = re.compile(r'^```(python|diff|console)(?: title="(.+)")?\n((?s:.*?))^```', re.M)


def patch(file, diff):
    text = file.read_text()
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    file.write_text(text)


def run(command, expected, folder, variables, stack):
    options = {"shell": True, "cwd": folder, "env": variables, "start_new_session": True}
    if exported := re.fullmatch(r"export (\w+)=(\S+)", command):
        variables[exported[1]] = exported[2]
    elif command.endswith("&"):
        server = stack.enter_context(subprocess.Popen(command[:-1], **options))
        stack.callback(os.killpg, server.pid, signal.SIGKILL)
    else:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
        if expected == ["Killed"]:  # only an interactive shell is sure to say so
            assert done.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL), done.stdout
            return
        assert done.returncode == "".join(expected).startswith("error:"), f"{command}\n{done.stdout}"
        if command.startswith("cat "):
            assert done.stdout.splitlines() == expected
        printed = iter(done.stdout.splitlines())
        for line in expected:
            pattern = ".*".join(re.escape(part.strip()) for part in line.split("..."))
            assert any(re.fullmatch(pattern, each.strip()) for each in printed), f"{line}\n{done.stdout}"


def test_each_step_does_what_the_tutorial_says(tmp_path):
    variables = environment(
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", NO_PROXY="localhost"
    )
    page = PAGE.read_text().replace("8000", str(free_port()))
    with ExitStack() as stack:
        for kind, file, text in BLOCK.findall(page):
            if kind == "python":
                (tmp_path / file).write_text(text)
            elif kind == "diff":
                patch(tmp_path / file, text)
            else:
                for step in re.split(r"^\$ ", text, flags=re.M)[1:]:
                    command, *expected = step.splitlines()
                    run(command, expected, tmp_path, variables, stack)
    assert sorted(file.name for file in tmp_path.glob("*.py")) == sorted({*re.findall('title="(.+)"', page)})
    assert len(list(tmp_path.glob("bank/*"))) == 1
