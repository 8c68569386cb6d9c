"""The dashboard as it is deployed: on PostgreSQL, mounted behind an application's login and a TLS proxy."""

import pytest
from faults.processes import until
from pages import confirm, panel, send, signatures
from playwright.sync_api import expect
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait
from servers.nginx import tls_proxy
from servers.process import program
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

import foldline
from foldline.web import User, create_app


@pytest.fixture
def log(postgres_server):
    with foldline.connect(postgres_server.fresh_url()) as opened:
        yield opened


@pytest.fixture
def site(log, running):
    """The application's address. `/login/NAME` logs in; everybody but `guest` is an operator."""

    def log_in(request):
        response = PlainTextResponse("logged in")
        response.set_cookie("user", request.path_params["name"], secure=True, httponly=True)
        return response

    def login(request):
        name = request.cookies.get("user")
        return User(name, "reader" if name == "guest" else "operator") if name else None

    routes = [Route("/login/{name}", log_in), Mount("/ops/flows", create_app(log, login=login))]
    with tls_proxy(running(Starlette(routes=routes))) as address:
        yield address


@pytest.fixture
def page(browser):
    with browser.new_context(ignore_https_errors=True) as context:
        yield context.new_page()


def test_a_link_leads_through_the_login_to_an_approval_that_a_worker_carries_on(page, site, shop):
    shop.order("订单/../1", 500, request_id="r/1")
    page.goto(f"{site}/ops/flows#/request?id=r/1")
    expect(page.get_by_text("Log in to the application")).to_be_visible()
    page.request.get(f"{site}/login/ann")
    page.get_by_role("button", name="Continue").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    assert "订单/../1" in download.value.path().read_text("utf-8")
    page.get_by_role("link", name="订单/../1").click()

    page.get_by_role("button", name="approved").click()
    page.request.get(f"{site}/login/guest")
    send(page, "Send answer", name=None)
    expect(page.get_by_role("alert")).to_contain_text("not allowed to make this change")
    page.request.get(f"{site}/login/ann")
    confirm(page, "Send answer", name=None)
    with foldline.Worker(shop.graph):
        expect(panel(page, "Timeline")).to_contain_text("Run completed")
    assert (signatures(shop.log, "r/1"), shop.calls) == ([("Resumed", "ann", None)], ["charge"])


def test_a_change_during_a_database_outage_is_kept_and_made_once(page, site, shop, postgres_server):
    shop.order("t", 500)
    page.goto(f"{site}/login/ann")
    page.goto(f"{site}/ops/flows/#/inbox")
    page.get_by_role("button", name="approved").click()
    page.get_by_label("Comment").fill("checked")
    shop.log.event_store.retry_seconds = 0.3
    postgres_server.stop()
    try:
        send(page, "Send answer", name=None)
        expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(
            "may or may not have been saved"
        )
        expect(page.locator(".live")).to_have_text("Offline")
        shop.log.event_store.retry_seconds = 30  # this outage ends while the server is still trying
        send(page, "Send answer", name=None)
        expect(page.get_by_role("button", name="Sending…")).to_be_visible()
    finally:
        postgres_server.start()
    expect(page.get_by_text("No question is open")).to_be_visible()
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(page.locator(".live")).to_have_text("Live")
    assert signatures(shop.log, "t") == [("Resumed", "ann", "checked")]


@pytest.fixture
def firefox():
    options = webdriver.FirefoxOptions()
    options.add_argument("-headless")
    options.binary_location, options.accept_insecure_certs = program("firefox"), True
    with webdriver.Firefox(options, webdriver.FirefoxService(program("geckodriver"))) as driver:
        yield driver


def test_firefox_shows_every_page_and_makes_changes(firefox, site, shop):
    def find(xpath):
        return WebDriverWait(firefox, 20, 0.05).until(lambda _: firefox.find_element("xpath", xpath))

    def press(opener, confirming):
        find(f"//main//button[.='{opener}']").click()
        find("//dialog/form[not(@class='opening')]//textarea").send_keys("好", Keys.TAB)
        find(f"//dialog//button[.='{confirming}']").click()
        until(lambda: not firefox.find_elements("tag name", "dialog"))

    shop.order("ask", 500)
    shop.order("fail", value="fail")
    firefox.get(f"{site}/login/ann")
    for where, shown in [
        ("plots", "//td[contains(., 'ship')]"),
        ("threads?graph=orders", "//td[.='Failed']"),
        ("request?id=fail", "//li[contains(., 'charge succeeded')]"),
        ("", "//li[contains(., 'RuntimeError')]"),
        ("inbox", "//article"),
    ]:
        firefox.get(f"{site}/ops/flows/#/{where}")
        find(shown)
    press("approved", "Send answer")
    firefox.get(f"{site}/ops/flows/#/thread?id=fail")
    assert find("//*[@data-name='ship' and @data-tone='failed']").size["width"] > 50
    find("//input[@type='range']").send_keys(Keys.LEFT)
    find("//small[contains(., 'After check')]")
    firefox.refresh()
    find("//small[contains(., 'After check')]")
    press("Cancel run…", "Cancel the run")
    assert signatures(shop.log, "ask") == [("Resumed", "ann", "好")]
    assert signatures(shop.log, "fail") == [("CancelRequested", "ann", "好")]
