"""`foldline.testing`, as a user meets it."""

import asyncio
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from flows import State, chain, side_by_side, thread
from hypothesis import given

import foldline
from foldline import NOT_DONE, START, Command, EffectInDoubt, StateGraph, effect, effect_key, interrupt
from foldline.testing import Fault, Sandbox, VirtualClock, crash_everywhere, fault_schedules
from foldline.testing.plugin import foldline_log, foldline_sandbox  # noqa: F401

EXAMPLES = Path(__file__).parents[2] / "examples"


def approve(state):
    return {"value": interrupt("pay?", timeout=timedelta(days=3), default="expired")}


def order(sandbox):
    charges = []

    @effect(timeout=30, retry=9, reconcile=lambda: "paid" if effect_key() in charges else NOT_DONE)
    def charge():
        charges.append(effect_key())
        return "paid"

    def pay(state):
        return {"seen": [charge()]}

    graph = chain(sandbox.log, approve, pay)
    assert sandbox.invoke(graph, {"seen": ["new"]}, thread())["__interrupt__"][0].value == "pay?"
    return sandbox.invoke(graph, Command(resume="yes"), thread()), len(charges)


PAID_ONCE = ({"value": "yes", "seen": ["new", "paid"]}, 1)


def test_every_point_is_crashed_at_and_recovered_from():
    clean, *crashed = crash_everywhere(order)
    assert clean.crash is None
    assert [trial.crash.number for trial in crashed] == list(range(len(crashed)))
    assert {(trial.crash.when, trial.crash.what) for trial in crashed} == {
        (when, what) for when in ("before", "after") for what in ("commit", "call")
    }
    assert [str(trial) for trial in [clean, *crashed] if trial.result != PAID_ONCE] == []


@given(fault_schedules(points=20))
def test_any_schedule_of_faults_is_recovered_from(faults):
    assert order(Sandbox(faults)) == PAID_ONCE


@pytest.mark.parametrize("marked", [True, False])
def test_parallel_and_async_nodes_are_recovered(marked):
    def scenario(sandbox):
        calls = []

        async def send(name):
            calls.append(name)

        send = effect(send) if marked else send

        async def left(state):
            async with asyncio.TaskGroup() as group:
                group.create_task(send("left"))

        async def right(state):
            await send("right")

        with suppress(EffectInDoubt):
            sandbox.invoke(side_by_side(sandbox.log, left, right), {}, thread())
        return calls

    repeats = [trial for trial in crash_everywhere(scenario) if len(trial.result) > len(set(trial.result))]
    assert bool(repeats) != marked


def test_a_node_that_catches_the_crash_still_dies():
    def scenario(sandbox):
        calls = []
        charge = effect(calls.append, name="charge")

        def pay(state):
            with suppress(BaseException):
                charge("first")
                return
            charge("second")

        with suppress(EffectInDoubt):
            sandbox.invoke(chain(sandbox.log, pay), {}, thread())
        return calls

    assert {tuple(trial.result) for trial in crash_everywhere(scenario)} == {(), ("first",)}


def test_recovery_passes_no_breakpoint():
    def scenario(sandbox):
        builder = StateGraph(State).add_node("pay", lambda state: {"n": 1}).add_edge(START, "pay")
        graph = builder.compile(checkpointer=sandbox.log, interrupt_before=["pay"])
        return [sandbox.invoke(graph, input, thread()) for input in ({"n": 0}, None)]

    assert {
        (stopped["n"], ended["n"]) for stopped, ended in (t.result for t in crash_everywhere(scenario))
    } == {(0, 1)}


def test_an_error_says_in_which_trial_it_came():
    def scenario(sandbox):
        charge = effect(lambda: None, name="charge")
        sandbox.invoke(chain(sandbox.log, lambda state: charge()), {}, thread())

    with pytest.raises(EffectInDoubt) as raised:
        crash_everywhere(scenario)
    assert raised.value.__notes__[-1] == "in the trial with a crash at point 3, after a commit to thread t"


def test_deadlines_are_met_at_their_own_moments(foldline_sandbox, foldline_log):  # noqa: F811
    def remind(state):
        foldline.sleep(timedelta(days=1))
        return {"seen": [foldline.now()]}

    start, graph = foldline_sandbox.clock.time, chain(foldline_log, approve, remind)
    graph.invoke({}, thread())
    foldline_sandbox.advance(timedelta(days=2), graph)
    assert foldline_log.thread("t").next == ("approve",)
    foldline_sandbox.advance(timedelta(days=28), graph)
    assert foldline_log.thread("t").values == {"value": "expired", "seen": [start + timedelta(days=4)]}
    assert foldline_sandbox.clock.time == start + timedelta(days=30)


def test_a_clock_starts_where_it_is_told():
    start = datetime(2031, 5, 6, 7, 8, 9, 10, tzinfo=UTC)
    assert VirtualClock(start).time == start


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: crash_everywhere(lambda sandbox: chain(sandbox.log, approve).invoke({}, thread())),
        lambda: Sandbox().invoke(chain(foldline.connect("memory:"), approve), {}, thread()),
        lambda: Sandbox().advance(-1),
        lambda: Fault(1, "meteor"),
        lambda: Fault(-1),
        lambda: VirtualClock(datetime(2030, 1, 1)),
    ],
)
def test_a_test_that_could_show_nothing_is_refused(mistake):
    with pytest.raises(foldline.InvalidArgument):
        mistake()


def test_importing_it_needs_neither_pytest_nor_hypothesis():
    code = "import sys, foldline.testing; sys.exit('pytest' in sys.modules or 'hypothesis' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_example_catches_the_unmarked_payment():
    done = subprocess.run([sys.executable, EXAMPLES / "test_payment.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "before a commit to thread order-1: [12000, 12000]" in done.stdout
