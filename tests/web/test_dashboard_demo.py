"""Each of the demo's samples shows what it is there for, and can be acted on."""

import pytest
from flows import State
from pages import confirm, panel, send, signatures
from playwright.sync_api import expect

import foldline
from foldline.demo import samples
from foldline.demo.shop import sample_shop


def go(page, where):
    page.evaluate("where => location.hash = `#/${where}`", where)


class TestInTheShop:
    @pytest.fixture
    def log(self, tmp_path):
        with sample_shop(tmp_path) as graph:
            yield graph.checkpointer

    def test_a_chat_a_changed_question_and_a_failure(self, visit):
        page = visit()
        for where, texts in {
            "thread?id=chat-1": ["Calls order_status", "order req-2013 is cancelled"],
            "thread?id=quote-1": ["The answer of maria", "12900"],
            "thread?id=labels-1": ["杭州", "Caused by KeyError"],
            'threads?where={"amount":"64000"}': ["purchase-1"],
            "thread?id=purchase-1": ["Voting needs a personal login"],
        }.items():
            go(page, where)
            for text in texts:
                expect(page.locator("main")).to_contain_text(text)


def test_the_inbox_has_what_i_may_approve_with_the_votes_so_far(visit, log):
    (graph,) = samples.purchase_approvals(log)
    page = visit("inbox", link=f"?token={log.tokens.create(samples.VOTER, roles=['finance'])}")
    expect(page.get_by_role("article")).to_have_count(1)
    expect(panel(page, "Votes")).to_contain_text("1 of 2 approved")
    expect(panel(page, "Votes")).to_contain_text("Three quotes were compared")
    page.get_by_role("button", name="Approve").click()
    confirm(page, "Send vote", name=None)
    expect(page.get_by_text("No question is open for you")).to_be_visible()
    assert graph.invoke(None, samples.on("purchase-1"))["approved"] is True
    page.get_by_role("link", name="All").click()
    expect(page.get_by_role("article")).to_contain_text("Someone else must decide this")


def test_a_child_is_reached_from_its_parent_and_sent_its_signal(visit, log):
    graphs = samples.marketplace(log)
    page = visit("thread", {"id": "basket-1"})
    expect(panel(page, "Children").locator("tbody")).to_contain_text("parcel-southWaiting")
    page.get_by_role("button", name="Cancel run…").click()
    expect(panel(page.get_by_role("dialog"), "Children")).to_contain_text("parcel-north, parcel-south")
    page.keyboard.press("Escape")
    panel(page, "Children").get_by_role("link", name="parcel-south").click()
    expect(panel(page, "Signals not received")).to_contain_text("delayed")
    page.get_by_role("button", name="Send signal…").click()
    page.get_by_label("delivered").check()
    page.get_by_label("Value").fill("DHL7")
    confirm(page, "Send signal")
    with foldline.Worker(*graphs):
        page.get_by_text("Child of").first.get_by_role("link").click()
        expect(panel(page, "Timeline")).to_contain_text("Run completed")
    assert log.result("basket-1")["tracking"] == ["SF1042", "DHL7"]


def test_a_run_is_stopped_without_undoing_and_a_doubt_is_settled_as_a_failure(visit, shop):
    shop.order("paid")
    shop.order("doubt", value="doubt")
    page = visit("thread", {"id": "paid"})
    page.get_by_role("button", name="Cancel run…").click()
    page.get_by_label("Stop without undoing").check()
    expect(panel(page, "Will not be undone")).to_contain_text("charge")
    confirm(page, "Cancel the run")
    expect(panel(page, "Effects")).to_contain_text("Compensation: kept")
    assert shop.log.thread("paid").status == "cancelled"
    go(page, "")
    page.get_by_role("button", name="Resolve…").click()
    page.get_by_label("It was refused").check()
    page.get_by_role("textbox", name="Error").fill("Declined: it has expired")
    confirm(page, "Resolve")
    assert signatures(shop.log, "doubt") == [("EffectFailed", "李雷", None)]
    assert "it has expired" in shop.log.thread("doubt").effects[0].error


