import json
from datetime import timedelta
from pathlib import Path

import pytest
from command import foldline as command
from command import in_process
from starlette.testclient import TestClient

import foldline
from foldline import START, StateGraph, approval, effect, receive, spawn
from foldline.errors import InvalidArgument
from foldline.schedules import schedule, schedules
from foldline.web import create_app
from search.shop import Order, found, on, orders, run


@pytest.fixture
def url(fresh_url):
    return fresh_url("sqlite")


@pytest.fixture
def sqlite(url):
    with foldline.connect(url) as log:
        yield log


def graph_of(log, node, name, search=("customer",)):
    return StateGraph(Order).add_node(name, node).add_edge(START, name).compile(log, name=name, search=search)


def ids(items):
    return [item.id for item in items]


def test_only_what_was_shown_and_still_matches_is_changed(log):
    graph = orders(log)
    for name in ("kept", "edited", "failed again", "cancelled"):
        run(graph, name, customer="c1", then="fail")
    run(graph, "other error", customer="c1", then="crash")
    run(graph, "done", customer="c1")
    before = log.feed_end()

    assert log.select(where={"customer": "c1"}).plan_retry().unaffected == 1
    plan = log.select(where={"customer": "c1"}, error="Timeout").plan_retry("li", "bank is back")
    assert ids(plan.targets) == ["kept", "edited", "failed again", "cancelled"]
    assert plan.targets[0].change == "retry after TimeoutError: the bank is slow"
    assert list(log.feed(before, everything=True)) == []

    run(graph, "late", customer="c1", then="fail")
    graph.update_state(on("edited"), {"customer": "c2"})
    with pytest.raises(TimeoutError):
        graph.invoke(None, on("failed again"))
    log.cancel("cancelled")
    seen = []
    report = plan.apply(progress=lambda *step: seen.append(step))
    assert (report.changed, ids(report.skipped)) == (["kept"], ["edited", "failed again", "cancelled"])
    assert report and seen[-1] == ("Changing", 4, 4)
    assert log.thread("late").status == "failed"
    assert [(e.actor, e.comment) for e in log.events("kept") if e.actor] == [("li", "bank is back")]
    assert plan.apply().changed == []


def test_a_plan_has_a_thread_that_changes_its_status_during_the_planning(fresh_url):
    with foldline.connect(fresh_url("memory")) as log:
        graph = orders(log)
        for number in range(150):  # more than a page
            run(graph, f"t{number}", then="fail")

        def retry_the_last(stage, done, total):
            if done == 1:
                log.retry("t149")

        assert len(log.select(graph="orders", progress=retry_the_last).plan_erase().targets) == 150


def test_a_signal_reaches_each_thread_once_across_an_interruption(log):
    graph = graph_of(log, lambda state: {"stage": receive("go").value}, "waits")
    for name in "abc":
        run(graph, name, customer="c1")

    def interrupt(stage, done, total):
        raise KeyboardInterrupt

    chosen = log.select(where={"customer": "c1"})
    with pytest.raises(KeyboardInterrupt):
        (first := chosen.plan_signal("go", "now")).apply(progress=interrupt)
    again = chosen.plan_signal("go", "now")
    assert (ids(again.targets), again.unaffected) == (["b", "c"], 1)
    assert again.apply().changed == ["b", "c"]
    assert ids(first.apply().skipped) == ["a", "b", "c"]
    assert [len(log.thread(name).signals) for name in "abc"] == [1, 1, 1]
    assert len(chosen.plan_signal("go", "now", id="second").targets) == 3


def test_an_answer_reaches_only_the_question_that_was_shown(sqlite):
    graph = graph_of(sqlite, lambda s: {"stage": foldline.interrupt(s["amount"], name="pay")}, "asks")
    for name in "ab":
        run(graph, name, customer="c1", amount=10)
    plan = sqlite.select("waiting").plan_answer("pay", "yes")
    assert [target.change for target in plan.targets] == ["answer the question 10"] * 2
    graph.update_state(on("b"), {"amount": 99999})
    graph.invoke(None, on("b"))
    report = plan.apply()
    assert (report.changed, ids(report.skipped)) == (["a"], ["b"])
    assert graph.invoke(None, on("a"))["stage"] == "yes"


