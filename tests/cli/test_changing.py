import enum
import getpass
import json
from decimal import Decimal

import pytest
from command import foldline, foldline_json, in_process
from flows import Declined, State, chain, thread

from foldline import START, EffectInDoubt, Send, StateGraph, connect, effect, interrupt

APP = """
from typing import TypedDict
from foldline import START, StateGraph, connect

class Order(TypedDict, total=False):
    request_id: str
    amount: int

print("loading")
builder = StateGraph(Order).add_node("double", lambda order: {"amount": 2 * order["amount"]})
builder.add_edge(START, "double")
graph = builder.compile(checkpointer=connect(URL), name="orders")
bare = builder.compile(name="bare")
"""


class Verdict(enum.Enum):
    GO = "go ahead"
    STOP = "stop"


@pytest.fixture
def log(fresh_url):
    with connect(fresh_url("sqlite")) as opened:
        yield opened


def asking(log, **question):
    def ask(state):
        return {"value": interrupt("?", name="q", **question)}

    graph = chain(log, ask)
    graph.invoke({}, thread())
    return graph


def last(log, kind, request="t"):
    return [event for event in log.audit(request) if event.type == kind][-1]


def test_an_answer_is_signed_and_given_once(log):
    graph = asking(log, choices=["approved", "rejected"])
    id = log.thread("t").interrupts[0].id
    assert "approved" in in_process("answer", "t", "q", "maybe", "--log", log.url, code=1)
    assert "Open: q" in in_process("answer", "t", "boss", "approved", "--log", log.url, code=3)
    done = foldline("answer", "t", id, "approved", "--actor", "李", "--comment", "好", "--log", log.url)
    assert "ready" in done.stdout
    assert graph.invoke(None, thread())["value"] == "approved"
    assert (
        foldline_json("answer", "t", "q", "approved", "--actor", "李", "--log", log.url)["status"] == "done"
    )
    assert "by 李" in in_process("answer", "t", "q", "approved", "--actor", "wu", "--log", log.url, code=1)
    assert "by 李" in in_process("answer", "t", "q", "rejected", "--log", log.url, code=1)
    assert (last(log, "Resumed").actor, last(log, "Resumed").comment) == ("李", "好")


@pytest.mark.parametrize(
    ("question", "typed", "meant"),
    [
        ({}, ["looks good"], "looks good"),
        ({}, ['{"ok": true, "名": [1.5]}'], {"ok": True, "名": [1.5]}),
        ({}, ["-5"], -5),
        ({}, ["007"], "007"),
        ({}, ["NaN"], "NaN"),
        ({}, ["null"], None),
        ({}, ['"42"'], "42"),
        ({}, ["42", "--text"], "42"),
        ({}, ["@li", "--text"], "@li"),
        ({"choices": ["1", "2"]}, ["1"], "1"),
        ({"choices": ["1", 1]}, ["1"], 1),
        ({"choices": ["1", 1]}, ['"1"'], "1"),
        ({"choices": [1, True]}, ["true"], True),
        ({"choices": [1.0, 2.0]}, ["1"], 1.0),
        ({"choices": [True, False]}, ["No"], False),
        ({"choices": [True, False]}, ["False"], False),
        ({"choices": ["true", "false"]}, ["true"], "true"),
        ({"choices": ["approved", "rejected"]}, ["“Approved” "], "approved"),
        ({"choices": ["@li", "@wu"]}, ["@li"], "@li"),
        ({"choices": ["[a]", "[b]"]}, ["[b]"], "[b]"),
        ({"choices": [Decimal("1.50"), Decimal(2)]}, ["1.50"], Decimal("1.50")),
        ({"choices": list(Verdict)}, ["go"], Verdict.GO),
        ({"response_schema": str}, ["12345"], "12345"),
        ({"response_schema": str}, ["[draft] fine"], "[draft] fine"),
        ({"response_schema": int}, ["12345"], 12345),
    ],
)
def test_an_answer_as_people_type_it(log, question, typed, meant):
    graph = asking(log, **question)
    in_process("answer", "t", "q", *typed, "--log", log.url)
    value = graph.invoke(None, thread())["value"]
    assert (value, type(value)) == (meant, type(meant))


@pytest.mark.parametrize(
    "typed",
    [
        "False",
        "None",
        "{'ok': 1}",
        "{ok: 1}",
        "'{\"ok\": 1}'",
        '{"a": 1, "a": 2}',
        "[1e999]",
        "--coment",
        "@absent",
    ],
)
def test_what_was_probably_not_meant_as_text_is_refused(log, typed):
    asking(log)
    in_process("answer", "t", "q", typed, "--log", log.url, code=2)
    in_process("answer", "t", "q", "[" * 100_000, "--log", log.url, code=2)
    assert log.thread("t").status == "waiting"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("saved", "meant"), [('{\r\n"名": 1}\r\n', {"名": 1}), ("同意\r\nok\r\n", "同意\nok")]
)
def test_an_answer_from_a_file(log, tmp_path, encoding, saved, meant):
    graph = asking(log)
    (tmp_path / "a").write_bytes(saved.encode(encoding))
    in_process("answer", "t", "q", f"@{tmp_path / 'a'}", "--log", log.url)
    assert graph.invoke(None, thread())["value"] == meant


