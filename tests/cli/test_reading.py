import csv
import io
import json
import os
import pty
import re
import signal
import subprocess
from contextlib import suppress
from datetime import timedelta

import pytest
from command import COMMAND, environment, foldline, foldline_json, in_process, running
from flows import State, chain, thread

from foldline import START, Command, StateGraph, connect, effect, interrupt
from foldline.cli.options import duration

MARKUP = "[bold red]好[/] \x1b[2J\nsecond\u202e line"
FORMULA = '=HYPERLINK("x");@SUM(1)'


@effect(key=lambda request_id: f"{request_id}:pay", compensate=lambda result, request_id: None)
def charge(request_id):
    return {"id": "ch_1"}


def approve(state):
    return {"value": interrupt({"note": MARKUP}, name="manager")}


def pay(state):
    return {"n": 7, "seen": [charge(state["request_id"])]}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    url = f"sqlite:///{tmp_path_factory.mktemp('cli')}/log.db"
    with connect(url) as log:
        graph = chain(log, approve, pay, name="orders")
        for thread_id, actor, comment in (("order:1", "李", MARKUP), ("[b]订单", "+li", FORMULA)):
            asked = graph.invoke({"request_id": f"req-{thread_id[-1]}"}, thread(thread_id))["__interrupt__"]
            graph.invoke(Command(resume={asked[0].id: "ok"}, actor=actor, comment=comment), thread(thread_id))
        graph.invoke({"request_id": "req-3", "value": MARKUP}, thread("open"))
        chain(log, pay, name="refunds").start({"request_id": "req-4"}, thread("queued"))
    return url


def ids(url, *options):
    return [row["thread_id"] for row in json.loads(in_process("list", "--json", "--log", url, *options))]


def test_list_puts_the_latest_first_and_says_when_there_is_more(url):
    done = foldline("list", "-n", 3, FOLDLINE_LOG=url)
    rows = [line.split()[:2] for line in done.stdout.splitlines()]
    assert rows == [["THREAD", "STATUS"], ["queued", "ready"], ["open", "waiting"], ["[b]订单", "done"]]
    assert "--limit" in done.stderr
    assert foldline("list", "-n", 4, "--log", url).stderr == ""


def test_list_filters(url):
    assert ids(url, "--status", "done", "--oldest-first") == ["order:1", "[b]订单"]
    assert ids(url, "--graph", "refunds", "--older-than", "1ms") == ["queued"]
    assert ids(url, "--older-than", "1h") == []
    assert "in_doubt" in foldline("list", "--log", url, "--status", "stuck", code=2).stderr
    assert "1h30m" in foldline("list", "--log", url, "--older-than", "5", code=2).stderr


@pytest.mark.parametrize(("text", "seconds"), [("1h30m", 5400), ("1.5h", 5400), ("2 days", 172800), ("0", 0)])
def test_durations(text, seconds):
    assert duration(text) == timedelta(seconds=seconds)


def test_show_keeps_text_as_text_and_gives_the_command_to_answer(url):
    shown = foldline("show", "open", "--log", url).stdout
    assert "[bold red]好[/]" in shown
    assert not re.search("[\x1b\u202e]", shown)
    details = foldline_json("show", "open", "--log", url)
    assert details["values"]["value"] == MARKUP
    assert f"foldline answer open {details['interrupts'][0]['id']} VALUE" in shown


def test_show_at_a_checkpoint(url):
    checkpoints = foldline_json("show", "order:1", "--checkpoints", "--log", url)
    assert [each["next"] for each in checkpoints] == [[START], ["approve"], ["pay"], []]
    then = foldline_json("show", "order:1", "--at", checkpoints[2]["checkpoint"], "--log", url)
    assert then["values"] == {"request_id": "req-1", "value": "ok", "seen": []}
    assert "1 to 4" in in_process("show", "order:1", "--at", 9, "--log", url, code=3)


def test_a_checkpoint_from_the_audit_may_be_a_subgraphs(fresh_url):
    url = fresh_url("sqlite")
    with connect(url) as log:
        outer = StateGraph(State).add_node("inner", chain(None, approve)).add_edge(START, "inner")
        outer.compile(checkpointer=log).invoke({"n": 1}, thread())
        number = next(event.checkpoint for event in log.audit("t") if event.type == "Interrupted")
    assert re.search(r"next +approve", foldline("show", "t", "--at", number, "--log", url).stdout)
    assert "inner:approve" in foldline_json("draw", "t", "--log", url)["taken"]


