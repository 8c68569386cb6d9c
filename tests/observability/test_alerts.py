"""Alerts: each incident once, whoever sends it, and none lost."""

import dataclasses
import json
import threading
from contextlib import suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from faults.processes import die, until
from flows import Declined, chain, side_by_side, thread

import foldline
from foldline import NOT_DONE, Alerts, InvalidArgument, effect, interrupt
from foldline.adapters.webhook import payload

DAY, SECRET = 86400, "4111-1111"


def skip(log, seconds):
    now = log.event_store.clock.now
    log.event_store.clock.now = lambda: now() + seconds * 10**6


def refuse(*args):
    raise Declined(SECRET)


@effect(key=lambda name: f"{name}:pay", timeout=60, reconcile=lambda name: NOT_DONE, settle=9 * DAY)
def charge(name):
    raise OSError(SECRET)


@effect(key=lambda name: f"{name}:book", compensate=refuse, fails_on=Declined)
def book(name):
    return SECRET


def doubt(state):
    charge(state["request_id"])


def fail(state):
    raise ValueError(SECRET)


def abort(state):
    book(state["request_id"])
    raise foldline.Abort(SECRET)


def ask(state):
    interrupt(SECRET, name="manager")


def rest(state):
    foldline.sleep(30 * DAY)


def run(log, node, name="t", *, again=False):
    with suppress(foldline.EffectInDoubt, foldline.CompensationFailed, ValueError):
        input = None if again else {"request_id": name, "value": SECRET}
        chain(log, node, name=node.__name__).invoke(input, thread(name))


def about(alerts):
    return [(alert.rule, alert.thread_id) for alert in alerts]


def test_each_rule_sends_once_across_restarts_and_tells_no_state(log):
    for node in (ask, rest, fail, abort, doubt):
        run(log, node, node.__name__)
    sent = []
    alerts = Alerts(log, sent.append)
    assert about(alerts.check()) == [
        ("in_doubt", "doubt"),
        ("compensation_failed", "abort"),
        ("failed", "fail"),
    ]
    skip(log, DAY + 1)
    assert about(alerts.check()) == [("waiting", "ask")]
    assert alerts.check() == Alerts(log, sent.append).check() == []
    assert [(alert.node, alert.key, alert.error_type) for alert in sent] == [
        ("doubt", "doubt:pay", None),
        ("abort", "abort:book:undo", "Declined"),
        ("fail", None, "ValueError"),
        ("ask", None, None),
    ]
    assert sent[-1].interrupt_id == log.thread("ask").interrupts[0].id
    assert SECRET not in repr(sent)
    assert len(list(log.threads())) == sum(log.counts().values()) == 5
    assert log.verify().ok


def test_racing_senders_send_each_incident_once(log, race, provider):
    names = [f"t{number}" for number in range(8)]
    for name in names:
        run(log, fail, name)
    senders = [Alerts(log, lambda alert: provider.do("alert", alert.thread_id)) for _ in range(3)]
    assert sum(map(len, race(*(sender.check for sender in senders)))) == len(names)
    assert sorted(provider.done("alert")) == names


def test_looking_at_a_thread_again_is_no_new_incident_but_a_new_attempt_or_failure_is(memory):
    alerts = Alerts(memory, print, waiting=0)
    for again in (False, True):
        for node in (doubt, ask):
            run(memory, node, node.__name__, again=again)
        assert len(alerts.check()) == (0 if again else 2)
    memory.resolve("doubt:pay", NOT_DONE)
    run(memory, doubt, "doubt", again=True)
    assert about(alerts.check()) == [("in_doubt", "doubt")]
    for again in (False, True):
        run(memory, fail, again=again)
        assert about(alerts.check()) == [("failed", "t")]


def test_each_open_question_of_a_thread_is_an_incident(memory):
    def ask_too(state):
        interrupt("and?")

    side_by_side(memory, ask, ask_too).invoke({}, thread())
    assert sorted(alert.node for alert in Alerts(memory, print, waiting=0).check()) == ["ask", "ask_too"]


def test_sinks_rules_graphs_and_waits_are_kept_apart(memory):
    run(memory, fail, "a"), run(memory, ask, "b"), skip(memory, 2 * DAY)
    assert about(Alerts(memory, print, rules=["failed"]).check()) == [("failed", "a")]
    assert about(Alerts(memory, print).check()) == [("waiting", "b")]
    assert about(Alerts(memory, print, waiting=DAY / 2).check()) == [("waiting", "b")]
    assert about(Alerts(memory, repr, graph="ask").check()) == [("waiting", "b")]
    assert len(Alerts(memory, print, name="pager").check()) == 2
    assert Alerts(memory, repr, name="pager").check() == []