def test_each_approval_keeps_its_policy(sqlite):
    def node(state):
        return {
            "stage": str(approval("pay?", name="finance", role="finance", exclude=[state["stage"]]).approved)
        }

    graph = graph_of(sqlite, node, "approves")
    run(graph, "own", stage="li")
    run(graph, "other", stage="bo")
    assert ids(sqlite.select("waiting").plan_answer("finance", True, "li").refused) == ["own", "other"]
    report = sqlite.select("waiting").plan_answer("finance", True, "li", roles=["finance"]).apply()
    assert (report.changed, ids(report.failed), bool(report)) == (["other"], ["own"], False)

    api = TestClient(create_app(sqlite, token="key"), headers={"Authorization": "Bearer key"})
    body = {
        "action": "answer",
        "filter": {"status": "waiting"},
        "name": "finance",
        "value": True,
        "actor": "x",
    }
    assert "shared token" in api.post("/api/bulk/plan", json=body).json()["refused"][0]["reason"]


def paying(log, calls):
    @effect(compensate=lambda receipt: calls.append("refund"))
    def charge():
        return "ch_1"

    def pay(state):
        charge()
        return {"stage": foldline.interrupt("ship?") if state.get("then") else "paid"}

    return graph_of(log, pay, "pays")


def test_cancel_shows_what_it_undoes_and_spares_finished_runs_unless_they_are_named(sqlite):
    graph = paying(sqlite, calls := [])
    run(graph, "open", customer="c1", then="ask")
    run(graph, "finished", customer="c1")
    plan = sqlite.select(where={"customer": "c1"}).plan_cancel()
    assert [(target.id, target.change) for target in plan.targets] == [("open", "cancel, and undo charge")]
    plan.apply()
    assert sqlite.select(where={"customer": "c1"}).plan_cancel().targets == []
    foldline.Worker(graph).run_due()
    assert calls == ["refund"]
    assert ids(sqlite.select("done").plan_cancel().targets) == ["finished"]


def test_cancel_shows_the_children_that_it_reaches(sqlite):
    child = paying(sqlite, [])

    def parent(order):
        spawn(child, {}, thread_id="paid").result()
        spawn(child, {"then": "ask"}, thread_id="open")
        spawn(child, {}, thread_id="kept", on_cancel="keep")
        receive("go")

    graph = graph_of(sqlite, parent, "parent")
    run(graph, "order")
    foldline.Worker(graph, child).run_due()
    plans = (sqlite.select(graph="parent").plan_cancel(compensate=each) for each in (True, False))
    assert [plan.targets[0].change for plan in plans] == [
        "cancel; also cancel and undo its children paid, open",
        "cancel; also stop its children open",
    ]


def test_erasing_a_customer_reaches_children_signals_schedules_and_the_index(sqlite):
    log, who = sqlite, "ann@example.org"

    child = (
        StateGraph(dict).add_node("ship", lambda s: s).add_edge(START, "ship").compile(log, name="shipping")
    )

    def node(state):
        spawn(child, {"address": state["customer"]}, thread_id=f"parcel of {state['amount']}")
        return {"stage": receive("paid").value}

    graph = graph_of(log, node, "shop")
    for number, customer in enumerate([who, "bob@example.org"]):
        run(graph, f"order {number}", customer=customer, amount=number)
        log.signal(f"order {number}", "note", f"call {customer}")
        log.signal(f"unstarted {number}", "paid", {"customer": customer})
        schedule(graph, f"monthly {number}", {"customer": customer}, every=timedelta(days=30))
    graph.start({"customer": who}, on("never ran"))
    log.cancel("never ran")
    log.rebuild(search=["customer"])  # a state of no schema may have any key

    plan = log.select(where={"customer": who}).plan_erase("dpo")
    assert ids(plan.targets) == ["monthly 0", "unstarted 0", "order 0", "never ran"]
    assert plan.apply().changed == ["monthly 0", "unstarted 0", "order 0", "parcel of 0", "never ran"]
    assert [each.name for each in schedules(log)] == ["monthly 1"]
    assert found(log, where={"customer": who}) == []
    assert log.verify().problems == []
    stored = b"".join(file.read_bytes() for file in Path(log.url.removeprefix("sqlite:///")).parent.iterdir())
    assert b"bob@example.org" in stored and who.encode() not in stored