def test_audit_is_one_line_per_event_with_every_column(url):
    with connect(url) as log:
        events = log.audit("req-1")
    lines = foldline("audit", "req-1", "--log", url, COLUMNS="20").stdout.splitlines()
    for line, event in zip(lines, events, strict=True):
        columns = (event.node, event.type, event.key, event.checkpoint, event.actor, event.compensation)
        assert line.split()[1:7] == [column or "-" for column in columns]
        assert line.startswith(event.at.isoformat()[:19])
    assert r"[bold red]好[/] \x1b[2J\nsecond\u202e line" in lines[2]
    assert foldline_json("audit", "req-1", "--log", url)[2]["comment"] == MARKUP


def on_a_terminal(*arguments, columns):
    ours, theirs = pty.openpty()
    variables, shown = environment(COLUMNS=str(columns), TERM="xterm", NO_COLOR=""), b""
    with subprocess.Popen([*COMMAND, *arguments], stdout=theirs, stderr=theirs, env=variables):
        os.close(theirs)
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    return shown


def test_long_work_has_a_progress_bar_only_on_a_terminal(url):
    assert "━" in on_a_terminal("verify", "--log", url, columns=80).decode()
    assert "━" not in in_process("verify", "--log", url)


def test_audit_on_a_narrow_terminal_has_colour_and_a_header_and_does_not_wrap(url):
    shown = on_a_terminal("audit", "req-1", "--log", url, columns=20)
    with connect(url) as log:
        assert len(shown.splitlines()) == len(log.audit("req-1")) + 1
    assert b"\x1b[32mResumed" in shown
    assert b"[bold red]" in shown
    assert b"\x1b[2J" not in shown


def test_audit_as_csv_holds_no_formula(url):
    text = foldline("audit", "req-单", "--csv", "--log", url, PYTHONIOENCODING="ascii").stdout
    assert text.startswith("\ufeff")
    resumed = list(csv.DictReader(io.StringIO(text[1:])))[2]
    assert (resumed["thread_id"], resumed["actor"]) == ("[b]订单", "'+li")
    for delimiter in ",;":
        cells = [cell for row in csv.reader(io.StringIO(text), delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]


def test_an_unknown_request_or_thread_is_an_error(url):
    assert foldline("audit", "req-9", "--log", url, code=3).stdout == ""
    assert "req-1" in in_process("audit", "order:1", "--log", url, code=3)
    assert "no thread nope" in in_process("show", "nope", "--log", url, code=3)
    assert "no thread order:9" in in_process("draw", "order:9", "--log", url, code=3)


def test_draw_marks_the_path_taken(url):
    assert "class __start__,approve taken;" in foldline("draw", "open", "--log", url).stdout
    assert foldline_json("draw", "order:1", "--log", url)["taken"] == [START, "approve", "pay", "__end__"]


def test_tail_follows_new_events_and_goes_on_from_a_cursor(fresh_url):
    url = fresh_url("sqlite")
    with connect(url) as log:
        graph = chain(log, approve)
        graph.invoke({}, thread("earlier"))
        with running("tail", "--json", "--log", url) as process:
            assert "Waiting" in process.stderr.readline()
            graph.invoke({}, thread("later"))
            first = json.loads(process.stdout.readline())
            process.send_signal(signal.SIGINT)
            assert (process.wait(), process.stderr.read()) == (130, "")
    assert (first["thread_id"], first["type"]) == ("later", "RunStarted")
    rest = foldline("tail", "--no-follow", "--after", first["cursor"], "--log", url).stdout
    assert [line.split()[1:4] for line in rest.splitlines()] == [["later", "approve", "Interrupted"]]


def test_a_closed_pipe_is_quiet(url):
    with running("tail", "--from-start", "--log", url) as process:
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (141, "")


def test_a_log_on_postgresql(postgres_url):
    assert "no log" in foldline("list", "--log", postgres_url, code=4).stderr
    with connect(postgres_url) as log:
        chain(log, approve).invoke({}, thread())
    assert foldline_json("answer", "t", "manager", "ok", "--log", postgres_url)["status"] == "ready"
