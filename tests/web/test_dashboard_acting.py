"""A change is made only as its sender meant it, and the sender learns what became of it."""

import threading
from datetime import date
from decimal import Decimal

import anyio.to_thread
import pydantic
import pytest
from flows import State, chain, thread
from pages import PHONE, confirm, panel, send, signatures
from playwright.sync_api import expect

from foldline import START, EffectInDoubt, Send, StateGraph, Worker, effect, interrupt
from foldline.web import User

ANN = {"login": lambda request: User("ann", "operator"), "link": ""}


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_only_a_deliberate_press_confirms(visit, log):
    def ask(state):
        interrupt({f"line {n}": n for n in range(100)}, name="manager", choices=["approved", "rejected"])

    chain(log, ask).invoke({"n": 1}, thread())
    page = visit("inbox", **ANN)
    dialog, opener = page.get_by_role("dialog"), page.get_by_role("button", name="approved")
    opener.click()
    dialog.get_by_role("button", name="Show more").click()
    expect(dialog).to_contain_text("line 99")
    page.keyboard.press("Escape")
    opener.click()
    confirming = middle(dialog.get_by_role("button", name="Send answer"))
    other_choice = middle(dialog.get_by_label("rejected"))

    def tap_at_once(x, y):
        # In the page, so that it is as quick as a finger however slow the machine is.
        page.evaluate(
            """async ([opener, x, y]) => {
                opener.click();
                await new Promise((done) => setTimeout(done, 50));
                document.elementFromPoint(x, y).click();
            }""",
            [opener.element_handle(), x, y],
        )

    def double_click_slowly(x, y):
        opener.click()
        dialog.get_by_label("rejected").hover()  # which waits until the dialog takes clicks
        page.mouse.move(x, y)
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)

    def hold_enter():
        opener.focus()
        page.keyboard.down("Enter")
        expect(dialog.get_by_label("rejected")).to_be_visible()
        for _ in range(3):
            page.keyboard.down("Enter")
        page.keyboard.up("Enter")
        page.keyboard.press("Enter")

    gestures = [
        (each, at) for each in (tap_at_once, double_click_slowly) for at in (confirming, other_choice)
    ]
    for gesture, at in [*gestures, (hold_enter, ())]:
        page.keyboard.press("Escape")
        expect(dialog).to_have_count(0)
        gesture(*at)
        expect(dialog.get_by_label("approved")).to_be_checked()
        expect(dialog.get_by_role("button", name="Send answer")).to_be_enabled()
    assert signatures(log, "t") == []
    confirm(page, "Send answer", name=None)
    assert signatures(log, "t") == [("Resumed", "ann", None)]


class Payout(pydantic.BaseModel):
    due: date
    amount: Decimal
    cap: int | None = 100
    memo: str = "standard"
    first: str = ""
    second: str = ""
    third: str = ""


def test_a_wrong_field_is_named_in_sight_and_a_cleared_one_stays_empty(visit, log):
    def ask(state):
        return {"value": interrupt("Pay?", response_schema=Payout).model_dump()}

    graph = chain(log, ask)
    graph.invoke({"n": 1}, thread())
    page = visit("inbox", **ANN)
    page.set_viewport_size(PHONE)
    page.get_by_role("button", name="Answer…").click()
    for label, text in {"Due": "15/01/2027", "Amount": "12,50", "Cap": "", "Memo": ""}.items():
        page.get_by_label(label).fill(text)
    send(page, "Send answer", name=None)
    problem = page.get_by_role("alert")
    expect(problem).to_contain_text("Due must be a date, written as 2027-01-15.Amount must be a number")
    expect(problem).to_be_in_viewport(ratio=1)
    expect(page.get_by_label("Due")).to_be_in_viewport()
    expect(page.get_by_label("Due")).to_have_value("15/01/2027")
    page.get_by_label("Due").fill("2027-01-15")
    page.get_by_label("Amount").fill("12.50")
    confirm(page, "Send answer", name=None)
    given = graph.invoke(None, thread())["value"]
    assert list(given.values())[:4] == [date(2027, 1, 15), Decimal("12.50"), None, ""]


