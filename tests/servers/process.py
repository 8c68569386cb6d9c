"""Finding a server's programs and running them on loopback."""

import glob
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest


def unavailable(reason):
    if os.environ.get("CI"):
        pytest.fail(f"{reason}, and CI must test every log", pytrace=False)
    pytest.skip(reason)


def program(name):
    debian = ["/usr/sbin", *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)]
    path = shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), *debian]))
    return path or unavailable(f"{name} is not installed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def unprivileged():
    """Arguments for subprocess. PostgreSQL and PgBouncer refuse to run as root."""
    if os.geteuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


@contextmanager
def server_folder():
    """A folder that an unprivileged server can reach, with a path short enough for a socket."""
    with tempfile.TemporaryDirectory(prefix="foldline-") as folder:
        if account := unprivileged():
            os.chown(folder, account["user"], account["group"])
        yield Path(folder)


@contextmanager
def started(make):
    """Yield the server that `make(folder)` gives, running; it is killed afterwards."""
    with server_folder() as folder:
        server = make(folder)
        server.start()
        try:
            yield server
        finally:
            server.kill()


def run(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, **unprivileged())
    assert done.returncode == 0, done.stdout + done.stderr


def launch(command, folder, probe):
    """Start a server, and return its process once `probe()` no longer raises."""
    output = folder / f"{Path(command[0]).name}.out"
    with output.open("ab") as sink:
        process = subprocess.Popen(command, cwd=folder, stdout=sink, stderr=sink, **unprivileged())
    deadline = time.monotonic() + 60
    while True:
        try:
            probe()
        except Exception as error:
            if process.poll() is not None or time.monotonic() > deadline:
                process.kill()
                process.wait()
                raise AssertionError(f"{command[0]} did not start:\n{output.read_text()}") from error
            time.sleep(0.03)
        else:
            return process
