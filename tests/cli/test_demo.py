import os
import re
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
from command import foldline, running

from foldline import NOT_DONE, connect
from foldline.demo.client import payments
from foldline.demo.provider import Provider
from foldline.demo.shop import sample_shop


def left_nothing(process, folder):
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    return list(folder.iterdir()) == []


def test_the_provider_charges_again_for_a_repeated_key():
    with Provider():
        for _ in range(2):
            payments.charge(5, idempotency_key="订单:pay")
        assert len(payments.list("charges", "订单:pay")) == 2


def test_the_killed_order_is_charged_once_and_the_second_is_refunded(tmp_path):
    told = foldline("demo", "--keep", tmp_path).stdout
    assert re.findall(r"count of (\w+): (\d+)", told) == [
        ("charges", "1"),
        ("charges", "1"),
        ("refunds", "1"),
    ]
    with connect(f"sqlite:///{tmp_path}/orders.db") as log:
        events = log.audit("req-1001")
        statuses = log.thread("req-1001").status, log.thread("req-1002").status
        assert log.thread("req-1002").effects[0].status == "compensated"
    assert statuses == ("done", "cancelled")
    paying = [event.type for event in events if event.key == "req-1001:pay" or event.type == "Claimed"]
    assert paying == ["EffectIntended", "Claimed", "EffectInDoubt", "EffectCompleted"]
    assert [(event.actor, event.comment) for event in events if event.actor] == [("li", "budget checked")]
    assert all(event.type in told for event in events)
    assert f"to copy: {Path(__file__).resolve().parents[2] / 'api/demo/orders.py'}" in told
    assert "another folder" in foldline("demo", "--keep", tmp_path, code=2).stderr


def test_a_demo_that_is_stopped_leaves_nothing(tmp_path):
    with running("demo", TMPDIR=str(tmp_path)) as process:
        assert any("A new process" in line for line in process.stdout)
        process.terminate()
        assert (process.wait(), process.stderr.read()) == (130, "")
        assert left_nothing(process, tmp_path)


def test_the_demo_serves_the_dashboard_until_ctrl_c(tmp_path):
    with running("demo", "--serve", "--no-browser", TMPDIR=str(tmp_path)) as process:
        assert any("?token=" in line for line in process.stdout), process.stderr.read()
        process.send_signal(signal.SIGINT)
        assert process.wait() in (0, 130)
        assert process.stderr.read() == ""
        assert left_nothing(process, tmp_path)


def test_the_shop_has_every_kind_of_order_and_carries_on_what_is_cleared(tmp_path):
    with sample_shop(tmp_path, busy=True) as graph:
        log = graph.checkpointer
        # A thread in doubt is running for a moment whenever the worker asks the provider again.
        deadline = time.monotonic() + 30
        statuses = ("waiting", "in_doubt", "failed", "cancelled", "done")
        while min(map(len, listed := [list(log.threads(status, "orders")) for status in statuses])) < 3:
            assert time.monotonic() < deadline, log.counts()
            time.sleep(0.05)
        times = [thread.since for thread in log.threads()]
        assert times[-1] - times[0] > timedelta(hours=12)
        waiting, doubted, failed = (threads[0].thread_id for threads in listed[:3])
        log.answer(waiting, log.thread(waiting).interrupts[0].id, "approved")
        log.resolve(f"{doubted}:pay", NOT_DONE)
        log.retry(failed)
        while {log.thread(id).status for id in (waiting, doubted, failed, "req-2141")} != {"done"}:
            time.sleep(0.05)
