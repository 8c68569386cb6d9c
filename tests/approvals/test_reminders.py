"""Reminders go out as alerts, at their interval, until the approval is decided."""

from datetime import timedelta

from approvals.purchases import Purchase
from flows import chain, thread

from foldline import Alerts, interrupt
from foldline.testing import Sandbox

HOUR = timedelta(hours=1)


def test_each_reminder_is_sent_once_by_any_sender_and_keeps_the_id_and_the_votes():
    sandbox, sent = Sandbox(), []
    purchase = Purchase(sandbox.log, remind=4 * HOUR).ask()

    def sender():
        return Alerts(sandbox.log, sent.append, rules="reminder", name="chat")

    senders = [sender(), sender()]

    def after(span):
        sandbox.clock.advance(span)
        return [alert.message for alerts in [*senders, sender()] for alert in alerts.check()]

    assert after(4 * HOUR - timedelta(seconds=2)) == []
    sandbox.clock.advance(3)
    assert len(senders[0].check()) == 1  # by its timer, since no full scan is due
    purchase.vote("li")
    assert after(HOUR) == []
    assert after(40 * HOUR) == ["thread t still waits for finance, with 1 of 2 approvals"]
    assert {(alert.rule, alert.interrupt_id, alert.role) for alert in sent} == {
        ("reminder", purchase.question.id, "finance")
    }
    assert (len({alert.id for alert in sent}), purchase.voters()) == (2, ["li"])
    purchase.vote("bo")
    assert after(40 * HOUR) == []


def test_a_reminder_that_cannot_be_delivered_is_sent_later_and_none_follows_the_deadline():
    sandbox, failures = Sandbox(), [ConnectionError()]
    Purchase(sandbox.log, remind=HOUR, timeout=1.5 * HOUR).ask()

    def send(alert):
        if failures:
            raise failures.pop()

    alerts = Alerts(sandbox.log, send)
    counts = []
    for span in (HOUR, 5, 5, HOUR):
        sandbox.clock.advance(span)
        counts.append(len(alerts.check()))
    assert counts == [0, 1, 0, 0]


def test_a_thread_with_reminders_is_waiting_to_every_reader_and_no_other_is_opened(log, monkeypatch):
    def ask(state):
        interrupt("plain")

    chain(log, ask).invoke({}, thread("plain"))
    Purchase(log, remind=1e-6).ask()
    assert [(each.thread_id, each.status) for each in log.threads("waiting")] == [
        ("plain", "waiting"),
        ("t", "waiting"),
    ]
    assert (log.counts()["waiting"], log.verify().ok, log.verify().threads) == (2, True, 2)
    assert len(Alerts(log, lambda alert: None, rules="waiting", waiting=0).check()) == 2
    load, loaded = log.event_store.load, []
    monkeypatch.setattr(log.event_store, "load", lambda id: loaded.append(id) or load(id))
    assert [alert.thread_id for alert in Alerts(log, print, rules="reminder").check()] == ["t"]
    assert "plain" not in loaded
