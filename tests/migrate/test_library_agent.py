import json
import subprocess
import sys
from pathlib import Path


def test_an_approval_of_a_deep_agent_is_given_after_the_import(tmp_path):
    def run(side):
        command = [sys.executable, Path(__file__).parent / "deep_agent.py", side]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    assert run("old") == [["hello", ""], ["model"]]
    assert run("new") == [["hello", "", "paid", "done"], ["pay", "model"]]
