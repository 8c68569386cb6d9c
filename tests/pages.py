"""Helpers for tests that drive the dashboard in a browser."""

from playwright.sync_api import expect

expect.set_options(timeout=15_000)

PHONE = {"width": 360, "height": 700}


def panel(page, name):
    return page.get_by_role("region", name=name, exact=True)


def send(page, button, name="李雷"):
    if name:
        page.get_by_label("Your name").fill(name)
    page.get_by_role("dialog").get_by_role("button", name=button).click()


def confirm(page, button, name="李雷"):
    send(page, button, name)
    expect(page.get_by_role("dialog")).to_have_count(0)


def signatures(log, id):
    return [(event.type, event.actor, event.comment) for event in log.audit(id) if event.actor]
