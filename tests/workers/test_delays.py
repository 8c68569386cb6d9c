"""Under a worker, a backoff or a wait for a limit is a timer in the log, and holds no slot."""

import asyncio
import threading
from collections import Counter
from contextlib import suppress

import pytest
from faults.processes import until
from flows import Declined, State, chain, side_by_side, thread, types_of

import foldline
from foldline import START, RetryPolicy, StateGraph, Worker, effect, task
from foldline.testing import Sandbox

MINUTELY = RetryPolicy(initial_interval=60, backoff_factor=1, jitter=False)


class Flaky:
    def __init__(self, clock, failures=99, error=Declined):
        self.times, self.clock, self.began = [], clock, clock.now()
        self.failures, self.error = failures, error

    def __call__(self, *args):
        self.times.append(round((self.clock.now() - self.began) / 1e6))
        if len(self.times) <= self.failures:
            raise self.error("try later")
        return "ok"


def retried(log, what, flaky, policy=MINUTELY):
    """A graph in which `what` is retried."""

    def call():
        return flaky()

    async def acall():
        return flaky()

    def node(state):
        return {"value": body()}

    async def anode(state):
        return {"value": await body()}

    def outer(state):
        return inner.invoke({})

    body = {
        "effect": effect(call, fails_on=Declined, retry=policy),
        "async effect": effect(acall, fails_on=Declined, retry=policy),
        "idempotent effect": effect(call, idempotent=True, retry=policy),
        "task": lambda: task(call, retry_policy=policy)().result(),
        "async task": task(acall, retry_policy=policy),
        "effect in a task": lambda: task(lambda: sure(), name="paying", retry_policy=policy)().result(),
    }.get(what, call)
    sure = effect(call, fails_on=Declined, name="sure")
    if what == "subgraph's node":
        inner = chain(None, node, retry_policy=policy)
        return chain(log, outer)
    return chain(log, anode if "async" in what else node, retry_policy=policy if what == "node" else None)


RETRIED = pytest.mark.parametrize(
    "what",
    [
        "node",
        "subgraph's node",
        "task",
        "async task",
        "effect",
        "async effect",
        "effect in a task",
        "idempotent effect",
    ],
)


@RETRIED
def test_a_backoff_is_a_timer(what):
    sandbox = Sandbox()
    flaky, log = Flaky(sandbox.clock, failures=2), sandbox.log
    graph = retried(log, what, flaky)
    graph.start({}, thread())
    sandbox.advance(30, graph)
    waiting = log.thread("t")
    assert (flaky.times, waiting.status) == ([0], "in_doubt" if "idempotent" in what else "waiting")
    assert waiting.interrupts == [] and foldline.check(graph).ok
    sandbox.advance(600, graph)
    assert (flaky.times, log.thread("t").values["value"]) == ([0, 60, 120], "ok") and log.verify().ok
    timers = [event.data for event in log.audit("t") if event.type == "Interrupted"]
    assert [(timer["kind"], timer["value"]["attempt"]) for timer in timers] == [
        ("backoff", 2),
        ("backoff", 3),
    ]
    assert foldline.replay(graph, "t").ok


@RETRIED
def test_attempts_count_across_timers_and_a_retry_renews_them(what):
    sandbox = Sandbox()
    flaky, log = Flaky(sandbox.clock), sandbox.log
    graph = retried(log, what, flaky)
    graph.start({}, thread())
    for round in (1, 2):
        with suppress(Declined):
            sandbox.advance(3600, graph)
        assert len(flaky.times) == 3 * round
        if "idempotent" in what:
            log.resolve(log.thread("t").effects[0].key, foldline.NOT_DONE)
        else:
            log.retry("t")


@pytest.mark.parametrize("what", ["node", "task", "effect"])
def test_a_caller_takes_over_the_wait(what):
    sandbox = Sandbox()
    flaky = Flaky(sandbox.clock, failures=2)
    graph = retried(sandbox.log, what, flaky)
    graph.start({}, thread())
    sandbox.advance(10, graph)
    (timer,) = graph.get_state(thread()).interrupts
    with pytest.raises(foldline.InvalidAnswer, match="is a timer"):
        sandbox.log.answer("t", timer.id, True)
    assert graph.invoke(None, thread())["value"] == "ok"
    assert flaky.times == ([0, 10, 70] if what == "node" else [0, 60, 120])


