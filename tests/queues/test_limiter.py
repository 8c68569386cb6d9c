"""The limiter that queues and effects share."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import foldline
from foldline.kernel.log import EventStore, Permit, limiter_of
from foldline.kernel.model import Demand, Usage, quota_of

SECOND = 10**6


def wait_for(limiter, quota):
    deadline = time.monotonic() + 30
    while not isinstance(permit := limiter.take(quota), Permit):
        assert time.monotonic() < deadline
        time.sleep(min(permit, 0.01))
    return permit


@pytest.mark.parametrize("rate", ["5/s", "100/m", "3/10s", "1/2h", "7/d", "2/90m"])
def test_a_rate_reads_back_as_it_was_written(rate):
    assert quota_of(rate=rate).rate == rate


@pytest.mark.parametrize(
    "rate", ["0/s", "5", "5/x", "-1/s", "1.5/s", "5/0s", "5/s\n", "٥/s", 5, "9" * 30 + "/s"]
)
def test_a_bad_rate_is_refused(rate):
    with pytest.raises(foldline.InvalidArgument, match="such as '5/s'"):
        quota_of(rate=rate)


def test_a_start_counts_for_a_period_from_when_it_began():
    usage, demand = Usage(), Demand(quota_of(rate="1/s"))
    assert usage.admit("a", demand)
    usage.expire(5 * SECOND)
    assert not usage.admit("b", demand)
    usage.begin("a", 5 * SECOND)
    usage.release("a")
    assert usage.next_start(demand.quota) == 6 * SECOND
    usage.expire(6 * SECOND - 1)
    assert not usage.admit("b", demand)
    usage.expire(6 * SECOND)
    assert usage.admit("b", demand)


def test_a_high_rate_takes_bounded_space():
    usage, demand = Usage(), Demand(quota_of(rate="100000/s"))
    for now in range(0, 3 * SECOND, 997):
        usage.expire(now)
        assert usage.admit("a", demand)
        usage.begin("a", now)
        usage.release("a")
    assert len(usage.starts) <= 101


def test_slots_and_rates_on_every_log(log):
    slots, two = limiter_of(log.event_store, "slots"), quota_of(concurrency=2)
    first, second = slots.take(two), slots.take(two)
    assert isinstance(slots.take(two), float)
    first.release()
    assert isinstance(slots.take(two), Permit) and isinstance(second, Permit)

    rate, hourly = limiter_of(log.event_store, "rate"), quota_of(rate="1/h")
    rate.take(hourly).release()  # unused
    used = rate.take(hourly)
    used.begin()
    used.release()
    assert 3500 < rate.take(hourly) <= 3636


def test_limits_leave_no_history_and_no_trace_in_maintenance(log, tmp_path):
    limiter = limiter_of(log.event_store, "slots")
    for _ in range(5):
        limiter.take(quota_of(concurrency=1)).release()
    limiter.flush()
    assert not log.event_store.backend.feed(0, 10)
    assert not limiter.usage().holders
    report = log.verify(log.seal())
    assert (report.ok, report.threads, sum(log.counts().values())) == (True, 0, 0)
    assert log.export(tmp_path / "all.jsonl").threads == 0
    with foldline.connect("memory:") as copy:
        copy.import_(tmp_path / "all.jsonl")
        assert not limiter_of(copy.event_store, "slots").usage().holders


def test_rivals_never_exceed_the_limit(durable_url):
    inside, seen, quota = [], [], quota_of(concurrency=2)

    def work(log):
        for _ in range(3):
            permit = wait_for(limiter_of(log.event_store, "slots"), quota)
            inside.append(1)
            time.sleep(0.005)
            seen.append(len(inside))
            inside.pop()
            permit.release()

    with foldline.connect(durable_url) as one, foldline.connect(durable_url) as other:
        threads = [threading.Thread(target=work, args=(log,)) for log in (one, other) * 3]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(seen) == 18 and max(seen) <= 2


def test_a_dead_holder_that_had_not_begun_blocks_a_rate_for_one_period_only():
    sandbox, hourly = foldline.testing.Sandbox(), quota_of(rate="1/h")
    limiter_of(sandbox.log.event_store, "rate").take(hourly)
    limiter = limiter_of(EventStore(sandbox.log.event_store.backend, clock=sandbox.clock), "rate")
    assert limiter.usage().is_full(hourly)
    sandbox.clock.advance(3700)
    assert not limiter.usage().is_full(hourly)


HOLDER = """
import sys, time, foldline
from foldline.kernel.log import limiter_of
from foldline.kernel.model import quota_of
log = foldline.connect(sys.argv[1], lease=1)
print(type(limiter_of(log.event_store, "slots").take(quota_of(concurrency=1))).__name__, flush=True)
time.sleep(60)
"""


def test_a_killed_holder_leaks_no_slot(fresh_url):
    url, one = fresh_url("sqlite"), quota_of(concurrency=1)
    with (
        foldline.connect(url, lease=1) as log,
        subprocess.Popen([sys.executable, "-c", HOLDER, url], stdout=subprocess.PIPE, text=True) as holder,
    ):
        limiter = limiter_of(log.event_store, "slots")
        try:
            assert holder.stdout.readline() == "Permit\n"
            assert isinstance(limiter.take(one), float)
        finally:
            os.kill(holder.pid, signal.SIGKILL)
        wait_for(limiter, one)
