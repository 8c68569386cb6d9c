import io
import json
import os
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from servers.process import unavailable

RELEASE = "c9b4a76"  # version 0.2.0, which writes format 1
HERE = Path(__file__).parent


class Released:
    """Runs `programs.py` under the released version."""

    def __init__(self, site):
        self._env = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), str(HERE.parent)])}

    @contextmanager
    def process(self, url):
        """Yields `ask(function name, *arguments)`, which calls that function of `programs` on the log."""
        command = [sys.executable, "-c", "from format.programs import serve; serve()", url]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=self._env, text=True, **pipes) as child:

            def ask(*request):
                print(json.dumps(request), file=child.stdin, flush=True)
                return json.loads(child.stdout.readline())

            try:
                assert ask("stored_format") == 1
                yield ask
            except BaseException:
                child.kill()
                raise
        assert child.returncode == 0


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    folders = ["kernel", "projections", "adapters"]
    command = ["git", "archive", RELEASE, "api", *folders]
    try:
        archive = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        unavailable(f"version 0.2.0 is taken from commit {RELEASE}, which this checkout lacks")
    site = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(site, filter="data")
    package = (site / "api").rename(site / "foldline")
    for folder in folders:
        (site / folder).rename(package / folder)
    return Released(site)