def test_a_cancel_ends_the_wait():
    sandbox = Sandbox()
    flaky = Flaky(sandbox.clock)
    graph = retried(sandbox.log, "effect", flaky)
    graph.start({}, thread())
    sandbox.advance(1, graph)
    sandbox.log.cancel("t")
    sandbox.advance(600, graph)
    assert (flaky.times, sandbox.log.thread("t").status) == ([0], "cancelled")


def test_tasks_that_are_out_of_step_get_no_more_attempts_than_their_policies_allow():
    sandbox, calls = Sandbox(), Counter()

    async def fail(name):
        calls[name] += 1
        raise Declined(name)

    quick = task(fail, name="quick", retry_policy=RetryPolicy(7, jitter=False))
    slow = task(fail, name="slow", retry_policy=MINUTELY)

    async def node(state):
        futures = [quick("quick"), slow("slow")]
        await asyncio.wait(futures)
        return {"seen": [str(future.exception()) for future in futures]}

    graph = chain(sandbox.log, node)
    graph.start({}, thread())
    sandbox.advance(3600, graph)
    assert calls == {"quick": 3, "slow": 3} and sandbox.log.thread("t").values["seen"] == ["quick", "slow"]


def test_compensations_wait_on_timers_and_keep_their_order():
    sandbox, undone = Sandbox(), []
    flaky = Flaky(sandbox.clock, failures=2)
    refund = effect(
        lambda result, n: flaky() and undone.append(n), name="refund", fails_on=Declined, retry=MINUTELY
    )
    charge = effect(lambda n: None, name="charge", compensate=refund)

    def pay(state):
        charge(1), charge(2)
        raise foldline.Abort("no")

    graph = chain(sandbox.log, pay)
    graph.start({}, thread())
    sandbox.advance(30, graph)
    assert (flaky.times, sandbox.log.thread("t").status) == ([0], "compensating")
    sandbox.advance(600, graph)
    assert (flaky.times, undone, sandbox.log.thread("t").status) == ([0, 60, 120, 120], [2, 1], "cancelled")


def test_a_doubt_that_will_be_repeated_alerts_nobody():
    sandbox, sent = Sandbox(), []
    graph = retried(sandbox.log, "idempotent effect", Flaky(sandbox.clock))
    alerts = foldline.Alerts(sandbox.log, sent.append)
    graph.start({}, thread())
    for seconds, expected in [(100, []), (100, ["in_doubt"])]:
        sandbox.advance(seconds, graph)
        alerts.check()
        assert [alert.rule for alert in sent] == expected


def test_threads_in_backoff_leave_the_workers_slot_to_others(log):
    @effect(fails_on=Declined, retry=RetryPolicy(3600, max_interval=3600))
    def charge(n):
        if n:
            raise Declined

    def pay(state):
        charge(state["n"])

    graph = chain(log, pay)
    for n in (3, 2, 1, 0):
        graph.start({"n": n}, thread(str(n)))
    Worker(graph, concurrency=1).run_due()
    assert [log.thread(str(n)).status for n in range(4)] == ["done", "waiting", "waiting", "waiting"]


def test_a_retry_does_not_wait_for_a_sibling_that_keeps_the_slot_anyway():
    log, attempts, succeeded = foldline.connect("memory:"), [], threading.Event()

    def slow(state):
        assert succeeded.wait(20)

    def flaky(state):
        attempts.append(1)
        if len(attempts) == 1:
            until(lambda: started.is_set())
            raise Declined
        succeeded.set()

    started = threading.Event()
    builder = StateGraph(State).add_node("slow", lambda state: started.set() or slow(state))
    builder.add_node(flaky, retry_policy=RetryPolicy(0.2, jitter=False))
    graph = builder.add_edge(START, "slow").add_edge(START, "flaky").compile(log)
    graph.start({}, thread())
    Worker(graph).run_due()
    assert log.thread("t").status == "done" and "Interrupted" not in types_of(log)


def test_parallel_tasks_that_all_wait_free_the_slot():
    log = foldline.connect("memory:")

    @effect(fails_on=Declined, retry=RetryPolicy(3600, max_interval=3600))
    def charge():
        raise Declined

    def left(state):
        charge()

    def right(state):
        task(lambda: charge(), name="paying")().result()

    graph = side_by_side(log, left, right)
    graph.start({}, thread())
    Worker(graph).run_due()
    assert log.thread("t").status == "waiting" and types_of(log).count("Interrupted") == 2
