import re
import signal
import socket
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest
from command import foldline, foldline_json, in_process, running
from flows import chain, thread
from servers.process import free_port

import foldline as package


def test_version_and_completion():
    assert foldline("--version").stdout == f"foldline {package.__version__}\n"
    words = {"COMP_WORDS": "foldline re", "COMP_CWORD": "1", "_FOLDLINE_COMPLETE": "complete_bash"}
    assert {"resolve", "retry"} <= set(foldline(**words).stdout.split())
    words |= {"COMP_WORDS": "foldline list --status in", "COMP_CWORD": "3"}
    assert foldline(**words).stdout.split() == ["in_doubt"]


def test_the_manual_has_every_command():
    words = {"COMP_WORDS": "foldline ", "COMP_CWORD": "1", "_FOLDLINE_COMPLETE": "complete_bash"}
    commands = foldline(**words).stdout.split()
    manual = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    shown = foldline("--help").stdout
    assert "audit" in commands
    assert [name for name in commands if f"| `{name}" not in manual or name not in shown] == []


def test_a_mistyped_command_gets_a_suggestion():
    assert "'list'" in foldline("lsit", code=2).stderr


@pytest.mark.parametrize("command", [["list"], ["cancel", "t"], ["serve"]])
def test_a_log_is_never_created(tmp_path, command):
    assert "no log at" in foldline(*command, "--log", f"sqlite:///{tmp_path}/typo.db", code=4).stderr
    assert list(tmp_path.iterdir()) == []


def test_a_missing_or_unfit_log(tmp_path):
    assert "FOLDLINE_LOG" in foldline("list", code=2).stderr
    (tmp_path / "notes").write_text("not a database " * 100)
    foldline("list", "--log", f"sqlite:///{tmp_path}/notes", code=4)


def test_no_password_is_printed():
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        url = f"postgresql://app:hunter2@127.0.0.1:{refusing.getsockname()[1]}/db"
        runs = [
            foldline("list", "--log", url, code=4),
            foldline("list", url, code=2),
            foldline("list", "--log", url.replace("postgresql", "postgersql"), code=2),
            foldline("list", "--help", FOLDLINE_LOG=url),
        ]
    assert ["app:***@" in done.stderr for done in runs] == [True, True, True, False]
    assert not any("hunter2" in done.stdout + done.stderr for done in runs)


def test_the_key_comes_from_the_environment(fresh_url):
    def seven(state):
        return {"n": 7}

    url, key = fresh_url("sqlite"), foldline("keygen").stdout.strip()
    with package.connect(url, key=key) as log:
        chain(log, seven).invoke({}, thread())
    foldline("show", "t", "--log", url, code=4)
    assert foldline_json("show", "t", "--log", url, FOLDLINE_KEY=key)["values"]["n"] == 7


def test_serve_prints_a_link_and_wants_its_token(fresh_url):
    url = fresh_url("sqlite")
    package.connect(url).close()
    with running("serve", "--port", 0, "--log", url) as process:
        port, token = re.search(r"127.0.0.1:(\d+)/\?token=(\S+)", process.stdout.readline()).groups()
        for headers, status in (({}, 401), ({"Authorization": f"Bearer {token}"}, 200)):
            connection = HTTPConnection("127.0.0.1", int(port))
            connection.request("GET", "/api/threads", headers=headers)
            assert connection.getresponse().status == status
            connection.close()
        assert "another port" in foldline("serve", "--port", port, "--log", url, code=2).stderr
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (0, "")


def test_the_log_may_be_named_before_the_command(fresh_url):
    with package.connect(fresh_url("sqlite")) as log:
        chain(log, lambda state: None).invoke({}, thread("order-7"))
    assert "order-7" in in_process("--log", log.url, "list")
    assert "order-7" in in_process(f"--log={log.url}", "show", "order-7")


APP = """
from typing import TypedDict
from foldline import START, StateGraph, connect
builder = StateGraph(TypedDict("State", {"n": int})).add_node("step", lambda state: {})
graph = builder.add_edge(START, "step").compile(connect(%r), name=__name__)
"""


def test_serve_takes_graphs_that_each_opened_the_same_log(fresh_url, tmp_path):
    url = fresh_url("sqlite")
    apps = [tmp_path / "orders.py", tmp_path / "refunds.py"]
    for app in apps:
        app.write_text(APP % url)
    with running("serve", *apps, "--port", 0) as process:
        port, token = re.search(r"127.0.0.1:(\d+)/\?token=(\S+)", process.stdout.readline()).groups()
        with closing(HTTPConnection("127.0.0.1", int(port))) as connection:
            body = '{"graph": "refunds", "input": {"n": 1}, "thread_id": "t"}'
            connection.request("POST", "/api/threads", body, {"Authorization": f"Bearer {token}"})
            assert connection.getresponse().status == 202
    assert foldline_json("show", "t", "--log", url)["graph"] == "refunds"


def test_a_workers_metrics_count_graphs_that_each_opened_the_same_log(fresh_url, tmp_path):
    url, port, names, page = fresh_url("sqlite"), free_port(), ("orders", "refunds"), ""
    with package.connect(url) as log:
        for name in names:
            (tmp_path / f"{name}.py").write_text(APP % url)
            chain(log, step, name=name).start({"n": 1}, thread(name))
    wanted = [f'foldline_steps_total{{graph="{name}"}}' for name in names]
    with running("worker", *tmp_path.glob("*.py"), "--metrics-port", port) as process:
        while not all(line in page for line in wanted):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
            with suppress(ConnectionError), closing(HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("GET", "/metrics")
                page = connection.getresponse().read().decode()


def step(state):
    return {}


@pytest.mark.parametrize("number", [10**30, -(10**30)])
@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("list --limit={}", 2),
        ("list --older-than={}s", 2),
        ("stats --largest={}", 2),
        ("serve --port={}", 2),
        ("show t --at={}", 3),
        ("prune --archive=x --older-than={}d", 2),
        ("worker app:graph --metrics-port={}", 2),
        ("tail --no-follow --after={}", 2),
    ],
)
def test_a_number_out_of_range_is_refused_in_words(fresh_url, command, code, number):
    with package.connect(url := fresh_url("sqlite")) as log:
        chain(log, lambda state: {}).invoke({}, thread())
    assert "error: " in in_process(*command.format(number).split(), "--log", url, code=code)