def test_a_queues_limit_is_lifted_and_a_left_run_is_handed_back(visit, log):
    graphs = [*samples.queued_reports(log), *samples.rolled_back(log)]
    page = visit("thread", {"id": "report-3"})
    expect(page.locator(".heading")).to_contain_text("Queue reports, key globex")
    page.get_by_role("link", name="Fleet").click()
    expect(panel(page, "Queues")).to_contain_text("24 queued")
    page.get_by_role("button", name="Count").click()
    expect(panel(page, "Versions")).to_contain_text("exportsVersion 2")
    with foldline.Worker(*graphs):
        page.get_by_role("button", name="Limits…").click()
        expect(page.get_by_label("Starts")).to_have_value("2/m")
        page.get_by_label("Starts").fill("")
        confirm(page, "Set the limits")
        expect(panel(page, "Queues")).to_contain_text("reports0 queued")
        expect(panel(page, "Queues")).to_contain_text("2 at once · 1 per keySet by an operator")
        page.get_by_role("button", name="Hand back…").click()
        confirm(page, "Hand it back")
        assert log.result("export-1", timeout=15)["pages"] == 12


def test_a_queue_is_paused_and_its_runs_are_listed(visit, log):
    samples.queued_reports(log)
    samples.rolled_back(log)
    page = visit("fleet")
    page.get_by_role("button", name="Pause…").click()
    confirm(page, "Pause")
    expect(panel(page, "Queues")).to_contain_text("Paused")
    page.get_by_role("link", name="reports").click()
    expect(page.get_by_role("textbox", name="Queue")).to_have_value("reports")
    expect(page.locator("tbody tr")).to_have_count(24)


def test_threads_are_found_by_value_and_the_selected_ones_are_retried(visit, log):
    def ship(state):
        raise TimeoutError("no carrier")

    builder = foldline.StateGraph(State).add_node(ship).add_edge(foldline.START, "ship")
    graph = builder.compile(checkpointer=log, search=["n"])
    for n in (5, 10, 20, 30, 40):
        with pytest.raises(TimeoutError):
            graph.invoke({"n": n}, samples.on(f"t{n}"))
    page = visit("threads")
    page.get_by_label("Comparison").select_option("$gte")
    page.get_by_label("Error contains").fill("timeout")
    page.get_by_label("Value").fill("10")
    page.keyboard.press("Enter")
    expect(page.get_by_role("navigation", name="Status")).to_have_text("AllFailed 4")
    page.get_by_role("button", name="Retry…").click()
    page.get_by_role("checkbox", name="t20").uncheck()
    expect(page.get_by_role("dialog")).to_contain_text("3 of 4 threads selected")
    log.cancel("t30")
    send(page, "Retry the selected")
    expect(page.get_by_role("dialog")).to_contain_text("2 threads changed")
    expect(panel(page, "Left alone, as they had changed")).to_contain_text("t30")
    assert {each.thread_id for each in log.threads("ready")} == {"t10", "t40"}
    page.get_by_role("button", name="Close").click()
    page.get_by_role("link", name="n ≥ 10").click()
    expect(page.get_by_role("link", name="t5")).to_be_visible()


def test_a_signal_by_hand_is_refused_if_the_real_one_came_meanwhile(visit, log):
    samples.marketplace(log)
    page = visit("thread", {"id": "parcel-south"})
    page.get_by_role("button", name="Send signal…").click()
    page.get_by_label("lost").check()
    log.signal("parcel-south", "delivered")
    send(page, "Send signal")
    expect(page.get_by_role("alert")).to_contain_text("no longer waits for this signal")
    assert "lost" not in [event.data.get("name") for event in log.events("parcel-south")]
