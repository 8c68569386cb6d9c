"""The dashboard in Chromium, mounted under a prefix."""

import re
from dataclasses import dataclass
from typing import Literal

from flows import chain, thread
from pages import confirm, panel, signatures
from playwright.sync_api import expect

from foldline import interrupt
from foldline.web import User

MARKUP = '<img src=x onerror="document.title=1"></script>你好 & <b>再见</b>'


def test_login_then_clearing_the_first_page(visit, shop):
    shop.order("doubt", value="doubt")
    shop.order("again", value="fail")
    shop.order("stop", value="fail")
    page = visit(link="")
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not the right one")
    page.get_by_label("Token").fill("key")
    page.keyboard.press("Enter")

    page.get_by_role("button", name="Resolve…").click()
    page.get_by_label("It happened").check()
    page.get_by_role("textbox", name="Result").fill("ch_9")
    page.get_by_label("Your name").fill("ann")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
    page.get_by_role("textbox", name="Result").fill('{"id": 9007199254740993}')
    confirm(page, "Resolve")
    assert shop.log.thread("doubt").effects[0].result == {"id": 9007199254740993}
    expect(panel(page, "In doubt")).to_contain_text("No call is in doubt")

    expect(panel(page, "Failed")).to_contain_text("仓库 <b>closed</b>")
    page.get_by_role("button", name="Cancel…").last.click()
    page.keyboard.press("Escape")
    assert shop.log.thread("stop").status == "failed"
    page.get_by_role("button", name="Cancel…").last.click()
    confirm(page, "Cancel the run", name=None)
    expect(page.get_by_role("button", name="Retry…")).to_have_count(1)
    page.get_by_role("button", name="Retry…").click()
    confirm(page, "Retry", name=None)
    assert signatures(shop.log, "stop") == [("CancelRequested", "李雷", None)]
    assert signatures(shop.log, "again") == [("RetryRequested", "李雷", None)]


def test_an_approval_by_keyboard_alone_survives_live_updates(visit, shop):
    first = shop.order("first", 500).interrupts[0].id
    shop.order("订单/../2", 500, MARKUP)
    page = visit(login=lambda request: User("ann", "operator"), link="")
    expect(panel(page, "Waiting longest")).to_contain_text(MARKUP)
    page.keyboard.press("2")
    expect(page.get_by_role("article")).to_have_count(2)
    for key in ("j", "j", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("dialog")).to_contain_text(MARKUP)
    for key in ("Tab", "ArrowRight", "Tab"):
        page.keyboard.press(key)
    page.keyboard.type("太贵 1/j")
    shop.log.answer("first", first, "approved")
    expect(page.locator("article")).to_have_count(1)
    page.keyboard.type("k <i>")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_text("No question is open")).to_be_visible()
    assert signatures(shop.log, "订单/../2") == [("Resumed", "ann", "太贵 1/jk <i>")]
    assert shop.carry_on("订单/../2")["seen"][1] == "rejected"


def test_losing_a_race_keeps_the_comment_and_names_the_winner(visit, shop):
    id = shop.order("t", 500).interrupts[0].id
    page = visit("inbox")
    page.get_by_role("button", name="approved").click()
    page.get_by_label("Comment").fill("my reasons")
    page.get_by_label("Your name").fill("ann")
    shop.log.answer("t", id, "approved", actor="bob")
    expect(page.locator("article")).to_have_count(0)
    page.get_by_role("button", name="Send answer").click()
    expect(page.get_by_role("alert")).to_contain_text("bob answered “approved”")
    expect(page.get_by_label("Comment")).to_have_value("my reasons")
    expect(page.get_by_label("Your name")).to_have_value("ann")


@dataclass
class Refund:
    amount: int
    method: Literal["card", "现金"]
    urgent: bool
    note: str | None = None