def test_erasing_reports_each_refusal_and_goes_on(log):
    graph = paying(log, [])
    run(graph, "open", customer="c1", then="ask")
    run(graph, "finished", customer="c1")
    chosen = log.select(where={"customer": "c1"})
    report = chosen.plan_erase().apply()
    assert (report.changed, ids(report.failed)) == (["finished"], ["open"])
    assert "has made the call charge" in report.failed[0].reason
    assert chosen.plan_erase(force=True).apply().changed == ["open"]
    assert log.select("erased").plan_erase().targets == []


@pytest.mark.parametrize("nothing", [{}, {"where": {}}, {"where": None, "error": None}])
def test_a_filter_is_required(sqlite, nothing):
    with pytest.raises(InvalidArgument, match="needs a filter"):
        sqlite.select(**nothing)


def test_the_command_shows_and_asks_first(sqlite, url):
    graph = orders(sqlite)
    for name in "ab":
        run(graph, name, customer="c1", then="fail")
    retry = ("retry", "--log", url, "--where", "customer=c1")
    declined = command(*retry, input=b"n\n", code=1)
    assert "retry after TimeoutError" in declined.stdout and "Retry 2 threads?" in declined.stderr
    assert len(json.loads(in_process(*retry, "--dry-run", "--json"))["targets"]) == 2
    assert sqlite.counts()["failed"] == 2
    assert "changed 2, skipped 0, failed 0" in command(*retry, input=b"y\n").stdout
    assert "0 threads to change" in in_process(*retry)


def test_every_command_takes_the_filter(sqlite, url):
    graph = orders(sqlite)
    for name in "abc":
        run(graph, name, customer=name, then="ask")

    def bulk(name, customer, *more, code=0):
        return in_process(name, "--log", url, "--where", f"customer={customer}", "--yes", *more, code=code)

    assert "refused a: " in bulk("answer", "a", "ship", "maybe", code=1)
    bulk("answer", "a", "ship", "YES")
    bulk("signal", "b", "note", "-5")
    bulk("cancel", "c")
    assert graph.invoke(None, on("a"))["stage"] == "yes"
    assert [signal.value for signal in sqlite.thread("b").signals] == [-5]
    assert json.loads(bulk("erase", "c", "--json"))["changed"] == ["c"]
    for wrong in (("retry", "a", "a"), ("answer", "a", "ship"), ("erase", "a", "--request", "r")):
        bulk(*wrong, code=2)
    in_process("erase", "a", "--log", url, "--dry-run", code=2)
    in_process("erase", "--log", url, "--where", "customer=", "--yes", code=2)
    assert sqlite.thread("a").status == "done"


def test_http_searches_plans_and_applies_in_pages(sqlite):
    graph = orders(sqlite)
    for number in range(3):
        run(graph, f"t{number}", customer="c1", amount=number, then="fail")
    app = create_app(sqlite, token="key", read_token="look")
    api = TestClient(app, headers={"Authorization": "Bearer key"})
    query = {"where": '{"amount": {"$gte": 1}}', "error": "Timeout"}
    assert [each["thread_id"] for each in api.get("/api/threads", params=query).json()["threads"]] == [
        "t1",
        "t2",
    ]
    assert api.get("/api/counts", params=query).json()["failed"] == 2
    assert api.get("/api/threads", params={"where": '{"a": 1, "a": 2}'}).status_code == 422
    assert api.get("/api/search-keys").json() == {
        "keys": {"orders": ["amount", "customer", "stage"]},
        "ranges": True,
    }

    body = {"action": "retry", "filter": {"where": {"customer": "c1"}}, "actor": "li"}
    first = api.post("/api/bulk/plan?limit=2", json=body).json()
    rest = api.post("/api/bulk/plan", params={"after": first["next"]}, json=body).json()
    assert ([each["id"] for each in first["targets"] + rest["targets"]], rest["next"]) == (
        ["t0", "t1", "t2"],
        None,
    )
    confirmed = body | {"targets": first["targets"]}
    reader = {"Authorization": "Bearer look"}
    assert api.post("/api/bulk/apply", json=confirmed, headers=reader).status_code == 403
    assert api.post("/api/bulk/apply", json=confirmed).json()["changed"] == ["t0", "t1"]
    assert len(api.post("/api/bulk/apply", json=confirmed).json()["skipped"]) == 2
    assert found(sqlite, "failed") == ["t2"]
    for wrong in (body, confirmed | {"filter": {}}, confirmed | {"force": True}):
        assert api.post("/api/bulk/apply", json=wrong).status_code == 422