def test_callbacks_that_look_alike_never_share_alerts_unasked(memory):
    run(memory, fail)
    mail, pager = [], []
    for alerts in [Alerts(memory, lambda a: mail.append(a)), Alerts(memory, lambda a: pager.append(a))]:
        alerts.check()
    assert about(mail) == about(pager) == [("failed", "t")]
    first = Alerts(memory, mail.append, graph="fail")
    with pytest.raises(InvalidArgument, match="name="):
        Alerts(memory, pager.append)
    others = [Alerts(memory, pager.append, graph="other"), Alerts(memory, pager.append, name="pager")]
    assert [len(alerts.check()) for alerts in (first, *others)] == [1, 0, 1]


def test_a_wait_counts_from_its_question_and_a_sleeper_is_never_opened(memory, monkeypatch):
    run(memory, rest, "rest"), run(memory, ask, "ask")
    asked_at = memory.thread("ask").interrupts[0].asked_at
    skip(memory, DAY + 1)
    run(memory, ask, "ask", again=True)
    assert [each.thread_id for each in memory.threads("waiting", older_than=DAY)] == ["rest", "ask"]
    assert memory.thread("ask").since == asked_at
    loaded, load = [], memory.event_store.load
    monkeypatch.setattr(memory.event_store, "load", lambda id: loaded.append(id) or load(id))
    assert about(Alerts(memory, print).check()) == [("waiting", "ask")]
    assert "rest" not in loaded
    assert memory.stats().statuses["waiting"].threads == 2


def test_asking_the_provider_again_does_not_make_a_doubt_younger(memory):
    run(memory, doubt), skip(memory, DAY + 1), run(memory, doubt, again=True)
    assert [each.thread_id for each in memory.threads("in_doubt", older_than=DAY)] == ["t"]
    assert about(Alerts(memory, print).check()) == [("in_doubt", "t")]
    assert memory.verify().ok


def test_a_doubt_is_found_soon_after_a_slow_sibling_has_ended(memory):
    def slow(state):
        until(lambda: any(effect.status == "in_doubt" for effect in memory.thread("t").effects))
        skip(memory, 60)
        assert alerts.check() == []

    alerts = Alerts(memory, print)
    with pytest.raises(foldline.EffectInDoubt):
        side_by_side(memory, doubt, slow).invoke({"request_id": "t"}, thread())
    skip(memory, 31)
    assert about(alerts.check()) == [("in_doubt", "t")]


def test_an_alert_that_the_sink_refuses_is_sent_later_and_holds_up_no_other(memory, caplog):
    refused, tries = {"a"}, []

    async def send(alert):
        tries.append(alert.thread_id)
        if alert.thread_id in refused:
            raise ConnectionError(SECRET)

    run(memory, fail, "a"), run(memory, fail, "b")
    frozen = memory.event_store.clock.now()
    memory.event_store.clock.now = lambda: frozen
    alerts = Alerts(memory, send)
    assert about(alert for _ in range(20) for alert in alerts.check()) == [("failed", "b")]
    assert tries.count("a") == 3
    assert "ConnectionError" in caplog.text
    assert SECRET not in caplog.text
    refused.clear(), skip(memory, 60)
    assert about(alerts.check()) == [("failed", "a")]


def test_an_alert_whose_sender_was_killed_is_sent_again_with_its_id(fresh_url, fork, provider):
    def send(alert):
        if provider.do("alert", alert.id) == "alert-1":
            die()

    with foldline.connect(fresh_url("sqlite")) as log:
        run(log, fail)
        assert fork(Alerts(log, send).check).was_killed()
        survivor = Alerts(log, send)
        assert survivor.check() == []
        skip(log, 61)
        (alert,) = survivor.check()
    assert provider.done("alert") == [alert.id] * 2


def test_a_commit_from_a_clock_that_is_far_behind_is_found(memory):
    alerts = Alerts(memory, print)
    alerts.check()
    skip(memory, -3600), run(memory, fail), skip(memory, 3600 + 301)
    assert about(alerts.check()) == [("failed", "t")]