def test_a_form_is_made_from_the_response_schema(visit, log):
    def ask(state):
        return {"value": [interrupt("How much?", response_schema=Refund), interrupt("Why?")]}

    graph = chain(log, ask)
    graph.invoke({"n": 1}, thread())
    page = visit("thread", {"id": "t"})
    page.get_by_role("button", name="Answer…").click()
    page.get_by_label("Amount").fill("120")
    page.get_by_label("Method").select_option(label="现金")
    page.get_by_label("Urgent").select_option(label="No")
    confirm(page, "Send answer")
    graph.invoke(None, thread())
    expect(page.locator(".callout")).to_contain_text("Why?")
    page.get_by_role("button", name="Answer…").click()
    page.get_by_role("textbox", name="Answer").fill("42")
    confirm(page, "Send answer")
    assert graph.invoke(None, thread())["value"] == [Refund(120, "现金", False), "42"]


def test_search_leads_to_the_path_the_checkpoints_and_the_compensation(visit, shop):
    id = "../<i>订单</i> 100%"
    shop.order(id, value=MARKUP, request_id="请求/1")
    page = visit()
    expect(panel(page, "Failed")).to_be_visible()
    page.keyboard.press("/")
    page.keyboard.type("请求/1\n")
    expect(panel(page, "Audit trail")).to_contain_text(MARKUP)
    page.get_by_role("link", name=id).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(id)
    expect(page.locator(".node.visited > text")).to_have_text(["Start", "check", "pay", "ship", "End"])
    expect(page.locator(".edge.taken")).to_have_count(4)

    page.get_by_role("slider").focus()
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".node.visited > text")).to_have_text(["Start", "check"])
    expect(panel(page, "Changes")).to_contain_text("After check")
    expect(panel(page, "State")).not_to_contain_text("ch_1")

    shop.log.cancel(id, actor="ann", comment=MARKUP)
    shop.carry_on(id)
    expect(panel(page, "Effects")).to_contain_text("Compensated")
    expect(panel(page, "Timeline").locator("blockquote")).to_have_text(MARKUP)
    expect(page.get_by_role("slider")).to_have_value("2")
    expect(page.locator("main img, main script")).to_have_count(0)


def test_large_values_and_long_threads_make_a_small_page(visit, log):
    def grow(state):
        return {"n": state["n"] + 1}

    graph = chain(log, grow)
    for _ in range(60):
        graph.invoke({"n": 0}, thread())
    graph.invoke({"value": {"text": "长" * 3_400_000, "rows": [{"n": n} for n in range(20_000)]}}, thread())
    page = visit("thread", {"id": "t"})
    expect(panel(page, "State")).to_contain_text("more characters")
    expect(panel(page, "Timeline")).to_contain_text("84 to 183 of 183")
    assert len(page.content()) < 200_000
    page.get_by_role("button", name="First").click()
    expect(panel(page, "Timeline")).to_contain_text("1 to 100 of 183")


def test_every_page_fits_a_phone_in_dark_and_a_reader_gets_no_buttons(visit, shop):
    long = "很长的名字-x" * 30
    for id, n, value in [(long, 500, long), ("a", 1, "doubt"), ("b", 1, "fail"), ("c", 1, "")]:
        shop.order(id, n, value)
    page = visit(token="key", read_only=True)
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    for where, shown in [
        ("", "no reply"),
        ("inbox", "manager"),
        ("threads?status=failed", "orders"),
        (f"thread?id={long}", "Run started"),
        (f"request?id={long}", "Run started"),
        ("request?id=none", "No request has this id"),
        ("plots", "1 runs completed"),
    ]:
        page.evaluate("where => location.hash = `#/${where}`", where)
        expect(page.locator("main")).to_contain_text(shown)
        expect(page.locator(".loading")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, where
        assert all(box.bounding_box()["width"] > 300 for box in page.locator(".panel").all()), where
        expect(page.get_by_role("button", name=re.compile("…|approved"))).to_have_count(0)
    expect(page.locator("html")).to_have_css("background-color", "rgb(14, 16, 21)")
    page.get_by_role("button", name="Switch between light and dark").click()
    page.reload()
    expect(page.locator("html")).to_have_css("background-color", "rgb(246, 247, 249)")