def test_an_answer_from_stdin(log):
    asking(log)
    command = ("answer", "t", "q", "-", "--log", log.url)
    assert "save it as UTF-8" in foldline(*command, input="同意".encode("gbk"), code=2).stderr
    assert "empty" in foldline(*command, code=2).stderr
    assert foldline_json(*command, input="同意\n".encode())["value"] == "同意"
    assert last(log, "Resumed").actor == getpass.getuser()


def test_a_name_that_two_open_questions_share_answers_neither(log):
    builder = StateGraph(State).add_node("ask", lambda n: {"seen": [interrupt(n, name="q")]})
    builder.add_conditional_edges(START, lambda state: [Send("ask", 1), Send("ask", 2)])
    asked = builder.compile(checkpointer=log).invoke({}, thread())["__interrupt__"]
    error = in_process("answer", "t", "q", "ok", "--log", log.url, code=1)
    assert {each.id for each in log.thread("t").interrupts if each.id in error} == {q.id for q in asked}


@pytest.mark.parametrize(
    ("verdict", "result", "calls"), [(["--done", '{"id": 7}'], {"id": 7}, 1), (["--not-done"], "anew", 2)]
)
def test_resolve(log, verdict, result, calls):
    made = []

    @effect(key=lambda: "k")
    def charge():
        made.append(1)
        if len(made) == 1:
            raise ConnectionError
        return "anew"

    def pay(state):
        return {"value": charge()}

    graph = chain(log, pay)
    with pytest.raises(EffectInDoubt):
        graph.invoke({}, thread())
    for mistake in ([], ["--done", "1", "--not-done"], ["--done", "--not-done"]):
        in_process("resolve", "k", *mistake, "--log", log.url, code=2)
    in_process("resolve", "other", *verdict, "--log", log.url, code=3)
    foldline("resolve", "k", *verdict, "--actor", "li", "--log", log.url)
    assert (graph.invoke(None, thread())["value"], len(made)) == (result, calls)
    assert "li" in [event.actor for event in log.audit("t")]


def test_the_command_that_show_suggests_cannot_settle_a_later_attempt(log):
    @effect(key=lambda: "k")
    def charge():
        raise ConnectionError

    def pay(state):
        charge()

    graph = chain(log, pay)
    with pytest.raises(EffectInDoubt):
        graph.invoke({}, thread())
    suggested = in_process("show", "t", "--log", log.url).splitlines()[-1].split()[1:]
    in_process(*suggested, "--log", log.url)
    with pytest.raises(EffectInDoubt):
        graph.invoke(None, thread())
    assert "attempt" in in_process(*suggested, "--log", log.url, code=1)
    assert log.thread("t").status == "in_doubt"


def test_retry_and_cancel(log):
    def fail(state):
        raise Declined

    with pytest.raises(Declined):
        chain(log, fail).invoke({}, thread())
    assert foldline_json("retry", "t", "--log", log.url, FOLDLINE_ACTOR="li")["status"] == "ready"
    assert "only a failed thread" in in_process("retry", "t", "--log", log.url, code=1)
    assert "is cancelled" in foldline("cancel", "t", "--comment", "why", "--log", log.url).stdout
    assert (last(log, "RetryRequested").actor, last(log, "CancelRequested").comment) == ("li", "why")


@pytest.fixture
def folder(log, tmp_path):
    (tmp_path / "shop_app.py").write_text(APP.replace("URL", repr(log.url)))
    return tmp_path


def test_start_logs_a_request_once(log, folder):
    order = json.dumps({"request_id": "req-1", "amount": 5})
    started = foldline_json("start", "shop_app:graph", order, "--actor", "li", cwd=folder)
    assert started == {"thread_id": "req-1", "status": "ready", "duplicate": False}
    assert foldline_json("start", f"{folder}/shop_app.py", order)["duplicate"]
    other = ("start", "shop_app:graph", '{"amount": 6}', "--request", "req-1")
    assert "other input" in foldline(*other, cwd=folder, code=1).stderr
    assert [(event.type, event.actor) for event in log.audit("req-1")] == [("RunStarted", "li")]


def test_start_on_the_log_that_is_named(log, folder, fresh_url):
    assert "--log" in foldline("start", "shop_app:bare", cwd=folder, code=2).stderr
    with connect(fresh_url("sqlite")) as other:
        done = foldline("start", "shop_app:graph", "--thread", "t", "--log", other.url, cwd=folder)
        assert "another log" in done.stderr
        assert (other.thread("t").graph, list(log.threads())) == ("orders", [])


def test_draw_a_graph_by_its_code(folder):
    assert "__start__ --> double;" in foldline("draw", "shop_app:bare", cwd=folder).stdout


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["shop_app:graph", '{"amont": 5}'], "takes no amont"),
        (["shop_app:grph"], "graph, bare"),
        (["shop_app:builder"], "not compiled"),
        (["absent:graph"], "no module absent"),
        (["broken:graph"], "broken.py:2: ZeroDivisionError"),
    ],
)
def test_start_names_a_mistake(log, folder, arguments, told):
    (folder / "broken.py").write_text("\n1 / 0")
    assert told in foldline("start", *arguments, cwd=folder, code=2).stderr
    assert list(log.threads()) == []


@pytest.mark.parametrize("first_line", ["```json", "// for the order"])
def test_an_error_in_json_quotes_its_place(first_line):
    printed = in_process("start", "app:graph", f'{first_line}\n{{"n": 1}}', code=2)
    assert f"at {first_line!r}" in printed