def test_a_pass_reads_no_thread_that_was_alerted(memory, monkeypatch):
    for number in range(600):
        run(memory, ask, f"t{number}")
    skip(memory, 2 * DAY)
    alerts = Alerts(memory, repr)
    assert [len(alerts.check()) for _ in range(3)] == [500, 100, 0]
    backend, loaded, listed = memory.event_store.backend, [], []
    tail, heads = backend.tail, backend.heads
    monkeypatch.setattr(backend, "tail", lambda id: loaded.append(id) or tail(id))
    monkeypatch.setattr(backend, "heads", lambda *a, **k: listed.extend(page := heads(*a, **k)) or page)
    assert (alerts.check(), loaded, listed) == ([], [], [])
    assert Alerts(memory, repr).check() == []
    assert len(loaded) <= 256
    assert not [id for id in loaded if id.startswith("t")]


def test_a_damaged_thread_is_an_incident_and_hides_no_other(memory, monkeypatch):
    run(memory, fail, "a"), run(memory, fail, "b")
    load = memory.event_store.load

    def load_unless_damaged(id):
        if id == "a":
            raise foldline.LogDamaged("a commit does not match its hash")
        return load(id)

    monkeypatch.setattr(memory.event_store, "load", load_unless_damaged)
    assert [alert.error_type for alert in Alerts(memory, print).check()] == ["LogDamaged", "ValueError"]


def test_a_worker_sends_alerts(memory):
    graph, sent = chain(memory, fail), []
    graph.start({}, thread())
    with foldline.Worker(graph, alerts=Alerts(memory, sent.append)):
        assert about(until(lambda: sent)) == [("failed", "t")]


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, self.headers, body))
        if self.server.status is None:
            self.rfile.read()  # until the sender gives up
            return
        self.send_response(self.server.status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *args):
        pass


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as server:
        server.requests, server.status = [], 204
        server.url = f"http://ops:p%40ss@127.0.0.1:{server.server_port}/hook/s3cret?token=s3cret"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_webhook_gets_the_alert_as_json(memory, hook):
    run(memory, doubt, "<!channel> 订单")
    (alert,) = Alerts(memory, hook.url, headers={"X-Team": "payments"}).check()
    ((path, headers, body),) = hook.requests
    assert path == "/hook/s3cret?token=s3cret"
    assert (headers["Authorization"], headers["X-Team"]) == ("Basic b3BzOnBAc3M=", "payments")
    assert (headers["Idempotency-Key"], headers["Content-Type"]) == (alert.id, "application/json")
    payload = json.loads(body)
    assert payload.keys() == dataclasses.asdict(alert).keys() | {"text"}
    assert payload["key"] == "<!channel> 订单:pay"
    assert "&lt;!channel&gt; 订单" in payload["text"]
    assert SECRET.encode() not in body


@pytest.mark.parametrize(("status", "why"), [(500, "500"), (302, "302"), (307, "307"), (None, "Timeout")])
def test_a_webhook_that_fails_is_tried_again_and_its_secrets_stay_out_of_errors(
    memory, hook, caplog, status, why
):
    caplog.set_level("DEBUG")
    run(memory, fail)
    hook.status = status
    assert Alerts(memory, hook.url, timeout=30 if status else 0.1).check() == []
    assert why in caplog.text
    assert not [secret for secret in ("s3cret", "p%40ss", "p@ss") if secret in caplog.text]
    until(lambda: hook.requests)
    hook.status = 200
    assert about(Alerts(memory, hook.url, timeout=30).check()) == [("failed", "t")]
    assert [path for path, _, _ in hook.requests] == ["/hook/s3cret?token=s3cret"] * 2


@pytest.mark.parametrize(
    ("send", "options", "named"),
    [
        ("file:///s3cret", {}, "URL"),
        ("127.0.0.1/s3cret", {}, "URL"),
        ("http://ops:s3cret/x@127.0.0.1/", {}, "URL"),
        ("http://127.0.0.1/s3cret path", {}, "URL"),
        ("http://127.0.0.1/", {"headers": {"Token": "s3cret\r\nX: y"}}, "headers"),
        (None, {}, "function"),
        (print, {"rules": ["faild"]}, "faild"),
        (print, {"rules": []}, "rules"),
        (print, {"waiting": -1}, "waiting"),
    ],
)
def test_settings_that_cannot_work_are_refused_without_their_secrets(memory, send, options, named):
    with pytest.raises(InvalidArgument, match=named) as raised:
        Alerts(memory, send, **options)
    assert "s3cret" not in str(raised.value)


def test_google_chat_is_sent_only_the_field_that_it_knows():
    alert = foldline.Alert("a1", "failed", "thread <t> failed", "<t>", "orders", datetime.now(UTC))
    assert payload("https://chat.googleapis.com/v1/spaces/A/messages?key=k", alert) == {
        "text": "thread &lt;t&gt; failed"
    }
    assert payload("https://example.com/chat.googleapis.com", alert)["thread_id"] == "<t>"