def test_a_slow_send_keeps_its_dialog_until_the_outcome_is_known(visit, shop):
    released = threading.Event()

    def slowly(app):
        async def delayed(scope, receive, send):
            if scope["method"] == "POST":
                await anyio.to_thread.run_sync(released.wait, 20)
            await app(scope, receive, send)

        return delayed

    id = shop.order("t", 500).interrupts[0].id
    page = visit("inbox", around=slowly, **ANN)
    page.get_by_role("button", name="rejected").click()
    send(page, "Send answer", name=None)
    expect(page.get_by_role("button", name="Sending…")).to_be_visible()
    page.get_by_role("button", name="Back").click(force=True)
    for _ in range(3):
        page.keyboard.press("Escape")
    shop.log.answer("t", id, "approved", "bob", "it is fine")
    released.set()
    problem = page.get_by_role("alert")
    expect(problem).to_contain_text("Not saved. This question is no longer open.bob answered “approved”")
    expect(problem).to_contain_text("it is fine")
    expect(problem).not_to_contain_text(id)


def test_a_cancel_lists_what_it_undoes_and_is_refused_once_that_has_changed(visit, log):
    refunds, closed = [], [True]
    charge = effect(lambda amount: "ch_1", name="charge", compensate=lambda id, amount: refunds.append(id))
    email = effect(lambda: None, name="email")

    def pay(state):
        if closed:
            raise RuntimeError("closed")
        charge(12000), email()

    graph = chain(log, pay)
    with pytest.raises(RuntimeError):
        graph.invoke({"n": 1}, thread())
    page = visit(**ANN)
    page.get_by_role("button", name="Cancel…").click()
    expect(page.get_by_role("dialog")).to_contain_text("nothing that would be undone")
    page.get_by_label("Comment").fill("stuck")
    closed.clear()
    log.retry("t", "bob")
    graph.invoke(None, thread())
    send(page, "Cancel the run", name=None)
    expect(page.get_by_role("alert")).to_contain_text("has changed since you opened this.bob retried it")
    assert log.thread("t").status == "done"

    page.get_by_role("button", name="Show it as it is now").click()
    expect(panel(page, "Will be undone")).to_contain_text("charge(12000)")
    expect(panel(page, "Cannot be undone")).to_contain_text("email()")
    confirm(page, "Cancel the run", name=None)
    graph.invoke(None, thread())
    assert (refunds, signatures(log, "t")[-1]) == (["ch_1"], ("CancelRequested", "ann", "stuck"))


def test_a_result_is_compared_with_what_the_effect_returned_before(visit, shop):
    shop.order("earlier")
    shop.order("t", value="doubt")
    page = visit(**ANN)
    page.get_by_role("button", name="Resolve…").click()
    page.get_by_label("It happened").check()
    expect(page.get_by_role("dialog")).to_contain_text('Earlier calls returned {"id": text}')
    for result, problem in [
        ('"ch_2"', "The result is text, but earlier"),
        ('{"ID": 1}', "The result lacks id"),
    ]:
        page.get_by_role("textbox", name="Result").fill(result)
        send(page, "Resolve", name=None)
        expect(page.get_by_role("alert")).to_contain_text(problem)
    assert shop.log.thread("t").status == "in_doubt"
    page.get_by_label("even if it has another shape").check()
    confirm(page, "Resolve", name=None)
    assert shop.log.thread("t").effects[0].result == {"ID": 1}


def test_every_question_of_a_thread_is_offered_and_a_phone_shows_the_whole_amount(visit, log):
    def ask(row):
        interrupt(
            {"customer": "Müller Großhandel GmbH & Co. KG", "amount": 1234500 + row}, choices=["approve"]
        )

    builder = StateGraph(State).add_node(ask)
    builder.add_conditional_edges(START, lambda state: [Send("ask", row) for row in range(30)])
    builder.compile(checkpointer=log).invoke({"n": 1}, thread())
    page = visit(**ANN)
    page.set_viewport_size(PHONE)
    amount = page.locator(".pair", has_text="amount").first
    expect(amount).to_be_visible()
    amount.scroll_into_view_if_needed()
    expect(amount).to_be_in_viewport(ratio=1)  # which also counts what its containers clip
    page.keyboard.press("2")
    expect(page.get_by_role("article")).to_have_count(20)
    page.get_by_role("button", name="10 more questions in t").click()
    expect(page.get_by_role("article")).to_have_count(30)


