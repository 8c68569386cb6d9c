"""What the pages say is what happened."""

from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest
from flows import State, chain, thread
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from pages import panel
from playwright.sync_api import expect
from starlette.responses import Response

import foldline
from foldline import START, Send, StateGraph
from foldline.func import task
from foldline.graph.message import add_messages


def test_a_failure_shows_its_node_argument_and_causes(visit, log):
    def lookup(address):
        secret = "local" + "-value"  # noqa: F841
        return address["zip"]

    def label(address):
        try:
            lookup(address)
        except KeyError as error:
            raise ExceptionGroup("no label", [ValueError("no carrier"), OSError("no printer")]) from error

    builder = StateGraph(State).add_node(label)
    builder.add_conditional_edges(
        START, lambda s: [Send("label", {"zip": 1}), Send("label", {"city": "Ulm"})]
    )
    with pytest.raises(ExceptionGroup):
        builder.compile(checkpointer=log).invoke({"n": 1}, thread())
    page = visit("thread", {"id": "t"})
    for text in (
        "In label",
        "cityUlm",
        "Contains OSError: no printer",
        "Caused by KeyError: 'zip'",
        " in lookup",
    ):
        expect(page.locator(".callout")).to_contain_text(text)
    assert "local-value" not in page.content()


class Chat(TypedDict):
    messages: Annotated[list, add_messages]


def test_a_long_chat_reads_as_a_chat(visit, log):
    def turn(n):
        call = {"name": "weather", "args": {"city": f"City {n}"}, "id": f"call_{n}"}
        return [
            HumanMessage(f"Question {n}?"),
            AIMessage("", tool_calls=[call], response_metadata={"model": "m" * 200}),
            ToolMessage(f"{n} degrees", tool_call_id=call["id"]),
            AIMessage(f"Reply <b>{n}</b>"),
        ]

    builder = (
        StateGraph(Chat).add_node("agent", lambda state: {"messages": turn(40)}).add_edge(START, "agent")
    )
    builder.compile(checkpointer=log).invoke({"messages": [m for n in range(40) for m in turn(n)]}, thread())
    state = panel(visit("thread", {"id": "t"}), "State")
    for text in (
        "Question 40?",
        "Calls weather cityCity 40",
        "Tool · weather",
        "40 degrees",
        "Reply <b>40</b>",
    ):
        expect(state).to_contain_text(text)
    state.get_by_role("button", name="Show earlier messages").click()
    expect(state).to_contain_text("Question 0?")
    state.get_by_role("button", name="Load more").click()
    expect(state.locator("[data-role]")).to_have_count(164)


def test_the_timeline_says_what_changed_and_what_ran(visit, log):
    @task
    def quote(n):
        foldline.uuid4()
        return n + 1

    def edit(state):
        rows = state["value"]["rows"]
        return {"value": {"kept": state["value"]["kept"], "rows": [*rows[:3], quote(98).result(), *rows[4:]]}}

    with ThreadPoolExecutor() as pool:  # Playwright has an event loop running in this thread
        input = {"value": {"kept": 1, "rows": list(range(9)), "draft": True}}
        pool.submit(chain(log, edit).invoke, input, thread()).result()
    timeline = panel(visit("thread", {"id": "t"}), "Timeline")
    for text in (
        "edit ran quote",
        "edit / quote recorded uuid4",
        "rowsreplaced item 3 with99",
        "removeddraft",
    ):
        expect(timeline).to_contain_text(text)
    expect(timeline).not_to_contain_text("$")


def test_search_is_about_the_request_and_offers_all_of_its_threads(visit, shop):
    for n in range(25):
        shop.order(f"part-{n:02}", value="fail" if n == 24 else "", request_id="batch")
    shop.order("part-00", request_id="later")
    shop.log.cancel("part-00")
    shop.carry_on("part-00")
    page = visit("request", {"id": " batch\u00a0"})
    rows = panel(page, "This request").locator("tbody tr")
    expect(rows.first).to_contain_text("part-24Failed")
    expect(rows.nth(1)).to_contain_text("part-00Done")
    page.get_by_role("button", name="5 left").click()
    expect(rows).to_have_count(25)

    def search(text):
        page.get_by_label("Request or thread id").fill(text)
        page.keyboard.press("Enter")

    search("part-00")
    expect(page.locator("tbody")).to_contain_text("part-00Cancelled")
    expect(panel(page, "Timeline")).to_contain_text("Cancel requested")
    search("part-1")
    expect(page.locator("tbody tr")).to_have_count(10)


def test_counts_follow_the_filter_and_back_and_reload_keep_the_place(visit, shop):
    other = chain(shop.log, lambda state: None, name="other")
    for n in range(70):
        shop.order(f"o{n}")
    other.invoke({"n": 1}, thread())
    page = visit("threads", {"graph": "orders"})
    expect(page.get_by_role("navigation", name="Status")).to_have_text("AllDone 70")
    page.get_by_role("button", name="Show more").click()
    oldest = page.get_by_role("link", name="o0", exact=True)
    oldest.click()
    page.get_by_role("slider").fill("2")
    expect(panel(page, "Changes")).to_contain_text("After check")
    page.reload()
    expect(panel(page, "Changes")).to_contain_text("After check")
    page.go_back()
    expect(oldest).to_be_in_viewport()
    page.reload()
    expect(oldest).to_be_in_viewport()


def test_a_lost_server_is_reported_once_and_shows_no_wrong_checkpoint(visit, shop):
    down = []

    def failing(app):
        return lambda *call: (Response(status_code=502) if down else app)(*call)

    shop.order("t")
    page = visit("thread", {"id": "t"}, around=failing)
    expect(panel(page, "Changes")).to_contain_text("After ship")
    down.append(True)
    page.get_by_role("slider").fill("2")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.locator(".live")).to_have_text("Offline")
    expect(panel(page, "Changes")).to_have_count(0)
    down.clear()
    expect(page.locator(".live")).to_have_text("Live")
    assert page.get_by_role("alert").count() == 0
    expect(panel(page, "Changes")).to_contain_text("After check")
