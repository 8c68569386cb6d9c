"""Deadlines and timers. The tests move the log's clock, and never wait for it."""

import pytest
from faults.marks import in_memory
from flows import chain, thread, types_of

import foldline
from foldline import AlreadyAnswered, Command, InterruptTimeout, InvalidAnswer, interrupt

HOUR = 3600


def skip(log, seconds):
    now = log.event_store.clock.now
    log.event_store.clock.now = lambda: now() + seconds * 10**6


def approve(state):
    return {"value": interrupt("ok?", timeout=HOUR, default="expired")}


def test_of_an_answer_and_the_deadline_exactly_one_counts(durable_url, race):
    def at(hours, act):
        """Each on its own clock, on either side of the deadline."""
        with foldline.connect(durable_url) as log:
            skip(log, hours * HOUR)
            return act(log)

    def expire(log):
        return chain(log, approve).invoke(None, thread())

    with foldline.connect(durable_url) as log:
        graph = chain(log, approve)
        id = graph.invoke({}, thread())["__interrupt__"][0].id
        refusal, result = race(lambda: at(0, lambda log: log.answer("t", id, "yes")), lambda: at(2, expire))
        assert (type(refusal), result["value"]) in ((type(None), "yes"), (AlreadyAnswered, "expired"))
        closed = [event.type for event in log.audit("t", everything=True)]
        assert closed.count("Resumed") + closed.count("InterruptExpired") == 1


@in_memory
def test_an_answer_before_the_deadline_counts_however_late_the_thread_goes_on(log):
    graph = chain(log, approve)
    log.answer("t", graph.invoke({}, thread())["__interrupt__"][0].id, "yes")
    skip(log, 2 * HOUR)
    assert graph.invoke(None, thread())["value"] == "yes"


def test_an_answer_after_the_deadline_is_refused_and_the_node_gets_the_default(log):
    graph = chain(log, approve)
    graph.invoke({}, thread())
    skip(log, HOUR // 2)
    assert graph.invoke(None, thread())["__interrupt__"]
    skip(log, HOUR // 2)
    with pytest.raises(AlreadyAnswered, match="deadline"):
        graph.invoke(Command(resume="yes"), thread())
    assert graph.invoke(None, thread())["value"] == "expired"
    assert "Resumed" not in types_of(log)


@in_memory
def test_without_a_default_the_node_can_catch_the_timeout_and_ask_someone_else(log):
    def escalate(state):
        try:
            return {"value": interrupt("manager?", timeout=HOUR)}
        except InterruptTimeout:
            return {"value": interrupt("director?")}

    graph = chain(log, escalate)
    graph.invoke({}, thread())
    skip(log, HOUR)
    assert graph.invoke(None, thread())["__interrupt__"][0].value == "director?"
    assert graph.invoke(Command(resume="yes"), thread())["value"] == "yes"


@in_memory
def test_a_sleep_takes_no_answer_and_ends_at_its_time(log):
    def rest(state):
        foldline.sleep(HOUR)
        return {"value": "awake"}

    graph = chain(log, rest)
    graph.invoke({}, thread())
    with pytest.raises(InvalidAnswer):
        graph.invoke(Command(resume=True), thread())
    skip(log, HOUR // 2)
    assert "value" not in graph.invoke(None, thread())
    skip(log, HOUR // 2)
    assert graph.invoke(None, thread())["value"] == "awake"