def test_a_login_keeps_the_links_target_and_one_that_ends_keeps_what_was_typed(visit, shop):
    shop.order("t", 500)
    page = visit("thread", {"id": "t"}, link="")
    for token in ("wrong", "key"):
        page.get_by_label("Token").fill(token)
        with page.expect_navigation():
            page.keyboard.press("Enter")
    page.get_by_role("button", name="approved").click()
    page.get_by_label("Comment").fill("checked")
    other = page.context.new_page()
    other.goto(page.url)
    other.get_by_role("button", name="Log out").click()
    expect(other.get_by_label("Token")).to_be_visible()
    page.bring_to_front()
    send(page, "Send answer")
    problem = page.get_by_role("dialog").get_by_role("alert")
    expect(problem).to_contain_text("no longer logged in")
    expect(problem).not_to_contain_text("Bearer")
    other.get_by_label("Token").fill("key")
    other.keyboard.press("Enter")
    expect(other.get_by_role("heading", level=1)).to_have_text("t")
    page.bring_to_front()
    confirm(page, "Send answer")
    assert signatures(shop.log, "t") == [("Resumed", "李雷", "checked")]


def test_a_question_that_changed_shows_how_and_that_its_answer_was_not_used(visit, log):
    order = {"amount": 10, "note": "x" * 200 + " by post " + "y" * 200, "lines": ["chair", "desk"]}
    graph = chain(log, lambda state: interrupt(order, name="manager", choices=["approved"]) and None)
    old = graph.invoke({"n": 1}, thread())["__interrupt__"][0].id
    log.answer("t", old, "approved", "bob")
    order.update(amount=99_999, note=order["note"].replace("post", "air"), lines=["lamp", "chair", "desk"])
    graph.invoke(None, thread())
    page = visit("inbox", **ANN)
    page.get_by_role("button", name="approved").click()
    again = panel(page.get_by_role("dialog"), "Asked again")
    expect(again).to_contain_text('The answer of bob, "approved", was not used')
    expect(again.locator("del")).to_have_text(["10", f"…{'x' * 36} by post {'y' * 39}…"])
    expect(again.locator("ins")).to_have_text(["99999", f"…{'x' * 36} by air {'y' * 39}…", "lamp"])
    confirm(page, "Send answer", name=None)
    graph.invoke(None, thread())
    page.get_by_label("Request or thread id").fill("t")
    page.keyboard.press("Enter")
    answers = page.locator(".entry > p > span", has_text="was answered")
    expect(answers).to_have_text(["<lambda> was answered by bob Not used", "<lambda> was answered by ann"])
    expect(panel(page, "Audit trail")).to_contain_text("asks manager again")


class Refund(pydantic.BaseModel):
    iban: str
    amount: Decimal

    @pydantic.field_validator("iban")
    @classmethod
    def _is_german(cls, iban):
        if not iban.startswith("DE"):
            raise ValueError("must begin with DE")
        return iban


def test_an_answer_that_a_validator_refuses_comes_back_with_the_reason(visit, log):
    graph = chain(log, lambda state: {"value": interrupt("Where to?", response_schema=Refund).iban})
    graph.invoke({"n": 1}, thread())
    page = visit("thread", {"id": "t"}, **ANN)
    with Worker(graph):
        page.get_by_role("button", name="Answer…").click()
        page.get_by_label("Iban").fill("FR12")
        page.get_by_label("Amount").fill("12.50")
        confirm(page, "Send answer", name=None)
        expect(panel(page, "Asked again")).to_contain_text("was refused: iban: must begin with DE")
        page.get_by_role("button", name="Answer…").click()
        expect(page.get_by_label("Amount")).to_have_value("12.50")
        page.get_by_label("Iban").fill("DE12")
        confirm(page, "Send answer", name=None)
        expect(panel(page, "Timeline")).to_contain_text("Run completed")
    assert [event.unused for event in log.audit("t") if event.type == "Resumed"] == [True, False]


def test_a_declared_result_gets_a_form_and_can_be_corrected(visit, log):
    @effect
    def charge() -> Refund:
        raise TimeoutError

    with pytest.raises(EffectInDoubt):
        chain(log, lambda state: charge()).invoke({"n": 1}, thread())
    page = visit("thread", {"id": "t"}, **ANN)
    page.get_by_role("button", name="Resolve…").click()
    page.get_by_label("It happened").check()
    page.get_by_label("Iban").fill("DE1")
    page.get_by_label("Amount").fill("five")
    send(page, "Resolve", name=None)
    expect(page.get_by_role("alert")).to_contain_text("Amount must be a number")
    page.get_by_label("Amount").fill("5")
    confirm(page, "Resolve", name=None)
    page.get_by_role("button", name="Correct…").click()
    page.get_by_label("Iban").fill("DE2")
    page.get_by_label("Amount").fill("5")
    confirm(page, "Correct it", name=None)
    expect(panel(page, "Timeline")).to_contain_text("charge had its result corrected by ann")
    assert log.thread("t").effects[0].result == {"iban": "DE2", "amount": "5"}
